"""The fixed-point primitives against whole-number arithmetic, and generated code against them."""

import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mldev.kernels import fixed_point
from mldev.kernels.jit.executable import Executable
from mldev.tensor import TensorInfo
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


@pytest.mark.parametrize("negatives", [True, False])
def test_generated_rescaling_is_exact_where_the_output_changes(rng, negatives):
    """Against gemmlowp's two steps, for channels that shift left, not at all and far right."""
    channels = 19
    for _ in range(40):
        mantissas = pick(rng, 1.0, 1.5, 0.8, 1 - 2.0**-31, rng.uniform(0.5, 1, channels))
        ratios = mantissas * 2.0 ** -rng.integers(pick(rng, -2, 2), pick(rng, 6, 14, 34), channels)
        multiplier, exponent = fixed_point.quantize_multiplier(ratios)
        levels = np.r_[-260:260, rng.integers(-(2**15), 2**15, 100)][:, None, None] + 0.5
        sums = np.floor(levels / ratios) + np.arange(-2, 3)[:, None]
        sums = sums.reshape(-1, channels).clip(-(2**31), 2**31 - 1).astype(np.int32)
        high = fixed_point.high_multiply(sums << np.int32(exponent.clip(0)), multiplier)
        expected = fixed_point.rounding_shift(high, (-exponent).clip(0))

        rescale = fixed_point.rescaler(multiplier, exponent, negatives)
        kernel = Executable(
            lambda stretch, views, rescale=rescale: [stretch.map(rescale, views)],
            [TensorInfo([channels], "int32")],
        )
        lowest = -(2**31) if negatives else 0
        for actual in kernel(sums)[0], rescale(sums):
            np.testing.assert_array_equal(np.maximum(actual, lowest), np.maximum(expected, lowest))
