"""Keeping the temporary arrays of a NumPy kernel small."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mldev.tensor import Array

Function: TypeAlias = Callable[..., Array]

# The temporaries for this many elements stay in the cache.
_PIECE = 1 << 15


def in_pieces(function: Function) -> Function:
    """Feed an elementwise function short vectors, if its arrays are large and have one shape."""

    def run(x: Array, *others: Array) -> Array:
        if x.size <= _PIECE or any(other.shape != x.shape for other in others):
            return function(x, *others)
        flats = [array.ravel() for array in (x, *others)]
        pieces = [
            function(*[flat[start : start + _PIECE] for flat in flats])
            for start in range(0, x.size, _PIECE)
        ]
        return np.concatenate(pieces).reshape(x.shape)

    return run
