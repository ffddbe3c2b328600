"""The twelve `rte_ml_io_type` values, and their conversions to and from float32."""

import enum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mldev.errors import ValidationError
from mldev.tensor import Array, TensorInfo, as_dtype

__all__ = ["IOType", "dequantize", "io_type", "quantize", "scales_of"]

_FP8_MAX = 448.0
_QUIET_BIT = 1 << 22


class IOType(enum.IntEnum):
    """`rte_ml_io_type`, with DPDK's numbers. FP8 is E4M3."""

    UNKNOWN = 0
    INT8 = 1
    UINT8 = 2
    INT16 = 3
    UINT16 = 4
    INT32 = 5
    UINT32 = 6
    INT64 = 7
    UINT64 = 8
    FP8 = 9
    FP16 = 10
    FP32 = 11
    BFLOAT16 = 12


_FLOAT_TYPES = {"float8_e4m3fn": "FP8", "float16": "FP16", "float32": "FP32"}


def io_type(dtype: DTypeLike) -> IOType:
    """The `IOType` of a NumPy type, or UNKNOWN for one that rte_mldev lacks."""
    name = as_dtype(dtype).name
    return IOType.__members__.get(_FLOAT_TYPES.get(name, name.upper()), IOType.UNKNOWN)


def quantize(
    values: ArrayLike, dtype: DTypeLike, scale: ArrayLike = 1.0, zero_point: int = 0
) -> Array:
    """Convert real values to a new array of `dtype`, as `rte_ml_io_float32_to_*` does.

    Integer types divide by `scale` in float32, round ties away from zero, add `zero_point` and
    saturate; NaN becomes the zero point. Several scales broadcast against the values. Float types
    take no scale and round ties to even. float16 and bfloat16 overflow to infinity, and float8,
    which has none, saturates at 448.
    """
    target = as_dtype(dtype)
    numbers = _numbers(values)
    if target.kind == "O":
        raise ValidationError("dtype: expected a numeric type, got object")
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        if target.kind in "iu":
            quotients = np.atleast_1d(numbers.astype(np.float32, copy=False) / _scales(scale))
            rounded = _round_and_saturate(quotients, target, _zero_point(zero_point, target))
            return rounded.reshape(np.broadcast_shapes(numbers.shape, np.shape(scale)))
        kind = io_type(target)
        if kind is IOType.UNKNOWN:
            return numbers.astype(target)
        reals = numbers.astype(np.float32)
        if kind is IOType.FP8:
            np.clip(reals, -_FP8_MAX, _FP8_MAX, out=reals)
        elif kind is not IOType.FP32:
            _quieten(reals)
        converted = reals.astype(target, copy=False)
        if kind is IOType.BFLOAT16:
            # ml_dtypes drops a NaN's payload, which DPDK keeps.
            nans = np.isnan(reals)
            converted.view(np.uint16)[nans] = reals.view(np.uint32)[nans] >> 16
        return converted


def dequantize(array: ArrayLike, scale: ArrayLike = 1.0, zero_point: int = 0) -> Array:
    """Convert stored values to a new float32 array, as `rte_ml_io_*_to_float32` does.

    Integers give `scale * (stored - zero_point)`, with an exact subtraction. Other types are cast.
    """
    stored = _numbers(array)
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        if stored.dtype.kind not in "iu":
            reals = stored.astype(np.float32)
            if io_type(stored.dtype) in (IOType.FP16, IOType.BFLOAT16):
                _quieten(reals)
            return reals
        zero = _zero_point(zero_point, stored.dtype)
        if stored.itemsize <= 2:
            steps = np.subtract(stored, zero, dtype=np.float32)
        else:
            # The difference of two 64-bit integers may need 65 bits, but its size fits in 64.
            up = np.subtract(stored.astype(np.uint64), np.uint64(zero % 2**64))
            steps = np.where(
                stored >= zero, up.astype(np.float32), -np.negative(up).astype(np.float32)
            )
        return np.asarray(steps * _scales(scale))


def scales_of(info: TensorInfo) -> Array:
    """A tensor's scale, or its channels' scales shaped to broadcast against its last axes."""
    # A channel of all-zero weights may have scale 0, and any other scale stores it as well.
    return info.per_channel([scale or 1.0 for scale in info.scales or [1.0]])


def _round_and_saturate(quotients: Array, dtype: np.dtype[Any], zero_point: int) -> Array:
    bounds = np.iinfo(dtype)
    # float64 holds any float32 plus a half exactly, or else the float32 is whole already.
    rounded = np.trunc(np.add(quotients, np.copysign(0.5, quotients), dtype=np.float64))
    rounded[np.isnan(rounded)] = 0
    if dtype.itemsize < 8:
        rounded += zero_point
        return np.asarray(np.clip(rounded, bounds.min, bounds.max, out=rounded), dtype)
    # No float holds every 64-bit sum, so walk from the zero point in wrapping integers.
    sizes, below = np.abs(rounded), rounded < 0
    room = np.where(below, np.uint64(zero_point - bounds.min), np.uint64(bounds.max - zero_point))
    steps = np.where(sizes >= 2.0**64, room, np.minimum(sizes.astype(np.uint64), room))
    return np.asarray(np.uint64(zero_point % 2**64) + np.where(below, -steps, steps)).astype(dtype)


def _quieten(reals: Array) -> None:
    reals.view(np.uint32)[np.isnan(reals)] |= _QUIET_BIT


def _numbers(values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValidationError(f"values: expected an array of numbers ({error})") from error
    if array.dtype.kind not in "biuf" and array.dtype.name not in ("bfloat16", "float8_e4m3fn"):
        raise ValidationError(f"values: expected real numbers, got {array.dtype}")
    return array


def _scales(scale: ArrayLike) -> Array:
    scales = _numbers(scale).astype(np.float32)
    if not np.all(np.isfinite(scales) & (scales != 0)):
        raise ValidationError(f"scale: expected a finite float32 other than 0, got {scale!r}")
    return scales


def _zero_point(zero_point: int, dtype: np.dtype[Any]) -> int:
    bounds = np.iinfo(dtype)
    if not isinstance(zero_point, int | np.integer) or not bounds.min <= zero_point <= bounds.max:
        raise ValidationError(f"zero_point: expected a value of type {dtype}, got {zero_point!r}")
    return int(zero_point)
