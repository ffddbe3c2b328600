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
    """Feed an elementwise function short contiguous vectors, if its arrays are laid out alike."""

    def run(x: Array, *others: Array) -> Array:
        for other in others:
            if other.shape != x.shape or other.strides != x.strides:
                return function(x, *others)
        order, back = memory_order(x.strides)
        turned = x.transpose(order)
        flats = [turned.ravel(), *[other.transpose(order).ravel() for other in others]]
        if x.size <= _PIECE:
            return function(*flats).reshape(turned.shape).transpose(back)
        for start in range(0, x.size, _PIECE):
            piece = function(*[flat[start : start + _PIECE] for flat in flats])
            if not start:
                result = np.empty(x.size, piece.dtype)
            result[start : start + _PIECE] = piece
        return result.reshape(turned.shape).transpose(back)

    return run
