"""The layers' rules, shapes and costs, as a hand-built graph meets them."""

import numpy as np
import pytest

from mldev.descriptors import WorkloadInfo
from mldev.descriptors.blocks import SpaceToDepthQueueDescriptor as SpaceToDepth
from mldev.descriptors.convolution import Convolution2dQueueDescriptor as Convolution
from mldev.descriptors.convolution import DepthwiseConvolution2dQueueDescriptor as Depthwise
from mldev.descriptors.convolution import TransposeConvolution2dQueueDescriptor as Transposed
from mldev.descriptors.matmul import BatchMatMulQueueDescriptor as BatchMatMul
from mldev.descriptors.matmul import FullyConnectedQueueDescriptor as FullyConnected
from mldev.descriptors.pooling import Pooling2dQueueDescriptor as Pooling
from mldev.errors import ModelError, ValidationError
from mldev.loaders import load_graph
from mldev.tensor import TensorInfo
from support import layers, tflite


def floats(*shape):
    return TensorInfo(shape)


def codes(*shape, dtype="int8", scale=0.5, **quantization):
    return TensorInfo(shape, dtype, scale, **quantization)


IMAGE, FILTERS = floats(1, 8, 8, 4), floats(6, 3, 3, 4)


@pytest.mark.parametrize(
    ("descriptor", "inputs", "shape", "macs"),
    [
        (Convolution(), [IMAGE, FILTERS], (1, 6, 6, 6), 216 * 36),
        (Convolution(stride=2, padding="same"), [IMAGE, floats(6, 3, 3, 2)], (1, 4, 4, 6), 96 * 18),
        (Convolution(padding=((2, 0), (0, 1))), [IMAGE, FILTERS], (1, 8, 7, 6), 336 * 36),
        (Depthwise(dilation=(2, 1)), [IMAGE, floats(1, 3, 3, 8)], (1, 4, 6, 8), 192 * 9),
        (Transposed(stride=2), [IMAGE, FILTERS], (1, 17, 17, 6), 256 * 54),
        (Transposed(stride=2, padding="same"), [IMAGE, FILTERS], (1, 16, 16, 6), 256 * 54),
        (FullyConnected(), [IMAGE, floats(5, 16)], (16, 5), 80 * 16),
        (FullyConnected(keep_num_dims=True), [IMAGE, floats(5, 4)], (1, 8, 8, 5), 320 * 4),
        (BatchMatMul(transpose_y=True), [IMAGE, floats(3, 4)], (1, 8, 8, 3), 192 * 4),
        (Pooling(pool_size=3, stride=2), [IMAGE], (1, 3, 3, 4), 0),
    ],
)
def test_shapes_and_costs(descriptor, inputs, shape, macs):
    (output,) = descriptor.infer_outputs(inputs)
    assert output.shape == shape
    assert descriptor.cost(WorkloadInfo(inputs, [output])).macs == macs
    assert (
        descriptor.execute(*(np.ones(info.shape, info.dtype) for info in inputs))[0].shape == shape
    )


@pytest.mark.parametrize(
    ("descriptor", "inputs", "message"),
    [
        (Convolution(), [IMAGE], "expected 2 to 3 input"),
        (Convolution(), [floats(8, 8, 4), FILTERS], "input: expected rank 4"),
        (Convolution(), [IMAGE, floats(6, 3, 3, 3)], "must divide the input's 4 channels"),
        (Convolution(), [IMAGE, floats(5, 3, 3, 2)], "multiple of the 2 groups"),
        (Convolution(), [IMAGE, floats(6, 9, 3, 4)], "does not fit"),
        (Convolution(), [IMAGE, FILTERS, floats(5)], "bias: expected 6 values"),
        (Convolution(), [IMAGE, floats(0, 3, 3, 4)], "no empty tensor"),
        (Convolution(stride=0), [IMAGE, FILTERS], "stride: expected two whole numbers"),
        (Convolution(dilation=(1.5, 1)), [IMAGE, FILTERS], "dilation: expected"),
        (Convolution(dilation=10**6, padding="same"), [IMAGE, FILTERS], "limit"),
        (Convolution(padding="full"), [IMAGE, FILTERS], "padding: expected"),
        (Convolution(padding=(1, 1)), [IMAGE, FILTERS], "padding: expected"),
        (Convolution(activation="tanh"), [IMAGE, FILTERS], "activation 'tanh'"),
        (Convolution(rounding="even"), [IMAGE, FILTERS], "rounding: expected"),
        (Convolution(), [codes(1, 8, 8, 4), FILTERS], "weights: expected type int8"),
        (Depthwise(), [IMAGE, FILTERS], "axis 0 must be 1"),
        (Depthwise(), [IMAGE, floats(1, 3, 3, 6)], "multiple of the 4 channels"),
        (Transposed(), [IMAGE, floats(6, 3, 3, 2)], "must be the input's 4 channels"),
        (Transposed(shape_input=True), [IMAGE, FILTERS, floats(4)], "expected type int32"),
        (FullyConnected(), [floats(1, 7), floats(3, 4)], "rows of 4"),
        (FullyConnected(keep_num_dims=True), [floats(1, 8), floats(3, 4)], "last axis of 4"),
        (FullyConnected(), [codes(1, 4), codes(3, 4), floats(3)], "bias: expected type int32"),
        (FullyConnected(), [codes(1, 4, scale=None), codes(3, 4)], "input: .* needs 1 scale"),
        (FullyConnected(), [floats(1, 4), codes(3, 4, zero_point=1)], "expected zero point 0"),
        (
            FullyConnected(),
            [codes(1, 2), codes(2, 2, scale=[1, 2], quantized_dimension=1)],
            "scales along axis 0",
        ),
        (
            BatchMatMul(),
            [floats(2, 2), codes(2, 2, scale=[1, 2], zero_point=[0, 1], quantized_dimension=1)],
            "only weights may have several zero points",
        ),
        (BatchMatMul(), [floats(2, 3), floats(4, 2)], "3 columns, but y has 4 rows"),
        (BatchMatMul(), [floats(2, 3, 3), floats(3, 3, 3)], "do not broadcast"),
        (BatchMatMul(), [codes(2, 2), floats(2, 2)], "y: expected type int8"),
        (Pooling(pool_type="l2"), [IMAGE], "pool_type"),
        (Pooling(pool_size=2, padding=((2, 0), (0, 0))), [IMAGE], "window empty"),
        (Pooling(), [codes(1, 2, 2, 1, dtype="int32")], "input: expected type"),
    ],
)
def test_broken_rules_are_named(descriptor, inputs, message):
    with pytest.raises(ValidationError, match=f"{type(descriptor).__name__}: .*{message}"):
        descriptor.validate(WorkloadInfo(inputs, descriptor.infer_outputs(inputs)))


def test_a_wrong_output_shape_is_named():
    with pytest.raises(ValidationError, match=r"expected shape \(1, 6, 6, 6\), got \(1, 8, 8, 6\)"):
        Convolution().validate(WorkloadInfo([IMAGE, FILTERS], [floats(1, 8, 8, 6)]))


def test_explicit_padding_equals_a_padded_input(rng):
    x, weights = (rng.normal(size=info.shape).astype("float32") for info in (IMAGE, FILTERS))
    padding = ((3, 1), (0, 2))
    (actual,) = Convolution(stride=(2, 1), padding=padding).execute(x, weights)
    (expected,) = Convolution(stride=(2, 1)).execute(np.pad(x, [(0, 0), *padding, (0, 0)]), weights)
    tflite.assert_same(actual, expected)


@pytest.mark.parametrize(
    ("layer", "option", "value", "message"),
    [
        (layers.fully_connected, "weightsFormat", 1, "FULLY_CONNECTED.*shuffled weights"),
        (layers.fully_connected, "quantSpec", [1], r"FULLY_CONNECTED.*newer.*\(field 5\)"),
        (layers.convolution, "fusedActivationFunction", 5, "CONV_2D.*sign_bit"),
        (layers.convolution, "padding", 7, "CONV_2D.*unknown padding 7"),
        (layers.transpose_convolution, "strideW", 0, "TRANSPOSE_CONV.*stride"),
    ],
)
def test_unsupported_options_are_refused_by_name(rng, layer, option, value, message):
    op = layer(rng, "int8")
    op.fields[option] = value
    with pytest.raises(ModelError, match=message):
        load_graph(tflite.build(op))


@pytest.mark.parametrize("number", [np.int8, np.uint8, np.int64])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: Pooling(pool_type="max", pool_size=(n(3), n(2)), stride=n(2)),
        lambda n: Pooling(pool_type="max", pool_size=3, padding=np.ones((2, 2), n)),
        lambda n: Convolution(dilation=np.array([2, 3], n), padding=((n(1), 0), (0, n(2)))),
        lambda n: SpaceToDepth(block_size=n(2)),
    ],
)
def test_numpys_integers_serve_as_parameters(make, number):
    arrays = [np.arange(40 * 40 * 4, dtype=np.float32).reshape(1, 40, 40, 4)]
    arrays += [np.ones(FILTERS.shape, np.float32)] * isinstance(make(int), Convolution)
    np.testing.assert_array_equal(make(number).execute(*arrays), make(int).execute(*arrays))
