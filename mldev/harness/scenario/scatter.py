"""Drawing the exact times of arrivals that a log places only roughly. Times are nanoseconds.

The seeds are fixed, since the draws are part of the log: every run of it meets the same load.
"""

import numpy as np

from mldev.tensor import Array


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


def counted_rows(times: Array, kept: Array, counts: Array, periods: Array) -> Array:
    """The times of each kept row's `counts` ops, which come within its period."""
    # Streams cut from one log must not draw alike.
    rng = np.random.default_rng(int(kept.argmax()))
    drawn: Array = times[kept].repeat(counts) + rng.integers(periods.repeat(counts))
    return drawn
