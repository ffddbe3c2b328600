"""How long a run or a transfer takes, and how long it is expected to, in nanoseconds."""

from collections import deque

from mldev.arguments import MAX_SECONDS, as_seconds
from mldev.timing.base import BoundTiming

UNKNOWN = -1
_REMEMBERED = 8
# A measurement expires after this many times its length, so one slow run cannot stop a model.
_LIFETIMES = 10


class Durations:
    """Those of one model's runs, or of its transfers in one direction."""

    def __init__(self, timing: BoundTiming | None) -> None:
        self.modelled = timing is not None
        self.overlap = timing is None or timing.concurrent
        self.switch = 0 if timing is None else round(timing.switch * 1e9)
        self._label = "" if timing is None else timing.label
        self._per_unit = 0.0 if timing is None else timing.per_unit
        self._draw_seconds = None if timing is None else timing.draw_seconds
        self._mean_seconds = None if timing is None else timing.mean_seconds
        self._draw_jitter = None if timing is None else timing.draw_jitter
        self._sizes, self._means = [-1] * 64, [0.0] * 64  # Recent batch counts, by their low bits.
        self._recent: deque[tuple[int, int, int]] = deque(maxlen=_REMEMBERED)

    def draw(self, nb_batches: int, length: int) -> int:
        """The next modelled time. Raises what a user's timing model raises."""
        if not self.modelled:  # An op waited for a link that its model's new version does not use.
            return 0
        if self._draw_seconds is None:
            seconds = self._mean(nb_batches)
        else:
            seconds = self._checked(self._draw_seconds(nb_batches), nb_batches)
        seconds += self._per_unit * length
        if self._draw_jitter is not None:
            seconds *= self._draw_jitter()
        if seconds > MAX_SECONDS:
            self._checked(seconds, nb_batches)
        return _nanoseconds(seconds)

    def expected(self, nb_batches: int, length: int, now: int) -> int:
        """The timing model's mean, or else what recent measurements imply, or else UNKNOWN."""
        if self._mean_seconds is not None:
            return _nanoseconds(min(self._mean(nb_batches) + self._per_unit * length, MAX_SECONDS))
        estimate, wanted = UNKNOWN, max(nb_batches, length)
        for size, took, ended in self._recent:
            if _is_recent(took, ended, now):
                # More work takes no less time, and at most proportionally more.
                scaled = _nanoseconds(min(took / 1e9 * wanted / size, MAX_SECONDS))
                estimate = min(max(estimate, min(took, scaled)), max(took, scaled))
        return estimate

    def is_unconfirmed(self, now: int) -> bool:
        """Whether what is expected rests on one measurement, which may be of a cold start."""
        count = 0
        for _, took, ended in self._recent:
            count += _is_recent(took, ended, now)
        return count == 1

    def note(self, nb_batches: int, length: int, took: int, ended: int) -> None:
        if self._mean_seconds is None:
            self._recent.append((max(nb_batches, length), took, ended))

    def _mean(self, nb_batches: int) -> float:
        if self._sizes[nb_batches & 63] != nb_batches:
            self._learn_mean(nb_batches)
        return self._means[nb_batches & 63]

    def _learn_mean(self, nb_batches: int) -> None:
        self._means[nb_batches & 63] = self._mean_seconds(nb_batches)  # type: ignore[misc]
        self._sizes[nb_batches & 63] = nb_batches

    def _checked(self, seconds: object, nb_batches: int) -> float:
        if type(seconds) is float and 0 <= seconds <= MAX_SECONDS:
            return seconds
        return as_seconds(seconds, f"{self._label} at {nb_batches} batches")


def _is_recent(took: int, ended: int, now: int) -> bool:
    return (now - ended) // _LIFETIMES < took


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9 + 0.5)
