"""The running loop's clock, real or virtual, in integer nanoseconds."""

import asyncio
import time
from collections.abc import Callable

from mldev.clock.virtual import VirtualLoop


class Clock:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.virtual = loop if isinstance(loop, VirtualLoop) else None
        self.now: Callable[[], int] = self.virtual.time_ns if self.virtual else time.monotonic_ns
        # uvloop shows the monotonic clock in whole milliseconds, too coarse to pace runs by.
        self._tick = 1 if isinstance(loop, asyncio.BaseEventLoop) else 1_000_000

    def loop_time(self, ns: int) -> float:
        """What `loop.time()` shows at that moment."""
        return (ns - ns % self._tick) / 1e9

    def call_at(self, when: int, callback: Callable[[], object]) -> asyncio.TimerHandle:
        if self.virtual:
            return self.virtual.call_at_ns(when, callback)
        return self.loop.call_later(max(when - self.now(), self._tick) / 1e9, callback)
