"""Writes the code of a formula."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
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
        words = self.whole.astype(np.int32)
        # LLVM multiplies 32-bit lanes quickly only if their widening is in the same loop, and it
        # moves it there only in the shape of these two shifts.
        odd = words.pick([lane | 1 for lane in range(words.lanes)])
        return _Halves(*((lanes.view(np.int64) << 32) >> 32 for lanes in (words, odd)))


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
_Operands: TypeAlias = Mapping[int, Value]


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
        return self._completed({}, dict(enumerate(operands)), lanes)

    def partial(self, others: Sequence[Value], lanes: int) -> Callable[[Value], Value]:
        """The formula as a function of its first operand. What it can write now, it does."""
        known: dict[int, _Result] = {}
        operands = dict(enumerate(others, 1))
        for position, step in enumerate(self._formula):
            if position and all(argument in known for argument in step.arguments):
                known[position] = result = self._result(step, known, operands, lanes)
                if step.dtype == np.int64:
                    _ = result.halves  # LLVM would not take their shuffles out of a loop.

        def complete(first: Value) -> Value:
            # A form that is written in one loop must not be kept for another.
            results = {position: copy.copy(result) for position, result in known.items()}
            return self._completed(results, {0: first, **operands}, lanes)

        return complete

    def _completed(self, results: dict[int, _Result], operands: _Operands, lanes: int) -> Value:
        for position, step in enumerate(self._formula):
            if position not in results:
                results[position] = self._result(step, results, operands, lanes)
        return results[position].whole

    def _result(
        self, step: Step, earlier: Mapping[int, _Result], operands: _Operands, lanes: int
    ) -> _Result:
        if step.arguments:
            return self._operation(step, [earlier[position] for position in step.arguments])
        return _Whole(self._leaf(step, operands, lanes))

    def _leaf(self, step: Step, operands: _Operands, lanes: int) -> Value:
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
