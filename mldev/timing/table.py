"""The timing model that interpolates measured times."""

import bisect
import functools
import numbers
import random
import reprlib
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from mldev.errors import ValidationError
from mldev.timing.base import BuiltinTimingModel, ModelTraits, as_seconds

MAX_BATCHES = 2**31


def _by_batches(rows: Mapping[int, Any], field: str) -> list[tuple[int, Any]]:
    if not isinstance(rows, Mapping):
        raise ValidationError(
            f"{field}: expected a mapping from batch counts, got {reprlib.repr(rows)}; "
            "Table.load(path) reads a file"
        )
    for batches in rows:
        whole = isinstance(batches, numbers.Integral) and not isinstance(batches, bool)
        if not whole or not 1 <= batches <= MAX_BATCHES:
            raise ValidationError(
                f"{field}: expected batch counts from 1 to {MAX_BATCHES}, "
                f"got {reprlib.repr(batches)}"
            )
    return [(int(batches), rows[batches]) for batches in sorted(rows)]


def _as_times(times: Mapping[int, float]) -> dict[int, float]:
    rows = _by_batches(times, "times")
    if not rows:
        raise ValidationError("times: expected at least one batch count, got none")
    return {batches: as_seconds(value, f"times[{batches}]") for batches, value in rows}


def _as_spread(spread: Mapping[int, Iterable[float]]) -> dict[int, tuple[float, ...]]:
    checked = {}
    for batches, samples in _by_batches(spread, "spread"):
        field = f"spread[{batches}]"
        if not isinstance(samples, Iterable):
            raise ValidationError(f"{field}: expected a list of seconds, got {samples!r}")
        checked[batches] = tuple(as_seconds(sample, field) for sample in samples)
    return {batches: samples for batches, samples in checked.items() if any(samples)}


@attrs.frozen(slots=False)
class Table(BuiltinTimingModel):
    """Mean seconds by batch count, with straight lines between the counts given.

    `spread` holds equally likely times for some batch counts. Each run draws from those of the
    nearest count, scaled to its own mean.
    """

    times: dict[int, float] = attrs.field(converter=_as_times, hash=False)
    spread: dict[int, tuple[float, ...]] = attrs.field(
        factory=dict, converter=_as_spread, kw_only=True, hash=False, repr=False
    )

    @functools.cached_property
    def _counts(self) -> list[int]:
        return list(self.times)

    def seconds(self, nb_batches: int) -> float:
        """The mean time of a run. A table never extrapolates."""
        if nb_batches in self.times:
            return self.times[nb_batches]
        self._require(nb_batches, nb_batches, f"a run of {nb_batches}")
        index = bisect.bisect(self._counts, nb_batches)
        below, above = self._counts[index - 1 : index + 1]
        low, high = self.times[below], self.times[above]
        return low + (high - low) * (nb_batches - below) / (above - below)

    def prepare(self, model: ModelTraits, rng: random.Random) -> Callable[[int], float]:
        low, high = model.min_batches, model.max_batches
        self._require(low, high, f"{model.name!r}, which takes {low} to {high}")
        if not self.spread:
            return functools.cache(self.seconds)
        choices, choose = functools.cache(self._choices), rng.choice
        return lambda nb_batches: choose(choices(nb_batches))

    def _choices(self, nb_batches: int) -> list[float]:
        samples = self.spread[min(self.spread, key=lambda count: abs(count - nb_batches))]
        mean, total = self.seconds(nb_batches), statistics.fmean(samples)
        return [mean * sample / total for sample in samples]

    def _require(self, low: int, high: int, user: str) -> None:
        first, last = self._counts[0], self._counts[-1]
        if low < first or high > last:
            raise ValidationError(
                f"timing: the table covers {first} to {last} batches, which is not enough for "
                f"{user}; add rows, or set min_batches and max_batches"
            )
