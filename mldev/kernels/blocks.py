"""Padding, and the exchange of spatial blocks with the batch or the channels."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mldev.tensor import Array

Margins: TypeAlias = Sequence[tuple[int, int]]
"""`(before, after)` for each axis of the declared shape."""

_SMALL_BLOCK = 16


def grown(shape: Sequence[int], margins: Margins, sign: int = 1) -> tuple[int, ...]:
    return tuple(size + sign * sum(pair) for size, pair in zip(shape, margins, strict=True))


def _interior(shape: Sequence[int], margins: Margins) -> tuple[slice, ...]:
    pairs = zip(shape, margins, strict=True)
    return (slice(None), *(slice(before, size - after) for size, (before, after) in pairs))


def pad(x: Array, margins: Margins, value: ArrayLike) -> Array:
    """`value` is one number, or one for each sample."""
    values = np.reshape(value, (-1, *[1] * len(margins)))
    shape = grown(x.shape[1:], margins)
    result = np.empty_like(x, shape=(max(len(x), len(values)), *shape))
    result[...] = values
    result[_interior(shape, margins)] = x
    return result


def _paired(space: Array, batch: Array, block: Sequence[int]) -> tuple[Array, Array]:
    """Views of the two arrangements in which the same elements have the same index."""
    count = len(block)
    spatial, rest = batch.shape[2 : 2 + count], batch.shape[2 + count :]
    woven = [size for pair in zip(spatial, block, strict=True) for size in pair]
    blocks = space.reshape(*space.shape[:2], *woven, *rest)
    offsets = np.moveaxis(blocks, range(3, 2 + 2 * count, 2), range(1, 1 + count))
    return offsets, batch.reshape(offsets.shape)


def space_to_batch(padded: Array, block: Sequence[int], shape: Sequence[int]) -> Array:
    result = np.empty_like(padded, shape=(len(padded), *shape))
    source, target = _paired(padded, result, block)
    # With the batch innermost in memory, a small block would be NumPy's inner loop.
    for offset in np.ndindex(*block if math.prod(block) <= _SMALL_BLOCK else ()):
        target[:, *offset] = source[:, *offset]
    return result


def batch_to_space(x: Array, block: Sequence[int], crops: Margins, shape: Sequence[int]) -> Array:
    whole = np.empty_like(x, shape=(len(x), *grown(shape, crops)))
    target, source = _paired(whole, x, block)
    target[...] = source
    return whole[_interior(whole.shape[1:], crops)]


def swap_space_and_depth(x: Array, rows: int, columns: int, block: int, to_depth: bool) -> Array:
    """`rows` and `columns` count blocks. The results have the right order but another shape."""
    run = math.prod(x.shape[2:]) // max(1, rows * columns * block)
    middle = (block, columns) if to_depth else (columns, block)
    return x.reshape(len(x) * x.shape[1] * rows, *middle, run).swapaxes(1, 2)
