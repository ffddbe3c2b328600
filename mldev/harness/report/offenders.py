"""Finding the ops behind a missed term of an SLO: when they came, and where their time went."""

import math

import numpy as np

from mldev.harness.report.figures import MOST_NAMED_SPELLS, PARTS, Check, Offenders
from mldev.harness.report.recorder import WINDOWS, Tally
from mldev.harness.scenario.arrivals import OnOff, Replay
from mldev.harness.scenario.fields import NS
from mldev.harness.scenario.specs import Scenario
from mldev.tensor import Array

# Among times that fall at random, a gap is almost never so much longer than the mean.
_BREAK = 15
# A spell that has less than this share of the largest one's ops is only strays.
_STRAY = 0.1
# Enough ops that chance alone does not make a peak of them.
_IN_A_PEAK = 50
# The load at an instant is that of the next second, or of the next window if that is shorter.
_INSTANT = 1.0


class Load:
    """What all streams offered, at any scale of time.

    Only logs and on/off streams vary. The rest count at their mean, so that chance is not load.
    """

    def __init__(self, scenario: Scenario, tallies: list[Tally]) -> None:
        self._seconds = scenario.end - scenario.warmup
        self._instant = min(_INSTANT, scenario.end / WINDOWS)
        self._mean = self._steady = 0.0
        self._varying: list[tuple[OnOff | Replay, int]] = []
        for stream, tally in zip(scenario.streams, tallies, strict=True):
            rate = tally.offered / (self._seconds * scenario.replications)
            self._mean += rate
            if isinstance(stream.arrivals, OnOff | Replay):
                self._varying.append((stream.arrivals, stream.burst))
            else:
                self._steady += rate

    def during(self, spells: Array) -> float:
        """Ops a second from each start until its end, which are in ns."""
        bounds = self._bounds(spells)
        ops = sum(burst * np.diff(_count(each, bounds)).sum() for each, burst in self._varying)
        return self._steady + float(ops / np.diff(bounds).sum())

    def accounts_for(self, spells: Array) -> bool:
        """Whether a typical one had more ops than chance would crowd together in such a run."""
        rate, mean = self.during(spells), self._mean
        if not self._varying or rate <= mean:
            return False
        # The log of the odds against so many Poisson arrivals.
        surprise = (rate * math.log(rate / mean) - rate + mean) * np.diff(
            self._bounds(spells)
        ).mean()
        return bool(surprise > math.log(mean * self._seconds))

    def _bounds(self, spells: Array) -> Array:
        bounds = (spells - 0.5) / NS  # Arrivals were rounded to whole nanoseconds.
        bounds[bounds[:, 0] == bounds[:, 1], 1] += self._instant
        return bounds


def _count(arrivals: OnOff | Replay, before: Array) -> Array:
    if isinstance(arrivals, Replay):
        return arrivals.times.searchsorted(before * arrivals.speed)
    return np.reshape(
        [arrivals.expected_count(time) for time in before.clip(0).ravel().tolist()], before.shape
    )


def offenders(check: Check, tally: Tally, load: Load) -> Offenders | None:
    if check.metric == "loss":
        moments, sums, held = tally.lost, {}, 0.0
    else:
        slow = tally.slow[check.limit]
        moments, held = slow.moments, slow.held
        sums = dict(zip(PARTS, slow.part_sums.tolist(), strict=True))
    if not (times := moments.sorted()).size:
        return None
    firsts, lasts = _spells(times).T
    spells = np.column_stack([times[firsts], times[lasts]])
    largest = int((lasts - firsts).argmax())
    peak = _build_up(times[firsts[largest] : lasts[largest] + 1])
    share = float((lasts + 1 - firsts).sum()) / times.size
    if len(spells) > MOST_NAMED_SPELLS and not load.accounts_for(spells):
        spells, share = times[None, [0, -1]], 1.0
    return Offenders(
        ops=moments.count,
        share=share,
        spells=[(start, end) for start, end in (spells / NS).tolist()],
        rate=load.during(spells),
        peak=(float(peak[0, 0]) / NS, float(peak[0, 1]) / NS),
        peak_rate=load.during(peak),
        time_spent={part: total / moments.count / NS for part, total in sums.items()},
        batching_wait=held / moments.count / NS,
    )


def _spells(times: Array) -> Array:
    """The first and last index of each large cluster. Together they hold half or more."""
    gaps = np.diff(times)
    ordered = np.sort(gaps[gaps > 0])
    # Each is held against the shorter ones only, since many long gaps would hide each other.
    is_break = ordered[1:] > _BREAK * ordered.cumsum()[:-1] / np.arange(1, ordered.size)
    is_break[: max(ordered.size // 2 - 1, 0)] = False
    shortest_break = ordered[1:][is_break].min(initial=times[-1] + 1)
    # So few instants are each named.
    cuts = np.flatnonzero(gaps >= (1 if ordered.size < MOST_NAMED_SPELLS else shortest_break))
    clusters = np.column_stack([np.append(0, cuts + 1), np.append(cuts, times.size - 1)])
    sizes = clusters[:, 1] + 1 - clusters[:, 0]
    falling = np.sort(sizes)[::-1]
    needed_for_half = falling[falling.cumsum().searchsorted(times.size / 2)]
    large: Array = clusters[sizes >= min(_STRAY * falling[0], needed_for_half)]
    return large


def _build_up(times: Array) -> Array:
    """The part of a spell in which its ops got furthest ahead of its mean rate.

    A spell lasts until its backlog is gone, so its mean is only what the device can carry.
    """
    count = min(_IN_A_PEAK, times.size - 1)
    mean_gap = gap = (times[-1] - times[0]) / max(times.size - 1, 1)
    for _ in range(2):  # The second time, a higher bar trims what chance has added at the ends.
        ahead = np.arange(times.size) * math.sqrt(mean_gap * gap) - times
        latest = int((ahead[count:] - np.minimum.accumulate(ahead)[: times.size - count]).argmax())
        first, last = int(ahead[: latest + 1].argmin()), latest + count
        gap = (times[last] - times[first]) / max(last - first, 1)
    return times[None, [first, last]]
