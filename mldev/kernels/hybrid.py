"""Dynamic range quantization: float inputs meet 8-bit weights by being quantized as they come."""

from typing import NamedTuple

import numpy as np

from mldev.kernels.fixed_point import round_away
from mldev.kernels.jit.view import View, apply, fold
from mldev.kernels.layout import Function
from mldev.tensor import Array


class Quantized(NamedTuple):
    """`steps(*operands)` is elementwise, and gives the codes less their zero point, as int16."""

    steps: Function
    operands: tuple[View, ...]
    scales: View


def quantize_dynamically(x: View, axes: tuple[int, ...], asymmetric: bool) -> Quantized:
    """Quantize to 8 bits with a range of its own for each slice across `axes`, as LiteRT does."""
    if not asymmetric:
        extent = fold(np.maximum, np.float32(0), axes, x, terms=np.abs)
        extent = apply(lambda extent: np.where(extent == 0, 127, extent), extent)
        factors, scales = apply(lambda e: 127 / e, extent), apply(lambda e: e / 127, extent)
        return Quantized(lambda x, by: round_away(x * by).astype(np.int16), (x, factors), scales)

    ends = [fold(extreme, np.float32(0), axes, x) for extreme in (np.minimum, np.maximum)]
    scales = apply(lambda lowest, highest: _scale(lowest, highest).astype(np.float32), *ends)
    operands = x, apply(np.reciprocal, scales), apply(_zero_point, *ends)
    return Quantized(_asymmetric_steps, operands, scales)


def _scale(lowest: Array, highest: Array) -> Array:
    scale = (highest - lowest).astype(np.float64) / 255
    return np.where(scale == 0, 1, scale)


def _zero_point(lowest: Array, highest: Array) -> Array:
    """It is taken from the end of the range that is nearer to zero."""
    scale = _scale(lowest, highest)
    below, above = lowest / scale, highest / scale
    zero_point = np.where(128 - below < 127 + above, -128 - below, 127 - above)
    return round_away(zero_point.clip(-128, 127)).astype(np.float32)


def _asymmetric_steps(x: Array, factor: Array, zero_point: Array) -> Array:
    steps: Array = (round_away(x * factor) + zero_point).clip(-128, 127) - zero_point
    return steps.astype(np.int16)
