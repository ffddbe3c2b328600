"""Padding, and the exchange of spatial blocks with the batch or the channels."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np

from mldev.kernels.jit.formula import Recording
from mldev.kernels.jit.view import View
from mldev.kernels.layout import Function
from mldev.tensor import Array

Margins: TypeAlias = Sequence[tuple[int, int]]
"""`(before, after)` for each axis of the declared shape."""


def grown(shape: Sequence[int], margins: Margins, sign: int = 1) -> tuple[int, ...]:
    return tuple(size + sign * sum(pair) for size, pair in zip(shape, margins, strict=True))


def _interior(shape: Sequence[int], margins: Margins) -> tuple[slice, ...]:
    pairs = zip(shape, margins, strict=True)
    return (slice(None), *(slice(before, size - after) for size, (before, after) in pairs))


def _frame(result: Array, margins: Margins, value: Any) -> Array:
    """Fill the margins of `result`, and return what lies within them."""
    for axis, (before, after) in enumerate(margins, 1):
        lead, end = (slice(None),) * axis, result.shape[axis] - after
        if before == after == 1:  # The usual frame takes half the calls.
            result[*lead, ::end] = value
        elif before or after:
            result[*lead, :before] = result[*lead, end:] = value
        result = result[*lead, before:end]
    return result


def pad(x: Array, margins: Margins, value: Any) -> Array:
    """`value` is one number, or an array with one for each sample."""
    values = (
        value.reshape(-1, *[1] * len(margins)) if hasattr(value, "shape") else np.array([value])
    )
    shape = grown(x.shape[1:], margins)
    result = np.empty_like(x, shape=(max(len(x), len(values)), *shape))
    _frame(result, margins, values)[...] = x
    return result


def mirror_pad(x: Array, margins: Margins, repeats_edge: bool) -> Array:
    """Pad with the reflection of `x`, which is at least as wide as each margin."""
    shape, gap = grown(x.shape[1:], margins), 0 if repeats_edge else 1
    result = np.empty_like(x, shape=(len(x), *shape))
    result[_interior(shape, margins)] = x
    for axis, (before, after) in enumerate(margins, 1):
        lead = (slice(None),) * axis
        for side, width in (result, before), (result[*lead, ::-1], after):
            side[*lead, :width][*lead, ::-1] = side[*lead, width + gap : 2 * width + gap]
    return result


def framed(
    x: View, margins: Margins, value: float, convert: Function | None = None, *others: Any
) -> View:
    """A packed view of the elementwise `convert(x, *others)`, padded with `value`."""
    has_frame = any(map(any, margins))
    if convert is None:
        is_ready = x.is_packed and not has_frame
        return x if is_ready else cast(View, pad(cast(Array, x), margins, value))
    if not has_frame:
        return x.stretch.map(convert, [x, *others])
    dtype = Recording(convert, [one.dtype for one in (x, *others)]).dtype
    result = x.stretch.empty((1, *grown(x.shape[1:], margins)), dtype)
    x.stretch.map(convert, [x, *others], cast(View, _frame(cast(Array, result), margins, value)))
    return result


def _paired(space: Array, batch: Array, block: Sequence[int]) -> tuple[Array, Array]:
    """Views of the two arrangements in which the same elements have the same index."""
    count = len(block)
    spatial, rest = batch.shape[2 : 2 + count], batch.shape[2 + count :]
    woven = [size for pair in zip(spatial, block, strict=True) for size in pair]
    blocks = space.reshape(*space.shape[:2], *woven, *rest)
    inner = range(3, 2 + 2 * count, 2)
    offsets = blocks.transpose((0, *inner, *(i for i in range(1, blocks.ndim) if i not in inner)))
    return offsets, batch.reshape(offsets.shape)


def space_to_batch(padded: Array, block: Sequence[int], shape: Sequence[int]) -> Array:
    result = np.empty_like(padded, shape=(len(padded), *shape), order="C")
    source, target = _paired(padded, result, block)
    target[...] = source
    return result


def batch_to_space(x: Array, block: Sequence[int], crops: Margins, shape: Sequence[int]) -> Array:
    whole = np.empty_like(x, shape=(len(x), *grown(shape, crops)), order="C")
    target, source = _paired(whole, x, block)
    target[...] = source
    return whole[_interior(whole.shape[1:], crops)]


def swap_space_and_depth(x: Array, rows: int, columns: int, block: int, to_depth: bool) -> Array:
    """`rows` and `columns` count blocks. The results have the right order but another shape."""
    run = math.prod(x.shape[2:]) // max(1, rows * columns * block)
    middle = (block, columns) if to_depth else (columns, block)
    return x.reshape(len(x), x.shape[1] * rows, *middle, run).transpose((0, 1, 3, 2, 4))
