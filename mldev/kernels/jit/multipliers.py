"""The ways in which processors multiply and add."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Multiplier(NamedTuple):
    """One instruction adds `depth` products of `inputs` and `weights` to each of its `sums`."""

    inputs: np.dtype[Any]
    weights: np.dtype[Any]
    sums: np.dtype[Any]
    depth: int


def _multiplier(inputs: str, weights: str, sums: str, depth: int) -> Multiplier:
    return Multiplier(np.dtype(inputs), np.dtype(weights), np.dtype(sums), depth)


FLOATS = _multiplier("float32", "float32", "float32", 1)
LONGS = _multiplier("int32", "int32", "int64", 1)
SHORTS = _multiplier("int16", "int16", "int32", 1)
X86_SHORTS = _multiplier("int16", "int16", "int32", 2)
X86_BYTES = _multiplier("uint8", "int8", "int32", 4)
ARM_BYTES = _multiplier("int8", "int8", "int32", 4)


class Sums(NamedTuple):
    """How a layer sums its products.

    The sums start from `initial`, and `finish(sums, *columns)` is the elementwise function that
    makes outputs of them. `initial` and the columns are arrays or views, with a value for each
    output channel. Each weight is `excess` too large, so that it fits the multiplier's type.
    With None in place of 0, the kernel has no code for that. With `has_headroom`, the weights
    are an array, and they and the inputs are 9-bit numbers in 16 bits. So sums of a few fit too.
    """

    multiplier: Multiplier
    initial: Any
    finish: Callable[..., Any]
    columns: tuple[Any, ...] = ()
    excess: int | None = None
    has_headroom: bool = False
