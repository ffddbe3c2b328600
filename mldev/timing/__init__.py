"""Timing models: how long a run holds its engine.

Pass one as `timing=` to a `Device`, or to `load` and `deploy`. A plain function from the batch
count to seconds is a timing model too. `Timing` is the type of either.
"""

from mldev.timing.base import ModelTraits, Timing, TimingModel
from mldev.timing.formulas import Linear, Roofline
from mldev.timing.table import Table

__all__ = ["Linear", "ModelTraits", "Roofline", "Table", "Timing", "TimingModel"]
