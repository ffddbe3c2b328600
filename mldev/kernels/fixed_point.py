"""TFLite's fixed-point arithmetic, for NumPy's kernels and generated ones alike.

The functions take arrays or numbers, and all but `quantize_multiplier` also a formula's terms.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mldev.errors import ValidationError
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo

INT32_MAX = 2**31 - 1
_SATURATING_EXPONENT = 18  # One step then passes the range of any 16-bit output.

ACTIVATION_BOUNDS: dict[str | None, tuple[float, float]] = {
    None: (-np.inf, np.inf),
    "relu": (0.0, np.inf),
    "relu6": (0.0, 6.0),
    "relu_n1_to_1": (-1.0, 1.0),
    "relu_0_to_1": (0.0, 1.0),
}


def _array(x: ArrayLike, dtype: DTypeLike = np.int64) -> Any:
    """`np.asarray`, which also lets terms through."""
    values: Any = x if hasattr(x, "astype") else np.asarray(x)
    return values.astype(dtype, copy=False)


def round_away(x: ArrayLike) -> Array:
    """C's `round`: to the nearest whole number, ties away from zero. The float type is kept."""
    is_single = getattr(x, "dtype", None) == np.float32
    rounded: Array = np.trunc(_nudged(_array(x, np.float32 if is_single else np.float64)))
    return rounded


def _nudged(values: Array) -> Array:
    """What truncates to `round_away(values)`."""
    # Adding a whole half would carry 0.49999997 up to 1. `clip` is a much quicker `copysign` here:
    # a value within the bounds is only doubled, and still truncates to 0.
    under_half = _under_half(values.dtype)
    nudged: Array = values + values.clip(-under_half, under_half)
    return nudged


@functools.cache
def _under_half(dtype: np.dtype[Any]) -> float:
    return float(np.nextafter(dtype.type(0.5), dtype.type(0)))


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
    product: Array = np.minimum((_array(a) * _array(b) + 2**30) >> 31, INT32_MAX)
    return product


def rounding_shift(x: ArrayLike, bits: ArrayLike) -> Array:
    """gemmlowp's RoundingDivideByPOT: `x / 2**bits`, ties away from zero."""
    values, count = _array(x), _array(bits)
    half = (1 << count) >> 1
    shifted: Array = (values + half - ((values < 0) & (count > 0))) >> count
    return shifted


def rescaler(multiplier: ArrayLike, exponent: ArrayLike, negatives: bool = True) -> Function:
    """MultiplyByQuantizedMultiplier, as a function of int32 values that keeps their array's type.

    It is `rounding_shift(high_multiply(x << left, multiplier), right)`, as one shift whose ties go
    by the sign. Without `negatives`, a negative result may be 1 too large.
    """
    left, right = np.maximum(exponent, 0), np.maximum(np.negative(exponent), 0).astype(np.int64)
    right = np.where(np.equal(multiplier, 0), 1, right)  # So that a dead channel `shrinks` too.
    # The reference shifts left in int32, so it wraps.
    factor = _array(multiplier, np.int32) * (left < 32)
    left = np.minimum(left, 31).astype(np.int32)
    halves = 2**30 + ((1 << right) >> 1 << 31)
    shrinks, grows = right.all(), left.any()
    tie, has_ties = (right > 0) * np.int64(2**31), negatives and right.any()

    def rescale(x: Array) -> Array:
        values = x.astype(np.int32)
        total = (values << left if grows else values).astype(np.int64) * factor
        total = total + (np.where(total < 0, halves - tie, halves) if has_ties else halves)
        if shrinks:  # Vector units shift 32-bit lanes more easily.
            result: Array = (total >> 32).astype(np.int32) >> (right - 1).astype(np.int32)
        else:
            result = total >> (right + 31)
        return result.astype(x.dtype)

    return rescale


def output_rescaler(multiplier: ArrayLike, exponent: ArrayLike, negatives: bool = True) -> Function:
    """The `rescaler` before an `encoder` of up to 16 bits. It saturates where that one wraps."""
    exponent = np.minimum(exponent, _SATURATING_EXPONENT)
    rescale = rescaler(multiplier, exponent, negatives)
    return _saturating(rescale, exponent, np.int32(INT32_MAX)) if exponent.max() > 0 else rescale


def wide_output_rescaler(multiplier: ArrayLike, exponent: ArrayLike) -> Function:
    """The same for `rescale_wide`, from int64 to int32."""
    exponent = np.minimum(exponent, _SATURATING_EXPONENT)
    return _saturating(
        lambda x: rescale_wide(x, multiplier, exponent).astype(np.int32), exponent, np.int64(2**47)
    )


def keeps_negatives(activation: str | None, info: TensorInfo) -> bool:
    """Whether their `encoder` lets any value below the zero point through."""
    return activation_range(activation, info)[0] < info.zero_point


def _saturating(rescale: Function, exponent: Array, most: np.signedinteger[Any]) -> Function:
    """Cut values at `most`, or sooner where their results pass 2**22, far beyond any output."""
    limit = np.minimum(1 << (24 - exponent), most).astype(most.dtype)
    return lambda x: rescale(x.clip(-limit, limit))


def rescale(x: ArrayLike, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
    """`rescaler`'s result in int64."""
    return rescaler(multiplier, exponent)(_array(x))


def rescale_in_floats(x: Array, ratio: Array) -> Array:
    """`round(x * ratio)` in float64, as int32. It saturates at 2**30, far past any output."""
    steps = _nudged(x * ratio)
    if x.dtype != np.int32 or ratio.max() > 0.5:
        steps = steps.clip(-(2**30), 2**30)
    return steps.astype(np.int32)


def rescale_wide(x: ArrayLike, multiplier: ArrayLike, exponent: ArrayLike) -> Array:
    """MultiplyByQuantizedMultiplier for int64 accumulators: a 16-bit multiplier, one rounding."""
    narrow = np.minimum((_array(multiplier) + 2**15) >> 16, 2**15 - 1)
    bits = 15 - _array(exponent)
    # The reference has no result for a shift under 1.
    narrow, bits = narrow << np.maximum(1 - bits, 0), np.maximum(bits, 1)
    scaled: Array = (_array(x) * narrow + (1 << (bits - 1))) >> bits
    return scaled


def encoder(activation: str | None, info: TensorInfo) -> Function:
    """The function from signed distances from the zero point to the clamped values of `info`."""
    bounds, limits = activation_range(activation, info), np.iinfo(info.dtype)
    dtype = np.dtype(f"i{min(2 * info.dtype.itemsize, 8)}")
    low, high, zero_point = np.array([*bounds, info.zero_point], dtype)

    def encode(steps: Array) -> Array:
        # Saturating to the limits of a type is one instruction, and halves the work after it.
        if dtype == np.int16:
            codes = _to_shorts(_to_shorts(steps).astype(np.int32) + zero_point)
        else:
            codes = steps + zero_point
        if bounds == (limits.min, limits.max):
            return codes.clip(limits.min, limits.max).astype(info.dtype)
        return codes.clip(low, high).astype(info.dtype)

    return encode


def _to_shorts(x: Array) -> Array:
    return x.clip(-(2**15), 2**15 - 1).astype(np.int16)


@functools.lru_cache(64)  # A layer asks several times.
def activation_range(activation: str | None, info: TensorInfo) -> tuple[float, float]:
    """The stored values of `info` that a fused activation lets through, both ends included.

    They are Python ints for an integer type. For a float type they are finite: even with no
    activation, TFLite clamps infinities to the largest float.
    """
    if activation not in ACTIVATION_BOUNDS:
        known = ", ".join(name for name in ACTIVATION_BOUNDS if name)
        raise ValidationError(f"fused activation: expected one of {known}, got {activation!r}")
    bounds = ACTIVATION_BOUNDS[activation]
    if info.dtype.kind not in "iu":
        largest = float(np.finfo(info.dtype).max)
        return max(bounds[0], -largest), min(bounds[1], largest)
    limits = np.iinfo(info.dtype)
    if activation is None:
        return limits.min, limits.max
    with np.errstate(over="ignore"):
        steps = round_away(np.array(bounds, np.float32) / np.float32(info.scale)).tolist()
    low, high = (int(min(max(step + info.zero_point, limits.min), limits.max)) for step in steps)
    return low, high
