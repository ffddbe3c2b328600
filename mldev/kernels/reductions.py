"""Sums, means, products, extremes and their positions. `axes` count in the declared shape."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from mldev.kernels.elementwise import FLOAT, INDEX, NUMERIC, uses_scales
from mldev.kernels.fixed_point import quantize_multiplier, rescale, rescale_wide
from mldev.kernels.layout import Function, memory_order
from mldev.kernels.tables import saturate
from mldev.tensor import Array, TensorInfo

Axes: TypeAlias = tuple[int, ...]
Reduction: TypeAlias = Callable[[TensorInfo, TensorInfo, Axes], Function]
"""Makes a kernel whose results have the right order but any shape."""

_EXACT_IN_FLOAT32 = 2**24
_LONGEST_PRODUCT = 1 << 16
_LARGEST_TABLE = 1 << 15


def _count(source: TensorInfo, axes: Axes) -> int:
    return math.prod(source.shape[axis] for axis in axes)


def _reducer(ufunc: np.ufunc, axes: Axes, **options: Any) -> Function:
    return partial(ufunc.reduce, axis=tuple(axis + 1 for axis in axes), **options)


def _adder(source: TensorInfo, axes: Axes) -> Function:
    """Sums, in float32 for floats and where that is exact, and else in int64."""
    count, is_float = _count(source, axes), source.dtype.kind == "f"
    add = _reducer(np.add, axes, dtype=np.float32 if is_float else np.int64)
    exact = is_float or count * 256**source.dtype.itemsize <= _EXACT_IN_FLOAT32
    if not (exact and source.nb_elements and 1 < count <= _LONGEST_PRODUCT):
        return add
    ones = np.ones(count, np.float32)

    def multiply_by_ones(x: Array) -> Array:
        # BLAS is several times as quick as NumPy's sum over short rows.
        order, back = memory_order(x.strides)
        inner, shape = _block(x.shape, order, axes)
        if not inner:
            return add(x)
        values = x.transpose(order).astype(np.float32, copy=False)
        if inner == 1:
            total: Array = values.reshape(-1, count) @ ones
        else:
            total = ones @ values.reshape(-1, count, inner)
        return total.reshape(shape).transpose(back)

    return multiply_by_ones


@lru_cache(1024)
def _block(shape: Axes, order: Axes, axes: Axes) -> tuple[int, Axes]:
    """How many elements lie inside the reduced axes in memory, and the sums' shape there.

    The count is 0 unless the reduced axes are neighbours.
    """
    reduced = [axis - 1 in axes and shape[axis] > 1 for axis in order]
    kept = tuple(
        1 if is_reduced else shape[a] for a, is_reduced in zip(order, reduced, strict=True)
    )
    first, end = reduced.index(True), len(order) - reduced[::-1].index(True)
    return math.prod(kept[end:]) * (math.prod(kept[first:end]) == 1), kept


def _quantized_sum(source: TensorInfo, target: TensorInfo, axes: Axes, divisor: int) -> Function:
    multiplier, exponent = map(int, quantize_multiplier(source.scale / target.scale))
    bits = min(divisor.bit_length() - 1, 32, 31 + exponent)
    multiplier, exponent = (multiplier << bits) // divisor, exponent - bits
    add, count = _adder(source, axes), _count(source, axes)

    def finish(sums: Array) -> Array:
        steps = rescale(sums.astype(np.int64) - source.zero_point * count, multiplier, exponent)
        return saturate(steps + target.zero_point, target.dtype)

    limits = np.iinfo(source.dtype)
    if count << limits.bits > _LARGEST_TABLE:
        return lambda x: finish(add(x))
    # Negative sums come last, where negative indices find them.
    table = finish(np.r_[: limits.max * count + 1, limits.min * count : 0])
    return lambda x: table[add(x).astype(np.intp)]


def _sum(source: TensorInfo, target: TensorInfo, axes: Axes) -> Function:
    if uses_scales(source):
        return _quantized_sum(source, target, axes, 1)
    add = _adder(source, axes)
    return lambda x: add(x).astype(target.dtype, copy=False)


def _mean(source: TensorInfo, target: TensorInfo, axes: Axes) -> Function:
    count = _count(source, axes)
    if uses_scales(source):
        return _quantized_sum(source, target, axes, max(count, 1))
    add = _adder(source, axes)
    if source.dtype.kind == "f":
        return lambda x: add(x) / count

    def truncated(x: Array) -> Array:
        total = add(x)
        return np.asarray(np.sign(total) * (np.abs(total) // max(count, 1)), target.dtype)

    return truncated


def _product(source: TensorInfo, target: TensorInfo, axes: Axes) -> Function:
    count = _count(source, axes)
    if not (uses_scales(source) and count):
        return _reducer(np.multiply, axes, dtype=source.dtype)
    # TFLite rescales after each factor, by an equal share of the whole ratio.
    multiplier, exponent = quantize_multiplier(source.scale / target.scale ** (1 / count))

    def multiply(x: Array) -> Array:
        steps = np.subtract(x, source.zero_point, dtype=np.int64)
        moved = np.moveaxis(steps, [axis + 1 for axis in axes], range(len(axes)))
        product, *factors = moved.reshape(count, -1)
        for factor in (*factors, 1):
            product = rescale_wide(product * factor, multiplier, exponent).astype(np.int32)
            product = product.astype(np.int64)
        return saturate(product + target.zero_point, target.dtype)

    return multiply


def _extreme(ufunc: np.ufunc, source: TensorInfo, target: TensorInfo, axes: Axes) -> Function:
    """As in TFLite, NaN is passed over, and the search starts from the type's last finite value."""
    limits = np.finfo(source.dtype) if source.dtype.kind == "f" else np.iinfo(source.dtype)
    return _reducer(ufunc, axes, initial=limits.min if ufunc is np.fmax else limits.max)


def _logical(ufunc: np.ufunc, source: TensorInfo, target: TensorInfo, axes: Axes) -> Function:
    return _reducer(ufunc, axes)


REDUCTIONS: dict[str, tuple[tuple[str, ...], Reduction]] = {
    "mean": (NUMERIC, _mean),
    "sum": (NUMERIC, _sum),
    "prod": ((*FLOAT, "int8", "int16", *INDEX), _product),
    "max": (NUMERIC, partial(_extreme, np.fmax)),
    "min": (NUMERIC, partial(_extreme, np.fmin)),
    "any": (("bool",), partial(_logical, np.logical_or)),
    "all": (("bool",), partial(_logical, np.logical_and)),
}
"""Each reduction's types, and the maker of its kernel."""


def arg_extreme(x: Array, axis: int, largest: bool) -> Array:
    """The first position of the extreme along an axis of the array. NaN is passed over."""
    if x.dtype.kind == "f" and np.isnan(x).any():
        x, largest = x == (np.fmax if largest else np.fmin).reduce(x, axis, keepdims=True), True
    positions: Array = x.argmax(axis) if largest else x.argmin(axis)
    return positions


def cumulative_sum(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    ordered = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    if exclusive:
        ordered = np.concatenate([np.zeros_like(ordered[:1]), ordered[:-1]])
    return np.moveaxis(ordered.cumsum(0, x.dtype)[:: -1 if reverse else 1], 0, axis)


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """The `k` largest of each row in falling order, and their positions. Ties keep their order."""
    if not k:
        return x[..., :0], x[..., :0]
    keys = -np.fmax(x, -np.inf) if x.dtype.kind == "f" else ~x.astype(f"i{max(x.itemsize, 4)}")
    # Sorting whole rows would take ten times as long as finding the last key that counts.
    last = np.partition(keys, k - 1)[..., k - 1 : k]
    ahead, tied = keys < last, keys == last
    chosen = ahead | (tied & (tied.cumsum(-1) <= k - ahead.sum(-1, keepdims=True)))
    positions = (np.flatnonzero(chosen) % x.shape[-1]).reshape(*x.shape[:-1], k)
    order = np.argsort(np.take_along_axis(keys, positions, -1), kind="stable")
    positions = np.take_along_axis(positions, order, -1)
    return np.take_along_axis(x, positions, -1), positions
