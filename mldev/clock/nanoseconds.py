"""The running loop's clock, real or virtual, in integer nanoseconds."""

import asyncio
import selectors
import time
from collections.abc import Callable
from contextvars import Context
from typing import TypeAlias

from mldev.clock.virtual import VirtualLoop


class Clock:
    """Real time is `perf_counter`: before Python 3.13, Windows' `monotonic` ticks every 15.6 ms."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.virtual = loop if isinstance(loop, VirtualLoop) else None
        self.now: Callable[[], int] = self.virtual.time_ns if self.virtual else time.perf_counter_ns
        sources = {
            time.get_clock_info(name).implementation for name in ("monotonic", "perf_counter")
        }
        is_one_clock = self.virtual or len(sources) == 1
        self._offset = 0 if is_one_clock else time.monotonic_ns() - self.now()
        # uvloop shows the monotonic clock in whole milliseconds, too coarse to pace runs by.
        self._tick = 1 if isinstance(loop, asyncio.BaseEventLoop) else 1_000_000

    def loop_time(self, ns: int) -> float:
        """What `loop.time()` shows at that moment."""
        ns += self._offset
        return (ns - ns % self._tick) / 1e9

    def call_at(self, when: int, callback: Callable[[], object]) -> "Timer":
        if self.virtual:
            return self.virtual.call_at_ns(when, callback)
        return _RealTimer(self, when, callback)

    def call_near(self, when: int, callback: Callable[[], object]) -> asyncio.TimerHandle:
        """On the real loop's own timer, which may fire as much as a tick of its clock early."""
        delay = max(when - self.now(), self._tick) / 1e9
        return self.loop.call_later(delay, callback, context=Context())


class _RealTimer:
    """Sets the loop's timer again for as long as that fires early."""

    def __init__(self, clock: Clock, when: int, callback: Callable[[], object]) -> None:
        self._clock, self._when, self._callback = clock, when, callback
        self._handle = clock.call_near(when, self._fire)

    def _fire(self) -> None:
        if self._clock.now() < self._when:
            self._handle = self._clock.call_near(self._when, self._fire)
        else:
            self.cancel()  # The handle leads back here, which would be a cycle.
            self._callback()

    def cancel(self) -> None:
        self._handle.cancel()


Timer: TypeAlias = asyncio.TimerHandle | _RealTimer


def new_punctual_loop() -> asyncio.AbstractEventLoop:
    """For measuring: select() sleeps to the microsecond, while epoll rounds up to milliseconds."""
    return asyncio.SelectorEventLoop(selectors.SelectSelector())
