"""Telling the host's rare stalls from a model's usual runs, and sharing them among batch counts.

A stall comes with the passing of time, and falls on whichever count is being measured. Left there,
it would be too frequent at that count and missing from all the others.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# The share of all runs that may be stalls. A spread holds what is more common, with its spells.
_RARE = 0.01
_FEWEST_RUNS = 10


class Stall(NamedTuple):
    """A run is held up for `seconds`, with the probability `chance`."""

    seconds: float
    chance: float


def lost_seconds(stalls: Iterable[Stall]) -> float:
    """What they add to the mean run."""
    return math.fsum(seconds * chance for seconds, chance in stalls)


class _Runs:
    """Those of one count. A stall of no more than `bar` cannot be told from a slow run."""

    def __init__(self, times: list[float], median: float, too_common: float) -> None:
        self.median, self.size, self.bar = median, len(times), max(median, too_common)
        self.usual = [seconds for seconds in times if seconds - median <= self.bar]
        self.stalls = [seconds - median for seconds in times if seconds - median > self.bar]


def separate(
    samples: Mapping[int, list[float]],
) -> tuple[dict[int, list[float]], dict[int, list[Stall]]]:
    """Each count's usual runs, in their order, and its share of the stalls."""
    medians = {
        batches: median
        for batches, times in samples.items()
        if len(times) >= _FEWEST_RUNS and (median := statistics.median(times))
    }
    excesses = sorted(seconds - medians[n] for n in medians for seconds in samples[n])
    too_common = excesses[-1 - math.ceil(_RARE * len(excesses))] if excesses else 0.0
    counts = {n: _Runs(samples[n], median, too_common) for n, median in medians.items()}
    # A stall comes once in all the time for which it would have been noticed.
    watched = [
        (seconds, sum(runs.size * runs.median for runs in counts.values() if runs.bar < seconds))
        for finder in counts.values()
        for seconds in finder.stalls
    ]
    usual = {**samples, **{batches: runs.usual for batches, runs in counts.items()}}
    return usual, {batches: _grouped(_share(runs, watched)) for batches, runs in counts.items()}


def _share(runs: _Runs, watched: list[tuple[float, float]]) -> list[Stall]:
    shared = [Stall(each, runs.median / span) for each, span in watched if each > runs.bar]
    expected = runs.size * sum(stall.chance for stall in shared)
    is_chance = abs(len(runs.stalls) - expected) <= 1 + 3 * math.sqrt(expected)
    if is_chance and expected < runs.size / 2:
        return shared
    # These do not come with time: a remote call, say, is late as often at any size.
    return [Stall(seconds, 1 / runs.size) for seconds in runs.stalls]


def _grouped(stalls: list[Stall]) -> list[Stall]:
    """One for each half doubling of length, so that a long profile makes no long table."""
    groups = defaultdict(list)
    for stall in sorted(stalls):
        groups[math.floor(2 * math.log2(stall.seconds))].append(stall)
    chances = [math.fsum(stall.chance for stall in group) for group in groups.values()]
    return [
        Stall(lost_seconds(group) / chance, chance)
        for group, chance in zip(groups.values(), chances, strict=True)
    ]
