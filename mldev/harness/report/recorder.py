"""Gathering one run's figures in bounded memory, thousands of ops at a time."""

from collections import Counter, defaultdict
from typing import Self

import attrs
import numpy as np

from mldev.harness.report.histogram import Histogram
from mldev.harness.scenario.fields import to_ns
from mldev.harness.scenario.specs import Scenario
from mldev.tensor import Array

WINDOWS = 100


def _series() -> Array:
    return np.zeros(WINDOWS)


@attrs.define(eq=False)
class Tally:
    """One stream's figures. `delivered` counts the successes dequeued in the measured time."""

    offered: int = 0
    rejected: int = 0
    delivered: int = 0
    errors: Counter[str] = attrs.Factory(Counter)
    latency: Histogram = attrs.Factory(Histogram)
    queue_wait: Histogram = attrs.Factory(Histogram)
    service: Histogram = attrs.Factory(Histogram)
    window_counts: Array = attrs.Factory(_series)
    window_sums: Array = attrs.Factory(_series)
    window_peaks: Array = attrs.Factory(_series)

    def merge(self, other: Self) -> None:
        self.offered += other.offered
        self.rejected += other.rejected
        self.delivered += other.delivered
        self.errors.update(other.errors)
        self.latency.merge(other.latency)
        self.queue_wait.merge(other.queue_wait)
        self.service.merge(other.service)
        self.window_counts += other.window_counts
        self.window_sums += other.window_sums
        self.window_peaks = np.maximum(self.window_peaks, other.window_peaks)


@attrs.define(eq=False)
class Depth:
    """One queue pair's ops in flight. An area is depth summed over nanoseconds."""

    peak: int = 0
    area: float = 0.0
    left_over: int = 0
    last_left: int = 0
    window_areas: Array = attrs.Factory(_series)
    _still_in_flight: Array = attrs.Factory(lambda: np.zeros(0, np.int64))

    def add(self, enqueued: Array, dequeued: Array, warmup: int, edges: Array) -> None:
        """Take the next ops to leave. A queue pair keeps order, so both arrays are sorted."""
        end, self.last_left = edges[-1], int(dequeued[-1])
        self.left_over += int(np.count_nonzero(dequeued > end))
        self.area += float(
            (dequeued.clip(warmup, end) - enqueued.clip(warmup, end)).sum(dtype=np.float64)
        )
        self.window_areas += np.diff(_time_since(enqueued, edges) - _time_since(dequeued, edges))
        # An op finds ahead of it the earlier ones that have not left yet.
        leaving = np.concatenate([self._still_in_flight, dequeued])
        entered = np.arange(self._still_in_flight.size, leaving.size) + 1
        depths = np.maximum(entered - leaving.searchsorted(enqueued, "right"), 1)
        self.peak = int(depths.max(initial=self.peak, where=dequeued >= warmup))
        self._still_in_flight = leaving[leaving.searchsorted(enqueued[-1], "right") :]

    def merge(self, other: Self) -> None:
        self.peak = max(self.peak, other.peak)
        self.area += other.area
        self.left_over += other.left_over
        self.last_left = max(self.last_left, other.last_left)
        self.window_areas += other.window_areas


def _time_since(events: Array, edges: Array) -> Array:
    """For each edge, the sum of the time since each of the sorted events before it."""
    before = events.searchsorted(edges)
    sums = np.concatenate([[0.0], np.cumsum(events - events[0], dtype=np.float64)])
    elapsed: Array = before * (edges - events[0]).astype(np.float64) - sums[before]
    return elapsed


class Recorder:
    """Everything measured in one replication, or in several after `merge`. Times are in ns."""

    def __init__(self, scenario: Scenario) -> None:
        self.warmup, self.end = to_ns(scenario.warmup), to_ns(scenario.end)
        self.edges = np.array([self.end * k // WINDOWS for k in range(WINDOWS + 1)])
        self.streams = [Tally() for _ in scenario.streams]
        self.depths = [Depth() for _ in range(scenario.device.queue_pairs)]
        self.batch_sizes: dict[str, dict[int, int]] = {
            m.name: defaultdict(int) for m in scenario.models
        }
        self.busy = [0] * scenario.device.engines
        self.lag = Histogram()
        self.checked = 0
        self.wrong = 0
        self.crashed = False
        self.hung: set[int] = set()  # Engines.

    def add_successes(
        self, stream: int, scheduled: Array, started: Array, completed: Array, dequeued: Array
    ) -> None:
        tally, latency = self.streams[stream], dequeued - scheduled
        tally.delivered += int(np.count_nonzero((dequeued >= self.warmup) & (dequeued <= self.end)))
        measured = scheduled >= self.warmup
        tally.latency.add(latency[measured])
        tally.queue_wait.add((started - scheduled)[measured])
        tally.service.add((completed - started)[measured])
        windows = self.edges.searchsorted(scheduled, "right") - 1
        tally.window_counts += np.bincount(windows, minlength=WINDOWS)
        tally.window_sums += np.bincount(windows, latency, WINDOWS)
        np.maximum.at(tally.window_peaks, windows, latency.astype(np.float64))

    def add_failure(self, stream: int, scheduled: int, cause: str, count: int = 1) -> None:
        if scheduled >= self.warmup:
            self.streams[stream].errors[cause] += count

    def add_rejection(self, stream: int, scheduled: int, count: int) -> None:
        if scheduled >= self.warmup:
            self.streams[stream].rejected += count

    def merge(self, other: Self) -> None:
        for tally, other_tally in zip(self.streams, other.streams, strict=True):
            tally.merge(other_tally)
        for depth, other_depth in zip(self.depths, other.depths, strict=True):
            depth.merge(other_depth)
        for name, sizes in other.batch_sizes.items():
            for size, runs in sizes.items():
                self.batch_sizes[name][size] += runs
        self.busy = [ours + theirs for ours, theirs in zip(self.busy, other.busy, strict=True)]
        self.lag.merge(other.lag)
        self.checked += other.checked
        self.wrong += other.wrong
        self.crashed |= other.crashed
        self.hung = max(self.hung, other.hung, key=len)
