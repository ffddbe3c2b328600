"""Records what an elementwise NumPy function does, so that a kernel can do the same.

The function runs once, on `Term`s. Python's numbers become part of the code. NumPy's scalars and
arrays become data, so layers that differ only in those share their code.
"""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from mldev.tensor import Array

Operation: TypeAlias = (
    np.ufunc | Literal["operand", "number", "literal", "look_up", "astype", "view", "clip", "where"]
)


class Step(NamedTuple):
    """One operation of a formula, and the type of its result.

    `arguments` are the positions of earlier steps. `detail` is a literal's value, or else the
    position of an operand, a number or a table among its kind.
    """

    operation: Operation
    dtype: np.dtype[Any]
    arguments: tuple[int, ...] = ()
    detail: float = 0


Formula = tuple[Step, ...]
"""Its last step is its result."""

_Fields = tuple[Operation, np.dtype[Any], tuple[int, ...], float]


_NUMPY_VALUES = np.ndarray, np.generic
_position = operator.attrgetter("position")


@functools.lru_cache(1024)
def _shared(steps: tuple[_Fields, ...]) -> Formula:
    """One copy for all like layers, since the garbage collector visits every step that is kept."""
    return tuple(map(Step._make, steps))


class Recording:
    """A function's formula, the `dtype` of its result, and the data that it met.

    `arrays` are further operands, which follow the function's own.
    """

    def __init__(self, function: Callable[..., Any], dtypes: Sequence[np.dtype[Any]]) -> None:
        self.arrays: list[Array] = []
        self.numbers: list[Array] = []
        self.tables: list[Array] = []
        self._steps: list[_Fields] = []
        self._nb_inputs = len(dtypes)
        inputs = [self.add("operand", dtype, detail=index) for index, dtype in enumerate(dtypes)]
        result = function(*inputs)
        self.dtype = self.add("astype", result.dtype, result).dtype
        self.formula = _shared(tuple(self._steps))
        self._steps.clear()

    def then(self, other: "Recording") -> "Recording":
        """That of `other`'s function of this one's result. It has met no array and no table."""
        steps, result = list[_Fields](self.formula), len(self.formula) - 1
        for operation, dtype, arguments, detail in other.formula[1:]:
            position = detail + len(self.numbers) if operation == "number" else detail
            steps.append((operation, dtype, tuple([result + one for one in arguments]), position))
        joint = copy.copy(self)
        joint.formula, joint.dtype = _shared(tuple(steps)), other.dtype
        joint.numbers = self.numbers + other.numbers
        return joint

    def add(
        self, operation: Operation, dtype: np.dtype[Any], *arguments: "Term", detail: float = 0
    ) -> "Term":
        self._steps.append((operation, dtype, tuple(map(_position, arguments)), detail))
        return Term(self, len(self._steps) - 1, dtype)

    def term(self, value: Any, dtype: np.dtype[Any]) -> "Term":
        """Any operand, as a term of that type."""
        if isinstance(value, Term):
            return value if value.dtype == dtype else value.astype(dtype)
        if not isinstance(value, _NUMPY_VALUES):
            return self.add("literal", dtype, detail=value)
        if value.size == 1:
            self.numbers.append(np.asarray(value))
            return self.term(self.add("number", value.dtype, detail=len(self.numbers) - 1), dtype)
        self.arrays.append(np.asarray(value))
        position = self._nb_inputs + len(self.arrays) - 1
        return self.term(self.add("operand", value.dtype, detail=position), dtype)


def _kind(value: Any) -> Any:
    """What NumPy's rules of promotion know a value by."""
    return value.dtype if isinstance(value, Term) else value


class Term(NDArrayOperatorsMixin):
    """Stands for an array in ufuncs, `np.where` and the methods below, with NumPy's types."""

    __slots__ = ("_recording", "dtype", "position")

    def __init__(self, recording: Recording, position: int, dtype: np.dtype[Any]) -> None:
        self._recording, self.position, self.dtype = recording, position, dtype

    def __bool__(self) -> bool:
        raise TypeError("a generated function cannot branch on its data: use np.where")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: "tuple[Term] | None" = None
    ) -> "Term":
        kinds = [getattr(one, "dtype", type(one)) for one in operands]
        *dtypes, result = ufunc.resolve_dtypes((*kinds, None))
        term = self._recording.add(ufunc, result, *map(self._recording.term, operands, dtypes))
        return term if out is None else out[0]._become(term)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        condition, *choices = arguments
        dtype = np.result_type(*map(_kind, choices))
        terms = map(self._recording.term, [condition, *choices], [np.dtype(bool), dtype, dtype])
        return self._recording.add("where", dtype, *terms)

    def _become(self, result: "Term") -> Self:
        self.position = result.astype(self.dtype).position
        return self

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Term":
        if self.dtype == dtype:
            return Term(self._recording, self.position, self.dtype)
        return self._recording.add("astype", np.dtype(dtype), self)

    def view(self, dtype: DTypeLike) -> "Term":
        """The same bits as another type of the same size."""
        return self._recording.add("view", np.dtype(dtype), self)

    def clip(self, low: Any, high: Any, out: "Term | None" = None) -> "Term":
        dtype = np.result_type(self.dtype, _kind(low), _kind(high))
        terms = map(self._recording.term, (self, low, high), [dtype] * 3)
        term = self._recording.add("clip", dtype, *terms)
        return term if out is None else out._become(term)

    def look_up(self, table: Array) -> "Term":
        """`table[self]`, where the table has an entry for every value of this unsigned type."""
        if self.dtype.kind != "u" or table.shape != (256**self.dtype.itemsize,):
            raise ValueError(f"a table of shape {table.shape} does not cover type {self.dtype}")
        self._recording.tables.append(table)
        return self._recording.add(
            "look_up", table.dtype, self, detail=len(self._recording.tables) - 1
        )
