"""When a child is killed, whose run nobody waits for any more, or whose load hangs."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

_MARGIN = 2
_MOST_SLOWDOWN = 8  # Of a first run, beside the last one that finished.


class Patience:
    """A run is hung only once it has taken much longer than runs do. All is in seconds.

    Otherwise each caller that leaves would cost the others a restart. And a function that sets
    itself up in its first call would never get through it, if callers time out sooner.
    """

    def __init__(self) -> None:
        self._load = self._first_run = self._longest_run = 0.0
        self._ceiling = self.load_limit = math.inf

    def note_load(self, seconds: float) -> None:
        self._load, self.load_limit = seconds, _MARGIN * seconds

    def note_cut_load(self, limit: float) -> None:
        """The next gets longer, so that a load which has only become slow gets through."""
        self.load_limit = max(self.load_limit, _MARGIN * limit)

    def note_run(self, seconds: float, *, is_first: bool, finished: bool) -> None:
        """A child's first run counts even if it was cut short, so that the next gets longer."""
        if is_first and finished:
            self._first_run, self._ceiling = seconds, _MOST_SLOWDOWN * seconds
        elif is_first:
            self._first_run = max(self._first_run, min(seconds, self._ceiling))
        elif finished:
            self._longest_run = max(self._longest_run, seconds)

    def limit(self, *, is_first: bool) -> float:
        """From the start of a run. Waiting longer than a restart takes would gain nothing."""
        if is_first:
            return _MARGIN * self._first_run
        return min(_MARGIN * (self._longest_run or self._first_run), self._load + self._first_run)


@contextlib.contextmanager
def alarm(wanted: Future[None] | None, when: float, ring: Callable[[], None]) -> Iterator[None]:
    """Within the block, `ring` once `perf_counter` is past `when` and any `wanted` is cancelled."""
    lock, timers, is_over = threading.Lock(), list[threading.Timer](), False

    def ring_unless_over() -> None:
        with lock:
            if not is_over:
                ring()

    def wind_up(_: object) -> None:
        with lock:
            if not is_over and when < math.inf:
                timers.append(
                    timer := threading.Timer(when - time.perf_counter(), ring_unless_over)
                )
                timer.daemon = True
                timer.start()

    if wanted is None:
        wind_up(None)
    else:
        wanted.add_done_callback(wind_up)
    try:
        yield
    finally:
        with lock:
            is_over = True
        for timer in timers:
            timer.cancel()
