"""Elementwise arithmetic, comparisons, logic and selection."""

from collections.abc import Callable

from mldev.descriptors import elementwise
from mldev.kernels.binary import COMPARISONS, LOGICAL
from mldev.kernels.unary import UNARY
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import binding, option

_NAMED = {
    "ADD": elementwise.AdditionQueueDescriptor,
    "SUB": elementwise.SubtractionQueueDescriptor,
    "MUL": elementwise.MultiplicationQueueDescriptor,
    "DIV": elementwise.DivisionQueueDescriptor,
    "MAXIMUM": elementwise.MaximumQueueDescriptor,
    "MINIMUM": elementwise.MinimumQueueDescriptor,
}
_BY_OPERATION: dict[str, Callable[..., elementwise.ElementwiseQueueDescriptor]] = {
    **dict.fromkeys(UNARY, elementwise.ElementwiseUnaryQueueDescriptor),
    **dict.fromkeys(COMPARISONS, elementwise.ComparisonQueueDescriptor),
    **dict.fromkeys(LOGICAL, elementwise.LogicalBinaryQueueDescriptor),
    **dict.fromkeys(
        ("squared_difference", "floor_div", "floor_mod", "pow", "atan2"),
        elementwise.ElementwiseBinaryQueueDescriptor,
    ),
}


def _named(operator: Operator) -> elementwise.ElementwiseQueueDescriptor:
    return _NAMED[operator.name](
        activation=operator.activation,
        rounding=operator.rounding,
        pot_scale_int16=option(operator, "potScaleInt16", False),
    )


def _by_operation(operator: Operator) -> elementwise.ElementwiseQueueDescriptor:
    operation = operator.name.lower()
    return _BY_OPERATION[operation](operation, rounding=operator.rounding)


OPERATORS: dict[str, Translator] = {
    **dict.fromkeys(_NAMED, binding(_named)),
    **dict.fromkeys(map(str.upper, _BY_OPERATION), binding(_by_operation)),
    "ADD_N": binding(lambda _: elementwise.AddNQueueDescriptor()),
    "SELECT": binding(lambda _: elementwise.SelectQueueDescriptor(by_rows=True)),
    "SELECT_V2": binding(lambda _: elementwise.SelectQueueDescriptor()),
}
