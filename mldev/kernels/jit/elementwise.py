"""The kernels that apply a formula to each element, and that reduce its results."""

from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from mldev.kernels.jit.calls import Arguments, Cursor, Kernel
from mldev.kernels.jit.flow import Variable, either, loop
from mldev.kernels.jit.value import Value, where, write_ufunc

# A long sum of floats loses fewer digits if it is added up in parts.
_TERMS_IN_A_PART = 64


@attrs.frozen
class _VectorKernel(Kernel):
    """Its operands are the target, and then the formula's."""

    lanes: int
    repeated: tuple[bool, ...]
    """For each of the formula's operands, whether one element fills all lanes."""

    def evaluate(self, arguments: Arguments, sources: Sequence[Cursor]) -> Value:
        values = [
            source.load(dtype, 1 if is_repeated else self.lanes)
            for source, dtype, is_repeated in zip(
                sources, self.dtypes("operand"), self.repeated, strict=True
            )
        ]
        return arguments.formula.evaluate(values, self.lanes)


def _store(target: Cursor, result: Value, remaining: Value) -> None:
    """Store no more than the `remaining` lanes, since what follows may be another's result."""
    if result.lanes == 1:
        target.address.store(result)
        return
    with either(remaining >= result.lanes) as (whole, part):
        with whole:
            target.address.store(result)
        with part:
            target.address.store_first(result, remaining)


@attrs.frozen
class Map(_VectorKernel):
    """`target[plane, row, column] = formula(source[plane, row, column], ...)`"""

    axes: ClassVar = ("plane", "row", "column")
    listed: ClassVar = ("plane", "row")

    def layouts(self) -> list[tuple[str, ...]]:
        return [self.axes] * (1 + len(self.repeated))

    def write(self, arguments: Arguments) -> None:
        planes, rows, columns = (arguments.lengths[axis] for axis in self.axes)
        with loop(planes) as plane:
            in_plane = [operand.at(plane=plane) for operand in arguments.operands]
            with loop(rows) as row:
                in_row = [operand.at(row=row) for operand in in_plane]
                with loop(columns, self.lanes) as column:
                    target, *sources = (operand.at(column=column) for operand in in_row)
                    _store(target, self.evaluate(arguments, sources), columns - column)


@attrs.frozen
class Fold(_VectorKernel):
    """`target[row, column] = ufunc.reduce(formula(source[row, column, line, cell], ...))`

    The reduction runs over lines and cells, in an order that only their numbers decide. A vector
    holds neighbouring columns, or with `along` neighbouring cells.
    """

    axes: ClassVar = ("row", "column", "line", "cell")
    listed: ClassVar = ("row", "line")

    ufunc: np.ufunc
    initial: float
    along: bool

    def layouts(self) -> list[tuple[str, ...]]:
        return [("row", "column"), *[self.axes] * len(self.repeated)]

    def write(self, arguments: Arguments) -> None:
        rows, columns = arguments.lengths["row"], arguments.lengths["column"]
        with loop(rows) as row, loop(columns, 1 if self.along else self.lanes) as column:
            target, *sources = (one.at(row=row, column=column) for one in arguments.operands)
            result = self._reduce(arguments, sources)
            while self.along and result.lanes > 1:
                result = write_ufunc(self.ufunc, *result.cut(2))
            _store(target, result, columns - column)

    def _reduce(self, arguments: Arguments, sources: Sequence[Cursor]) -> Value:
        lines, cells = arguments.lengths["line"], arguments.lengths["cell"]
        initial = Value.of(self.initial, self.formula[-1].dtype, self.lanes)
        step, total = self.lanes if self.along else 1, Variable(initial)
        with loop(lines) as line, loop(cells, step * _TERMS_IN_A_PART) as first:
            in_line, part = [source.at(line=line) for source in sources], Variable(initial)
            with loop(cells.at_most(first + step * _TERMS_IN_A_PART), step, first) as cell:
                terms = self.evaluate(arguments, [source.at(cell=cell) for source in in_line])
                if step > 1:
                    count = (cells - cell).at_most(step).astype(np.int8)
                    terms = where(Value.lane_numbers(step) < count, terms, initial)
                part.value = write_ufunc(self.ufunc, terms, part.value)
            total.value = write_ufunc(self.ufunc, part.value, total.value)
        return total.value
