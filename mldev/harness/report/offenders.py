"""Finding the ops behind a missed term of an SLO: when they came, and where their time went."""

import numpy as np

from mldev.harness.report.figures import PARTS, Check, Offenders
from mldev.harness.report.recorder import Tally
from mldev.harness.scenario.fields import NS
from mldev.tensor import Array

# The spells that are named hold this share of the ops, so that strays do not add to them.
_MOST = 0.8


def offenders(check: Check, tally: Tally, rates: Array, window: float) -> Offenders | None:
    """`rates` has the ops a second of all streams, in each window of `window` seconds."""
    if check.metric == "loss":
        counts, sums = np.array(tally.window_losses), {}
    else:
        slow = tally.slow[check.limit]
        counts, sums = slow.window_counts, dict(zip(PARTS, slow.part_sums.tolist(), strict=True))
    if not (ops := int(counts.sum())):
        return None
    worst_first = np.argsort(-counts, kind="stable")
    last_needed = worst_first[counts[worst_first].cumsum().searchsorted(_MOST * ops)]
    is_bad = counts >= counts[last_needed]
    # A spell starts and ends where `is_bad` changes.
    bounds = np.flatnonzero(np.diff(is_bad, prepend=False, append=False)).reshape(-1, 2) * window
    return Offenders(
        ops=ops,
        share=float(counts[is_bad].sum()) / ops,
        spells=[(start, end) for start, end in bounds.tolist()],
        rate=float(rates[is_bad].mean()),
        time_spent={part: total / ops / NS for part, total in sums.items()},
    )
