"""Dynamic range quantization: float inputs meet 8-bit weights by being quantized as they come."""

import numpy as np

from mldev.kernels.fixed_point import round_away
from mldev.tensor import Array


def quantize_dynamically(x: Array, axes: tuple[int, ...], asymmetric: bool) -> tuple[Array, Array]:
    """Quantize to 8 bits with a range of its own for each slice across `axes`, as LiteRT does.

    Returns the codes less their zero point, and the scales, both as float32.
    """
    lowest = x.min(axes, keepdims=True, initial=0)
    highest = x.max(axes, keepdims=True, initial=0)
    if not asymmetric:
        extent = np.maximum(-lowest, highest)
        extent[extent == 0] = 127
        return round_away(x * (127 / extent)), extent / 127

    scale = (highest.astype(np.float64) - lowest) / 255
    scale[scale == 0] = 1
    below, above = lowest / scale, highest / scale
    # The zero point is taken from the end of the range that is nearer to zero.
    zero_point = np.where(128 - below < 127 + above, -128 - below, 127 - above)
    zero_point = round_away(zero_point.clip(-128, 127)).astype(np.float32)
    scale = scale.astype(np.float32)
    codes = round_away(x * (1 / scale) + zero_point)
    codes.clip(-128, 127, codes)
    codes -= zero_point
    return codes, scale
