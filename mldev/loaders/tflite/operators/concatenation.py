"""CONCATENATION."""

from mldev.descriptors.concat import ConcatQueueDescriptor
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import Translation, option


def _concatenation(operator: Operator) -> Translation:
    if operator.activation is not None:
        operator.unsupported(f"fused activation {operator.activation}")
    return ConcatQueueDescriptor(option(operator, "axis")), range(len(operator.inputs))


OPERATORS: dict[str, Translator] = {"CONCATENATION": _concatenation}
