"""The fixed-point primitives against whole-number arithmetic, and the fast routes against them."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mldev.kernels import fixed_point
from mldev.kernels.requantize import Requantization, requantizer
from support.layers import pick

HALF = Fraction(1, 2)


@pytest.mark.parametrize(
    ("ratio", "expected"),
    [(0.1, (1717986918, -3)), (0, (0, 0)), (1 - 2.0**-40, (2**30, 1)), (2.0**-40, (0, 0))],
)
def test_quantize_multiplier(ratio, expected):
    assert fixed_point.quantize_multiplier(ratio) == expected


@given(st.integers(-(2**31), 2**31 - 1), st.integers(2**30, 2**31 - 1), st.integers(-31, 0))
def test_rescale_rounds_up_and_then_away(x, multiplier, exponent):
    high = math.floor(Fraction(x * multiplier, 2**31) + HALF)
    magnitude = math.floor(Fraction(abs(high), 2**-exponent) + HALF)
    assert fixed_point.rescale(x, multiplier, exponent) == math.copysign(magnitude, high)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_round_away(dtype):
    under_half, odd = np.nextafter(dtype(0.5), dtype(0)), 1 / np.finfo(dtype).eps + 1
    values = np.array([under_half, 0.5, 1.5, 2.5, odd], dtype)
    assert fixed_point.round_away(values).tolist() == [0, 1, 2, 3, odd]
    assert fixed_point.round_away(-values).tolist() == [0, -1, -2, -3, -odd]


def random_rule(rng, rounding, dtype):
    limits, channels = np.iinfo(dtype), 3
    zero_point = 0 if dtype == "int16" else int(rng.integers(limits.min, limits.max))
    mantissas = pick(rng, 1.0, 1.5, 0.8, 1 - 2.0**-31, rng.uniform(0.5, 1, channels))
    most = pick(rng, 10, 2**16, 2**24, 2**30)
    return Requantization(
        ratio=mantissas * 2.0 ** -rng.integers(-2, pick(rng, 6, 14, 34), channels),
        bias=rng.integers(-most, most, channels),
        bound=np.full(channels, pick(rng, 2.0**12, 2.0**20, 2.0**24, 2.0**29)),
        rounding=rounding,
        zero_point=zero_point,
        low=pick(rng, limits.min, zero_point),
        high=limits.max,
        dtype=np.dtype(dtype),
    )


@pytest.mark.parametrize(
    ("rounding", "dtype"),
    [
        *((rounding, dtype) for rounding in ("double", "float") for dtype in ("int8", "uint8")),
        *((rounding, "int16") for rounding in ("double", "float", "wide")),
    ],
)
def test_every_route_is_exact_where_the_output_changes(rng, rounding, dtype):
    for _ in range(150):
        rule = random_rule(rng, rounding, dtype)
        levels = np.r_[-260:260, rng.integers(-(2**15), 2**15, 100)][:, None, None] + 0.5
        sums = np.floor(levels / rule.ratio) - rule.bias + np.arange(-2, 3)[:, None]
        sums = sums.reshape(-1, 3).clip(-rule.bound, rule.bound)
        expected, epilogue = rule.exact(sums), requantizer(rule)
        target = np.empty(sums.shape, epilogue.dtype)
        for call in epilogue.calls(sums, target, np.asarray):
            call()
        np.testing.assert_array_equal(target.astype(dtype), expected, str(rule))
