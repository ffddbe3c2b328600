"""The device: its configuration, its lifecycle and its control calls."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextvars import Context
from itertools import chain
from types import TracebackType
from typing import Self, Unpack

from mldev.arguments import nanoseconds, whole_number
from mldev.core.injector import Injection
from mldev.core.lifecycle import RUNNING, DeviceState
from mldev.core.limits import as_priority
from mldev.core.op import Op
from mldev.core.queues import Queue
from mldev.core.scheduler import Scheduler
from mldev.core.stats import Meter
from mldev.device import xstats
from mldev.device.catalog import Catalog
from mldev.device.deployment import Deployment, placement
from mldev.device.driver import Driver
from mldev.device.dump import describe
from mldev.device.info import DeviceInfo, Limits, device_info
from mldev.device.lending import endless_wait, lending, own_run
from mldev.device.logs import log_failed_op, log_unmet_rule
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair
from mldev.device.selftest import run_selftest
from mldev.device.settings import LoadOptions, LoadSettings, require_engines
from mldev.device.statistics import Stats, total
from mldev.device.waiters import join
from mldev.device.workers import work
from mldev.errors import StateError, ValidationError
from mldev.faults import Fault, FiredFault
from mldev.graph.function import is_async
from mldev.loaders import ModelSource
from mldev.timeline import Timeline
from mldev.timing import Timing
from mldev.timing import base as timing_models

DEFAULT_QUEUE_SIZE = 1024


class Device:
    """A software accelerator. `async with` starts it, and leaving closes it for good.

    `queue_size` (1024, or `limits.max_desc` if lower) bounds each queue pair and each model's
    `infer` queue. `op_timeout` is in seconds from acceptance. `seed` drives jitter and faults.
    `timeline` is True, or the most events to keep, to record what the device does.

    `engines` is the most runs at a time. `timing` and `faults` come from `mldev.timing` and
    `mldev.faults`. `limits` are those of a card to imitate. `_meter` is the harness's own.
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
        _meter: Meter | None = None,
    ) -> None:
        self.info: DeviceInfo = device_info(limits)
        self.device_id = whole_number("device_id", device_id, 0)
        self.seed = whole_number("seed", seed, -math.inf)
        if timing is not None:
            timing_models.check(timing)
        timeout = None if op_timeout is None else nanoseconds("op_timeout", op_timeout)
        if timeout == 0:
            raise ValidationError("op_timeout: expected seconds above 0, or None for no timeout")
        self._timing, self._timeline = timing, _as_timeline(timeline)
        self._scheduler = Scheduler(
            1,
            op_timeout=timeout,
            seed=self.seed,
            faults=faults if isinstance(faults, Iterable) else [faults],
            log=self._timeline,
            meter=_meter,
            on_failure=log_failed_op,
        )
        self._driver = Driver(self._scheduler, f"device {self.device_id}", work)
        self._catalog = Catalog(self._driver, self.info, self.device_id, self.seed)
        self._queues: list[Queue] = []
        self.queue_pairs: tuple[QueuePair, ...] = ()
        self._queue_size = min(DEFAULT_QUEUE_SIZE, self.info.max_desc)
        self._configure(queue_pairs, queue_size, engines)

    @property
    def state(self) -> DeviceState:
        """Where it is in its life."""
        return self._scheduler.state

    @property
    def engines(self) -> int:
        """How many runs it computes at a time."""
        return len(self._scheduler.engines.all)

    @property
    def timeline(self) -> Timeline:
        """What the device has recorded."""
        if self._timeline is None:
            raise StateError("nothing was recorded: make the device with timeline=True")
        return self._timeline

    @property
    def models(self) -> tuple[Model, ...]:
        """The loaded models, by id."""
        return tuple(each.model for each in self._catalog.deployments if each.model is not None)

    def configure(
        self,
        *,
        queue_pairs: int | None = None,
        queue_size: int | None = None,
        engines: int | None = None,
    ) -> None:
        """Set up all queue pairs afresh on a stopped device. Models and omitted settings stay."""
        self._driver.require("configure")
        _require_empty("configure", self.queue_pairs)
        self._configure(
            len(self.queue_pairs) if queue_pairs is None else queue_pairs,
            queue_size,
            self.engines if engines is None else engines,
        )

    def _configure(self, queue_pairs: int, queue_size: int | None, engines: int) -> None:
        info, size = self.info, self._queue_size if queue_size is None else queue_size
        queue_pairs = whole_number("queue_pairs", queue_pairs, 1, info.max_queue_pairs)
        engines = whole_number("engines", engines, 1, info.max_engines)
        size = whole_number("queue_size", size, 1, info.max_desc)
        for deployment in self._catalog.deployments:
            require_engines(deployment.info.name, deployment.scheduled.pin, engines)
        self._queue_size = size
        for qp in self.queue_pairs[queue_pairs:]:
            qp._retire()
        del self._queues[queue_pairs:]
        self.queue_pairs = self.queue_pairs[:queue_pairs]
        for index in range(len(self._queues), queue_pairs):
            self._queues.append(Queue(f"queue pair {index}", size))
            self.queue_pairs += (QueuePair(self._driver, self._queues[-1], index),)
        for queue in self._queues:
            queue.set_up(size)
        for deployment in self._catalog.deployments:
            deployment.calls.resize(size)
        self._driver.on_flush.clear()
        self._scheduler.engines.resize(engines)
        for deployment in self._catalog.deployments:
            deployment.fit_device()
        self._zero_stats()

    def setup_queue_pair(
        self,
        index: int,
        *,
        size: int,
        weight: int = 1,
        priority: int = 0,
        on_flush: Callable[[Op], object] | None = None,
    ) -> QueuePair:
        """Set up one queue pair of a stopped device afresh.

        Engines serve the highest `priority`, from -100 to 100, first. Within a priority it gets
        `weight` runs on its turn. `on_flush(op)` hears of each op that a stop or a reset flushes.
        """
        qp = self.queue_pairs[whole_number("index", index, 0, len(self.queue_pairs) - 1)]
        self._driver.require("setup_queue_pair")
        _require_empty("setup_queue_pair", [qp])
        if on_flush is not None and (not callable(on_flush) or is_async(on_flush)):
            raise ValidationError(f"on_flush: expected a plain function of an op, got {on_flush!r}")
        size = whole_number("size", size, 1, self.info.max_desc)
        priority = as_priority(priority)
        queue = self._queues[qp.index]
        queue.set_up(size, whole_number("weight", weight), priority)
        queue.counters.reset()
        self._driver.on_flush[queue] = on_flush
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
        self._driver.enter()
        try:
            if self.state in RUNNING:
                await self.stop(drain=error is None)
        finally:
            if self.state in RUNNING:  # Another task has started it again.
                self._driver.halt(DeviceState.STOPPED, "the device was closed")
            await self.close()
        if error is None and self._scheduler.crash_cause is not None:
            raise self._scheduler.crash_cause

    async def start(self) -> None:
        """Start a stopped device's workers."""
        state = self._driver.require("start")
        self._driver.check_faults("device_start")
        self._driver.move_to(state)

    async def stop(self, drain: bool = True) -> None:
        """Take no more ops and finish the accepted ones, which can still be dequeued.

        With `drain=False`, or if cancelled, unfinished ops end `FLUSHED` and running calls are
        abandoned.
        """
        driver, ledger = self._driver, self._scheduler.ledger
        state, crew = driver.require("stop"), driver.crew
        if crew is None:  # It is faulted.
            return
        if drain and (run := own_run(driver)) and run.size:
            raise endless_wait(run, "its device's stop, which waits for it: start that as a task")

        def is_stopping() -> bool:
            return self.state is DeviceState.STOPPING and driver.crew is crew

        def is_drained() -> bool:
            return not (is_stopping() and ledger.count_unfinished())

        async def finish() -> None:
            heir = None
            try:
                if drain:
                    async with lending(driver, ledger.unfinished, is_stop=True):
                        await driver.drain(None, is_drained)
            except StateError:  # A model's own function may wait no longer, but its ops go on.
                heir = driver.spawn(finish(), "mldev stop", Context())
                raise
            finally:
                if heir is None:
                    if is_stopping():
                        driver.halt(DeviceState.STOPPED, "the device was stopped")
                    await join(crew.workers)

        driver.move_to(state)
        await finish()

    async def reset(self) -> None:
        """Flush all ops, free hung engines and recover from a crash. All else stays."""
        state, crew = self._driver.require("reset"), self._driver.crew
        self._driver.halt(state, "the device was reset", reset=True)
        await join(crew.workers if crew else ())

    async def close(self) -> None:
        """Unload the models of a stopped device, for good. Leaving `async with` does this."""
        state = self._driver.require("close")
        if self.state is not state:
            loaded = {each.info.name for each in self._catalog.deployments}
            for name in sorted(self._scheduler.injector.unmet_names() - loaded):
                log_unmet_rule(name)
        for deployment in self._catalog.deployments:
            self._catalog.remove(deployment)
        self._driver.move_to(state)
        await join(self._driver.tasks)

    async def load(self, source: ModelSource, **options: Unpack[LoadOptions]) -> Model:
        """Load a `.tflite`, `.circle` or `.onnx` file (a path or its bytes) or a `Graph`.

        Returns a stopped model. Raises `ModelError` or `ValidationError`, and then changes nothing.

        - `name`, `version`: labels, by default from the file.
        - `backend`, `backend_options`: the runtime, by default chosen by the file's format.
        - `signature`: the TFLite signature to run, in place of the main subgraph.
        - `batched`: False for a model with no batch axis.
        - `state`: "reset" to start each sample afresh, or the output that feeds each state input.
        - `min_batches`, `max_batches`: the samples in an op. The second also bounds a run.
        - `layout`: "packed" gives an op one byte buffer in and one out.
        - `merge`: whether ops share runs. By default they do where rows are independent.
        - `max_wait`: the seconds that an op may wait for company, 0 by default.
        - `buckets`, `max_total_length`: how ops of unequal `length` merge.
        - `pin`: the engines that may run it.
        - `executor`: "process", or a `concurrent.futures.Executor`, to compute its runs there.
        - `timing`, `transfer_in`, `transfer_out`: timing models for its runs and for the links.
        """
        self._driver.require("load")
        if options.get("timing") is None:
            options["timing"] = self._timing
        settings, catalog = LoadSettings().changed(options, "load"), self._catalog
        catalog.require_slot()
        opening = placement(self._driver, settings).opened(settings.maker(source))
        async with opening as (graph, engine):
            self._driver.require("load")
            return Model(catalog, catalog.add(graph, engine, settings, self._queue_size))

    async def deploy(self, source: ModelSource, **options: Unpack[LoadOptions]) -> Model:
        """`load` a model with these options, and start it. One that cannot start is unloaded."""
        model = await self.load(source, **options)
        try:
            await model.start()
        except StateError:
            await join(self._catalog.remove(self._loaded(model)))
            raise
        return model

    async def poll(self) -> None:
        """For polling loops: let the device make progress, on either clock."""
        self._driver.enter()
        async with lending(self._driver):
            await self._driver.poller.poll()

    def inject(self, rule: Fault) -> Injection:
        """Arm a fault rule, until the result's `remove()` or the end of its `with` block."""
        self._driver.require("inject")
        target = getattr(rule, "model", None)
        named = [each.scheduled for each in self._catalog.deployments if each.model is target]
        return self._scheduler.injector.add(rule, *named)

    def remove_fault(self, rule: Fault) -> None:
        """Disarm a rule that was injected or given in `faults`."""
        self._driver.require("inject")
        self._scheduler.injector.remove(rule)

    @property
    def fired_faults(self) -> list[FiredFault]:
        """The latest 100,000 firings, oldest first."""
        return list(self._scheduler.injector.fired)

    def stats(self) -> Stats:
        """The counters of all queue pairs and of `infer`."""
        return total([self._catalog.call_counters, *(queue.counters for queue in self._queues)])

    def reset_stats(self) -> None:
        """Zero the counters of `stats()`."""
        self._driver.enter()
        self._zero_stats()

    def _zero_stats(self) -> None:
        self._catalog.call_counters.reset()
        for queue in self._queues:
            queue.counters.reset()

    def xstats(self, model: Model | int | None = None) -> dict[str, int]:
        """The device's extended statistics, or those of a model or model id."""
        if model is None:
            return self._catalog.xstats()
        return xstats.model_xstats(self._loaded(model))

    def xstat(self, name: str) -> int:
        """One extended statistic. Of models with one name, the lowest id answers."""
        for values in chain([self.xstats()], map(xstats.model_xstats, self._catalog.deployments)):
            if name in values:
                return values[name]
        raise ValidationError(f"no extended statistic is named {name!r}")

    def reset_xstats(
        self, model: Model | int | None = None, names: Iterable[str] | None = None
    ) -> None:
        """Zero the statistics of one model or of all. As in DPDK, the device's own stay."""
        self._driver.enter()
        models = self._catalog.deployments if model is None else [self._loaded(model)]
        xstats.reset_xstats(self._catalog, models, names)

    def _loaded(self, model: Model | int) -> Deployment:
        for loaded in self._catalog.deployments:
            if model in (loaded.model, loaded.info.model_id):
                return loaded
        raise ValidationError(f"model {model!r} is not loaded on {self._driver.name}")

    def dump(self) -> str:
        """The state of the engines, links, queue pairs, models and fault rules, as text."""
        return describe(self._driver, self._catalog, self.queue_pairs)

    async def selftest(self) -> int:
        """Run known work on the engines, under the armed faults, and return the ops checked.

        Raises `MLDevError` for a failed op or a wrong result, and with ETIME for a stuck call or
        after 5 s. A stopped device is started for the test, and stopped again.
        """
        self._driver.require("selftest")
        if self.state is not DeviceState.STOPPED:
            return await run_selftest(self._driver, self._catalog)
        await self.start()
        try:
            return await run_selftest(self._driver, self._catalog)
        finally:
            if self._driver.accepts_ops():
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
