"""Percentiles of any number of durations in a few kilobytes, and confidence intervals."""

import math
from collections.abc import Sequence

import numpy as np

from mldev.harness.scenario.fields import NS
from mldev.tensor import Array

# A bucket is a float64's exponent and its first 8 fraction bits, so it is at most 0.4% wide.
# The offset keeps the octaves below a microsecond from taking buckets that nobody needs.
_DROPPED_BITS = 52 - 8
_OFFSET_NS = 1024.0
_FIRST_BUCKET = int(np.float64(_OFFSET_NS).view(np.int64)) >> _DROPPED_BITS


class Histogram:
    """Takes nanoseconds and answers in seconds. The count, mean and maximum are exact.

    A percentile is the mean of its bucket, so it is exact too where durations repeat.
    """

    def __init__(self) -> None:
        self.count = 0
        self._highest = 0
        self._counts: Array = np.zeros(0, np.int64)
        self._sums: Array = np.zeros(0)

    def add(self, durations: Array) -> None:
        if durations.size:
            values = durations.astype(np.float64)
            buckets = (values + _OFFSET_NS).view(np.int64)
            buckets >>= _DROPPED_BITS
            buckets -= _FIRST_BUCKET
            counts = np.bincount(buckets)
            self._grow(counts.size)
            self._counts[: counts.size] += counts
            self._sums[: counts.size] += np.bincount(buckets, values)
            self.count += durations.size
            self._highest = max(self._highest, int(durations.max()))

    def merge(self, other: "Histogram") -> None:
        size = other._counts.size
        self._grow(size)
        self._counts[:size] += other._counts
        self._sums[:size] += other._sums
        self.count += other.count
        self._highest = max(self._highest, other._highest)

    def _grow(self, size: int) -> None:
        if (more := size - self._counts.size) > 0:
            self._counts = np.append(self._counts, np.zeros(more, np.int64))
            self._sums = np.append(self._sums, np.zeros(more))

    @property
    def mean(self) -> float:
        return float(self._sums.sum()) / self.count / NS

    def quantiles(self, fractions: Sequence[float]) -> list[float]:
        """For each fraction, the least duration that so many of all do not exceed."""
        # The factor undoes float error such as 0.99 * 300 = 297.00000000000006.
        ranks = np.maximum(np.ceil(np.multiply(fractions, self.count * (1 - 1e-14))), 1)
        buckets = self._counts.cumsum().searchsorted(ranks)
        means = np.minimum(self._sums[buckets] / self._counts[buckets], self._highest)
        values: list[float] = (np.where(ranks == self.count, self._highest, means) / NS).tolist()
        return values


def half_width(samples: Sequence[float]) -> float:
    """Half of Student's 95% confidence interval for the mean of two or more samples."""
    freedom = len(samples) - 1
    # With t = sqrt(freedom) tan(angle), the density of the angle is cos(angle)^(freedom - 1).
    edges = np.linspace(0, math.pi / 2, 4001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    critical = math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))
    return critical * float(np.std(samples, ddof=1)) / math.sqrt(len(samples))
