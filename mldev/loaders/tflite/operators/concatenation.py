"""CONCATENATION."""

from collections.abc import Sequence

from mldev.descriptors.base import QueueDescriptor
from mldev.descriptors.concat import ConcatQueueDescriptor
from mldev.loaders.tflite.operator import Operator, Translator


def _concatenation(operator: Operator) -> tuple[QueueDescriptor, Sequence[int]]:
    if operator.activation is not None:
        operator.unsupported(f"fused activation {operator.activation}")
    axis = 0 if operator.options is None else operator.options.axis
    return ConcatQueueDescriptor(axis), range(len(operator.inputs))


OPERATORS: dict[str, Translator] = {"CONCATENATION": _concatenation}
