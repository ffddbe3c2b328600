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
from contextvars import copy_context
from itertools import islice

from mldev.core.op import Op, Outlet
from mldev.device.driver import Driver
from mldev.device.intake import Burst, weigh
from mldev.device.lending import lending
from mldev.device.waiters import Admission, Waiters, join, require_configured
from mldev.device.workers import MAX_HOLD_NS
from mldev.errors import StateError

READ_AHEAD_BYTES = 64 << 20
_MAX_CHUNK = 64


class ReadAhead:
    """How many more ops a map may take, given those that it has not yielded yet."""

    def __init__(self, max_ops: int, engines: int) -> None:
        self.held = 0
        self._max_ops, self._min_ops = max_ops, 2 * engines  # Fewer would leave engines idle.
        self._taken = self._nbytes = 0
        self._bursts: deque[tuple[int, int]] = deque()  # How many were taken by then, and bytes.
        self.outputs_vary = False
        self._first_run = 0
        self._output_bytes: int | None = None  # The most, of late, where the model does not tell.

    def add(self, burst: Burst) -> None:
        self._bursts.append((self._taken + len(burst.ops), burst.nbytes))
        self._nbytes += burst.nbytes
        if burst.outputs_vary:
            self.outputs_vary, self._first_run = True, burst.most_in_a_run

    def note_accepted(self, count: int) -> None:
        self.held += count
        self._taken += count

    def note_outputs(self, ops: Iterable[Op]) -> None:
        for op in ops:
            nbytes = 0 if op.error else weigh(op.outputs)
            self._output_bytes = max(nbytes, (self._output_bytes or 0) * 63 // 64)

    def room(self) -> tuple[int, int]:
        """In ops, and in bytes of their inputs and of the outputs that are known beforehand."""
        while self._bursts and self._bursts[0][0] <= self._taken - self.held:
            self._nbytes -= self._bursts.popleft()[1]
        nbytes, most = READ_AHEAD_BYTES - self._nbytes, self._max_ops
        if nbytes <= 0:
            most = 0
        elif self.outputs_vary and self._output_bytes is None:
            most = self._first_run
        elif self._output_bytes:
            most = nbytes // self._output_bytes
        return min(max(most, self._min_ops), self._max_ops) - self.held, max(nbytes, 1)


class Mapping:
    """Ended ops leave the queue at once for a buffer of the map's own.

    So a map that is suspended or forgotten blocks nobody. It never holds more ops, queued and
    buffered together, than the queue's size.
    """

    def __init__(self, driver: Driver, admission: Admission, note_room: Callable[[], None]) -> None:
        self._driver, self._admission, self._note_room = driver, admission, note_room
        self._queue = admission.queue
        self._outlet = Outlet(self._queue, True, self._collect)
        self._ended: deque[Op] = deque()
        self._closed = False
        self._feeder_wait, self._caller_wait = Waiters(), Waiters()
        self._interruption: StateError | None = None

    async def run(self, source: Iterable[Op] | AsyncIterable[Op]) -> AsyncGenerator[Op, None]:
        driver, ended, let_go = self._driver, self._ended, self._outlet.let_go
        driver.enter_to_enqueue()
        require_configured(self._queue)
        ahead = self._ahead = ReadAhead(self._queue.size, len(driver.scheduler.engines.all))
        items = aiter(source) if isinstance(source, AsyncIterable) else iter(source)
        feeder = driver.spawn(self._feed_and_close(items), f"mldev map on {self._queue.name}")
        feeder.add_done_callback(lambda _: self._caller_wait.wake())

        caller = copy_context()

        def on_stop() -> None:
            if caller.run(driver.accepts_ops):
                return
            if isinstance(items, AsyncIterator) and feeder.cancel():  # It may be idle for ever.
                self._interruption = driver.cannot_enqueue()
            self._feeder_wait.wake()

        driver.on_stop[on_stop] = None
        try:
            while ahead.held or not feeder.done():
                if not ended:
                    async with lending(driver, self._outlet.unfinished):
                        if not ended:  # Lending lets the device catch up.
                            await self._caller_wait.wait(driver.clock)
                    continue
                self._feeder_wait.wake()  # It runs when the caller next awaits.
                for _ in range(min(len(ended), _MAX_CHUNK)):
                    op = ended.popleft()
                    let_go(op)
                    ahead.held -= 1
                    yield op
                self._feeder_wait.wake()
            if feeder.cancelled():
                raise self._interruption or StateError("map: its source was cancelled")
            feeder.result()
        finally:
            del driver.on_stop[on_stop]
            self._closed = True
            feeder.cancel()
            driver.flush(self._outlet.unfinished(), "its map was closed", tell=False)
            for op in ended:
                let_go(op)
            if not feeder.done():  # The caller may go on to close the source.
                await join([feeder])

    def _collect(self) -> None:
        outlet, driver = self._outlet, self._driver
        ops = driver.scheduler.ledger.collect(outlet, outlet.ready, driver.now(), True)
        if self._ahead.outputs_vary:
            self._ahead.note_outputs(ops)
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
        driver, clock = self._driver, self._driver.clock
        async_items = items if isinstance(items, AsyncIterator) else None
        chunk, awake_since = 1, clock.now()
        while True:
            room, nbytes = self._ahead.room()
            if room <= 0 and driver.accepts_ops():
                await self._feeder_wait.wait(clock)
                awake_since = clock.now()
                continue
            began = clock.now()
            ops: Iterable[Op]
            if async_items is not None:
                try:
                    ops = (await anext(async_items),)
                except StopAsyncIteration:
                    return
                if self._closed:  # The source swallowed the cancellation.
                    return
            else:
                ops = islice(items, max(min(chunk, room), 1))  # type: ignore[arg-type]
            burst = Burst(driver, self._outlet)
            try:
                if refusal := burst.stage(ops, nbytes):
                    self._queue.count_refused(1)
                    raise refusal
                if not burst.ops:
                    return
            finally:
                if burst.ops:
                    await self._submit(burst)
            # Chunks are kept short enough for a slow source or large inputs.
            now = clock.now()
            is_quick = now - began < MAX_HOLD_NS // 2
            chunk = min(chunk * 2, _MAX_CHUNK) if is_quick else max(chunk // 2, 1)
            if now - awake_since > MAX_HOLD_NS:
                await asyncio.sleep(0)
                awake_since = clock.now()

    async def _submit(self, burst: Burst) -> None:
        driver, admission = self._driver, self._admission
        self._ahead.add(burst)
        try:
            while burst.ops:
                if driver.accepts_ops() and not admission.room:
                    await driver.wait_for_room(admission, 1, None)
                now = driver.enter_to_enqueue()
                count = min(max(self._queue.room() - admission.reserved, 1), len(burst.ops))
                self._ahead.note_accepted(count)
                burst.submit(count, now)
        except StateError:
            self._queue.count_refused(len(burst.ops))
            raise
        finally:
            burst.abandon()
