"""Writes the code of a formula."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

import attrs
import numpy as np

from mldev.kernels.jit import writer
from mldev.kernels.jit.address import Address
from mldev.kernels.jit.formula import Formula, Step
from mldev.kernels.jit.value import Value, where, write_ufunc


class _Whole:
    """A step's result. Its other form is written at most once."""

    def __init__(self, whole: Value) -> None:
        self.whole = whole

    @functools.cached_property
    def halves(self) -> Sequence[Value]:
        return [self.whole.pick(range(first, self.whole.lanes, 2)) for first in (0, 1)]

    def astype(self, dtype: np.dtype[Any]) -> "_Result":
        widens = dtype == np.int64 and _fits_int32(self.whole.dtype)
        if not (widens and self.whole.lanes > 2 and writer.cpu().is_x86):
            return _Whole(self.whole.astype(dtype))
        pairs = self.whole.astype(np.int32).view(np.int64)
        return _Halves((pairs << 32) >> 32, pairs >> 32)


class _Halves:
    """A result that is held as its even lanes and its odd ones.

    On x86, 32-bit lanes then widen, multiply and narrow again without leaving their place.
    """

    def __init__(self, even: Value, odd: Value) -> None:
        self.halves = even, odd

    @functools.cached_property
    def whole(self) -> Value:
        return _interleaved(*self.halves, step=1)

    def astype(self, dtype: np.dtype[Any]) -> _Whole:
        if not (self.halves[0].dtype == np.int64 and _fits_int32(dtype)):
            return _Whole(self.whole.astype(dtype))
        even, odd = (half.view(np.int32) for half in self.halves)
        return _Whole(_interleaved(even, odd, step=2).astype(dtype))


_Result: TypeAlias = _Whole | _Halves


def _interleaved(even: Value, odd: Value, step: int) -> Value:
    """Every `step`-th lane of the two, in turns."""
    firsts = range(0, even.lanes, step)
    return even.pick([lane for first in firsts for lane in (first, even.lanes + first)], odd)


@attrs.frozen
class Evaluator:
    """A formula, and the data that it met when it was recorded."""

    _formula: Formula
    _tables: Sequence[Address]
    _numbers: Sequence[Value]

    def evaluate(self, operands: Sequence[Value], lanes: int) -> Value:
        """The formula's result, for vectors of its operands. A number fills every lane."""
        return next(self.evaluate_each(operands[:1], operands[1:], lanes))

    def evaluate_each(
        self, firsts: Iterable[Value], others: Sequence[Value], lanes: int
    ) -> Iterator[Value]:
        """The result for each first operand. Steps that do not depend on it are written once."""
        shared: dict[int, _Result] = {}
        for first in firsts:
            results = dict(shared)
            for position, step in enumerate(self._formula):
                if position in shared:
                    continue
                if step.arguments:
                    results[position] = self._operation(step, [results[i] for i in step.arguments])
                else:
                    results[position] = _Whole(self._leaf(step, [first, *others], lanes))
                if position and all(argument in shared for argument in step.arguments):
                    shared[position] = results[position]
            yield results[position].whole

    def _leaf(self, step: Step, operands: Sequence[Value], lanes: int) -> Value:
        if step.operation == "literal":
            return Value.of(step.detail, step.dtype, lanes)
        values = operands if step.operation == "operand" else self._numbers
        return values[int(step.detail)].splat(lanes)

    def _operation(self, step: Step, arguments: Sequence[_Result]) -> _Result:
        if step.operation == "astype":
            return arguments[0].astype(step.dtype)
        if all(isinstance(one, _Whole) for one in arguments):
            return _Whole(self._write(step, [one.whole for one in arguments]))
        halves = zip(*(one.halves for one in arguments), strict=True)
        return _Halves(*(self._write(step, values) for values in halves))

    def _write(self, step: Step, arguments: Sequence[Value]) -> Value:
        match step.operation:
            case "look_up":
                return self._tables[int(step.detail)].look_up(arguments[0], step.dtype)
            case "view":
                return arguments[0].view(step.dtype)
            case "clip":
                return arguments[0].clip(*arguments[1:])
            case "where":
                return where(*arguments)
            case ufunc:
                return write_ufunc(cast(np.ufunc, ufunc), *arguments)


def _fits_int32(dtype: np.dtype[Any]) -> bool:
    return dtype.kind != "b" and np.can_cast(dtype, np.int32)
