"""Operators whose results follow from shapes and constants, and so are known at load."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mldev.descriptors.shapes import (
    ConstantQueueDescriptor,
    RangeQueueDescriptor,
    ReshapeQueueDescriptor,
)
from mldev.descriptors.typed import integer, integers
from mldev.kernels.elementwise import INDEX
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import Translation, binding
from mldev.tensor import MAX_RANK, Array, TensorInfo


def _constant(value: Callable[[Operator], ArrayLike]) -> Translator:
    def translate(operator: Operator) -> Translation:
        return ConstantQueueDescriptor(np.asarray(value(operator), operator.outputs[0].dtype)), ()

    return translate


def _source(operator: Operator) -> TensorInfo:
    if not operator.inputs or operator.inputs[0] is None:
        operator.unsupported("input 0 is missing")
    return operator.inputs[0]


def _zeros(operator: Operator) -> Array:
    output = operator.outputs[0]
    return np.broadcast_to(output.dtype.type(output.zero_point), _source(operator).shape)


def _broadcast_shape(operator: Operator) -> ArrayLike:
    vectors = [operator.require_constant(index) for index in range(2)]
    if any(vector.dtype.name not in INDEX for vector in vectors):
        operator.unsupported("the shapes must be int32 or int64")
    shapes = list(map(integers, vectors))
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        operator.unsupported(f"shapes {shapes[0]} and {shapes[1]} do not broadcast")


def _segment_products(operator: Operator) -> ArrayLike:
    """The converter flattens the operands of an einsum over dynamic axes with this."""
    sizes, segments, count = map(operator.require_constant, range(3))
    if sizes.dtype != np.int32 or sizes.ndim != 1 or segments.shape != sizes.shape:
        operator.unsupported("the values must be a vector of int32, with a segment for each")
    if not segments.max(initial=-1) < integer(count) <= MAX_RANK:
        operator.unsupported(f"segments {integers(segments)} of {count} do not describe a shape")
    return [sizes[segments == segment].prod(dtype=np.int32) for segment in range(integer(count))]


def _range(operator: Operator) -> Translation:
    bounds, dtype = list(map(operator.require_constant, range(3))), operator.outputs[0].dtype
    if any(bound.size != 1 or bound.dtype != dtype for bound in bounds):
        operator.unsupported(f"start, limit and delta must be single {dtype} values")
    start, limit, delta = (bound.item() for bound in bounds)
    return RangeQueueDescriptor(start, limit, delta, dtype.name), ()


OPERATORS: dict[str, Translator] = {
    "SHAPE": _constant(lambda operator: _source(operator).shape),
    "RANK": _constant(lambda operator: _source(operator).rank),
    "ZEROS_LIKE": _constant(_zeros),
    "BROADCAST_ARGS": _constant(_broadcast_shape),
    "UNSORTED_SEGMENT_PROD": _constant(_segment_products),
    "RANGE": _range,
    # The reader has expanded the weights. A copy keeps them among the model's parameters.
    "DENSIFY": binding(lambda operator: ReshapeQueueDescriptor(_source(operator).shape)),
}
