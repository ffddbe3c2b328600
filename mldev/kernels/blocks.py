"""Padding, and the exchange of spatial blocks with the batch or the channels."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from mldev.tensor import Array

Margins: TypeAlias = Sequence[tuple[int, int]]
"""`(before, after)` for each axis of the declared shape."""


def grown(shape: Sequence[int], margins: Margins, sign: int = 1) -> tuple[int, ...]:
    return tuple(size + sign * sum(pair) for size, pair in zip(shape, margins, strict=True))


def _interior(shape: Sequence[int], margins: Margins) -> tuple[slice, ...]:
    pairs = zip(shape, margins, strict=True)
    return (slice(None), *(slice(before, size - after) for size, (before, after) in pairs))


def pad(x: Array, margins: Margins, value: ArrayLike) -> Array:
    """`value` is one number, or one for each sample."""
    values = np.reshape(value, (-1, *[1] * len(margins)))
    shape = grown(x.shape[1:], margins)
    result = np.empty((max(len(x), len(values)), *shape), x.dtype)
    result[...] = values
    result[_interior(shape, margins)] = x
    return result


def space_to_batch(x: Array, block: Sequence[int], margins: Margins, value: int) -> Array:
    """The results have the right order but another shape."""
    padded, count = pad(x, margins, value), len(block)
    spatial = zip(padded.shape[2:], block, strict=False)
    split = [part for size, side in spatial for part in (size // side, side)]
    blocks = padded.reshape(*padded.shape[:2], *split, math.prod(padded.shape[2 + count :]))
    last = 2 + 2 * count
    return blocks.transpose(0, *range(3, last, 2), 1, *range(2, last, 2), last)


def batch_to_space(x: Array, block: Sequence[int], crops: Margins) -> Array:
    count, batch = len(block), x.shape[1] // math.prod(block)
    spatial, rest = x.shape[2 : 2 + count], x.shape[2 + count :]
    blocks = x.reshape(len(x), *block, batch, *spatial, math.prod(rest))
    woven = [axis for i in range(count) for axis in (count + 2 + i, 1 + i)]
    shape = (batch, *(size * side for size, side in zip(spatial, block, strict=True)), *rest)
    whole = blocks.transpose(0, count + 1, *woven, 2 * count + 2).reshape(len(x), *shape)
    return whole[_interior(shape, crops)]


def swap_space_and_depth(x: Array, rows: int, columns: int, block: int, to_depth: bool) -> Array:
    """`rows` and `columns` count blocks. The results have the right order but another shape."""
    run = math.prod(x.shape[2:]) // max(1, rows * columns * block)
    middle = (block, columns) if to_depth else (columns, block)
    return x.reshape(len(x) * x.shape[1] * rows, *middle, run).swapaxes(1, 2)
