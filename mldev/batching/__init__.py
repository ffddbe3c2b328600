"""`@mldev.batch`: a function of lists, called with one item at a time."""

from mldev.batching.batched import Batched
from mldev.batching.decorator import batch

__all__ = ["Batched", "batch"]
