"""`QueuePair.map`: a task feeds the source in while the caller takes the results out."""

import asyncio
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Iterator,
)
from itertools import islice

from mldev.core.lifecycle import DeviceState
from mldev.core.op import NOT_PROCESSED, Op
from mldev.core.queues import Ring
from mldev.device.intake import stage, unstage
from mldev.device.driver import Runtime
from mldev.device.waiters import Admission, Waiters, require_configured
from mldev.device.workers import MAX_HOLD_NS
from mldev.errors import StateError

READ_AHEAD_BYTES = 64 << 20
_MAX_CHUNK = 64


class Stream:
    """Ended ops leave the queue at once for a buffer of the stream's own.

    So a map that is suspended or forgotten blocks nobody. It never holds more ops, queued and
    buffered together, than the queue's size.
    """

    def __init__(
        self, runtime: Runtime, admission: Admission, note_room: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._admission = admission
        self._note_room = note_room
        self._queue = admission.queue
        self._ring = Ring(self._queue, self._collect)
        self._ended: deque[Op] = deque()
        self._held = 0  # Accepted and not yet yielded.
        self._window = 1
        self._closed = False
        self._feeder_wait = Waiters()
        self._caller_wait = Waiters()
        self._interruption: StateError | None = None

    async def run(self, source: Iterable[Op] | AsyncIterable[Op]) -> AsyncGenerator[Op, None]:
        runtime, ended = self._runtime, self._ended
        runtime.require("enqueue")
        require_configured(self._queue)
        items = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        feeder = runtime.spawn(self._feed_and_close(items), f"mldev map on {self._queue.name}")
        feeder.add_done_callback(lambda _: self._caller_wait.wake())

        def on_stop() -> None:
            if isinstance(items, AsyncIterator) and feeder.cancel():  # It may be idle for ever.
                self._interruption = runtime.cannot_enqueue()
            self._feeder_wait.wake()

        runtime.on_stop[on_stop] = None
        try:
            while self._held or not feeder.done():
                if not ended:
                    await self._caller_wait.wait(runtime.clock)
                    continue
                self._feeder_wait.wake()  # It runs when the caller next awaits.
                for _ in range(min(len(ended), _MAX_CHUNK)):
                    op = ended.popleft()
                    op._outlet = None
                    self._held -= 1
                    yield op
                self._feeder_wait.wake()
            if feeder.cancelled():
                raise self._interruption or StateError("map: its source was cancelled")
            feeder.result()
        finally:
            del runtime.on_stop[on_stop]
            self._closed = True
            feeder.cancel()
            unfinished = [op for op in self._ring.pending if op.status is NOT_PROCESSED]
            runtime.withdraw(unfinished, "its map was closed")
            unstage(ended)
            if not feeder.done():  # The caller may go on to close the source.
                await runtime.join([feeder])

    def _collect(self) -> None:
        ops = self._ring.take(len(self._ring.ready))
        self._runtime.scheduler.collect(self._queue, ops, self._runtime.clock.now())
        self._ended.extend(ops)
        self._caller_wait.wake()
        self._note_room()

    async def _feed_and_close(self, items: Iterator[Op] | AsyncIterator[Op]) -> None:
        try:
            await self._feed(items)
        finally:
            if isinstance(items, AsyncGenerator):  # Its cancel scopes must be left in this task.
                await items.aclose()

    async def _feed(self, items: Iterator[Op] | AsyncIterator[Op]) -> None:
        runtime, clock = self._runtime, self._runtime.clock
        async_items = items if isinstance(items, AsyncIterator) else None
        chunk, awake_since = 1, clock.now()
        while True:
            while self._held >= self._window and runtime.state is DeviceState.STARTED:
                await self._feeder_wait.wait(clock)
                awake_since = clock.now()
            began = clock.now()
            ops: Iterable[Op]
            if async_items is not None:
                try:
                    wanted, ops = 1, (await anext(async_items),)
                except StopAsyncIteration:
                    return
                if self._closed:  # The source swallowed the cancellation.
                    return
            else:
                wanted = max(min(chunk, self._window - self._held), 1)
                ops = islice(items, wanted)  # type: ignore[arg-type]
            staged: list[Op] = []
            try:
                if refusal := stage(ops, self._ring, runtime, staged):
                    self._queue.counters.refused += 1
                    raise refusal
            finally:
                if staged:
                    await self._submit(staged)
            if len(staged) < wanted:
                return
            # Chunks are kept short enough for a slow source or large inputs.
            now = clock.now()
            is_quick = now - began < MAX_HOLD_NS // 2
            chunk = min(chunk * 2, _MAX_CHUNK) if is_quick else max(chunk // 2, 1)
            if now - awake_since > MAX_HOLD_NS:
                await asyncio.sleep(0)
                awake_since = clock.now()

    async def _submit(self, staged: list[Op]) -> None:
        runtime, admission, queue = self._runtime, self._admission, self._queue
        affordable = READ_AHEAD_BYTES // (staged[-1]._verdict.nbytes + 1)
        self._window = min(queue.size, max(affordable, 2 * len(runtime.scheduler.engines)))
        try:
            while staged:
                if runtime.state is DeviceState.STARTED and not admission.room:
                    await admission.wait(runtime.clock, 1)
                runtime.require("enqueue")
                room = queue.size - queue.in_flight - admission.reserved
                runtime.submit(self._ring, staged[:room])
                self._held += min(room, len(staged))
                staged = staged[room:]
        except StateError:
            queue.counters.refused += len(staged)
            raise
        finally:
            unstage(staged)
