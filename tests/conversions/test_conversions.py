"""Conversions against an oracle in exact rational arithmetic."""

import math
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mldev.conversions import IOType, dequantize, io_type, quantize, scales_of
from mldev.errors import ValidationError
from mldev.tensor import TensorInfo

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
# Significand bits, lowest normal exponent, highest finite value.
FORMATS = {
    "float32": (24, -126, (2 - Fraction(1, 2**23)) * 2**127),
    "float16": (11, -14, 65504),
    "bfloat16": (8, -126, (2 - Fraction(1, 2**7)) * 2**127),
    "float8": (4, -6, 448),
}


def nearest(value, name="float32"):
    """Round a rational to a binary format, ties to even."""
    bits, lowest, highest = FORMATS[name]
    if value == 0:
        return 0.0
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    step = Fraction(2) ** (max(exponent, lowest) - bits + 1)
    rounded = round(size / step) * step
    if rounded > highest:
        rounded = highest if name == "float8" else math.inf
    return float(rounded) * (1 if value > 0 else -1)


def exact_quantize(value, dtype, scale, zero_point):
    bounds = np.iinfo(dtype)
    if math.isnan(value):
        return zero_point
    quotient = value if math.isinf(value) else nearest(Fraction(value) / Fraction(scale))
    if math.isinf(quotient):
        return bounds.max if quotient > 0 else bounds.min
    size = math.floor(abs(Fraction(quotient)) + Fraction(1, 2))
    return min(max(zero_point + (size if quotient > 0 else -size), bounds.min), bounds.max)


def values_of(dtype):
    bounds = np.iinfo(dtype)
    return st.integers(bounds.min, bounds.max) | st.sampled_from([bounds.min, bounds.max])


scales = st.floats(2.0**-40, 2.0**20, width=32) | st.sampled_from([1.0, 0.5])
reals = (
    st.floats(width=32)
    | st.integers(-600, 600).map(lambda n: n / 2)
    | st.builds(lambda n, sign: sign * 2.0**n, st.integers(6, 66), st.sampled_from([1, -1]))
)


@pytest.mark.parametrize("dtype", INTEGERS)
@given(st.lists(reals, min_size=1), scales, st.data())
def test_quantize_is_exact(dtype, values, scale, data):
    zero_point = data.draw(values_of(dtype))
    result = quantize(values, dtype, scale, zero_point)
    assert result.dtype == dtype
    assert result.tolist() == [exact_quantize(v, dtype, scale, zero_point) for v in values]


@pytest.mark.parametrize("dtype", INTEGERS)
@given(scales, st.data())
def test_dequantize_is_exact(dtype, scale, data):
    zero_point, *stored = data.draw(st.lists(values_of(dtype), min_size=2))
    result = dequantize(np.array(stored, dtype), scale, zero_point)
    assert result.dtype == np.float32
    assert result.tolist() == [
        nearest(Fraction(scale) * Fraction(nearest(Fraction(q - zero_point)))) for q in stored
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_float_types_round_ties_to_even(name):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**32, 3000, np.uint32)
    bits[1000:] = bits[1000:] & 0x8FFFFFFF | rng.choice(np.uint32([3 << 28, 4 << 28]), 2000)
    bits[2000:] &= np.uint32(0xFFFFFFFF) << rng.integers(12, 21, 1000, np.uint32)  # ties
    values = bits.view(np.float32)
    values = np.append(values[np.isfinite(values)], np.float32([464, 465, 65519, 65520, 3.4e38]))
    expected = [nearest(Fraction(value), name) for value in values.tolist()]
    assert dequantize(quantize(values, name)).tolist() == expected


@pytest.mark.parametrize(
    ("name", "stored", "back"), [("bfloat16", 0xFFE0, 0xFFE00000), ("float16", 0xFF00, 0xFFE00000)]
)
def test_nan_keeps_sign_and_payload_and_becomes_quiet(name, stored, back):
    converted = quantize(np.uint32([0xFFA00001]).view(np.float32), name)
    assert converted.view(np.uint16).tolist() == [stored]
    assert dequantize(converted).view(np.uint32).tolist() == [back]


def test_results_of_dpdks_scalar_code():
    assert quantize([0.35, 0.45], "int8", 0.1).tolist() == [4, 5]
    assert quantize([-0.5, 0.49999997], "int8", 1, 10).tolist() == [9, 10]


@pytest.mark.parametrize("dtype", [*INTEGERS, *FORMATS, "float64"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_shape_is_kept_and_the_result_is_a_new_array(dtype, shape):
    values = np.full(shape, 3, np.float32)
    stored = quantize(values, dtype)
    back = dequantize(stored)
    assert isinstance(stored, np.ndarray)
    assert isinstance(back, np.ndarray)
    np.testing.assert_array_equal(back, values, strict=True)
    assert not np.shares_memory(stored, values)
    assert not np.shares_memory(back, stored)


def test_scales_broadcast_along_their_axis():
    scales = scales_of(TensorInfo((1, 2, 2), "int8", [0.5, 0.25], quantized_dimension=1))
    stored = quantize(np.ones((1, 2, 2)), "int8", scales)
    assert stored.tolist() == [[[2, 2], [4, 4]]]
    assert dequantize(stored, scales).tolist() == [[[1, 1], [1, 1]]]


def test_types_have_dpdks_numbers():
    names = [*INTEGERS, "float8", "float16", "float32", "bfloat16"]
    assert [io_type(name) for name in names] == list(range(1, 13))
    assert {io_type(name) for name in ("bool", "float64", object)} == {IOType.UNKNOWN}


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (([1.0], "int8", 0), "scale"),
        (([1.0], "int8", math.nan), "scale"),
        (([1.0], "int8", 1e-60), "scale"),
        (([1.0], "uint8", 1, -1), "zero_point"),
        (([1.0], "uint8", 1, 0.5), "zero_point"),
        ((["1"], "int8"), "values"),
        (([1j], "int8"), "values"),
        (([[1], [1, 2]], "int8"), "values"),
        (([1.0], object), "dtype"),
    ],
)
def test_bad_arguments_are_named(arguments, named):
    with pytest.raises(ValidationError, match=named):
        quantize(*arguments)


def test_ml_dtypes_is_imported_only_for_its_types():
    code = (
        "import sys; from mldev.conversions import *; dequantize(quantize([1], 'float16'));"
        "sys.exit('ml_dtypes' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
