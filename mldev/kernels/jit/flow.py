"""Variables, loops and branches in generated code."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mldev.kernels.jit import writer
from mldev.kernels.jit.value import Value


class Variable:
    """A value that changes from one pass of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        with writer.builder().goto_entry_block():
            self._slot = writer.builder().alloca(initial.code.type)
        self._dtype = initial.dtype
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(writer.builder().load(self._slot), self._dtype)

    @value.setter
    def value(self, value: Value) -> None:
        writer.builder().store(value.code, self._slot)


@contextlib.contextmanager
def loop(stop: Value, step: Value | int = 1, start: Value | None = None) -> Iterator[Value]:
    """`for index in range(start, stop, step)`, for a step above 0.

    With no `start`, it begins at 0 and makes at least one pass, as every axis has a position.
    """
    builder, counter = writer.builder(), Variable(Value.of(0) if start is None else start)
    body, done = builder.append_basic_block(), builder.append_basic_block()
    if start is None:
        builder.branch(body)
    else:
        builder.cbranch((start < stop).code, body, done)
    builder.position_at_end(body)
    index = counter.value
    yield index
    counter.value = following = index + step
    builder.cbranch((following < stop).code, body, done)
    builder.position_at_end(done)


def either(condition: Value) -> contextlib.AbstractContextManager[Any]:
    """Gives two context managers: the code for when `condition` holds, and for when it does not."""
    branches: contextlib.AbstractContextManager[Any] = writer.builder().if_else(condition.code)
    return branches
