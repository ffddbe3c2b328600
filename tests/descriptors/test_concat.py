import numpy as np
import pytest

from mldev.descriptors import ConcatQueueDescriptor, WorkloadInfo
from mldev.errors import ModelError, ValidationError
from mldev.kernels import ConcatenationParams, concatenation, concatenation_with_scaling
from mldev.loaders import load_graph
from mldev.tensor import TensorInfo
from support.tflite import (
    RELU,
    Op,
    Tensor,
    assert_matches,
    build,
    constant,
    random_cases,
    reference,
)

CODES = np.arange(256, dtype=np.uint8).reshape(1, 256)
# The first three put many results on a tie.
SPACES = [(0.1, 7, 0.2, 100), (0.015, 77, 0.09, 200), (0.7, 120, 0.2, 128)] + [
    (rng.uniform(0.01, 1), int(rng.integers(256)), rng.uniform(0.01, 1), int(rng.integers(256)))
    for rng in map(np.random.default_rng, range(12))
]


def concat_model(inputs, output, **options):
    return build(Op("CONCATENATION", inputs, [output], "ConcatenationOptions", **options))


@pytest.mark.parametrize(("scale", "zero", "out_scale", "out_zero"), SPACES)
def test_rescaling_equals_litert(scale, zero, out_scale, out_zero):
    inputs = [Tensor((1, 256), "uint8", *space) for space in [(scale, zero), (out_scale, out_zero)]]
    model = concat_model(inputs, Tensor((1, 512), "uint8", out_scale, out_zero), axis=-1)
    assert_matches(model, [[CODES, CODES]])
    (expected,) = reference(model, [CODES, CODES])
    params = ConcatenationParams(-1, [zero, out_zero], [scale, out_scale], 2, out_zero, out_scale)
    np.testing.assert_array_equal(concatenation_with_scaling(params, [CODES, CODES]), expected)


@pytest.mark.parametrize(("scale", "zero", "out_scale", "out_zero"), SPACES)
def test_int8_rescaling_gives_the_nearest_code(scale, zero, out_scale, out_zero):
    codes, zero, out_zero = CODES.view(np.int8), zero - 128, out_zero - 128
    source = TensorInfo(codes.shape, "int8", scale, zero)
    info = WorkloadInfo([source], [source.replace(scale=out_scale, zero_point=out_zero)])
    ((actual,),) = ConcatQueueDescriptor(1).prepare(info)(codes[np.newaxis])
    exact = np.clip((codes.astype(float) - zero) * scale / out_scale + out_zero, -128, 127)
    assert np.abs(actual - exact).max() < 0.501
    params = ConcatenationParams(1, [zero], [scale], None, out_zero, out_scale)
    np.testing.assert_array_equal(concatenation_with_scaling(params, [codes]), actual)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int16", "int32", "int64", "bool"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_type_and_axis_with_a_constant(dtype, axis):
    scale = 0.5 if dtype in ("int8", "int16") else None
    x, shape = Tensor((2, 3, 4), dtype, scale), [2, 3, 4]
    shape[axis] *= 3
    inputs = [x, constant(np.ones(x.shape), dtype, scale), x]
    model = concat_model(inputs, Tensor(shape, dtype, scale), axis=axis)
    assert_matches(model, random_cases(np.random.default_rng(0), [x]))


def test_plain_kernel_and_descriptor_stand_alone():
    parts = [np.array([[1], [2]]), np.array([[3, 4], [5, 6]])]
    assert concatenation(ConcatenationParams(axis=-1), parts).tolist() == [[1, 3, 4], [2, 5, 6]]
    assert ConcatQueueDescriptor(axis=1).execute(*parts)[0].tolist() == [[1, 3, 4], [2, 5, 6]]


@pytest.mark.parametrize(
    ("params", "inputs", "message"),
    [
        ({}, [], "at least 1 input"),
        ({"axis": 2}, [CODES], "axis 2 is out of range"),
        ({"inputs_count": 2}, [CODES], "inputs_count is 2"),
        ({}, [CODES, CODES.T], "input 1: expected shape"),
        ({}, [CODES, CODES.view(np.int8)], "input 1: expected type"),
        ({}, [CODES.astype(np.int16)], "uint8 or int8"),
        ({}, [CODES], "input_scale: expected 1"),
        ({"input_scale": [1], "input_zeropoint": [0], "output_scale": 0}, [CODES], "above 0"),
    ],
)
def test_kernel_refusals(params, inputs, message):
    with pytest.raises(ValidationError, match=message):
        concatenation_with_scaling(ConcatenationParams(**params), inputs)


@pytest.mark.parametrize(
    ("second", "output", "message"),
    [
        (TensorInfo((2, 2), "int16"), TensorInfo((1, 4), "int16"), "input 1: expected shape"),
        (TensorInfo((1, 2), "int16"), TensorInfo((1, 5), "int16"), "output 0: expected shape"),
        (TensorInfo((1, 2), "int8"), TensorInfo((1, 4), "int16"), "one data type"),
        (TensorInfo((1, 2), "int16", 2), TensorInfo((1, 4), "int16", 1), "one scale"),
    ],
)
def test_descriptor_refusals(second, output, message):
    info = WorkloadInfo([TensorInfo((1, 2), "int16", 1), second], [output])
    with pytest.raises(ValidationError, match=f"^ConcatQueueDescriptor: .*{message}"):
        ConcatQueueDescriptor(axis=-1).validate(info)


def test_fused_activation_is_refused():
    model = concat_model([Tensor((1, 2))], Tensor((1, 2)), fusedActivationFunction=RELU)
    with pytest.raises(ModelError, match=r"CONCATENATION.*relu"):
        load_graph(model)
