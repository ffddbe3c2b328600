"""The descriptors as a user meets them: alone, and in a graph built by hand."""

import numpy as np
import pytest

from mldev import descriptors as d
from mldev.errors import ValidationError
from mldev.graph import GraphBuilder
from mldev.tensor import TensorInfo

X = np.arange(-5, 7, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    ("descriptor", "inputs", "expected"),
    [
        (d.AdditionQueueDescriptor(activation="relu"), [X, X[0]], [(X + X[0]).clip(0)]),
        (d.SubtractionQueueDescriptor(), [np.int8([5]), np.int8([7])], [np.int8([-2])]),
        (d.ComparisonQueueDescriptor("less"), [X, np.float32(0)], [X < 0]),
        (d.ActivationQueueDescriptor("leaky_relu", 0.5), [X], [np.maximum(X, X / 2)]),
        (d.SoftmaxQueueDescriptor(axis=0), [X], [np.exp(X) / np.exp(X).sum(0)]),
        (d.MeanQueueDescriptor(), [X], [X.mean()]),
        (d.ReduceQueueDescriptor("sum", ()), [X], [X]),
        (d.ReduceQueueDescriptor("max", -1, keep_dims=True), [X], [X[:, -1:]]),
        (d.SplitterQueueDescriptor(1, sizes=[1, -1]), [X], [X[:, :1], X[:, 1:]]),
        (d.PadQueueDescriptor([(0, 1), (2, 0)]), [X], [np.pad(X, [(0, 1), (2, 0)])]),
        (d.QuantizeQueueDescriptor("int8", 2.0, 1), [X[0]], [np.int8([-2, -1, -1, 0])]),
        (d.ConstantQueueDescriptor(X), [], [X]),
    ],
)
def test_execute(descriptor, inputs, expected):
    for actual, wanted in zip(descriptor.execute(*inputs), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-6, strict=True)


def test_a_quantized_graph_infers_its_own_scales():
    builder = GraphBuilder()
    x = builder.input(TensorInfo((1, 4), "float32"))
    (codes,) = builder.add(d.QuantizeQueueDescriptor("uint8", 0.05, 128), x)
    (squashed,) = builder.add(d.ActivationQueueDescriptor("tanh"), codes)
    (scores,) = builder.add(d.SoftmaxQueueDescriptor(), squashed)
    graph = builder.build(*builder.add(d.DequantizeQueueDescriptor(), scores))

    exponentials = np.exp(np.tanh(X))
    expected = exponentials / exponentials.sum(1, keepdims=True)
    np.testing.assert_allclose(graph.run([X], 3)[0], expected, atol=1 / 256)


FLOATS, CODES = TensorInfo((2, 3)), TensorInfo((2, 3), "int8", 0.1)


@pytest.mark.parametrize(
    ("descriptor", "inputs", "outputs", "message"),
    [
        (d.AdditionQueueDescriptor(), [FLOATS] * 2, [FLOATS] * 2, "expected 1 output"),
        (d.AdditionQueueDescriptor(), [FLOATS] * 2, [CODES], "expected type float32"),
        (d.AdditionQueueDescriptor(), [CODES] * 2, [CODES.replace(scale=None)], "needs 1 scale"),
        (d.AdditionQueueDescriptor(rounding="up"), [FLOATS] * 2, [FLOATS], "litert, tflm"),
        (d.MaximumQueueDescriptor(activation="relu"), [FLOATS] * 2, [FLOATS], "fused activation"),
        (d.ElementwiseUnaryQueueDescriptor("cube"), [FLOATS], [FLOATS], "one of abs, neg"),
        (d.ReshapeQueueDescriptor([3, 2]), [FLOATS], [FLOATS], r"expected shape \(3, 2\)"),
        (d.SoftmaxQueueDescriptor(axis=2), [FLOATS], [FLOATS], "axis 2"),
        (d.StridedSliceQueueDescriptor(), [CODES], [CODES.replace(scale=1)], "one scale"),
        (d.DequantizeQueueDescriptor(), [CODES.replace(scale=None)], [FLOATS], "no scale"),
        (d.QuantizeQueueDescriptor(), [FLOATS], [CODES.replace(scale=None)], "no scale"),
        (d.QuantizeQueueDescriptor(), [], [CODES], "expected 1 input"),
    ],
)
def test_broken_rules_name_the_descriptor(descriptor, inputs, outputs, message):
    with pytest.raises(ValidationError, match=f"^{type(descriptor).__name__}: .*{message}"):
        descriptor.validate(d.WorkloadInfo(inputs, outputs))


@pytest.mark.parametrize(
    "make",
    [
        lambda: d.ActivationQueueDescriptor("leaky_relu", "0.1"),
        lambda: d.SoftmaxQueueDescriptor(None),
        lambda: d.L2NormalizationQueueDescriptor([1e-6]),
        lambda: GraphBuilder().constant([[1], [1, 2]]),
    ],
)
def test_values_that_are_not_numbers(make):
    with pytest.raises(ValidationError, match=r"expected (a number|an array)"):
        make()
