"""A device's loaded models: their ids, their batch rules and the on-chip bytes that they take."""

from collections import Counter
from collections.abc import Mapping
from errno import ENOMEM
from itertools import count
from typing import Any

import attrs

from mldev import timing as timing_models
from mldev.arguments import nanoseconds, whole_number
from mldev.core.lifecycle import ModelState
from mldev.core.queues import Queue
from mldev.core.stats import Counters
from mldev.core.work import ModelSlot
from mldev.device.info import DeviceInfo, IOLayout, ModelInfo, io_info
from mldev.device.model import Model
from mldev.device.driver import Runtime
from mldev.errors import ModelError, StateError, ValidationError
from mldev.graph import Graph
from mldev.timing import Timing

DEFAULT_MAX_BATCHES = 32
MAX_BATCHES = 65_535  # nb_batches is a uint16 in rte_ml_op.


@attrs.frozen(kw_only=True)
class LoadSettings:
    """The arguments of `Device.load` that do not go to the loader. They are checked first."""

    name: str | None = None
    version: str | None = None
    min_batches: int | None = None
    max_batches: int | None = None
    merge: bool | None = None
    max_wait: float = 0.0
    layout: str = "split"
    timing: Timing | None = None

    def __attrs_post_init__(self) -> None:
        for field, kind in (("name", str), ("version", str), ("merge", bool)):
            if not isinstance(value := getattr(self, field), kind | None):
                raise ValidationError(f"{field}: expected a {kind.__name__}, got {value!r}")
        for field in ("min_batches", "max_batches"):
            if getattr(self, field) is not None:
                whole_number(field, getattr(self, field), 1, MAX_BATCHES)
        nanoseconds("max_wait", self.max_wait)
        if self.layout not in tuple(IOLayout):
            raise ValidationError(f"layout: expected 'split' or 'packed', got {self.layout!r}")
        if self.timing is not None:
            timing_models.check(self.timing)

    def batch_range(self, step: int) -> tuple[int, int]:
        lowest = int(self.min_batches or step)
        highest = int(self.max_batches or max(DEFAULT_MAX_BATCHES // step * step, lowest))
        for field, value in (("min_batches", lowest), ("max_batches", highest)):
            if value % step:
                raise ValidationError(
                    f"{field}: expected a multiple of the batch step, {step}, got {value}"
                )
        if lowest > highest:
            raise ValidationError(f"min_batches, {lowest}, is above max_batches, {highest}")
        return lowest, highest

    def slot(self, graph: Graph, seed: int) -> ModelSlot:
        """What the scheduler needs of `graph`, with the defaults filled in."""
        name, step = self.name or graph.name, graph.batch_step
        lowest, highest = self.batch_range(step)
        batches: Mapping[str, Any] = {"name": name, "min_batches": lowest, "max_batches": highest}
        slot = ModelSlot(
            **batches,
            merge=graph.independent_rows if self.merge is None else self.merge,
            max_wait=nanoseconds("max_wait", self.max_wait),
        )
        if self.timing is not None:
            slot.timing = timing_models.bind(
                self.timing, **batches, batch_step=step, costs=graph.costs, seed=seed
            )
        return slot


class Catalog:
    def __init__(self, runtime: Runtime, info: DeviceInfo, device_id: int, seed: int) -> None:
        self.models: dict[int, Model] = {}
        self.events: Counter[str] = Counter()
        self.call_counters = Counters()  # Of all `infer` queues, so that they outlive a model.
        self._runtime = runtime
        self._info = info
        self._device_id = device_id
        self._seed = seed

    def require_slot(self) -> None:
        if len(self.models) >= self._info.max_models:
            raise StateError(
                f"cannot load: all {self._info.max_models} model slots are taken", errno=ENOMEM
            )

    def add(self, graph: Graph, settings: LoadSettings, queue_size: int) -> Model:
        self.require_slot()
        most = max(len(graph.input_infos), len(graph.output_infos))
        if most > self._info.max_io:
            raise ModelError(
                f"{graph.name!r} has {most} inputs or outputs, and max_io is {self._info.max_io}"
            )
        model_id = next(free for free in count() if free not in self.models)
        model = self.build(graph, settings, model_id, queue_size, self.call_counters)
        self._runtime.check_faults("load", model.name)
        self.models[model_id] = model
        self._runtime.on_stop[model._calls.on_stop] = None
        self.events["loaded"] += 1
        return model

    def build(
        self,
        graph: Graph,
        settings: LoadSettings,
        model_id: int,
        queue_size: int,
        counters: Counters,
    ) -> Model:
        slot = settings.slot(graph, self._seed)
        slot.state = ModelState.LOADED
        name, lowest, step = slot.name, slot.min_batches, graph.batch_step
        info = ModelInfo(
            name=name,
            min_batches=lowest,
            max_batches=slot.max_batches,
            version=settings.version or graph.version,
            model_id=model_id,
            device_id=self._device_id,
            io_layout=IOLayout(settings.layout),
            batch_step=step,
            nb_inputs=len(graph.input_infos),
            input_info=tuple(io_info(each, lowest // step) for each in graph.input_infos),
            nb_outputs=len(graph.output_infos),
            output_info=tuple(io_info(each, lowest // step) for each in graph.output_infos),
            wb_size=graph.wb_size,
        )
        queue = Queue(f"infer {model_id}: {name}", queue_size, counters=counters)
        return Model(self._runtime, self, graph, slot, info, queue)

    def remove(self, model: Model) -> None:
        del self.models[model.info.model_id]
        del self._runtime.on_stop[model._calls.on_stop]
        model._slot.state = ModelState.UNLOADED
        del model._executor  # Ops keep their model, and must not keep its weights.
        self.events["unloaded"] += 1

    @property
    def on_chip_used(self) -> int:
        resident = (ModelState.STARTED, ModelState.STOPPING)
        return sum(model.info.wb_size for model in self.models.values() if model.state in resident)

    def require_memory(self, model: Model) -> None:
        free = self._info.on_chip_bytes - self.on_chip_used
        if model.info.wb_size > free:
            raise StateError(
                f"cannot start: model {model.name!r} needs {model.info.wb_size} on-chip bytes, "
                f"and {free} of {self._info.on_chip_bytes} are free",
                errno=ENOMEM,
            )
