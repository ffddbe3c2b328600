"""Functions of 8-bit and 16-bit values as lookup tables, filled at load."""

from typing import Any

import numpy as np

from mldev.kernels.fixed_point import round_away
from mldev.kernels.jit.formula import Term
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo

_INT16 = np.iinfo(np.int16)
_SEGMENTS = 512


def _every_code(dtype: np.dtype[Any]) -> Array:
    """Each value of the type, at the position that its bits spell."""
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def table_of(entries: Array) -> Function:
    """The function that finds the entry for the bits of each 8-bit or 16-bit element."""

    def look_up(codes: Any) -> Any:
        indices = codes.view(f"u{codes.dtype.itemsize}")
        return indices.look_up(entries) if isinstance(codes, Term) else entries.take(indices)

    return look_up


def tabulate(function: Function, dtype: np.dtype[Any]) -> Function:
    """A quick equivalent of an elementwise function of one 8-bit or 16-bit array."""
    return table_of(function(_every_code(dtype)))


def saturate(values: Array, dtype: np.dtype[Any]) -> Array:
    limits = np.iinfo(dtype)
    return values.clip(limits.min, limits.max).astype(dtype)


def sample_8_bit(transform: Function, source: TensorInfo, target: TensorInfo) -> Function:
    """TFLite's 8-bit table of a float32 function: dequantize, transform, quantize."""
    inverse = np.float32(1) / np.float32(target.scale)

    def convert(codes: Array) -> Array:
        reals = np.subtract(codes, source.zero_point, dtype=np.float32) * np.float32(source.scale)
        steps = round_away(transform(reals) * inverse) + target.zero_point
        return saturate(steps, target.dtype)

    return convert


def sample_16_bit(
    transform: Function,
    input_scale: np.floating[Any],
    input_zero_point: int,
    output_scale: np.floating[Any],
) -> Function:
    """TFLite's 16-bit table: 512 straight segments, computed in the float type of the scales."""
    first, last = (input_scale * (code - input_zero_point) for code in (_INT16.min, _INT16.max))
    step = (last - first) / _SEGMENTS
    inverse = 65536 / (output_scale * _INT16.max - output_scale * _INT16.min)
    points = first + np.arange(_SEGMENTS + 1).astype(input_scale.dtype) * step
    exact = transform(points) * inverse
    starts = round_away(exact[:-1])
    # Each segment moves by half of the error at its middle.
    middles = round_away(transform(points[:-1] + step / 2) * inverse)
    starts -= round_away((round_away((exact[1:] + starts) / 2) - middles) / 2)
    end = round_away(transform(np.array([last])) * inverse)
    knots = saturate(np.concatenate([starts, end]), np.dtype(np.int16))
    bases, slopes = knots.astype(np.int32), np.diff(knots).astype(np.int32)

    def interpolate(codes: Array) -> Array:
        segment = (codes >> 7) + _SEGMENTS // 2
        values: Array = bases[segment] + ((slopes[segment] * (codes & 127) + 64) >> 7)
        return values.astype(np.int16)

    return interpolate
