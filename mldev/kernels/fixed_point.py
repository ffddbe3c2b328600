"""TFLite's fixed-point arithmetic. Every function takes arrays or numbers, and works in int64."""

import numpy as np
from numpy.typing import ArrayLike

from mldev.errors import ValidationError
from mldev.tensor import Array, TensorInfo

INT32_MAX = 2**31 - 1

ACTIVATION_BOUNDS: dict[str | None, tuple[float, float]] = {
    None: (-np.inf, np.inf),
    "relu": (0.0, np.inf),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
    "relu_0_to_1": (0.0, 1.0),
}


def round_away(x: ArrayLike) -> Array:
    """C's `round`: to the nearest whole number, ties away from zero. The float type is kept."""
    values = np.asarray(x)
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    # Adding a whole half would carry 0.49999997 up to 1. `clip` is a much quicker `copysign` here:
    # a value within the bounds is only doubled, and still truncates to 0.
    under_half = np.nextafter(values.dtype.type(0.5), values.dtype.type(0))
    rounded: Array = np.trunc(values + values.clip(-under_half, under_half))
    return rounded


def quantize_multiplier(ratio: ArrayLike) -> tuple[Array, Array]:
    """Split `ratio` into `(m, e)` with `ratio ~ m * 2**(e - 31)`, as QuantizeMultiplier does."""
    fraction, exponent = np.frexp(np.asarray(ratio, np.float64))
    multiplier = round_away(fraction * 2.0**31).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, exponent = multiplier >> carried, exponent.astype(np.int64) + carried
    representable = exponent >= -31
    return multiplier * representable, exponent * representable


def high_multiply(a: ArrayLike, b: ArrayLike) -> Array:
    """gemmlowp's SaturatingRoundingDoublingHighMul of int32 values. Ties go up."""
    product: Array = np.minimum((np.multiply(a, b, dtype=np.int64) + 2**30) >> 31, INT32_MAX)
    return product


def rounding_shift(x: ArrayLike, bits: ArrayLike) -> Array:
    """gemmlowp's RoundingDivideByPOT: `x / 2**bits`, ties away from zero."""
    values, count = np.asarray(x, np.int64), np.asarray(bits, np.int64)
    half = (1 << count) >> 1
    shifted: Array = (values + half - ((values < 0) & (count > 0))) >> count
    return shifted


def rescale(x: ArrayLike, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
    """MultiplyByQuantizedMultiplier for int32 values, which rounds twice."""
    # The reference shifts left in int32, so it wraps.
    raised = (np.asarray(x, np.int64) << np.maximum(exponent, 0)).astype(np.int32)
    return rounding_shift(high_multiply(raised, multiplier), np.maximum(np.negative(exponent), 0))


def narrow_multiplier(multiplier: ArrayLike) -> Array:
    """A 31-bit multiplier rounded to 15 bits."""
    narrowed: Array = np.minimum((np.asarray(multiplier, np.int64) + 2**15) >> 16, 2**15 - 1)
    return narrowed


def rescale_wide(x: ArrayLike, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
    """MultiplyByQuantizedMultiplier for int64 accumulators: a 16-bit multiplier, one rounding."""
    bits = 15 - np.asarray(exponent, np.int64)
    product = np.asarray(x, np.int64) * narrow_multiplier(multiplier)
    scaled: Array = (product + (1 << (bits - 1))) >> bits
    return scaled


def activation_range(activation: str | None, info: TensorInfo) -> tuple[float, float]:
    """The stored values of `info` that a fused activation lets through, both ends included.

    They are Python ints for an integer type. For a float type they may be infinite.
    """
    if activation not in ACTIVATION_BOUNDS:
        known = ", ".join(name for name in ACTIVATION_BOUNDS if name)
        raise ValidationError(f"fused activation: expected one of {known}, got {activation!r}")
    bounds = ACTIVATION_BOUNDS[activation]
    if info.dtype.kind not in "iu":
        return bounds
    limits = np.iinfo(info.dtype)
    with np.errstate(over="ignore"):
        steps = round_away(np.array(bounds, np.float32) / np.float32(info.scale)).tolist()
    low, high = (int(min(max(step + info.zero_point, limits.min), limits.max)) for step in steps)
    return low, high
