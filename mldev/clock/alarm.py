"""A device's one timer."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from queue import Empty, Queue

from mldev.clock.nanoseconds import Clock

_JOIN_SECONDS = 0.1


class Alarm:
    """Calls `ring` on the loop at the time last set. It may also ring for an earlier setting."""

    def __init__(self, clock: Clock, ring: Callable[[], object]) -> None:
        self._clock, self._ring = clock, ring
        self._timer: asyncio.TimerHandle | None = None
        self._thread: threading.Thread | None = None
        # Before Python 3.13, a SimpleQueue waits for ever if its timeout passes between two tries.
        self._settings: Queue[int | None] = Queue()

    def set(self, when: int, *, punctual: bool) -> None:
        """A `punctual` one sleeps on a thread, which is ten times as exact as the loop's timers."""
        if self._timer is not None:
            self._timer.cancel()
        if self._clock.virtual:
            self._timer = self._clock.virtual.call_first_at_ns(when, self._ring)
        elif punctual and self._start_thread():
            self._settings.put(when)
        else:
            self._timer = self._clock.call_near(when, self._ring)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._thread is not None:
            self._settings.put(None)
            self._thread.join(_JOIN_SECONDS)
            self._thread, self._settings = None, Queue()

    def _start_thread(self) -> bool:
        if self._thread is None:
            thread = threading.Thread(
                target=self._sleep, args=[self._settings], name="mldev-alarm", daemon=True
            )
            with contextlib.suppress(RuntimeError):  # The system has no thread to give.
                thread.start()
                self._thread = thread
        return self._thread is not None

    def _sleep(self, settings: Queue[int | None]) -> None:
        when = settings.get()
        while when is not None:
            seconds = min(max(when - self._clock.now(), 0) / 1e9, threading.TIMEOUT_MAX)
            try:
                when = settings.get(timeout=seconds)
            except Empty:
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    self._clock.loop.call_soon_threadsafe(self._ring)
                when = settings.get()
