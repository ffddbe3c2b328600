"""The fixed-point exponential, reciprocal, root and logarithm behind TFLite's integer kernels.

Values are int32 numbers held in int64 arrays. Qn has n integer bits and 31 - n fractional bits.
"""

import numpy as np
from numpy.typing import ArrayLike

from mldev.kernels.fixed_point import INT32_MAX, high_multiply, rounding_shift
from mldev.tensor import Array

_SQRT_HALF = 1518500250
_FOURTH_ROOT_OF_HALF = 1805811301
_LOG_2 = 1488522236
_EXP_MINUS_EIGHTH = 1895147668
_THIRD = 715827883
# exp(-1/4), exp(-1/2), exp(-1), ... exp(-16), in Q0.
_EXP_MINUS_POWERS = (1672461947, 1302514674, 790015084, 290630308, 39332535, 720401, 242)


def _float_bits(x: Array) -> Array:
    return x.astype(np.float64).view(np.int64)


def bit_length(x: Array) -> Array:
    """The number of binary digits in each magnitude."""
    lengths: Array = np.maximum(((_float_bits(x) >> 52) & 0x7FF) - 1022, 0)
    return lengths


def _raise(x: Array, bits: ArrayLike) -> Array:
    """Shift left, saturating as int32."""
    raised: Array = np.clip(x << np.asarray(bits), -INT32_MAX - 1, INT32_MAX)
    return raised


def exp_of_negative(a: Array, integer_bits: int = 5) -> Array:
    """exp(a) in Q0, for a <= 0: a series within the last quarter, times whole quarters."""
    quarter = 1 << (29 - integer_bits)
    within = (a & (quarter - 1)) - quarter
    u = (within << integer_bits) + 2**28
    u2 = high_multiply(u, u)
    higher = rounding_shift(high_multiply(u2, u2), 2) + high_multiply(u2, u)
    series = u + rounding_shift(high_multiply(higher, _THIRD) + u2, 1)
    result = _EXP_MINUS_EIGHTH + high_multiply(_EXP_MINUS_EIGHTH, series)
    for bit, factor in enumerate(_EXP_MINUS_POWERS):
        result = np.where((within - a) & (quarter << bit), high_multiply(result, factor), result)
    return np.where(a == 0, INT32_MAX, result)


def _inverse_of_half(half: Array) -> Array:
    """1 / half in Q2, for a Q0 value in [1/2, 1), by three Newton steps."""
    x: Array = 1515870810 + high_multiply(half, -1010580540)
    for _ in range(3):
        x = x + (high_multiply(x, 2**29 - high_multiply(half, x)) << 2)
    return x


def one_over_one_plus(a: Array) -> Array:
    """1 / (1 + a) in Q0, for a Q0 value in [0, 1)."""
    inverse: Array = np.minimum(_inverse_of_half((a + 2**31) >> 1) << 1, INT32_MAX)
    return inverse


def reciprocal(x: Array) -> tuple[Array, Array]:
    """`(r, n)` with 1 / x = r * 2**(1 - n), for positive whole numbers. r is in Q0."""
    return one_over_one_plus((_float_bits(x) >> 21) & INT32_MAX), bit_length(x)


def logistic(a: Array) -> Array:
    """1 / (1 + exp(-a)) in Q0, for Q4 values."""
    upper = one_over_one_plus(exp_of_negative(-np.abs(a), 4))
    return np.select([a > 0, a < 0], [upper, INT32_MAX - upper], 2**30)


def tanh(a: Array) -> Array:
    """tanh(a) in Q0, for Q4 values."""
    half = (exp_of_negative(-np.abs(a), 5) + 2**31) >> 1
    signed: Array = np.sign(a) * _raise(_inverse_of_half(half) - 2**29, 2)
    return signed


def inverse_sqrt(n: Array) -> tuple[Array, Array]:
    """1 / sqrt(n) as a multiplier and an exponent for `rescale`. Below 2, it is 1."""
    pairs = (31 - bit_length(n)) // 2 - 1
    normal = np.ldexp(n, 2 * pairs).astype(np.int64)
    half = rounding_shift(normal >> 1, 1)
    x = np.full_like(normal, 2**28)
    for _ in range(5):
        cube = _raise(high_multiply(high_multiply(x, x), x), 6)
        x = _raise(high_multiply(3 * 2**27, x) - high_multiply(half, cube), 3)
    exponent = pairs - 11
    multiplier = high_multiply(x, _SQRT_HALF) << np.maximum(exponent, 0)
    return np.where(n > 1, multiplier, INT32_MAX), np.where(n > 1, np.minimum(exponent, 0), 0)


def log_of_sum(total: Array) -> Array:
    """log(total) in Q5, for Q12 values of 1 or more."""
    # Split off the power of sqrt(2) that leaves r nearest to a rational fit's centre.
    length = bit_length(total)
    reduced_length = bit_length(high_multiply(total, _SQRT_HALF))
    r = np.minimum(
        _raise(high_multiply(np.ldexp(total, 31 - length).astype(np.int64), _SQRT_HALF), 1),
        np.minimum(np.ldexp(total, 31 - reduced_length).astype(np.int64), INT32_MAX),
    )
    power = np.maximum(((length - 20) << 25) + 2**23, ((reduced_length - 19) << 25) - 2**23)

    p = (r + _FOURTH_ROOT_OF_HALF + 1) >> 1
    q = 2 * (r - _FOURTH_ROOT_OF_HALF)
    q2 = high_multiply(q, q)
    numerator = high_multiply(q, r) + high_multiply(high_multiply(q, q2), 117049297)
    bracket = 1057819769 + q + high_multiply(127690142, q2)
    inverse = one_over_one_plus(high_multiply(p, bracket) + high_multiply(638450708, q))
    remainder = high_multiply(rounding_shift(numerator, 6), inverse)
    return _raise(high_multiply(power, _LOG_2) + remainder, 1)
