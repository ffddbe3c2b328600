"""Everything that a device holds for one loaded model."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

import attrs

from mldev.core.lifecycle import DeviceState, ModelState
from mldev.core.models import ScheduledModel
from mldev.core.rules import Rules
from mldev.core.stats import Counters
from mldev.device.calls import Calls
from mldev.device.driver import Driver
from mldev.device.info import IOLayout, model_info
from mldev.device.intake import Intake
from mldev.device.settings import LoadSettings, require_engines
from mldev.device.validation import Validator
from mldev.engines.base import Engine
from mldev.engines.placement import Placement
from mldev.engines.threads import off_loop
from mldev.graph import Graph


class Deployment:
    """`Model` is its public face, which it keeps as `model`."""

    model: Any = None  # Another thread may see a deployment before it has one.

    def __init__(
        self,
        driver: Driver,
        graph: Graph,
        engine: Engine,
        settings: LoadSettings,
        *,
        model_id: int,
        device_id: int,
        seed: int,
        queue_size: int,
        counters: Counters,
    ) -> None:
        self.driver, self.packed, self._seed = driver, settings.packed, seed
        self._ids = {"model_id": model_id, "device_id": device_id}
        rules = self.rules_for(graph, engine, settings)
        self._describe(graph, rules, settings)
        self.graph, self.engine = graph, engine
        self.scheduled = ScheduledModel(rules)
        self.intake = Intake(driver, self.scheduled, graph, self.packed)
        name = f"infer {model_id}: {rules.name}"
        self.calls = Calls(driver, self.scheduled, name, queue_size, counters)
        self.sessions: WeakSet[Any] = WeakSet()  # The open ones.
        self.replacing = asyncio.Lock()
        self.retired: list[Engine] = []  # Those of earlier versions that still have runs.

    def rules_for(self, graph: Graph, engine: Engine, settings: LoadSettings) -> Rules:
        rules = settings.rules(graph, self._seed, len(self.driver.scheduler.engines.all))
        return attrs.evolve(rules, exclusive=engine.exclusive, chains=engine.chains)

    def _describe(self, graph: Graph, rules: Rules, settings: LoadSettings) -> None:
        self.validator = Validator(graph, rules, packed=self.packed)
        version, layout = settings.version or graph.version, IOLayout(settings.layout)
        self.info = model_info(graph, rules, version=version, io_layout=layout, **self._ids)
        self.settings = settings

    def attach(self) -> None:
        self.driver.deployments[self.scheduled] = self
        self.driver.on_stop[self.calls.turn_away] = None
        self.fit_device()

    def fit_device(self) -> None:
        """Follow the number of the device's engines, and have it keep the model's time."""
        rules = self.scheduled.rules
        self.engine.resize(_engines_for(self.driver, self.settings))
        if rules.timing or rules.transfer_in or rules.transfer_out:
            self.driver.keep_modelled_time()

    def use(self, graph: Graph, engine: Engine) -> None:
        """Compute all later runs with `engine`. `graph` differs from the last in its weights."""
        self.retired.append(self.engine)
        self.graph, self.engine = graph, engine
        self.fit_device()
        self.free_retired()

    def adopt(self, graph: Graph, engine: Engine, settings: LoadSettings) -> None:
        """`use` another version, which takes all the ops that the last one took."""
        is_same = graph.function is not None and graph.function == self.graph.function
        generation = self.scheduled.rules.generation + (not is_same)
        rules = attrs.evolve(self.rules_for(graph, engine, settings), generation=generation)
        self._describe(graph, rules, settings)
        self.driver.scheduler.change_rules(self.scheduled, rules, list(self.driver.leases))
        self.intake.follow_range(graph.batch_step)
        self.use(graph, engine)
        self.driver.publish()

    def free_retired(self) -> None:
        in_use = {lease.engine for lease in self.driver.leases.values()}
        retired, self.retired = self.retired, [each for each in self.retired if each in in_use]
        for engine in retired:
            if engine not in in_use:
                _close(self.driver, engine)

    def detach(self) -> list[asyncio.Task[None]]:
        """Unload it, and return the tasks that see its processes out."""
        driver = self.driver
        del driver.deployments[self.scheduled], driver.on_stop[self.calls.turn_away]
        driver.scheduler.move_model(self.scheduled, ModelState.UNLOADED)
        for session in list(self.sessions):
            session.close()
        engines, self.retired = [self.engine, *self.retired], []
        self.forget_version()
        return [task for engine in engines if (task := _close(driver, engine))]

    def forget_version(self) -> None:
        """Ops keep their model, and must not keep its weights."""
        del self.graph, self.engine


def placement(driver: Driver, settings: LoadSettings) -> Placement:
    require_engines(settings.name, settings.pin, len(driver.scheduler.engines.all))
    return Placement(
        executor=settings.executor,
        name=settings.name,
        engines=_engines_for(driver, settings),
        packed=settings.packed,
        clock=driver.clock,
        threads=driver.threads,
        guard=partial(_guard, driver),
    )


def _engines_for(driver: Driver, settings: LoadSettings) -> int:
    return len(settings.pin or driver.scheduler.engines.all)


@contextlib.contextmanager
def _guard(driver: Driver, engine: Engine) -> Iterator[None]:
    def close_with_device() -> None:
        if driver.scheduler.state is DeviceState.CLOSED:
            _close(driver, engine)

    driver.on_stop[close_with_device] = None
    try:
        driver.require("load")
        yield
    except BaseException:
        _close(driver, engine)
        raise
    finally:
        del driver.on_stop[close_with_device]


def _close(driver: Driver, engine: Engine) -> asyncio.Task[None] | None:
    if (wait := engine.close()) is None or driver.loop.is_closed():
        return None
    return driver.spawn(off_loop(driver.clock, wait), f"mldev unloading on {driver.name}")
