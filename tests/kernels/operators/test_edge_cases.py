"""Special values, data that fails an op, and options that are refused at load."""

import math

import numpy as np
import pytest

from mldev.errors import ModelError, ValidationError
from mldev.loaders import load_graph
from support import tflite
from support.operators.draw import TYPES
from support.tflite import (
    RELU,
    Op,
    Tensor,
    assert_matches,
    build,
    constant,
    random_cases,
    reference,
    run_native,
)

SPECIAL = np.array(
    [np.nan, np.inf, -np.inf, 0, -0.0, 3e38, -3e38, 1, -1, 3e9, -3e9, 300.5, -300.7, 1e-40],
    np.float32,
)
TANH = 4  # As a fused activation.


def ints(values):
    return constant(values, "int32")


def assert_each_matches(model, case):
    """Relative to each value, since these differ by eighty orders of magnitude."""
    for actual, expected in zip(run_native(model, [case]), reference(model, case), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-6, atol=1e-37)
        assert actual.dtype == expected.dtype


@pytest.mark.parametrize(
    "name",
    [
        "ABS",
        "NEG",
        "SIGN",
        "SQUARE",
        "SQRT",
        "RSQRT",
        "EXP",
        "LOG",
        "SIN",
        "COS",
        "FLOOR",
        "CEIL",
        "ROUND",
        "RELU",
        "RELU6",
        "RELU_N1_TO_1",
        "RELU_0_TO_1",
        "ELU",
        "GELU",
        "HARD_SWISH",
        "LOGISTIC",
        "TANH",
    ],
)
def test_special_values_of_one_input(name):
    op = Op(name, [Tensor(SPECIAL.shape)], [Tensor(())], "GeluOptions" * (name == "GELU"))
    assert_each_matches(build(op), [SPECIAL])


@pytest.mark.parametrize("alpha", [0, 0.2, -3, 3])
def test_special_values_that_leak(alpha):
    op = Op("LEAKY_RELU", [Tensor(SPECIAL.shape)], [Tensor(())], "LeakyReluOptions", alpha=alpha)
    assert_each_matches(build(op), [SPECIAL])


@pytest.mark.parametrize(
    "name",
    [
        "ADD",
        "SUB",
        "MUL",
        "DIV",
        "MAXIMUM",
        "MINIMUM",
        "SQUARED_DIFFERENCE",
        "FLOOR_MOD",
        "POW",
        "PRELU",
        "EQUAL",
        "NOT_EQUAL",
        "LESS",
        "GREATER_EQUAL",
    ],
)
def test_special_values_of_two_inputs(name):
    case = [array.ravel() for array in np.meshgrid(SPECIAL, SPECIAL)]
    y = Tensor((), "bool" if "EQUAL" in name or name == "LESS" else "float32")
    options = f"{name.title()}Options" if name in ("ADD", "SUB", "MUL", "DIV") else None
    assert_each_matches(build(Op(name, [Tensor(x.shape) for x in case], [y], options)), case)


@pytest.mark.parametrize("dtype", TYPES)
def test_special_values_cast(dtype):
    op = Op("CAST", [Tensor(SPECIAL.shape)], [Tensor((), dtype)])
    assert_matches(build(op), [[SPECIAL]], tolerance=0)


@pytest.mark.parametrize(
    "name",
    [
        "SUM",
        "MEAN",
        "REDUCE_PROD",
        "REDUCE_MAX",
        "REDUCE_MIN",
        "ARG_MAX",
        "ARG_MIN",
        "SOFTMAX",
        "LOG_SOFTMAX",
    ],
)
def test_special_values_in_rows(name):
    rows = np.stack(np.meshgrid(SPECIAL, SPECIAL), -1).reshape(-1, 2)
    inputs, y = [Tensor(rows.shape), ints([1])], Tensor(())
    if name.startswith("ARG"):
        options = f"{name.title().replace('_', '')}Options"
        op = Op(name, inputs, [Tensor((), "int32")], options, outputType=2)
    elif name == "SOFTMAX":
        op = Op(name, inputs[:1], [y], "SoftmaxOptions", beta=1.0)
    else:
        op = (
            Op(name, inputs[:1], [y])
            if "SOFTMAX" in name
            else Op(name, inputs, [y], "ReducerOptions")
        )
    assert_each_matches(build(op), [rows])


def test_gelu_is_as_precise_as_float32_allows():
    x = np.linspace(-12, 12, 20001, dtype=np.float32)
    (y,) = run_native(build(Op("GELU", [Tensor(x.shape)], [Tensor(())], "GeluOptions")), [[x]])
    exact = [value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()]
    np.testing.assert_allclose(y, exact, rtol=3e-7, atol=2e-7)


@pytest.mark.parametrize("depth", [511, 512, 1001, 5000, 70000])
@pytest.mark.parametrize(
    ("dtype", "zero_point", "steps"), [("int8", -128, 256), ("int16", -32768, 65536)]
)
def test_a_flat_softmax_rounds_as_usual_where_litert_aborts(depth, dtype, zero_point, steps):
    x, y = Tensor((1, depth), "int8", 0.1), Tensor((1, depth), dtype, 1 / steps, zero_point)
    model = build(Op("SOFTMAX", [x], [y], "SoftmaxOptions", beta=1.0))
    (result,) = run_native(model, [[np.zeros(x.shape, np.int8)]])
    np.testing.assert_allclose(result.astype(int) - zero_point, steps / depth, rtol=0, atol=0.5)


def test_an_offset_counts_the_end_from_the_beginning():
    x = Tensor((9, 7))
    inputs = [x, ints([2, -5]), ints([4, 3]), ints([1, 2])]
    op = Op("STRIDED_SLICE", inputs, [Tensor(())], "StridedSliceOptions", offset=True)
    assert_matches(build(op), random_cases(np.random.default_rng(0), [x]))


@pytest.mark.parametrize(
    ("name", "operands", "options"),
    [
        ("RESHAPE", [[0, -1]], None),
        ("TRANSPOSE", [[2, 0, 1]], None),
        ("PAD", [[[0, 0], [1, 1], [0, 0]]], None),
        ("SUM", [[1]], "ReducerOptions"),
        ("MEAN", [[2]], "ReducerOptions"),
        ("REDUCE_MAX", [[1]], "ReducerOptions"),
        ("REDUCE_PROD", [[1]], "ReducerOptions"),
        ("TILE", [[2, 2, 1]], None),
        ("GELU", [], "GeluOptions"),
        ("LOG_SOFTMAX", [], None),
    ],
)
def test_empty_tensors(name, operands, options):
    x, empty, y = Tensor((2, 3, 4)), Tensor(()), Tensor(())
    model = build(
        Op("SLICE", [x, ints([0, 1, 0]), ints([2, 0, 4])], [empty]),
        Op(name, [empty, *map(ints, operands)], [y], options),
        Op("RESHAPE", [y, ints([-1])], [flat := Tensor(())]),
        Op("CONCATENATION", [flat, constant([7], "float32")], [Tensor(())], "ConcatenationOptions"),
    )
    assert_matches(model, random_cases(np.random.default_rng(0), [x]))


@pytest.mark.parametrize("name", ["ADD", "MUL"])
def test_an_empty_quantized_constant(name):
    x, y = Tensor((2, 1), "int8", 0.1), Tensor((2, 0), "int8", 0.2)
    op = Op(name, [x, constant([], "int8", 0.1)], [y], f"{name.title()}Options")
    (result,) = run_native(build(op), random_cases(np.random.default_rng(0), [x]))
    assert result.shape == (6, 0)


def test_a_comparison_of_coarse_steps_is_that_of_their_real_values():
    a, b = Tensor((1, 256), "int8", 1.5, 3), Tensor((1, 256), "int8", 4.0, -7)
    model = build(Op("LESS", [a, b], [Tensor((1, 256), "bool")]))
    (case,) = random_cases(np.random.default_rng(0), [a, b], 1)
    expected = (case[0] - 3.0) * 1.5 < (case[1] + 7.0) * 4
    np.testing.assert_array_equal(run_native(model, [case])[0], expected)


@pytest.mark.parametrize("name", ["EQUAL", "LESS"])
@pytest.mark.parametrize("scales", [(1e-4, 1.3e-4), (0.031, 0.0007), (2.3, 3.1)])
def test_a_comparison_of_int16_rounds_as_litert_does_near_a_tie(name, scales):
    a, b = (Tensor((1, 1 << 16), "int16", scale) for scale in scales)
    codes = np.arange(-(1 << 15), 1 << 15)[None]
    nearest = np.round(codes * scales[0] / scales[1]).clip(codes.min(), codes.max())
    model = build(Op(name, [a, b], [Tensor(a.shape, "bool")]))
    assert_matches(model, [[codes.astype("int16"), nearest.astype("int16")]])


@pytest.mark.parametrize("index", [-1, 5, 2**31 - 1])
@pytest.mark.parametrize("name", ["GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"])
def test_an_index_out_of_range_raises(name, index):
    inputs = [constant(np.ones((5, 3)), "float32"), Tensor((1,), "int32")]
    model = build(Op(name, inputs[:: -1 if name == "EMBEDDING_LOOKUP" else 1], [Tensor(())]))
    with pytest.raises(ValidationError, match=f"from 0 to 4, got {index}"):
        run_native(model, [[np.array([2], np.int32)], [np.array([index], np.int32)]])


@pytest.mark.parametrize(
    ("name", "dtype", "value", "message"),
    [
        ("DIV", "int32", 0, "division by zero"),
        ("DIV", "int8", 3, "division by zero"),
        ("FLOOR_DIV", "float32", 0, "division by zero"),
        ("FLOOR_MOD", "int32", 0, "division by zero"),
        ("POW", "int32", -1, "exponents of 0 or more"),
        ("SQRT", "int8", 2, "values of 0 or more"),
        ("RSQRT", "int8", 2, "values of 0 or more"),
    ],
)
def test_data_outside_the_domain_raises(name, dtype, value, message):
    *inputs, y = (Tensor((2,), dtype, *((0.1, 3) if dtype == "int8" else ())) for _ in range(3))
    inputs = inputs[: 1 if "SQRT" in name else 2]
    model = build(Op(name, inputs, [y]))
    run_native(model, [[np.array([9, 9], dtype)] * len(inputs)])
    with pytest.raises(ValidationError, match=message):
        run_native(model, [[np.array([9, value], dtype)] * len(inputs)])


@pytest.mark.parametrize("fixed", [False, True])
def test_each_sample_slices_where_its_own_operand_says(fixed):
    data = np.arange(30, dtype=np.float32).reshape(5, 6)
    x = constant(data) if fixed else Tensor(data.shape)
    window = Tensor((2, 3))
    model = build(
        Op("SLICE", [x, Tensor((2,), "int32"), ints([2, 3])], [window]),
        Op("PACK", [window, window], [Tensor(())], "PackOptions", valuesCount=2),
    )
    for starts in ([[0, 1], [3, 3], [1, 0]], [[1, 1]] * 3):
        cases = [[data + i, np.array(start, np.int32)][fixed:] for i, start in enumerate(starts)]
        assert_matches(model, cases)
    with pytest.raises(ValidationError, match="does not fit"):
        run_native(model, [[data, np.array([4, 0], np.int32)][fixed:]])


@pytest.mark.parametrize(
    ("name", "declared", "wrong"),
    [
        ("RESHAPE", (4, 2), [2, 4]),
        ("RESHAPE", (4, 2), [-1, -1]),
        ("RESIZE_BILINEAR", (1, 4, 4, 2), [2**31 - 1, 2**31 - 1]),
        ("TILE", (1, 4, 2, 2), [1, -2, 1, 1]),
    ],
)
def test_a_shape_operand_that_disagrees_raises(name, declared, wrong):
    x = Tensor((1, 2, 2, 2))
    model = build(Op(name, [x, Tensor((len(wrong),), "int32")], [Tensor(declared)]))
    with pytest.raises(ValidationError, match="disagree with the declared output"):
        run_native(model, [[np.ones(x.shape, np.float32), np.array(wrong, np.int32)]])


def on_image(name, *operands, options=None, dtype="float32", scale=None, outputs=1, **fields):
    x, *ys = (Tensor(shape, dtype, scale) for shape in [(1, 4, 4, 2)] + [()] * outputs)
    inputs = [x, *(each if isinstance(each, Tensor) else ints(each) for each in operands)]
    return Op(name, inputs[:: -1 if name == "SPLIT" else 1], ys, options, **fields)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (on_image("ADD", Tensor((3,))), "do not broadcast"),
        (on_image("ADD", [1]), "one data type"),
        (on_image("ADD"), "expected 2 input"),
        (on_image("MUL", Tensor(()), options="MulOptions", fusedActivationFunction=TANH), "tanh"),
        (
            on_image("L2_NORMALIZATION", options="L2NormOptions", fusedActivationFunction=RELU),
            "relu",
        ),
        (on_image("EXP", dtype="int8"), "needs 1 scale"),
        (on_image("SOFTMAX", dtype="int8", scale=0.1), "expected scale 0.0039"),
        (on_image("SOFTMAX", options="SoftmaxOptions", beta=math.nan), "beta"),
        (on_image("TANH", dtype="int16", scale=0.1), "expected scale 3.05"),
        (on_image("PRELU", Tensor((3, 1, 1, 1))), "slopes"),
        (on_image("MEAN", [4]), "axis 4 is out of range"),
        (on_image("MEAN", constant([1.0], "float32")), "whole numbers"),
        (on_image("MEAN", Tensor((1,))), "axis: expected type int32"),
        (on_image("ARG_MAX", [1, 2]), "one whole number"),
        (on_image("TOPK_V2", 3, outputs=2), "k: 3"),
        (on_image("RESHAPE", [5, -1]), "do not fit"),
        (on_image("SQUEEZE", options="SqueezeOptions", squeezeDims=[1]), "must have size 1"),
        (on_image("TRANSPOSE", [0, 1, 1, 2]), "no order"),
        (on_image("REVERSE_V2", [1, -3]), "repeats"),
        (on_image("BROADCAST_TO", [4, 2]), "does not broadcast"),
        (on_image("TILE", [1 << 20] * 4), "limit"),
        (on_image("SLICE", [0, 3, 0, 0], [1, 2, 4, 2]), "does not fit"),
        (on_image("STRIDED_SLICE", [0], [1], [0]), "no valid index"),
        (on_image("SPLIT", 1, outputs=3), "3 equal parts"),
        (on_image("SPLIT_V", [-1, -1], 1, outputs=2), "does not split"),
        (on_image("PAD", [[0, -1]] * 4), "0 or more"),
        (on_image("MIRROR_PAD", [[0, 0], [4, 0], [0, 0], [0, 0]]), "too wide"),
        (on_image("MIRROR_PAD", [[0, 0]] * 4, options="MirrorPadOptions", mode=7), "mode"),
        (on_image("SPACE_TO_BATCH_ND", [3, 3], [[0, 0]] * 2), "no multiple"),
        (on_image("BATCH_TO_SPACE_ND", [2, 2], [[0, 0]] * 2), "does not fill"),
        (on_image("DEPTH_TO_SPACE"), "block_size: 0"),
        (on_image("GATHER", [1]), "from 0 to 0, got 1"),
        (on_image("GATHER_ND", [0] * 5), "do not suit"),
        (on_image("RESIZE_BILINEAR", [0, 4]), "sides of 1 to"),
        (on_image("RESIZE_BILINEAR", [1, 1 << 25]), "sides of 1 to"),
        (Op("RANGE", [ints(0), ints(5), ints(0)], [Tensor((), "int32")]), "do not lead"),
        (
            on_image(
                "RESIZE_BILINEAR",
                [8, 8],
                options="ResizeBilinearOptions",
                alignCorners=True,
                halfPixelCenters=True,
            ),
            "exclude each other",
        ),
        (Op("RANGE", [Tensor((), "int32"), ints(5), ints(1)], [Tensor(())]), "must be a constant"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_refused_at_load_by_name(op, message):
    with pytest.raises(ModelError, match=f"{op.name} .*{message}"):
        load_graph(build(op))


def test_dequantize_with_a_zero_point_for_each_channel():
    codes = constant([[0, 255], [7, 9]], "uint8", [0.5, 2], axis=1)
    model = tflite.describe(
        Op("DEQUANTIZE", [codes], [reals := Tensor((2, 2))]),
        Op("ADD", [Tensor((2, 2)), reals], [Tensor((2, 2))]),
    )
    (written,) = [one for one in model.subgraphs[0].tensors if one.quantization]
    written.quantization.zeroPoint = [1, 200]
    (result,) = tflite.run_native(tflite.pack(model), [[np.zeros((2, 2), np.float32)]])
    assert result.tolist() == [[-0.5, 110], [3, -382]]


def test_exp_over_its_whole_range():
    """Generated code has its own, which must also reach infinity and the subnormal numbers."""
    x = np.float32([*np.linspace(-110, 95, 20_001), np.inf, -np.inf, np.nan])
    (result,) = tflite.run_native(build(Op("EXP", [Tensor(x.shape)], [Tensor(x.shape)])), [[x]])
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_max_ulp(result[:-1], expected[:-1], 2)
    assert np.isnan(result[-1])
