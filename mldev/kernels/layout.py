"""Working on arrays in the order that they have in memory.

Convolutions return views whose memory is channels-first. Ufuncs keep such an order, but `take`,
`reshape` and `tobytes` would pay for a transposition, and the next convolution for another.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mldev.tensor import Array

Function: TypeAlias = Callable[..., Array]

# The temporaries for this many elements stay in the cache.
_PIECE = 1 << 15


@functools.lru_cache(1024)
def memory_order(strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes from the outermost in memory to the innermost, and the order that undoes it."""
    order = sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))
    return tuple(order), tuple(map(order.index, range(len(order))))


def in_pieces(function: Function) -> Function:
    """An elementwise function of any array, from one of short contiguous vectors."""

    def run(x: Array) -> Array:
        order, back = memory_order(x.strides)
        turned = x.transpose(order)
        flat = turned.ravel()
        result = function(flat[:_PIECE])
        if len(flat) > _PIECE:
            first, result = result, np.empty(len(flat), result.dtype)
            result[:_PIECE] = first
            for start in range(_PIECE, len(flat), _PIECE):
                result[start : start + _PIECE] = function(flat[start : start + _PIECE])
        return result.reshape(turned.shape).transpose(back)

    return run
