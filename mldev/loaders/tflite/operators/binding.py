"""Turns an operator's options and shape operands into a descriptor's fields."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from mldev.descriptors.base import QueueDescriptor
from mldev.descriptors.deferred import DeferredQueueDescriptor
from mldev.descriptors.typed import TypedQueueDescriptor
from mldev.loaders.tflite.operator import Operator, Translator

Translation: TypeAlias = tuple[QueueDescriptor, Sequence[int]]


def option(operator: Operator, name: str, default: Any = 0) -> Any:
    """An operator may have no options table, and then TFLite takes every option as zero."""
    value = getattr(operator.options, name, None)
    return default if value is None else value


def bind(
    operator: Operator, template: TypedQueueDescriptor, data: Sequence[int] = (0,), **operands: int
) -> Translation:
    """Fill the template's fields from the inputs at the positions in `operands`.

    `data` has the positions of the other inputs. If an operand is not known at load, the
    descriptor is completed for each sample.
    """
    values = {name: operator.constant(position) for name, position in operands.items()}
    known = {name: value for name, value in values.items() if value is not None}
    descriptor = attrs.evolve(template, **known)
    late = {name: position for name, position in operands.items() if name not in known}
    if not late:
        return descriptor, data
    deferred = DeferredQueueDescriptor(descriptor, tuple(late), operator.outputs)
    return deferred, (*data, *late.values())


def binding(
    template: Callable[[Operator], TypedQueueDescriptor],
    data: Sequence[int] | None = None,
    **operands: int,
) -> Translator:
    """The translator that binds `template(operator)`. By default, all other inputs are data."""

    def translate(operator: Operator) -> Translation:
        others = [i for i in range(len(operator.inputs)) if i not in operands.values()]
        return bind(operator, template(operator), others if data is None else data, **operands)

    return translate
