"""A device's loaded models: their ids, and the on-chip bytes and sessions that they take."""

import asyncio
from collections import Counter
from errno import ENOMEM
from itertools import count

from mldev.core.lifecycle import ModelState
from mldev.core.stats import Counters
from mldev.device.deployment import Deployment
from mldev.device.driver import Driver
from mldev.device.info import DeviceInfo
from mldev.device.settings import LoadSettings
from mldev.engines.base import Engine
from mldev.errors import ModelError, StateError
from mldev.graph import Graph

_RESIDENT = (ModelState.STARTED, ModelState.STOPPING)


class Catalog:
    def __init__(self, driver: Driver, info: DeviceInfo, device_id: int, seed: int) -> None:
        self.call_counters = Counters()  # Of all `infer` queues, so that they outlive a model.
        self._by_id: dict[int, Deployment] = {}
        self._events: Counter[str] = Counter()
        self._driver, self._info = driver, info
        self._device_id, self._seed = device_id, seed

    @property
    def deployments(self) -> list[Deployment]:
        """By id. Any thread may read it."""
        return [deployment for _, deployment in sorted(self._by_id.copy().items())]

    def require_slot(self) -> None:
        if len(self._by_id) >= self._info.max_models:
            raise StateError(
                f"cannot load: all {self._info.max_models} model slots are taken", errno=ENOMEM
            )

    def add(
        self, graph: Graph, engine: Engine, settings: LoadSettings, queue_size: int
    ) -> Deployment:
        self.require_slot()
        most = max(len(graph.input_infos), len(graph.output_infos))
        if most > self._info.max_io:
            raise ModelError(
                f"{graph.name!r} has {most} inputs or outputs, and max_io is {self._info.max_io}"
            )
        model_id = next(free for free in count() if free not in self._by_id)
        deployment = self.build(graph, engine, settings, model_id, queue_size, self.call_counters)
        self._driver.check_faults("load", deployment.info.name)
        deployment.attach()
        self._by_id[model_id] = deployment
        self._events["loaded"] += 1
        return deployment

    def build(
        self,
        graph: Graph,
        engine: Engine,
        settings: LoadSettings,
        model_id: int,
        queue_size: int,
        counters: Counters,
    ) -> Deployment:
        return Deployment(
            self._driver,
            graph,
            engine,
            settings,
            model_id=model_id,
            device_id=self._device_id,
            seed=self._seed,
            queue_size=queue_size,
            counters=counters,
        )

    def remove(self, deployment: Deployment) -> list[asyncio.Task[None]]:
        """Returns the tasks that see its processes out."""
        del self._by_id[deployment.info.model_id]
        self._events["unloaded"] += 1
        return deployment.detach()

    def start(self, deployment: Deployment) -> None:
        self._require_bytes("start", deployment, deployment.info.wb_size)
        self._driver.check_faults("start", deployment.info.name, deployment.scheduled)
        self._driver.scheduler.move_model(deployment.scheduled, ModelState.STARTED)
        self._events["started"] += 1

    def require_room(self, deployment: Deployment, graph: Graph) -> None:
        """For `graph` in place of the model's present version."""
        if deployment.scheduled.state in _RESIDENT:
            self._require_bytes("replace", deployment, graph.wb_size, deployment.info.wb_size)

    def _require_bytes(self, call: str, deployment: Deployment, needed: int, own: int = 0) -> None:
        free = self._info.on_chip_bytes - self._on_chip_used() + own
        if needed > free:
            raise StateError(
                f"cannot {call}: model {deployment.info.name!r} needs {needed} on-chip bytes, "
                f"and {free} of {self._info.on_chip_bytes} are free",
                errno=ENOMEM,
            )

    def require_session(self) -> None:
        limit = self._info.max_sessions
        if sum(len(deployment.sessions) for deployment in self._by_id.values()) >= limit:
            raise StateError(
                f"cannot open a session: max_sessions is {limit}, and all are open", errno=ENOMEM
            )

    def xstats(self) -> dict[str, int]:
        events = self._events | Counter(stopped=self._driver.scheduler.ledger.model_stops)
        names = ("loaded", "unloaded", "started", "stopped")
        counts = {f"nb_models_{name}": events[name] for name in names}
        return counts | {"on_chip_bytes_used": self._on_chip_used()}

    def _on_chip_used(self) -> int:
        loaded = self._by_id.values()
        return sum(each.info.wb_size for each in loaded if each.scheduled.state in _RESIDENT)
