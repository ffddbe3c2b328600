"""Conversions between types, with and without scales."""

from typing import Any

import numpy as np

from mldev.conversions import scales_of
from mldev.kernels.elementwise import Operands
from mldev.kernels.fixed_point import round_away
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo


def quantize(target: TensorInfo) -> Function:
    scales, zero_point = scales_of(target).astype(np.float32), np.int32(target.zero_point)
    limits = np.iinfo(target.dtype)

    def convert(x: Array) -> Array:
        # As in TFLite, the processor decides what NaN and quotients beyond int32 become.
        codes = round_away(x.astype(np.float32, copy=False) / scales).astype(np.int32)
        codes += zero_point
        return codes.clip(limits.min, limits.max).astype(target.dtype)

    return convert


def requantize(source: TensorInfo, target: TensorInfo) -> Function:
    operands = Operands((source,), target, (None,))
    return operands.on_steps(operands.to_output(source.scale), np.int32)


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
