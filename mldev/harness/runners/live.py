"""The real clock's runner: an ordinary client of a `Device`, which checks what comes back."""

import asyncio
import contextlib
import gc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
import numpy as np

from mldev.clock.nanoseconds import Clock, new_punctual_loop
from mldev.core.lifecycle import DeviceState
from mldev.core.limits import NEVER
from mldev.device.device import Device
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair
from mldev.device.waiters import Waiters
from mldev.errors import StateError
from mldev.faults import InjectedCrash
from mldev.harness.report.recorder import Recorder
from mldev.harness.runners.books import Books, Request
from mldev.harness.runners.cases import Case, agrees, make_cases
from mldev.harness.runners.client import Client, Route
from mldev.harness.runners.models import Loaded
from mldev.harness.runners.warming import warm_up
from mldev.harness.scenario.fields import NS, placed
from mldev.harness.scenario.specs import Scenario
from mldev.timeline import Timeline

# How long a late generator sends before it lets the device work.
_MAX_HOLD_NS = 1_000_000
# How long after the duration it still sends, so that no rate can make a run go on and on.
_GRACE_NS = 2 * NS


class RealRunner(Client):
    def __init__(
        self, scenario: Scenario, loaded: Loaded, seed: int, books: Books, timeline: Timeline | None
    ) -> None:
        super().__init__(scenario, seed, books)
        spec = scenario.device
        self._scenario, self._loaded = scenario, loaded
        self._device = Device(
            queue_pairs=spec.queue_pairs,
            queue_size=spec.queue_size,
            engines=spec.engines,
            faults=scenario.faults,
            op_timeout=spec.op_timeout,
            seed=seed,
            timeline=False if timeline is None else timeline,
            _meter=books.meter,
        )
        for index, (weight, priority) in enumerate(loaded.queue_pairs):
            self._device.setup_queue_pair(
                index, size=spec.queue_size, weight=weight, priority=priority
            )
        self._targets: list[tuple[Model, Iterator[Case]]] = []
        self._expected: dict[Request, Sequence[Any] | None] = {}  # For the ops in flight.
        self._generator = Waiters()
        self._due = 0  # When the generator will wake by itself.
        self._lags: list[int] = []

    def run(self) -> Recorder:
        if asyncio._get_running_loop() is not None:
            raise StateError(
                "a real-clock run needs an event loop of its own; use asyncio.to_thread"
            )
        with asyncio.Runner(loop_factory=new_punctual_loop) as runner:
            return runner.run(self.run_async())

    async def run_async(self) -> Recorder:
        self._clock = Clock(asyncio.get_running_loop())
        with contextlib.suppress(InjectedCrash):  # The ops that it failed are in the accounts.
            async with self._device:
                await self._deploy()
                if self._scenario.clock == "real":
                    gc.collect()  # As in a profile, the load's garbage is not to be measured.
                try:
                    async with anyio.create_task_group() as group:
                        # Not before, since the first task group of a process imports much.
                        self.books.open(self._clock.now())
                        for queue_pair in self._device.queue_pairs:
                            group.start_soon(self._collect, queue_pair)
                        await self._generate()
                        group.cancel_scope.cancel()
                except ExceptionGroup as errors:
                    raise errors.exceptions[0] from None
                crashed = not self.is_open()
        self.books.recorder.lag.add(np.array(self._lags))
        return self.books.close(crashed)

    async def _deploy(self) -> None:
        models, cases = {}, {}
        for name, model in self._loaded.models.items():
            models[name] = await self._device.deploy(model.graph, **model.options)
        for stream, batches in zip(self._scenario.streams, self._loaded.batches, strict=True):
            if (key := (stream.model, batches)) not in cases:
                with placed(f"models[{list(models).index(stream.model)}]"):
                    made = await make_cases(self._loaded.models[stream.model], batches)
                if self._scenario.clock == "real":
                    await warm_up(self._loaded.models[stream.model], made, batches, self._scenario)
                cases[key] = itertools.cycle(made)
            self._targets.append((models[stream.model], cases[key]))

    def _now(self) -> int:
        return self._clock.now() - self.books.origin

    async def _generate(self) -> None:
        """Send each op when it is due, until the duration is over and every op is back."""
        end = self.books.recorder.end
        while True:
            self._take_turn()
            due = self._due = min(self.next_time(), end if self._now() < end else NEVER)
            if due == NEVER and not self._expected:
                return
            until = None if due == NEVER else due + self.books.origin
            await self._generator.wait(self._clock, until=until)

    async def _collect(self, queue_pair: QueuePair) -> None:
        with contextlib.suppress(StateError):  # The device has crashed, and has no more ops.
            while True:
                self._check(await queue_pair.dequeue_burst(queue_pair.size))
                self._take_turn()
                if self.next_time() < self._due or self._due == NEVER:
                    self._generator.wake()

    def _take_turn(self) -> None:
        """All that the client does at one instant, with no await in between."""
        for queue_pair in self._device.queue_pairs:
            if queue_pair.in_flight:
                self._check(queue_pair.dequeue_burst_nowait(queue_pair.size))
        recorder = self.books.recorder
        now = began = self._now()
        self.send_due(now, 0)
        while self.next_arrival <= now and now - began < _MAX_HOLD_NS:
            if self.next_arrival >= recorder.warmup:
                self._lags.append(now - self.next_arrival)
            if now < recorder.end + _GRACE_NS:
                self.send_due(now, 1)
            else:
                self.skip_arrival("NOT_SENT")
            now = self._now()
        if len(self._lags) > 1000:
            recorder.lag.add(np.array(self._lags))
            self._lags.clear()

    def _check(self, ops: Sequence[Any]) -> None:
        recorder, now = self.books.recorder, self._now()
        for op in ops:
            expected, is_right = self._expected.pop(op), True
            if op.error is None and expected is not None:
                is_right = all(map(agrees, op.outputs, expected))
                recorder.checked += 1
                recorder.wrong += not is_right
            self.receive(op, now, is_right)

    def is_open(self) -> bool:
        return self._device.state is DeviceState.STARTED

    def room(self, queue_pair: int) -> int:
        pair = self._device.queue_pairs[queue_pair]
        return pair.size - pair.in_flight

    def enqueue(self, route: Route, count: int, scheduled: int, length: int, caller: Any) -> None:
        (model, cases), ops = self._targets[route.stream], {}
        timeout = self._scenario.streams[route.stream].timeout
        for case in itertools.islice(cases, count):
            # The cases are never written to, so they can be lent.
            op = Request(model, *case.inputs, copy=False, timeout=timeout, length=length)
            op.address(route.stream, scheduled, caller)
            ops[op] = case.expected
        try:
            self._device.queue_pairs[route.queue_pair].enqueue_burst_nowait(ops)
        except StateError:  # It has crashed since it was asked.
            self.books.recorder.add_failure(route.stream, scheduled, "DEVICE_FAULT", count)
        else:
            self._expected.update(ops)
