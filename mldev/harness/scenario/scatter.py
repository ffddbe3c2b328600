"""Drawing the exact times of arrivals that a log places only roughly. Times are nanoseconds.

The seeds are fixed, since the draws are part of the log: every run of it meets the same load.
"""

import numpy as np

from mldev.errors import ValidationError
from mldev.harness.scenario import fields
from mldev.tensor import Array

_REPEATS_LIKE_A_PERIOD = 8


def shared_stamps(times: Array, kept: Array, tick: int) -> tuple[Array, int]:
    """The kept rows' times, and how many of them were spread over the `tick` that they share.

    All rows are drawn for, so that the streams cut from a log add up to the whole of it.
    """
    if tick <= 1:
        return times[kept], 0
    order = times.argsort(kind="stable")
    is_tied = np.diff(times[order]) == 0
    sharing = order[np.append(is_tied, False) | np.append(False, is_tied)]
    del order
    drawn = np.random.default_rng(0).integers(tick, size=sharing.size)
    drawn += times[sharing]
    # Ticks do not overlap, so one sort puts the rows of each in their order.
    drawn.sort()
    times[sharing] = drawn
    return times[kept], int(kept[sharing].sum())


def counted_rows(times: Array, kept: Array, counts: Array, spread: bool, are_rises: bool) -> Array:
    """The times of each kept row's `counts` ops, which come before the next row's time.

    The rise of a counter covers any rows that are missing. A period's own count does not.
    """
    if not 1 <= (total := int(counts.sum(dtype=np.float64))) <= fields.MAX_ARRIVALS:
        raise fields.expected("count_column", f"1 to {fields.MAX_ARRIVALS:,} ops in all", total)
    starts = times[kept]
    if not spread:
        return starts.repeat(counts)
    # Series that are sampled together may leave out their zeros, so each marks the others' periods.
    edges = np.unique(times if np.isin(starts, times[~kept]).any() else starts)
    if edges.size < 2:
        raise ValidationError(
            "count_column: one time stamp does not say how long its ops took to come; add the "
            "next row, or set scatter to false"
        )
    steps = np.diff(edges) if are_rises else _without_gaps(np.diff(edges))
    periods = np.append(steps, steps[-1])[edges.searchsorted(starts)]
    # Streams cut from one log must not draw alike.
    rng = np.random.default_rng(int(kept.argmax()))
    drawn: Array = starts.repeat(counts) + rng.integers(periods.repeat(counts))
    return drawn


def _without_gaps(steps: Array) -> Array:
    """In a regular log, a long step is one period and then a gap."""
    usual = np.sort(steps)[(steps.size - 1) // 2]
    if np.isclose(steps, usual, rtol=0.05).sum() < max(3, steps.size / 2):
        return steps
    is_long = steps > 1.5 * usual
    repeats = is_long[1:] & np.isclose(steps[1:], steps[:-1], rtol=0.05)
    if (start := repeats.tobytes().find(b"\1" * _REPEATS_LIKE_A_PERIOD)) >= 0:
        raise ValidationError(
            f"count_column: most rows are {usual / fields.NS:g} s apart, but a stretch of them "
            f"{steps[start] / fields.NS:g} s. If zeros were left out there, add them; if the "
            "period changed, make each part a log of its own, with one origin"
        )
    return np.where(is_long, usual, steps)
