"""Gathering one run's figures in bounded memory, thousands of ops at a time."""

import math
from collections import Counter, defaultdict
from typing import Self

import attrs
import numpy as np

from mldev.harness.report.figures import PARTS
from mldev.harness.report.histogram import Histogram
from mldev.harness.scenario.fields import to_ns
from mldev.harness.scenario.specs import ModelSpec, Scenario, Stream
from mldev.tensor import Array

WINDOWS = 100
_MOST_MOMENTS = 4096


def _series() -> Array:
    return np.zeros(WINDOWS)


class Moments:
    """When some ops arrived. Of many, every second time is kept, then every fourth, and so on."""

    def __init__(self) -> None:
        self.count, self._step = 0, 1
        self._kept: list[int] = []

    def add_one(self, time: int, ops: int) -> None:
        """Quicker than `add` for ops that come singly, as losses do."""
        due = (self.count + ops) // self._step - self.count // self._step
        self.count += ops
        if due:
            self._kept += [time] * due
            if len(self._kept) > _MOST_MOMENTS:
                self._thin(1)

    def add(self, times: Array) -> None:
        self._kept += times[~self.count % self._step :: self._step].tolist()
        self.count += times.size
        self._thin(1)

    def merge(self, other: Self) -> None:
        self._thin(other._step)
        stride = self._step // other._step
        self._kept += other._kept[~(self.count // other._step) % stride :: stride]
        self.count += other.count
        self._thin(1)

    def sorted(self) -> Array:
        return np.sort(np.array(self._kept, np.int64))

    def _thin(self, least_step: int) -> None:
        while len(self._kept) > _MOST_MOMENTS or self._step < least_step:
            self._kept, self._step = self._kept[1::2], 2 * self._step


@attrs.define(eq=False)
class Slow:
    """The measured ops that were slower than a limit: when they came, and their time by `PARTS`.

    `held` is the most of their time in the queue that can have been a wait for company.
    """

    moments: Moments = attrs.Factory(Moments)
    held: float = 0.0
    part_sums: Array = attrs.Factory(lambda: np.zeros(len(PARTS)))


@attrs.define(eq=False)
class Tally:
    """One stream's figures. `delivered` counts the successes dequeued in the measured time.

    An op belongs to the window in which it arrived. `slow` is keyed by the SLO's limits.
    """

    offered: int = 0
    rejected: int = 0
    delivered: int = 0
    dropped: int = 0
    errors: Counter[str] = attrs.Factory(Counter)
    latency: Histogram = attrs.Factory(Histogram)
    queue_wait: Histogram = attrs.Factory(Histogram)
    service: Histogram = attrs.Factory(Histogram)
    link: Histogram = attrs.Factory(Histogram)
    window_counts: Array = attrs.Factory(_series)
    window_sums: Array = attrs.Factory(_series)
    window_peaks: Array = attrs.Factory(_series)
    # A list, since losses come one at a time.
    window_losses: list[int] = attrs.Factory(lambda: [0] * WINDOWS)
    lost: Moments = attrs.Factory(Moments)
    slow: defaultdict[float, Slow] = attrs.Factory(lambda: defaultdict(Slow))

    @property
    def window_arrivals(self) -> Array:
        arrivals: Array = self.window_counts + self.window_losses
        return arrivals

    def merge(self, other: Self) -> None:
        self.offered += other.offered
        self.rejected += other.rejected
        self.delivered += other.delivered
        self.dropped += other.dropped
        self.errors.update(other.errors)
        self.latency.merge(other.latency)
        self.queue_wait.merge(other.queue_wait)
        self.service.merge(other.service)
        self.link.merge(other.link)
        self.window_counts += other.window_counts
        self.window_sums += other.window_sums
        self.window_peaks = np.maximum(self.window_peaks, other.window_peaks)
        self.window_losses = _added(self.window_losses, other.window_losses)
        self.lost.merge(other.lost)
        for limit, slow in other.slow.items():
            self.slow[limit].moments.merge(slow.moments)
            self.slow[limit].held += slow.held
            self.slow[limit].part_sums += slow.part_sums


def _added(ours: list[int], theirs: list[int]) -> list[int]:
    return [mine + other for mine, other in zip(ours, theirs, strict=True)]


@attrs.define(eq=False)
class Depth:
    """One queue pair's ops in flight. An area is depth summed over nanoseconds."""

    peak: int = 0
    area: float = 0.0
    left_over: int = 0
    last_left: int = 0
    window_areas: Array = attrs.Factory(_series)
    _peaks_on_entry: Array = attrs.Factory(_series)
    _at_window_starts: Array = attrs.Factory(_series)

    @property
    def window_peaks(self) -> Array:
        return np.maximum(self._peaks_on_entry, self._at_window_starts)

    def add(
        self, enqueued: Array, dequeued: Array, depths: Array, warmup: int, edges: Array
    ) -> None:
        """Take the next ops to leave, with the depth that each made on entry.

        A queue pair keeps order, so both times are sorted.
        """
        end, self.last_left = edges[-1], int(dequeued[-1])
        self.left_over += dequeued.size - int(dequeued.searchsorted(end, "right"))
        marks = np.append(edges, warmup)
        areas = _time_since(enqueued, marks) - _time_since(dequeued, marks)
        self.area += float(areas[-2] - areas[-1])
        self.window_areas += np.diff(areas[:-1])
        self.peak = int(depths[dequeued.searchsorted(warmup) :].max(initial=self.peak))
        windows, firsts, _ = _windows(enqueued, edges)
        _raise_peaks(self._peaks_on_entry, windows, np.maximum.reduceat(depths, firsts))
        starts = edges[:-1]
        self._at_window_starts += enqueued.searchsorted(starts) - dequeued.searchsorted(
            starts, "right"
        )

    def merge(self, other: Self) -> None:
        self.peak = max(self.peak, other.peak)
        self.area += other.area
        self.left_over += other.left_over
        self.last_left = max(self.last_left, other.last_left)
        self.window_areas += other.window_areas
        self._peaks_on_entry = np.maximum(self._peaks_on_entry, other.window_peaks)


def _windows(times: Array, edges: Array) -> tuple[Array, Array, Array]:
    """The windows of some sorted times, the index of the first in each, and how many each has.

    A time after the end counts as in the last window.
    """
    cuts = times.searchsorted(edges)
    cuts[0], cuts[-1] = 0, times.size
    counts = cuts[1:] - cuts[:-1]
    (windows,) = counts.nonzero()
    return windows, cuts[windows], counts[windows]


def _raise_peaks(peaks: Array, windows: Array, values: Array) -> None:
    peaks[windows] = np.maximum(peaks[windows], values)


def _time_since(events: Array, edges: Array) -> Array:
    """For each edge, the sum of the time since each of the sorted events before it."""
    before = events.searchsorted(edges)
    sums = (events - events[0]).astype(np.float64).cumsum()
    earlier = np.where(before, sums[before - 1], 0.0)
    elapsed: Array = before * (edges - events[0]).astype(np.float64) - earlier
    return elapsed


def _company(model: ModelSpec, stream: Stream) -> tuple[int, float]:
    """The ns for which a run waits for company, and how many of the stream's ops fill it."""
    most = (model.max_batches or math.inf) / (stream.batches or model.min_batches or 1)
    return (0 if model.merge is False else to_ns(model.max_wait)), most


def _released(ready: Array, started: Array, sent: Array, max_wait: int, most: float) -> Array:
    """By when each op's run was free to start: once it was full, or its oldest had waited.

    Other streams' ops are not seen. They could only have made it sooner.
    """
    _, firsts, runs, sizes = np.unique(
        started, return_index=True, return_inverse=True, return_counts=True
    )
    filled = np.zeros(firsts.size, np.int64)
    np.maximum.at(filled, runs, ready)
    waited = sent[firsts] + max_wait
    released: Array = np.where(sizes + 1 > most, np.minimum(filled, waited), waited)[runs]
    return released


def _engine_free(started: Array, ended: Array, engines: int) -> Array:
    """From when each op's run can have had an engine. Other streams can only make that later."""
    _, firsts, runs = np.unique(started, return_index=True, return_inverse=True)
    free: Array = np.pad(np.sort(ended[firsts]), (engines, 0))[runs]
    return free


class Recorder:
    """Everything measured in one replication, or in several after `merge`. Times are in ns."""

    def __init__(self, scenario: Scenario) -> None:
        self.warmup, self.end = to_ns(scenario.warmup), to_ns(scenario.end)
        self.edges = np.array([self.end * k // WINDOWS for k in range(WINDOWS + 1)])
        self.streams = [Tally() for _ in scenario.streams]
        self._limits = [
            set(s.slo.latency_limits.values() if s.slo else ()) for s in scenario.streams
        ]
        linked = {m.name for m in scenario.models if m.transfer_in or m.transfer_out}
        self._has_links = [stream.model in linked for stream in scenario.streams]
        models = {model.name: model for model in scenario.models}
        self._company = [_company(models[stream.model], stream) for stream in scenario.streams]
        self.depths = [Depth() for _ in range(scenario.device.queue_pairs)]
        self.batch_sizes: dict[str, dict[int, int]] = {
            m.name: defaultdict(int) for m in scenario.models
        }
        self.busy = [0] * scenario.device.engines
        self.link_busy = {"in": 0, "out": 0}
        self.lag = Histogram()
        self.checked = 0
        self.wrong = 0
        self.crashed = False
        self.hung: set[int] = set()  # Engines.

    def add_successes(
        self,
        stream: int,
        scheduled: Array,
        started: Array,
        completed: Array,
        dequeued: Array,
        *,
        sent: Array,
        inbound: Array | int = 0,
        outbound: Array | int = 0,
    ) -> None:
        """Take a stream's next ops by their times, and by how long each link kept them.

        An op has `completed` once it has crossed the second link. Until `sent`, the host has it.
        """
        tally, latency = self.streams[stream], dequeued - scheduled
        first, last = dequeued.searchsorted([self.warmup, self.end + 1])
        tally.delivered += int(last - first)
        measured = slice(int(scheduled.searchsorted(self.warmup)), None)
        queue, run = started - scheduled, completed - started
        if self._has_links[stream]:
            queue, run = queue - inbound, run - outbound
            tally.link.add(np.broadcast_to(inbound + outbound, queue.shape)[measured])
        else:  # A real device takes a moment to validate an op, which is no link's time.
            inbound = outbound = 0
        tally.latency.add(latency[measured])
        tally.queue_wait.add(queue[measured])
        tally.service.add(run[measured])
        windows, firsts, counts = _windows(scheduled, self.edges)
        tally.window_counts[windows] += counts
        tally.window_sums[windows] += np.add.reduceat(latency.astype(np.float64), firsts)
        _raise_peaks(tally.window_peaks, windows, np.maximum.reduceat(latency, firsts))
        max_wait, most = self._company[stream]
        for limit in self._limits[stream]:
            slow = np.flatnonzero(latency[measured] > to_ns(limit)) + measured.start
            if slow.size:
                tally.slow[limit].moments.add(scheduled[slow])
                if max_wait:
                    ready = sent + inbound
                    released = _released(ready, started, sent, max_wait, most)
                    free = _engine_free(started, started + run, len(self.busy))
                    held = (np.minimum(released, started) - np.maximum(ready, free))[slow].clip(0)
                    tally.slow[limit].held += float(held.sum(dtype=np.float64))
                host = sent - scheduled
                parts = np.broadcast_arrays(
                    inbound + outbound, queue - host, run, dequeued - completed, host
                )
                tally.slow[limit].part_sums += [part[slow].sum(dtype=np.float64) for part in parts]

    def add_failure(
        self, stream: int, scheduled: int, cause: str, count: int = 1, dropped: bool = False
    ) -> None:
        """`dropped` says that an engine or a link passed the ops over as too late."""
        if self._add_loss(stream, scheduled, count):
            self.streams[stream].errors[cause] += count
            self.streams[stream].dropped += count * dropped

    def add_rejection(self, stream: int, scheduled: int, count: int) -> None:
        if self._add_loss(stream, scheduled, count):
            self.streams[stream].rejected += count

    def _add_loss(self, stream: int, scheduled: int, count: int) -> bool:
        """Note when lost ops came, and say whether they are measured."""
        tally, is_measured = self.streams[stream], scheduled >= self.warmup
        tally.window_losses[min(scheduled * WINDOWS // self.end, WINDOWS - 1)] += count
        if is_measured:
            tally.lost.add_one(scheduled, count)
        return is_measured

    def merge(self, other: Self) -> None:
        for tally, other_tally in zip(self.streams, other.streams, strict=True):
            tally.merge(other_tally)
        for depth, other_depth in zip(self.depths, other.depths, strict=True):
            depth.merge(other_depth)
        for name, sizes in other.batch_sizes.items():
            for size, runs in sizes.items():
                self.batch_sizes[name][size] += runs
        self.busy = _added(self.busy, other.busy)
        for link, busy in other.link_busy.items():
            self.link_busy[link] += busy
        self.lag.merge(other.lag)
        self.checked += other.checked
        self.wrong += other.wrong
        self.crashed |= other.crashed
        self.hung = max(self.hung, other.hung, key=len)
