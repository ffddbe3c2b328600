"""Everything that a device holds for one loaded model."""

from typing import Any
from weakref import WeakSet

import attrs

from mldev.core.lifecycle import ModelState
from mldev.core.models import ScheduledModel
from mldev.core.stats import Counters
from mldev.device.calls import Calls
from mldev.device.driver import Driver
from mldev.device.info import IOLayout, model_info
from mldev.device.intake import Intake
from mldev.device.settings import LoadSettings
from mldev.device.validation import Validator
from mldev.engines.local import local_engine
from mldev.engines.program import Program
from mldev.graph import Graph


class Deployment:
    """`Model` is its public face, which it keeps as `model`."""

    model: Any

    def __init__(
        self,
        driver: Driver,
        graph: Graph,
        settings: LoadSettings,
        *,
        model_id: int,
        device_id: int,
        seed: int,
        queue_size: int,
        counters: Counters,
    ) -> None:
        self.driver = driver
        layout = IOLayout(settings.layout)
        self.packed = layout is IOLayout.PACKED
        rules = settings.rules(graph, seed, len(driver.scheduler.engines.all))
        self.validator = Validator(graph, rules, packed=self.packed)
        self.use(graph)
        rules = attrs.evolve(rules, exclusive=self.engine.exclusive, chains=self.engine.chains)
        self.scheduled = ScheduledModel(rules)
        self.info = model_info(
            graph,
            rules,
            version=settings.version or graph.version,
            model_id=model_id,
            device_id=device_id,
            io_layout=layout,
        )
        self.intake = Intake(driver, self.scheduled, graph, self.packed)
        name = f"infer {model_id}: {rules.name}"
        self.calls = Calls(driver, self.scheduled, name, queue_size, counters)
        self.sessions: WeakSet[Any] = WeakSet()  # The open ones.

    def use(self, graph: Graph) -> None:
        """Compute all later runs with `graph`."""
        program = Program(graph, packed=self.packed)
        self.graph = graph
        self.engine = local_engine(program, self.driver.clock, self.driver.threads)

    def attach(self) -> None:
        driver, rules = self.driver, self.scheduled.rules
        driver.deployments[self.scheduled] = self
        driver.on_stop[self.calls.turn_away] = None
        if rules.timing or rules.transfer_in or rules.transfer_out:
            driver.keep_modelled_time()

    def detach(self) -> None:
        driver = self.driver
        del driver.deployments[self.scheduled], driver.on_stop[self.calls.turn_away]
        driver.scheduler.move_model(self.scheduled, ModelState.UNLOADED)
        for session in list(self.sessions):
            session.close()
        self.engine.close()
        del self.graph, self.engine  # Ops keep their model, and must not keep its weights.
