"""The real clock's driver: an ordinary client of a `Device`, which checks what comes back."""

import asyncio
import contextlib
import itertools
import selectors
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
import attrs
import numpy as np

from mldev.clock.nanoseconds import Clock
from mldev.core.op import Op
from mldev.core.queues import Queue
from mldev.timeline import Timeline
from mldev.core.work import NEVER, Run, Span
from mldev.device.device import Device
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair
from mldev.device.waiters import Waiters
from mldev.errors import ErrorCode, OpError, StateError
from mldev.faults import InjectedCrash
from mldev.harness.runners.cases import Case, agrees, make_cases
from mldev.harness.runners.models import Loaded
from mldev.harness.runners.client import Client, Request, Traffic
from mldev.harness.scenario.fields import NS
from mldev.harness.scenario.reader import placed

# How long a late generator sends before it lets the device work.
_MAX_HOLD_NS = 1_000_000
# How long after the duration it still sends, so that no rate can make a run go on and on.
_GRACE_NS = 2 * NS


def run_in_real_time(loaded: Loaded, traffic: Traffic, timeline: Timeline | None) -> None:
    if asyncio._get_running_loop() is not None:
        raise StateError("a real-clock run needs an event loop of its own; use asyncio.to_thread")

    def new_loop() -> asyncio.AbstractEventLoop:
        # select() sleeps to the microsecond. epoll rounds up to milliseconds, and sends ops late.
        return asyncio.SelectorEventLoop(selectors.SelectSelector())

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(LiveDriver(loaded, traffic, timeline).run())


class _RunTap(Timeline):
    """Hears of a device's runs, and passes events on to a timeline if one is wanted."""

    def __init__(self, traffic: Traffic, timeline: Timeline | None) -> None:
        self._traffic, self._timeline = traffic, timeline

    def record_run(self, run: Run, now: int) -> None:
        self._traffic.ran(run, now)
        super().record_run(run, now)

    def record_ops(self, queue: Queue, ops: Sequence[Op], now: int) -> None:
        if self._timeline is not None:
            self._timeline.record_ops(queue, ops, now)

    def _add(self, event: Any) -> None:
        if self._timeline is not None:
            self._timeline._add(event)


class _CheckedRequest(Request):
    __slots__ = ("case",)
    case: Case


class LiveDriver:
    def __init__(self, loaded: Loaded, traffic: Traffic, timeline: Timeline | None) -> None:
        scenario, spec = traffic.scenario, traffic.scenario.device
        self._loaded, self._traffic = loaded, traffic
        self._device = Device(
            queue_pairs=spec.queue_pairs,
            queue_size=spec.queue_size,
            engines=spec.engines,
            faults=scenario.faults,
            op_timeout=spec.op_timeout,
            seed=traffic.seed,
            timeline=_RunTap(traffic, timeline),
        )
        self._routes: list[tuple[QueuePair, Model, Iterator[Case], int]] = []
        self._generator = Waiters()

    async def run(self) -> None:
        device, traffic = self._device, self._traffic
        self._clock = Clock(asyncio.get_running_loop())
        for index, weight in enumerate(traffic.scenario.device.weights):
            device.setup_queue_pair(index, size=traffic.scenario.device.queue_size, weight=weight)
        with contextlib.suppress(InjectedCrash):  # The ops that it failed are in the accounts.
            async with device:
                await self._deploy()
                traffic.origin = self._clock.now()
                try:
                    async with anyio.create_task_group() as group:
                        for queue_pair in device.queue_pairs:
                            group.start_soon(self._collect, queue_pair)
                        await self._generate()
                        group.cancel_scope.cancel()
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
                runtime = device._runtime
                traffic.recorder.crashed = runtime.crash_cause is not None
                traffic.recorder.hung = {e.index for e in runtime.scheduler.engines if e.hung}

    async def _deploy(self) -> None:
        models, cases = {}, {}
        for name, model in self._loaded.models.items():
            options = attrs.asdict(model.settings, recurse=False)
            models[name] = await self._device.deploy(model.graph, **options)
        for stream, batches in zip(
            self._traffic.scenario.streams, self._loaded.batches, strict=True
        ):
            if (key := (stream.model, batches)) not in cases:
                with placed(f"models[{list(models).index(stream.model)}]"):
                    made = await make_cases(self._loaded.models[stream.model], batches)
                cases[key] = itertools.cycle(made)
            queue_pair = self._device.queue_pairs[stream.queue_pair]
            self._routes.append((queue_pair, models[stream.model], cases[key], stream.burst))

    def _now(self) -> int:
        return self._clock.now() - self._traffic.origin

    async def _generate(self) -> None:
        """Send each op when it is due, until the duration is over and every op is back."""
        traffic, clients, recorder = self._traffic, self._traffic.clients, self._traffic.recorder
        arrivals, lags = traffic.arrivals(), []
        arrival, stream = next(arrivals, (NEVER, 0))
        while True:
            now = awake_since = self._now()
            for client in clients.due(now, self._room):
                self._send(client.stream, client.scheduled, client)
            while arrival <= now and now - awake_since < _MAX_HOLD_NS:
                if now < recorder.end + _GRACE_NS:
                    self._send(stream, arrival, None)
                else:
                    traffic.refused(stream, arrival, "NOT_SENT")
                if arrival >= recorder.warmup:
                    lags.append(now - arrival)
                arrival, stream = next(arrivals, (NEVER, 0))
                now = self._now()
            due = min(arrival, clients.returns[0][0], recorder.end if now < recorder.end else NEVER)
            is_over = due == NEVER and not any(qp.in_flight for qp in self._device.queue_pairs)
            if is_over or len(lags) > 1000:
                recorder.lag.add(np.array(lags))
                lags.clear()
            if is_over:
                return
            await self._sleep_until(due)

    async def _sleep_until(self, due: int) -> None:
        """Also ends when ops are collected that somebody waits for."""
        until = None if due == NEVER else due + self._traffic.origin
        await self._generator.wait(self._clock, until=until)

    def _room(self, index: int) -> int:
        queue_pair = self._device.queue_pairs[index]
        return queue_pair.size - queue_pair.in_flight

    def _send(self, stream: int, scheduled: int, client: Client | None) -> None:
        queue_pair, model, cases, burst = self._routes[stream]
        ops = []
        for case in itertools.islice(cases, burst):
            # The cases are never written to, so they can be lent.
            op = _CheckedRequest(model, *case.inputs, copy=False)
            op.stream, op.scheduled, op.client, op.case = stream, scheduled, client, case
            ops.append(op)
        try:
            taken = queue_pair.enqueue_burst_nowait(ops)
        except StateError:
            self._traffic.refused(stream, scheduled, ErrorCode.DEVICE_FAULT.name)
        else:
            self._traffic.recorder.add_rejection(stream, scheduled, burst - taken)

    async def _collect(self, queue_pair: QueuePair) -> None:
        traffic = self._traffic
        with contextlib.suppress(StateError):  # The device has crashed, and has no more ops.
            while True:
                ops: list[Any] = await queue_pair.dequeue_burst(queue_pair.size)
                now = self._now()
                for op in ops:
                    if op.error is None and op.case.expected is not None:
                        self._check(op, op.case.expected)
                    # Ops are kept until they are booked, and their run's tensors must not be.
                    op._span = Span(op._span.started, op._span.ended)
                traffic.collected(queue_pair.index, ops, now)
                if traffic.clients.exist or now >= traffic.recorder.end:
                    self._generator.wake()

    def _check(self, op: Op, expected: Sequence[Any]) -> None:
        recorder = self._traffic.recorder
        recorder.checked += 1
        if not all(map(agrees, op.outputs, expected)):
            recorder.wrong += 1
            op.error = OpError(ErrorCode.INVALID_OUTPUT, "it differs from a solo run")
