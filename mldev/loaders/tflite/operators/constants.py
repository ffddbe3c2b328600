"""Operators whose results follow from shapes and constants, and so are known at load."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from mldev.descriptors.shapes import ConstantQueueDescriptor
from mldev.descriptors.typed import integers
from mldev.kernels.elementwise import FLOAT, INDEX
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import Translation
from mldev.tensor import Array, TensorInfo

_LONGEST_RANGE = 1 << 24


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


def _range(operator: Operator) -> Array:
    bounds = [operator.require_constant(index).ravel() for index in range(3)]
    if any(bound.size != 1 or bound.dtype.name not in (*FLOAT, *INDEX) for bound in bounds):
        operator.unsupported("start, limit and delta must be single float32, int32 or int64 values")
    (start,), (limit,), (delta,) = bounds
    with np.errstate(all="ignore"):
        count = float((limit - start) / delta)
    if not 0 <= count <= _LONGEST_RANGE:
        operator.unsupported(
            f"a range from {start} to {limit} by {delta}: expected 0 to {_LONGEST_RANGE} steps"
        )
    # TFLite adds the step again and again, which in float32 differs from a product.
    steps = np.full(math.ceil(count), delta)
    steps[:1] = start
    return steps.cumsum(dtype=steps.dtype)


OPERATORS: dict[str, Translator] = {
    "SHAPE": _constant(lambda operator: _source(operator).shape),
    "RANK": _constant(lambda operator: _source(operator).rank),
    "ZEROS_LIKE": _constant(_zeros),
    "BROADCAST_ARGS": _constant(_broadcast_shape),
    "RANGE": _constant(_range),
}
