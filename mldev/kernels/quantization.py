"""Conversions between types, with and without scales."""

from typing import Any

import numpy as np

from mldev.conversions import scales_of
from mldev.kernels.elementwise import Operands
from mldev.kernels.fixed_point import quantize_multiplier, rescale, round_away
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo


def quantize(target: TensorInfo) -> Function:
    """It saturates, and NaN becomes the zero point."""
    scales, limits = scales_of(target).astype(np.float32), np.iinfo(target.dtype)
    exact = np.promote_types(target.dtype, np.float32)  # It holds every code.
    zero_point = exact.type(target.zero_point)

    def convert(x: Array) -> Array:
        steps = round_away(x.astype(np.float32, copy=False) / scales)
        codes = np.where(steps == steps, steps, 0).astype(exact, copy=False) + zero_point
        stored: Array = codes.clip(limits.min, limits.max).astype(np.int32).astype(target.dtype)
        return stored

    return convert


def requantize(source: TensorInfo, target: TensorInfo) -> Function:
    operands = Operands((source,), target, (None,))
    if target.dtype.itemsize <= 2:
        return operands.on_steps(operands.to_output(source.scale), np.int32)
    ratio = np.float64(source.scale / target.scale)
    multiplier, exponent = quantize_multiplier(ratio)
    # TFLite's rule wraps if its left shift takes a value out of int32.
    limit = np.int64(2**31 >> max(int(exponent), 0))

    def widen(steps: Array) -> Array:
        beyond = round_away(steps * ratio).clip(-(2**32), 2**32).astype(np.int64)
        fits = (-limit <= steps) & (steps < limit)
        return np.where(fits, rescale(steps, multiplier, exponent), beyond)

    return operands.on_steps(widen)


def dequantize(source: TensorInfo) -> Function:
    if source.dtype.kind not in "iu":
        return lambda x: x.astype(np.float32)
    scales, zero_point = (
        source.per_channel(values).astype(np.float32)
        for values in (source.scales, source.zero_points)
    )
    return lambda x: (x.astype(np.float32) - zero_point) * scales


def cast(source: np.dtype[Any], target: np.dtype[Any]) -> Function:
    """Integers wrap. Floats truncate and saturate, and NaN becomes the highest integer."""
    if source.kind != "f" or target.kind not in "iu":
        return lambda x: x.astype(target, copy=False)
    limits = np.iinfo(target)

    def convert(x: Array) -> Array:
        wide = np.maximum(x.astype(np.float64), limits.min)
        return np.where(wide < limits.max, wide.astype(target), target.type(limits.max))

    return convert
