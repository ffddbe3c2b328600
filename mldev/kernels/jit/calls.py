"""One call of a kernel: its operands, the check of their reach, and the record that passes them.

A kernel names the axes that it loops over, and lists which of them each operand has. It finds an
element only by its position on those axes. So if every position lies within the operand's buffer,
which `KernelCall` checks, then no shape, stride or table can lead a kernel out of its memory.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import attrs
import numpy as np
from numpy.typing import DTypeLike

from mldev.errors import ValidationError
from mldev.kernels.jit.address import Address
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.formula import Formula, Recording, Step
from mldev.kernels.jit.value import Value, where, write_ufunc
from mldev.kernels.jit.view import Axis, Buffer, View, runs
from mldev.tensor import Array

WORD = 8
"""Bytes in each field of a record, and in each entry of a table of offsets."""


class Operand(NamedTuple):
    """A view whose axes are grouped into a kernel's. `axes` has a group for each of those."""

    view: View
    axes: Mapping[str, Sequence[Axis]]


@attrs.frozen
class Kernel:
    """A loop nest that serves any shape. Its fields are all that its code depends on.

    An operand finds a position on a `listed` axis in a table of offsets, so any group of axes can
    serve as one. On the other axes, positions are one stride apart.
    """

    axes: ClassVar[tuple[str, ...]]
    listed: ClassVar[tuple[str, ...]]

    cpu: Cpu
    formula: Formula

    def __call__(self, record: Value, arena: Value, samples: Value) -> None:
        self.write(Arguments(self, Address.of(record), arena, samples))

    def layouts(self) -> list[tuple[str, ...]]:
        """The axes of each operand. The first is the target."""
        raise NotImplementedError

    def write(self, arguments: "Arguments") -> None:
        """Write the kernel's code."""
        raise NotImplementedError

    def dtypes(self, leaf: str) -> list[np.dtype[Any]]:
        """The types of the formula's steps of one kind, such as "operand"."""
        return [step.dtype for step in self.formula if step.operation == leaf]


class KernelCall:
    """A kernel with operands that it cannot overrun. The samples multiply the axis `per_sample`."""

    def __init__(
        self, kernel: Kernel, operands: Sequence[Operand], per_sample: str, recording: Recording
    ) -> None:
        self.kernel, self.operands, self.target = kernel, operands, operands[0].view
        self.tables = [Buffer(table.nbytes, table) for table in recording.tables]
        self._per_sample, self._numbers = per_sample, recording.numbers
        self._lengths: dict[str, int] = {}
        self._strides = [
            self._check_reach(operand, layout)
            for operand, layout in zip(operands, kernel.layouts(), strict=True)
        ]

    def _check_reach(self, operand: Operand, layout: Sequence[str]) -> dict[str, int | None]:
        """Return the stride of each axis, or None for a listed one."""
        view, strides = operand.view, {}
        lowest = highest = view.start
        for name in layout:
            length = math.prod([axis.length for axis in operand.axes[name]])
            self._require(self._lengths.setdefault(name, length) == length, f"differ in {name}s")
            strides[name] = None if name in self.kernel.listed else self._stride(operand, name)
            for length, stride, picks in operand.axes[name]:
                first, last = (0, length - 1) if picks is None else (picks.min(), picks.max())
                lowest += min(int(first) * stride, int(last) * stride)
                highest += max(int(first) * stride, int(last) * stride)
        is_inside = lowest >= 0 and highest + view.itemsize <= view.buffer.size
        self._require(is_inside, f"reach bytes {lowest} to {highest} of {view.buffer.size}")
        return strides

    def _require(self, holds: bool, fault: str) -> None:
        if not holds:
            raise ValidationError(f"the operands of a {type(self.kernel).__name__} kernel {fault}")

    def _group(self, operand: Operand, name: str, samples: int) -> list[Axis]:
        outer = [Axis(samples, operand.view.buffer.sample_stride)] * (name == self._per_sample)
        return runs([*outer, *operand.axes[name]])

    def _stride(self, operand: Operand, name: str) -> int:
        only, *others = self._group(operand, name, samples=2) or [Axis(1, 0)]
        self._require(not others and only.picks is None, f"have uneven {name}s")
        return only.stride

    def record(self, samples: int, places: Mapping[Buffer, int]) -> Iterator[int | Sequence[Axis]]:
        """The fields that `Arguments` reads, for runs of up to `samples`.

        A group of axes stands for the address of its table. `places` has the address of each
        constant, and the offset of each other buffer in the arena.
        """
        for name in self.kernel.axes:
            length = self._lengths[name]
            yield from (0, length) if name == self._per_sample else (length, 0)
        for operand, strides in zip(self.operands, self._strides, strict=True):
            yield places[operand.view.buffer] + operand.view.start
            yield operand.view.buffer.constant is None
            for name, stride in strides.items():
                yield self._group(operand, name, samples) if stride is None else stride
        yield from map(places.__getitem__, self.tables)
        for number in self._numbers:
            yield int.from_bytes(number.tobytes().ljust(WORD, b"\0"), sys.byteorder, signed=True)


def offsets(group: Sequence[Axis]) -> Array:
    """The table for a group of axes: the offset of each position, in C order."""
    table = np.zeros(1, np.int64)
    for length, stride, picks in group:
        positions = np.arange(length) if picks is None else picks.astype(np.int64)
        table = np.add.outer(table, positions * stride).ravel()
    return table


@attrs.frozen
class Cursor:
    """An operand, as a kernel sees it. `steps` has a table or a stride for each axis."""

    address: Address
    steps: Mapping[str, Address | Value]

    def offset(self, axis: str, position: Value) -> Value:
        """The bytes from position 0 of the axis."""
        step = self.steps[axis]
        is_listed = isinstance(step, Address)
        bytes_: Value = (step + position * WORD).load(np.int64) if is_listed else position * step
        return bytes_

    def at(self, **positions: Value) -> "Cursor":
        """Move to these positions, each of which is below its axis's length."""
        address = self.address
        for axis, position in positions.items():
            address += self.offset(axis, position)
        return Cursor(address, self.steps)

    def load(self, dtype: DTypeLike, lanes: int = 1) -> Value:
        return self.address.load(dtype, lanes)


class Fields:
    """Reads the fields of a record, one after the other."""

    def __init__(self, record: Address) -> None:
        self.next = record

    def read(self, dtype: DTypeLike = np.int64) -> Value:
        field, self.next = self.next, self.next + WORD
        return field.load(dtype)


class Arguments:
    """A call, as its kernel sees it: the `lengths` of the axes, and the `operands`."""

    def __init__(self, kernel: Kernel, record: Address, arena: Value, samples: Value) -> None:
        self._formula, read = kernel.formula, Fields(record).read
        self.lengths = {name: read() + read() * samples for name in kernel.axes}
        self.operands = []
        for layout in kernel.layouts():
            address = Address.of(read() + read() * arena)
            steps = {
                name: Address.of(read()) if name in kernel.listed else read() for name in layout
            }
            self.operands.append(Cursor(address, steps))
        self._tables = [Address.of(read()) for _ in kernel.dtypes("look_up")]
        self._numbers = [read(dtype) for dtype in kernel.dtypes("number")]

    def evaluate(self, operands: Sequence[Value], lanes: int) -> Value:
        """The formula's result, for vectors of its operands. A number fills every lane."""
        return next(self.evaluate_each(operands[:1], operands[1:], lanes))

    def evaluate_each(
        self, firsts: Iterable[Value], others: Sequence[Value], lanes: int
    ) -> Iterator[Value]:
        """The result for each first operand. Steps that do not depend on it are written once."""
        shared: dict[int, Value] = {}
        for first in firsts:
            values = dict(shared)
            for position, step in enumerate(self._formula):
                if position not in shared:
                    arguments = [values[argument] for argument in step.arguments]
                    values[position] = self._write(step, arguments, [first, *others]).splat(lanes)
                    if position and all(argument in shared for argument in step.arguments):
                        shared[position] = values[position]
            yield values[position]

    def _write(self, step: Step, arguments: Sequence[Value], operands: Sequence[Value]) -> Value:
        match step.operation:
            case "operand":
                return operands[int(step.detail)]
            case "number":
                return self._numbers[int(step.detail)]
            case "literal":
                return Value.of(step.detail, step.dtype)
            case "look_up":
                return self._tables[int(step.detail)].look_up(arguments[0], step.dtype)
            case "astype":
                return arguments[0].astype(step.dtype)
            case "view":
                return arguments[0].view(step.dtype)
            case "clip":
                return arguments[0].clip(*arguments[1:])
            case "where":
                return where(*arguments)
            case ufunc:
                return write_ufunc(ufunc, *arguments)
