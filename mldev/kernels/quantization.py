"""Conversions between types, with and without scales."""

from typing import Any

import numpy as np

from mldev.kernels.elementwise import Operands, tabulated
from mldev.kernels.fixed_point import round_away
from mldev.kernels.layout import Function, in_pieces
from mldev.tensor import Array, TensorInfo


def _scales(tensor: TensorInfo) -> Array:
    """The scales, shaped to broadcast against the tensor."""
    axis = tensor.quantized_dimension
    shape = () if axis is None else (-1, *[1] * (tensor.rank - axis - 1))
    return np.array(tensor.scales or 1, np.float32).reshape(shape)


def quantize(target: TensorInfo) -> Function:
    scales, zero_point = _scales(target), np.int32(target.zero_point)
    limits = np.iinfo(target.dtype)
    low, high = np.int32(limits.min), np.int32(limits.max)

    def convert(x: Array) -> Array:
        # As in TFLite, the processor decides what NaN and quotients beyond int32 become.
        codes = round_away(x.astype(np.float32, copy=False) / scales).astype(np.int32)
        codes += zero_point
        return codes.clip(low, high, out=codes).astype(target.dtype)

    return in_pieces(convert) if target.quantized_dimension is None else convert


def requantize(source: TensorInfo, target: TensorInfo) -> Function:
    operands = Operands((source,), target, (None,))
    return tabulated(operands.on_steps(operands.to_output(source.scale)), operands)


def dequantize(source: TensorInfo) -> Function:
    if source.dtype.kind not in "iu":
        return lambda x: x.astype(np.float32)
    scales, zero_point = _scales(source), np.float32(source.zero_point)

    def convert(x: Array) -> Array:
        reals = x.astype(np.float32)
        reals -= zero_point
        reals *= scales
        return reals

    return convert


def cast(source: np.dtype[Any], target: np.dtype[Any]) -> Function:
    """Integers wrap. Floats truncate and saturate, and NaN becomes the highest integer."""
    if source.kind != "f" or target.kind not in "iu":
        return lambda x: x.astype(target, copy=False)
    limits = np.iinfo(target)

    def convert(x: Array) -> Array:
        wide = np.maximum(x, limits.min, dtype=np.float64)
        return np.where(wide < limits.max, wide.astype(target), target.type(limits.max))

    return convert
