"""Sums, means, products, extremes and their positions. `axes` count in the declared shape."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from mldev.kernels.elementwise import FLOAT, INDEX, NUMERIC, uses_scales
from mldev.kernels.fixed_point import encoder, output_rescaler, quantize_multiplier, rescale_wide
from mldev.kernels.jit.view import apply, fold
from mldev.kernels.layout import Function
from mldev.kernels.tables import saturate
from mldev.tensor import Array, TensorInfo

Axes: TypeAlias = tuple[int, ...]
Reduction: TypeAlias = Callable[[TensorInfo, TensorInfo, Axes], Function]
"""Makes a kernel whose results have the right order but any shape."""


def _count(source: TensorInfo, axes: Axes) -> int:
    return math.prod(source.shape[axis] for axis in axes)


def _reducer(ufunc: np.ufunc, axes: Axes, **options: Any) -> Function:
    return partial(ufunc.reduce, axis=tuple(axis + 1 for axis in axes), **options)


def lowest(dtype: np.dtype[Any]) -> Any:
    """The type's lowest finite value, as a NumPy scalar."""
    return dtype.type(np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min)


def sum_type(dtype: np.dtype[Any], count: int) -> np.dtype[Any]:
    """The type in which to add up that many values."""
    if dtype.kind == "f":
        return dtype
    return np.dtype(np.int32 if count << 8 * dtype.itemsize < 2**31 else np.int64)


def _folder(ufunc: np.ufunc, initial: Any, axes: Axes) -> Function:
    return partial(fold, ufunc, initial, [axis + 1 for axis in axes])


def _summing(finish: Function, source: TensorInfo, axes: Axes) -> Function:
    add = _folder(np.add, sum_type(source.dtype, _count(source, axes)).type(0), axes)
    return lambda x: apply(finish, add(x))


def _quantized_sum(source: TensorInfo, target: TensorInfo, axes: Axes, divisor: int) -> Function:
    multiplier, exponent = map(int, quantize_multiplier(source.scale / target.scale))
    bits = min(divisor.bit_length() - 1, 32, 31 + exponent)
    rescale = output_rescaler((multiplier << bits) // divisor, exponent - bits)
    encode, at_zero = encoder(None, target), np.int64(source.zero_point * _count(source, axes))
    return _summing(lambda sums: encode(rescale((sums - at_zero).astype(np.int32))), source, axes)


def _sum(source: TensorInfo, target: TensorInfo, axes: Axes) -> Function:
    if uses_scales(source):
        return _quantized_sum(source, target, axes, 1)
    return _folder(np.add, target.dtype.type(0), axes)


def _mean(source: TensorInfo, target: TensorInfo, axes: Axes) -> Function:
    count = _count(source, axes)
    if uses_scales(source):
        return _quantized_sum(source, target, axes, max(count, 1))
    if source.dtype.kind == "f":
        return _summing(lambda sums: sums / np.float32(count), source, axes)

    def truncated(total: Array) -> Array:
        return np.asarray(np.sign(total) * (np.abs(total) // max(count, 1)), target.dtype)

    return _summing(truncated, source, axes)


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
    start = lowest(source.dtype)
    if ufunc is np.fmin:
        start = -start if source.dtype.kind == "f" else ~start
    return _folder(ufunc, start, axes)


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


def takes_views(operation: str, source: TensorInfo) -> bool:
    """Whether a reduction's kernel can be generated."""
    is_real = source.dtype.kind == "f" or uses_scales(source)
    return operation in ("sum", "max", "min") or (operation == "mean" and is_real)


def arg_extreme(x: Array, axis: int, largest: bool) -> Array:
    """The first position of the extreme along an axis of the array. NaN is passed over."""
    if x.dtype.kind == "f" and np.isnan(x).any():
        x, largest = x == (np.fmax if largest else np.fmin).reduce(x, axis, keepdims=True), True
    positions: Array = x.argmax(axis) if largest else x.argmin(axis)
    return positions


def arg_extreme_of_codes(
    source: TensorInfo, axis: int, largest: bool, dtype: DTypeLike
) -> Function:
    """`arg_extreme` for integers of up to 16 bits, and for views too.

    Each value becomes a key with its position in the low bits, so one minimum finds both.
    """
    length = source.shape[axis]
    span = 1 << (length - 1).bit_length()
    key = np.min_scalar_type(-span << 8 * source.dtype.itemsize).type
    positions = np.arange(length, dtype=key).reshape(-1, *[1] * (source.rank - 1 - axis))
    factor, mask = key(-span if largest else span), key(span - 1)

    def find(x: Array) -> Array:
        least = fold(
            np.fmin, key(np.iinfo(key).max), [axis + 1], x, terms=lambda x: x * factor + positions
        )
        found: Array = apply(lambda keys: (keys & mask).astype(dtype), least)
        return found

    return find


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
