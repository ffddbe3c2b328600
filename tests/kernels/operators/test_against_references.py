"""Every documented operator and type against LiteRT, on random shapes, options and scales."""

import numpy as np
import pytest

from mldev.kernels.jit import cpu
from mldev.loaders import load_graph
from support.operators.oracles import MAKERS, Trial
from support.operators.table import documented_types
from support.tflite import Op, Tensor, assert_matches, assert_same, build, constant, tensor_type

DOCUMENTED = [
    (name, dtype) for name, types in documented_types().items() if name in MAKERS for dtype in types
]
SEEDS = range(6)

# LiteRT computes these codes in floats, and its build for Arm does not round them as that for x86.
ROUNDED_OTHERWISE_ON_ARM = [("RESIZE_BILINEAR", "uint8"), ("LOG", "int16")]

# The rest have no integer kernel in TFLite Micro, or only move data.
IN_TFLITE_MICRO = {
    "int8": "ABS RSQRT RELU RELU6 LEAKY_RELU PRELU ELU HARD_SWISH LOGISTIC TANH SOFTMAX "
    "LOG_SOFTMAX L2_NORMALIZATION ADD SUB MUL DIV SQUARED_DIFFERENCE EQUAL LESS MEAN SUM QUANTIZE "
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    "int16": "ABS RSQRT RELU RELU6 LEAKY_RELU LOGISTIC TANH SOFTMAX ADD SUB MUL MEAN SUM QUANTIZE",
}


@pytest.mark.parametrize(("name", "dtype"), DOCUMENTED)
def test_against_litert(name, dtype):
    if (name, dtype) in ROUNDED_OTHERWISE_ON_ARM and not cpu.host().is_x86:
        pytest.skip("mldev gives the bits of LiteRT's build for x86")
    for seed in SEEDS:
        trial = Trial(name, dtype, seed, late=seed == 0)
        assert_matches(trial.declare_shapes(), trial.cases, oracle=trial.oracle)


@pytest.mark.parametrize(("name", "dtype"), [x for x in DOCUMENTED if x[1] in ("float32", "int8")])
def test_any_order_in_memory(name, dtype):
    """A caller's arrays, and the views that a transposition hands on, need not be in C order."""
    rng = np.random.default_rng(0)
    for seed in range(3):
        trial = Trial(name, dtype, seed)
        graph = load_graph(trial.declare_shapes())
        columns = zip(*trial.cases, strict=True)
        inputs = [
            np.concatenate(np.atleast_2d(*column)).reshape(-1, *column[0].shape[1:])
            for column in columns
        ]
        orders = [rng.permutation(x.ndim) for x in inputs]
        turned = [
            x.transpose(order).copy().transpose(np.argsort(order))
            for x, order in zip(inputs, orders, strict=True)
        ]
        results = (graph.run(arrays, len(trial.cases)) for arrays in (turned, inputs))
        for actual, expected in zip(*results, strict=True):
            assert_same(actual, expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for dtype, names in IN_TFLITE_MICRO.items() for name in names.split()],
)
def test_against_tflite_micro(name, dtype):
    for seed in range(12):
        trial = Trial(name, dtype, seed)
        model = trial.declare_shapes()
        assert_matches(model, trial.cases, oracle=trial.micro_oracle, rounding="tflm")


@pytest.mark.parametrize(
    ("name", "options"),
    [("ABS", None), ("RELU", None), ("EXP", None), ("RSQRT", None), ("MUL", "MulOptions")],
)
def test_every_int16_value(name, options):
    """A multiplier that is off in its last bits shows in about one value of 5000."""
    rng = np.random.default_rng(1)
    codes = np.arange(0 if name == "RSQRT" else -32768, 32768).astype(np.int16)
    for _ in range(3):
        x, other, y = (Tensor(codes.shape, "int16", s) for s in rng.uniform(1e-4, 3e-4, 3))
        inputs = [x, other] if options else [x]
        case = [codes, rng.permutation(codes)][: len(inputs)]
        assert_matches(build(Op(name, inputs, [y], options)), [case])


@pytest.mark.parametrize("name", ["ARG_MAX", "ARG_MIN"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("length", [1, 128, 129, 2**15, 2**15 + 1])
def test_the_positions_of_a_type_s_limits(name, dtype, length):
    """At these lengths, a value and its position just fit a type, or just do not."""
    limits = np.iinfo(dtype)
    rows = np.array([limits.min, limits.max] * 2, dtype)[:, np.newaxis].repeat(length, 1)
    rows[:2, -1] = limits.max, limits.min
    for axis, x in (1, rows), (0, rows.T.copy()):
        inputs, y = [Tensor(x.shape, dtype, 1.0), constant(axis, "int32")], Tensor((4,), "int32")
        options = f"{name.title().replace('_', '')}Options"
        model = build(Op(name, inputs, [y], options, outputType=tensor_type("int32")))
        expected = (np.argmax if name == "ARG_MAX" else np.argmin)(x, axis).astype(np.int32)
        assert_matches(model, [[x]], oracle=lambda *_, expected=expected: [expected])


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "int16"])
def test_large_images(dtype):
    """They span several pieces and bands."""
    scale, rng = None if dtype == "float32" else 0.05, np.random.default_rng(2)
    x, big, doubled = (Tensor(shape, dtype, scale) for shape in [(1, 20, 30, 5), (), ()])
    mean = Tensor((), dtype, scale and scale / 4)
    model = build(
        Op("RESIZE_BILINEAR", [x, constant([131, 150], "int32")], [big], "ResizeBilinearOptions"),
        Op("ADD", [big, big], [doubled], "AddOptions"),
        Op("MEAN", [doubled, constant([1, 2], "int32")], [mean], "ReducerOptions"),
        outputs=[doubled, mean],
    )
    assert_matches(model, [[rng.integers(0, 100, x.shape).astype(dtype)] for _ in range(2)])


@pytest.mark.parametrize(
    ("name", "source", "target"),
    [
        ("DEQUANTIZE", "float16", "float32"),
        ("QUANTIZE", "float16", "int8"),
        *[("CAST", dtype, "float32") for dtype in ("float16", "float64", "uint16", "uint32")],
        *[("CAST", "float32", dtype) for dtype in ("float16", "float64", "uint16", "uint32")],
    ],
)
def test_further_conversions(name, source, target):
    y = Tensor((50,), target, 0.7 if name == "QUANTIZE" else None)
    values = np.random.default_rng(3).uniform(0, 100, 50).astype(source)
    assert_matches(build(Op(name, [Tensor((50,), source)], [y])), [[values]], tolerance=0)
