"""The logistic and tanh of an integer LSTM: gemmlowp's, computed in 16 bits throughout.

Values are int16 numbers held in int64 arrays. Qn has n integer bits and 15 - n fractional bits.
Each function is a table, with an entry at the position that a code's bits spell.
"""

import functools
import math

import numpy as np
from numpy.typing import ArrayLike

from mldev.kernels.fixed_point import rounding_shift
from mldev.tensor import Array

ONE = 2**15 - 1
"""The nearest that Q0 comes to 1."""

_CODES = np.arange(2**16).astype(np.int16)


def saturate16(x: Array) -> Array:
    clamped: Array = x.clip(-(2**15), ONE)
    return clamped


def _fixed(value: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(value, 15 - integer_bits))


def _multiply(a: ArrayLike, b: ArrayLike) -> Array:
    return saturate16((np.multiply(a, b) + 2**14) >> 15)


def _exp_of_negative(a: Array, integer_bits: int) -> Array:
    """exp(a) in Q0: a series within the last quarter, times the whole quarters."""
    quarter = _fixed(1 / 4, integer_bits)
    within = (a & (quarter - 1)) - quarter
    u = (within << integer_bits) + _fixed(1 / 8)
    u2 = _multiply(u, u)
    higher = rounding_shift(_multiply(u2, u2), 2) + _multiply(u2, u)
    series = u + rounding_shift(_multiply(higher, _fixed(1 / 3)) + u2, 1)
    centre = _fixed(math.exp(-1 / 8))
    result = saturate16(centre + _multiply(centre, series))
    for bit in range(integer_bits + 2):
        scaled = _multiply(result, _fixed(math.exp(-(2**bit) / 4)))
        result = np.where((within - a) & (quarter << bit), scaled, result)
    return np.where(a == 0, ONE, result)


def _two_over_one_plus(a: Array) -> Array:
    """2 / (1 + a) in Q2, for a Q0 value, by three Newton steps."""
    half = (a + ONE + 1) >> 1
    x = _fixed(48 / 17, 2) + _multiply(half, _fixed(-32 / 17, 2))
    for _ in range(3):
        x += _multiply(x, _fixed(1, 2) - _multiply(half, x)) << 2
    return x


@functools.cache
def logistic_table() -> Array:
    """From Q3 to Q0."""
    a = _CODES.astype(np.int64)
    upper = saturate16(_two_over_one_plus(_exp_of_negative(-np.abs(a), 3)) << 1)
    return np.select([a > 0, a < 0], [upper, ONE - upper], _fixed(1 / 2)).astype(np.int16)


@functools.cache
def tanh_table(integer_bits: int) -> Array:
    """From Q`integer_bits` to Q0."""
    a = _CODES.astype(np.int64)
    inverse = _two_over_one_plus(_exp_of_negative(-np.abs(a), integer_bits + 1))
    signed: Array = np.sign(a) * saturate16((inverse - _fixed(1, 2)) << 2)
    return signed.astype(np.int16)
