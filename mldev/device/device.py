"""The device: its configuration, its lifecycle and its control calls."""

import math
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from types import TracebackType
from typing import Any, Self, TypedDict, Unpack

import attrs

from mldev import timing as timing_models
from mldev.arguments import nanoseconds, whole_number
from mldev.core.injector import Injection, Injector
from mldev.core.lifecycle import RUNNING, DeviceState
from mldev.core.op import Op
from mldev.core.scheduler import Scheduler
from mldev.core.stats import Counters, Stats, total
from mldev.timeline import Timeline
from mldev.core.work import Engine
from mldev.device import blas, xstats
from mldev.device.catalog import Catalog, LoadSettings
from mldev.device.info import DeviceInfo, Limits, device_info
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair
from mldev.device.driver import Runtime
from mldev.device.selftest import run_selftest
from mldev.engines.threads import off_loop
from mldev.errors import ErrorCode, StateError, ValidationError
from mldev.faults import Fault, FiredFault
from mldev.graph import Graph
from mldev.graph.function import is_async
from mldev.loaders import ModelSource, load_graph
from mldev.timing import Timing

DEFAULT_QUEUE_SIZE = 1024


class LoadOptions(TypedDict, total=False):
    """The keywords of `Device.load`."""

    name: str | None
    version: str | None
    min_batches: int | None
    max_batches: int | None
    merge: bool | None
    max_wait: float
    layout: str
    backend: str | None
    backend_options: Mapping[str, Any] | None
    timing: Timing | None


class Device:
    """A software accelerator. `async with` starts it, and leaving closes it for good.

    `queue_size` (1024, or `limits.max_desc` if lower) bounds each queue pair and each model's
    `infer` queue. `op_timeout` is in seconds from acceptance. `seed` drives jitter and faults.
    `timeline` is True, or the most events to keep, to record what the device does.
    """

    def __init__(
        self,
        *,
        queue_pairs: int = 1,
        queue_size: int | None = None,
        engines: int = 1,
        timing: Timing | None = None,
        faults: Iterable[Fault] = (),
        op_timeout: float | None = None,
        seed: int = 0,
        limits: Limits | Mapping[str, int] | None = None,
        device_id: int = 0,
        timeline: bool | int | Timeline = False,
    ) -> None:
        self.info: DeviceInfo = device_info(limits)
        self.device_id = whole_number("device_id", device_id, 0)
        self.seed = whole_number("seed", seed, -math.inf)
        if timing is not None:
            timing_models.check(timing)
        timeout = None if op_timeout is None else nanoseconds("op_timeout", op_timeout)
        if timeout == 0:
            raise ValidationError("op_timeout: expected seconds above 0, or None for no timeout")
        self._timing = timing
        self._injector = Injector(self.seed, faults if isinstance(faults, Iterable) else [faults])
        scheduler = Scheduler(
            1, op_timeout=timeout, injector=self._injector, timeline=_as_timeline(timeline)
        )
        self._runtime = Runtime(scheduler, f"device {self.device_id}")
        self._catalog = Catalog(self._runtime, self.info, self.device_id, self.seed)
        self.queue_pairs: tuple[QueuePair, ...] = ()
        self._queue_size = min(DEFAULT_QUEUE_SIZE, self.info.max_desc)
        self._configure(queue_pairs, queue_size, engines)

    @property
    def state(self) -> DeviceState:
        return self._runtime.state

    @property
    def engines(self) -> int:
        return len(self._runtime.scheduler.engines)

    @property
    def timeline(self) -> Timeline:
        """What the device has recorded."""
        if (timeline := self._runtime.scheduler.timeline) is None:
            raise StateError("nothing was recorded: make the device with timeline=True")
        return timeline

    @property
    def models(self) -> tuple[Model, ...]:
        """The loaded models, by id."""
        return tuple(model for _, model in sorted(self._catalog.models.items()))

    def configure(
        self,
        *,
        queue_pairs: int | None = None,
        queue_size: int | None = None,
        engines: int | None = None,
    ) -> None:
        """Set up all queue pairs afresh on a stopped device. Models and omitted settings stay."""
        self._runtime.require("configure")
        _require_empty("configure", self.queue_pairs)
        self._configure(
            len(self.queue_pairs) if queue_pairs is None else queue_pairs,
            queue_size,
            self.engines if engines is None else engines,
        )

    def _configure(self, queue_pairs: int, queue_size: int | None, engines: int) -> None:
        info, scheduler = self.info, self._runtime.scheduler
        queue_pairs = whole_number("queue_pairs", queue_pairs, 1, info.max_queue_pairs)
        engines = whole_number("engines", engines, 1, info.max_engines)
        if queue_size is not None:
            self._queue_size = whole_number("queue_size", queue_size, 1, info.max_desc)
        size, kept = self._queue_size, self.queue_pairs[:queue_pairs]
        for qp in self.queue_pairs:
            qp._set_up(size if qp.index < queue_pairs else 0, 1, None)
        self.queue_pairs = kept + tuple(
            QueuePair(self._runtime, index, size) for index in range(len(kept), queue_pairs)
        )
        for model in self.models:
            model._calls.queue.size = size
        self._catalog.call_counters.reset()
        del scheduler.engines[engines:]
        scheduler.engines += map(Engine, range(len(scheduler.engines), engines))

    def setup_queue_pair(
        self,
        index: int,
        *,
        size: int,
        weight: int = 1,
        on_flush: Callable[[Op], object] | None = None,
    ) -> QueuePair:
        """Set up one queue pair of a stopped device afresh. `on_flush(op)` hears of flushed ops."""
        qp = self.queue_pairs[whole_number("index", index, 0, len(self.queue_pairs) - 1)]
        self._runtime.require("setup_queue_pair")
        _require_empty("setup_queue_pair", [qp])
        if on_flush is not None and (not callable(on_flush) or is_async(on_flush)):
            raise ValidationError(f"on_flush: expected a plain function of an op, got {on_flush!r}")
        size = whole_number("size", size, 1, self.info.max_desc)
        qp._set_up(size, whole_number("weight", weight), on_flush)
        return qp

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        runtime = self._runtime
        runtime.check_loop()
        try:
            if runtime.state in RUNNING:
                await self.stop(drain=error is None)
        finally:
            if runtime.state in RUNNING:  # Another task has started it again.
                runtime.halt(DeviceState.STOPPED, ErrorCode.FLUSHED, "the device was closed")
            await self.close()
        if error is None and runtime.crash_cause is not None:
            raise runtime.crash_cause

    async def start(self) -> None:
        """Start a stopped device's workers."""
        self._runtime.require("start")
        self._runtime.check_faults("device_start")
        self._runtime.start_workers()

    async def stop(self, drain: bool = True) -> None:
        """Take no more ops and finish the accepted ones, which can still be dequeued.

        With `drain=False`, or if cancelled, unfinished ops end `FLUSHED` and running calls are
        abandoned.
        """
        runtime = self._runtime
        state = runtime.require("stop")
        if state is DeviceState.FAULTED:
            return
        crew, hosts = runtime.crew, set(runtime.hosts)

        def is_stopping() -> bool:
            return runtime.state is DeviceState.STOPPING and runtime.crew is crew

        try:
            runtime.enter(state)
            crew.wake()  # Ops that waited for company may run now.
            while drain and is_stopping():
                runtime.flush_stuck()
                if not runtime.scheduler.unfinished:
                    break
                await runtime.watchers.wait(runtime.clock)
        finally:
            if is_stopping():
                runtime.halt(DeviceState.STOPPED, ErrorCode.FLUSHED, "the device was stopped")
            await runtime.join(hosts)

    async def reset(self) -> None:
        """Flush all ops, free hung engines and recover from a crash. All else stays."""
        runtime = self._runtime
        state, hosts = runtime.require("reset"), set(runtime.hosts)
        runtime.crash_cause = None
        runtime.halt(state, ErrorCode.FLUSHED, "the device was reset", reset=True)
        await runtime.join(hosts)

    async def close(self) -> None:
        """Unload the models of a stopped device, for good. Leaving `async with` does this."""
        runtime = self._runtime
        state = runtime.require("close")
        for model in self.models:
            self._catalog.remove(model)
        runtime.enter(state)
        await runtime.join(runtime.tasks)

    async def load(self, source: ModelSource, **options: Unpack[LoadOptions]) -> Model:
        """Load a `.tflite`, `.circle` or `.onnx` file (a path or its bytes) or a `Graph`.

        Returns a stopped model. Raises `ModelError` or `ValidationError`, and then changes nothing.
        The options are `name`, `version`, `min_batches`, `max_batches`, `merge`, `max_wait`
        (seconds), `layout`, `backend`, `backend_options` and `timing`.
        """
        runtime = self._runtime
        runtime.require("load")
        rest: dict[str, Any] = dict(options)
        backend, backend_options = rest.pop("backend", None), rest.pop("backend_options", None)
        if unknown := rest.keys() - LoadOptions.__optional_keys__:
            raise TypeError(f"load() got unexpected keyword arguments: {sorted(unknown)}")
        settings = LoadSettings(**rest)
        if settings.timing is None:
            settings = attrs.evolve(settings, timing=self._timing)
        self._catalog.require_slot()

        def read() -> Graph:
            graph = load_graph(source, backend, backend_options)
            if graph.uses_blas:
                blas.find_libraries()
            return graph

        graph = await off_loop(runtime.clock, read)
        runtime.require("load")
        return self._catalog.add(graph, settings, self._queue_size)

    async def deploy(self, source: ModelSource, **options: Unpack[LoadOptions]) -> Model:
        """`load` a model and start it. If it cannot start, it is unloaded again."""
        model = await self.load(source, **options)
        try:
            await model.start()
        except StateError:
            self._catalog.remove(model)
            raise
        return model

    async def poll(self) -> None:
        """For polling loops: let the device make progress, on either clock."""
        await self._runtime.poller.poll()

    def inject(self, rule: Fault) -> Injection:
        """Arm a fault rule, until the result's `remove()` or the end of its `with` block."""
        self._runtime.require("inject")
        return self._injector.add(rule)

    def remove_fault(self, rule: Fault) -> None:
        """Disarm a rule that was injected or given in `faults`."""
        self._runtime.require("inject")
        self._injector.remove(rule)

    @property
    def fired_faults(self) -> list[FiredFault]:
        """The latest 100,000 firings, oldest first."""
        return list(self._injector.fired)

    def stats(self) -> Stats:
        """The counters of all queue pairs and of `infer`."""
        arriving = Counters(enqueued=len(self._runtime.arrivals))
        queue_pairs = (qp._queue.counters for qp in self.queue_pairs)
        return total([self._catalog.call_counters, arriving, *queue_pairs])

    def reset_stats(self) -> None:
        self._runtime.check_loop()
        self._catalog.call_counters.reset()
        for qp in self.queue_pairs:
            qp._queue.counters.reset()

    def xstats(self, model: Model | int | None = None) -> dict[str, int]:
        """The device's extended statistics, or those of a model or model id."""
        if model is None:
            return xstats.device_xstats(self._catalog)
        return xstats.model_xstats(self._loaded(model))

    def xstat(self, name: str) -> int:
        """One extended statistic. Of models with one name, the lowest id answers."""
        for values in chain([self.xstats()], map(xstats.model_xstats, self.models)):
            if name in values:
                return values[name]
        raise ValidationError(f"no extended statistic is named {name!r}")

    def reset_xstats(
        self, model: Model | int | None = None, names: Iterable[str] | None = None
    ) -> None:
        """Zero the statistics of one model or of all. As in DPDK, the device's own stay."""
        self._runtime.check_loop()
        models = self.models if model is None else [self._loaded(model)]
        xstats.reset_xstats(self._catalog, models, names)

    def _loaded(self, model: Model | int) -> Model:
        for loaded in self.models:
            if model in (loaded, loaded.info.model_id):
                return loaded
        raise ValidationError(f"model {model!r} is not loaded on {self._runtime.name}")

    def dump(self) -> str:
        """The state of the engines, queue pairs, models and fault rules, as text."""
        return xstats.describe(self._runtime, self._catalog, self.queue_pairs)

    async def selftest(self) -> int:
        """Run known work on the engines, under the armed faults, and return the ops checked.

        Raises `MLDevError` for a failed op or a wrong result, with ETIME after 5 s. A stopped
        device is started for the test, and stopped again.
        """
        self._runtime.require("selftest")
        if self.state is not DeviceState.STOPPED:
            return await run_selftest(self._catalog)
        await self.start()
        try:
            return await run_selftest(self._catalog)
        finally:
            if self._runtime.state is DeviceState.STARTED:
                await self.stop(drain=False)

    def __repr__(self) -> str:
        return f"<Device {self.device_id}: {self.state.value}>"


def _as_timeline(timeline: bool | int | Timeline) -> Timeline | None:
    if isinstance(timeline, bool):
        return Timeline() if timeline else None
    return (
        timeline if isinstance(timeline, Timeline) else Timeline(whole_number("timeline", timeline))
    )


def _require_empty(call: str, queue_pairs: Iterable[QueuePair]) -> None:
    for qp in queue_pairs:
        if qp.in_flight:
            raise StateError(
                f"cannot {call}: queue pair {qp.index} holds {qp.in_flight} ops; dequeue them first"
            )
