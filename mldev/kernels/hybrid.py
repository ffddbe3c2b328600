"""Dynamic range quantization: float inputs meet 8-bit weights by being quantized as they come."""

import numpy as np

from mldev.kernels.fixed_point import round_away
from mldev.tensor import Array


def for_each_row(values: Array, x: Array) -> Array:
    """`values` broadcast over all but the last axis of `x`, in the same order in memory."""
    spread = np.empty_like(x[..., :1])
    spread[...] = values
    return spread


def quantize_dynamically(x: Array, axes: tuple[int, ...], asymmetric: bool) -> tuple[Array, Array]:
    """Quantize to 8 bits with a range of its own for each slice across `axes`, as LiteRT does.

    Returns the codes less their zero point, and the scales, both as float32.
    """
    # Images have their channels outermost in memory, so taking that axis first keeps loops long.
    lowest = x.min(-1, keepdims=True, initial=0).min(axes, keepdims=True)
    highest = x.max(-1, keepdims=True, initial=0).max(axes, keepdims=True)
    if not asymmetric:
        extent = np.maximum(-lowest, highest)
        extent[extent == 0] = 127
        return round_away(x * for_each_row(127 / extent, x)), extent / 127

    scale = (highest - lowest).astype(np.float64) / 255
    scale[scale == 0] = 1
    below, above = lowest / scale, highest / scale
    # The zero point is taken from the end of the range that is nearer to zero.
    zero_point = np.where(128 - below < 127 + above, -128 - below, 127 - above)
    zero_point = round_away(zero_point.clip(-128, 127)).astype(np.float32)
    scale = scale.astype(np.float32)
    zero_point = for_each_row(zero_point, x)
    codes = round_away(x * for_each_row(1 / scale, x))
    codes += zero_point
    codes.clip(-128, 127, codes)
    codes -= zero_point
    return codes, scale
