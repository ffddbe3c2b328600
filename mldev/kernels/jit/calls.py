"""One call of a kernel: its operands, the check of their reach, and the record that passes them.

A kernel names the axes that it loops over, and lists which of them each operand has. It finds an
element only by its position on those axes. So if every position lies within the operand's buffer,
which each record checks, then no shape, stride or table can lead a kernel out of its memory.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, cast

import attrs
import numpy as np
from numpy.typing import DTypeLike

from mldev.errors import ValidationError
from mldev.kernels.jit.address import Address
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.evaluation import Evaluator
from mldev.kernels.jit.formula import Formula, Recording
from mldev.kernels.jit.value import Value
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

    def is_listed(self, axis: str, layout: Sequence[str]) -> bool:
        """Whether an operand with that layout has a table for the axis."""
        return axis in self.listed

    def at_once(self, axis: str) -> int:
        """How many positions on the axis it always takes together."""
        return 1

    def write(self, arguments: "Arguments") -> None:
        """Write the kernel's code."""
        raise NotImplementedError

    def dtypes(self, leaf: str) -> list[np.dtype[Any]]:
        """The types of the formula's steps of one kind, such as "operand"."""
        return [step.dtype for step in self.formula if step.operation == leaf]


class KernelCall:
    """A kernel and its operands. The samples multiply the axis `per_sample`."""

    def __init__(
        self, kernel: Kernel, operands: Sequence[Operand], per_sample: str, recording: Recording
    ) -> None:
        self.kernel, self.operands, self.target = kernel, operands, operands[0].view
        self.tables = [Buffer(table.nbytes, table) for table in recording.tables]
        self.per_sample, self.recording = per_sample, recording
        self._lengths: dict[str, int] = {}

    def _check(self) -> list[dict[str, int | None]]:
        """Return each operand's strides."""
        pairs = zip(self.operands, self.kernel.layouts(), strict=True)
        strides = [self._check_reach(operand, layout) for operand, layout in pairs]
        for name, length in self._lengths.items():
            if length < 1 or length % self.kernel.at_once(name):
                self._refuse(f"have {length} {name}s")
        return strides

    def _check_reach(self, operand: Operand, layout: Sequence[str]) -> dict[str, int | None]:
        """Return the stride of each axis, or None for a listed one."""
        view, strides = operand.view, {}
        lowest = highest = view.start
        for name in layout:
            positions = 1
            for length, stride, picks in operand.axes[name]:
                ends = (0, length - 1) if picks is None else (int(picks.min()), int(picks.max()))
                low, high = ends if stride > 0 else ends[::-1]
                lowest, highest = lowest + low * stride, highest + high * stride
                positions *= length
            if positions != self._lengths.setdefault(name, positions):
                self._refuse(f"differ in {name}s")
            is_listed = self.kernel.is_listed(name, layout)
            strides[name] = None if is_listed else self._stride(operand, name)
        if lowest < 0 or highest + view.itemsize > view.buffer.size:
            self._refuse(f"reach bytes {lowest} to {highest} of {view.buffer.size}")
        return strides

    def _refuse(self, fault: str) -> None:
        raise ValidationError(f"the operands of a {type(self.kernel).__name__} kernel {fault}")

    def _group(self, operand: Operand, name: str, samples: int) -> list[Axis]:
        if name != self.per_sample:
            return runs(operand.axes[name])
        return runs([Axis(samples, operand.view.buffer.sample_stride), *operand.axes[name]])

    def _stride(self, operand: Operand, name: str) -> int:
        only, *others = self._group(operand, name, samples=2) or [Axis(1, 0)]
        if others or only.picks is not None:
            self._refuse(f"have uneven {name}s")
        return only.stride

    def record(self, samples: int, places: Mapping[Buffer, int]) -> list[int | Sequence[Axis]]:
        """The fields that `Arguments` reads, for runs of up to `samples`, once they are checked.

        A group of axes stands for the address of its table. `places` has the address of each
        constant, and the offset of each other buffer in the arena.
        """
        all_strides, fields = self._check(), list[int | Sequence[Axis]]()
        for name in self.kernel.axes:
            length = self._lengths[name]
            fields += (0, length) if name == self.per_sample else (length, 0)
        for operand, strides in zip(self.operands, all_strides, strict=True):
            buffer = operand.view.buffer
            fields += places[buffer] + operand.view.start, buffer.constant is None
            for name, stride in strides.items():
                fields.append(self._group(operand, name, samples) if stride is None else stride)
        fields += map(places.__getitem__, self.tables)
        for number in self.recording.numbers:
            word = number.tobytes().ljust(WORD, b"\0")
            fields.append(int.from_bytes(word, sys.byteorder, signed=True))
        return fields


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

    def offsets(self, axis: str, first: Value, count: int) -> list[Value]:
        """The `offset` of `count` neighbouring positions on a listed axis."""
        entries = Fields(cast(Address, self.steps[axis]) + first * WORD)
        return [entries.read() for _ in range(count)]

    def along(self, axis: str, first: Value, count: int) -> list["Cursor"]:
        """Move to each of those positions."""
        return [Cursor(self.address + at, self.steps) for at in self.offsets(axis, first, count)]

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
    """A call, as its kernel sees it: the `lengths` of the axes, `operands` and `formula`."""

    def __init__(self, kernel: Kernel, record: Address, arena: Value, samples: Value) -> None:
        read = Fields(record).read
        self.lengths = {name: read() + read() * samples for name in kernel.axes}
        self.operands = []
        for layout in kernel.layouts():
            address = Address.of(read() + read() * arena)
            steps = {
                name: Address.of(read()) if kernel.is_listed(name, layout) else read()
                for name in layout
            }
            self.operands.append(Cursor(address, steps))
        tables = [Address.of(read()) for _ in kernel.dtypes("look_up")]
        self.formula = Evaluator(kernel.formula, tables, list(map(read, kernel.dtypes("number"))))
