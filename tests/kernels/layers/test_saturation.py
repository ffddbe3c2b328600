"""Where the reference overflows, results follow the real numbers, on every kind of processor."""

import numpy as np
import pytest

from mldev.conversions import quantize
from support import tflite
from support.tflite import Op, Tensor, build, constant, run_native, tensor_type

pytestmark = pytest.mark.usefixtures("processor")


def assert_near(op, case, reals, tolerance=0):
    """The output is `reals` in its steps, within a share of each and `tolerance` steps."""
    (y,), (actual,) = op.outputs, run_native(build(op), [case])
    limits = np.iinfo(y.dtype)
    expected = (np.round(reals / y.scale) + y.zero_point).clip(limits.min, limits.max)
    np.testing.assert_allclose(actual.astype(float), expected, 2**-14, tolerance)


def some_codes(dtype):
    limits = np.iinfo(dtype)
    return np.array([0, 1, -1, 2, -5, 100, limits.max // 3, limits.max, limits.min], dtype)


@pytest.mark.parametrize("ratio", [3_000, 2**14, 20_000, 50_000, 2**20, 2**40])
@pytest.mark.parametrize(
    ("dtype", "sums"), [("int8", "int32"), ("int16", "int32"), ("int16", "int64")]
)
def test_a_convolution_with_a_huge_ratio(dtype, sums, ratio):
    codes, scales = some_codes(dtype).reshape(1, 1, -1, 1), [ratio, ratio, ratio, 2.0**-20]
    factors, biases = np.array([1, -127, 1, 1]), np.array([0, 0, np.iinfo(sums).max // 2, 2**22])
    weights = constant(factors.reshape(4, 1, 1, 1), "int8", scales)
    inputs = [Tensor(codes.shape, dtype, 1.0), weights, constant(biases, sums, scales)]
    y = Tensor((*codes.shape[:3], 4), dtype, 1.0, 7 * (dtype == "int8"))
    options = {"strideH": 1, "strideW": 1, "quantizedBiasType": tensor_type(sums)}
    op = Op("CONV_2D", inputs, [y], "Conv2DOptions", padding=tflite.VALID, **options)
    assert_near(op, [codes], (codes * factors + biases) * np.array(scales))


@pytest.mark.parametrize(("name", "function"), [("ADD", np.add), ("MUL", np.multiply)])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_arithmetic_with_a_huge_ratio(name, function, dtype):
    case = np.meshgrid(some_codes(dtype), some_codes(dtype))
    x, other, y = (Tensor(case[0].shape, dtype, scale) for scale in (1.0, 1.0, 1e-9))
    op = Op(name, [x, other], [y], f"{name.title()}Options")
    assert_near(op, case, function(*case, dtype=float))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_other_operators_with_a_huge_ratio(dtype):
    codes = some_codes(dtype)
    x, y = Tensor(codes.shape, dtype, 1.0), Tensor(codes.shape, dtype, 1e-9)
    assert_near(Op("RELU", [x], [y]), [codes], np.maximum(codes, 0))
    assert_near(Op("LEAKY_RELU", [x], [y], "LeakyReluOptions", alpha=1.0), [codes], codes)
    assert_near(Op("SUM", [x, constant([], "int32")], [y], "ReducerOptions"), [codes], codes)


@pytest.mark.parametrize("scales", [(1.0, 3.0), (2.0**20, 2.0**21), (1e9, 1e-3)])
def test_comparisons_with_huge_scales(scales):
    case = np.meshgrid(some_codes("int8"), some_codes("int8"))
    inputs = [Tensor(case[0].shape, "int8", scale) for scale in scales]
    (actual,) = run_native(build(Op("LESS", inputs, [Tensor(case[0].shape, "bool")])), [case])
    np.testing.assert_array_equal(actual, case[0] * scales[0] < case[1] * scales[1])


@pytest.mark.parametrize("scale", [1e-12, 1e-3, 1.0, 300.0, 1e12])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_quotients_of_any_size(dtype, scale):
    case = np.meshgrid(some_codes(dtype), some_codes(dtype)[1:])
    x, other, y = (Tensor(case[0].shape, dtype, one) for one in (1.0, 1.0, scale))
    op = Op("DIV", [x, other], [y], "DivOptions")
    assert_near(op, case, np.divide(*case, dtype=float), tolerance=1)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
def test_floats_are_quantized_as_conversions_do(dtype):
    sizes = np.array([np.nan, np.inf, 3e38, 3e9, 2**30, 2**30 - 64, 300.25, 1, 1e-40, 0])
    values, zero_point = np.r_[sizes, -sizes].astype(np.float32), 3 * (dtype != "int16")
    op = Op("QUANTIZE", [Tensor(values.shape)], [Tensor(values.shape, dtype, 0.5, zero_point)])
    (actual,) = run_native(build(op), [[values]])
    np.testing.assert_array_equal(actual, quantize(values, dtype, 0.5, zero_point))


@pytest.mark.parametrize("scale", [1e-5, 1e-8, 1e-12])
@pytest.mark.parametrize(
    ("source", "target"), [("int16", "int8"), ("int32", "int16"), ("int16", "int32")]
)
def test_requantizing_with_a_huge_ratio(source, target, scale):
    codes = some_codes(source)
    x, y = Tensor(codes.shape, source, 1.0), Tensor(codes.shape, target, scale)
    assert_near(Op("QUANTIZE", [x], [y]), [codes], codes)


@pytest.mark.parametrize("inputs", [1820, 1900])
def test_the_largest_sums_of_a_deep_convolution(inputs):
    """Those of the second would overflow if they were doubled, as paired rows have them."""
    codes = np.full((1, 10, 8, inputs), 255, np.uint8)
    weights = constant(np.full((16, 3, 3, inputs), 255), "uint8", 1.0)
    x, y = Tensor(codes.shape, "uint8", 1.0), Tensor((1, 8, 6, 16), "uint8", 2.0**23)
    options = {"strideH": 1, "strideW": 1, "padding": tflite.VALID}
    bias = constant(np.zeros(16), "int32", 1.0)
    op = Op("CONV_2D", [x, weights, bias], [y], "Conv2DOptions", **options)
    assert_near(op, [codes], np.full(y.shape, 9 * inputs * 255**2))
