"""Operators whose results follow from shapes and constants, and so are known at load."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mldev.descriptors.shapes import (
    ConstantQueueDescriptor,
    RangeQueueDescriptor,
    ReshapeQueueDescriptor,
)
from mldev.descriptors.typed import integers
from mldev.kernels.elementwise import INDEX
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import Translation, binding
from mldev.tensor import Array, TensorInfo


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
    "RANGE": _range,
    # The reader has expanded the weights. A copy keeps them among the model's parameters.
    "DENSIFY": binding(lambda operator: ReshapeQueueDescriptor(_source(operator).shape)),
}
