"""Stand-ins for arrays, on which a kernel's NumPy code runs once, at load.

Slicing, transposing, broadcasting and most reshaping only make another view. Whatever writes data
adds a call to the view's stretch.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import numpy as np
from numpy.typing import DTypeLike

from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.multipliers import Sums
from mldev.tensor import Array

SLACK = 512
"""Unused bytes after every buffer. No load or store is wider, so one may start at any element."""


@attrs.define(eq=False)
class Buffer:
    """`size` bytes for each sample of a run, or the bytes of a `constant`, which all share."""

    size: int
    constant: Array | None = None

    @property
    def sample_stride(self) -> int:
        return self.size if self.constant is None else 0

    def move_constant(self, copy: Callable[[Any], Array]) -> Array:
        """Let go of the original at once, so that its memory serves for the next copy."""
        self.constant = copy(self.constant)
        return self.constant


class Axis(NamedTuple):
    """Position `i` lies `i * stride` bytes from the start, or else `picks[i] * stride`."""

    length: int
    stride: int
    picks: Array | None = None


_length = operator.attrgetter("length")


def merged(rows: Iterable[Sequence[Axis]]) -> list[tuple[Axis, ...]]:
    """The fewest axes that walk several views together. A row holds one axis of each view."""
    result: list[tuple[Axis, ...]] = []
    for row in rows:
        if row[0].length == 1 and all(axis.picks is None for axis in row):
            continue
        if result and all(map(_continues, result[-1], row)):
            outer = result.pop()[0].length
            row = [Axis(outer * axis.length, axis.stride) for axis in row]
        result.append(tuple(row))
    return result


def runs(axes: Sequence[Axis]) -> list[Axis]:
    """The fewest axes that walk one view."""
    if len(axes) < 2:
        return [axis for axis in axes if axis.length != 1 or axis.picks is not None]
    return [axis for (axis,) in merged(zip(axes))]


def _continues(outer: Axis, inner: Axis) -> bool:
    is_even = outer.picks is None and inner.picks is None
    return is_even and outer.stride == inner.length * inner.stride


def packed(shape: Sequence[int], itemsize: int) -> tuple[Axis, ...]:
    """The axes of an array in C order."""
    strides = itertools.accumulate(reversed(shape), operator.mul, initial=itemsize)
    return tuple(map(Axis, reversed(shape), strides))[::-1]


class Reduction(NamedTuple):
    """The arguments of `fold`, apart from its operands."""

    ufunc: np.ufunc
    initial: np.generic
    axes: Sequence[int]
    terms: Callable[..., Any]


class Stretch(Protocol):
    """Makes views, and computes on them. Wherever it reads a view, an array may be a constant."""

    cpu: Cpu

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> "View":
        """Room for each sample. `shape` includes the axis of samples."""

    def view(self, value: "View | Array") -> "View":
        """An array as a constant that all samples share. Its axis 0 stands for them."""

    def copy(self, value: Any, target: "View") -> None:
        """`target[...] = value`, for a value of the target's type or a number."""

    def map(
        self, function: Callable[..., Any], operands: Sequence[Any], target: "View | None" = None
    ) -> "View":
        """An elementwise function of the operands, in `target` or else in a new buffer."""

    def fold(self, reduction: Reduction, operands: Sequence[Any]) -> "View":
        """What the function `fold` does for views."""

    def sum_products(self, sums: Sums, inputs: "View", weights: Any, nb_batch_axes: int) -> "View":
        """`y[*batch, *row, output] = sum(inputs[*batch, *row, *k] * weights[*batch, output, *k])`

        The batch axes of the weights broadcast to those of the inputs.
        """

    def sum_channel_products(self, sums: Sums, windows: "View", weights: Any) -> "View":
        """`y[*pixel, channel] = sum(windows[*pixel, *tap, channel] * weights[*tap, channel])`"""


@attrs.define(eq=False)  # Nothing changes one, but a frozen class is three times as slow to make.
class View:
    """Elements of a buffer, from byte `start` on, with the part of NumPy's interface that moves.

    As in any kernel, axis 0 counts the samples. Here it has length 1, and stays in its place.
    `axes` are the others.
    """

    stretch: Stretch
    buffer: Buffer
    dtype: np.dtype[Any]
    axes: tuple[Axis, ...]
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (1, *map(_length, self.axes))

    @property
    def ndim(self) -> int:
        return len(self.axes) + 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        """Whether a sample's elements follow each other in C order."""
        axes = runs(self.axes)
        return not axes or (len(axes) == 1 and _continues(axes[0], Axis(self.itemsize, 1)))

    @property
    def is_whole(self) -> bool:
        """Whether the samples follow each other too."""
        return self.is_packed and self.size * self.itemsize == self.buffer.sample_stride

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        return 1

    def with_axes(self, axes: Iterable[Axis], offset: int = 0) -> "View":
        return View(self.stretch, self.buffer, self.dtype, tuple(axes), self.start + offset)

    def view(self, dtype: DTypeLike) -> "View":
        """The same places, read as another type."""
        return View(self.stretch, self.buffer, np.dtype(dtype), self.axes, self.start)

    def __getitem__(self, index: Any) -> "View":
        entries = list(index) if isinstance(index, tuple) else [index]
        if ... not in entries:
            entries.append(...)
        missing = self.ndim - sum(entry is not None and entry is not ... for entry in entries)
        entries[entries.index(...) : entries.index(...) + 1] = [slice(None)] * missing
        remaining, axes, offset = iter(self._even().axes), [], 0
        for entry in entries[1:]:
            axis = Axis(1, 0) if entry is None else next(remaining)
            chosen = range(axis.length)[slice(None) if entry is None else entry]
            if isinstance(chosen, range):
                axes.append(Axis(len(chosen), chosen.step * axis.stride if len(chosen) > 1 else 0))
            offset += (chosen.start if isinstance(chosen, range) else chosen) * axis.stride
        return self.with_axes(axes, offset)

    def __setitem__(self, index: Any, value: Any) -> None:
        target = self[index]
        if target.size:
            self.stretch.copy(value, target)

    def _even(self) -> "View":
        for axis in self.axes:
            if axis.picks is not None:
                raise ValueError("a view with picked positions can only be read")
        return self

    def take(self, positions: Array, axis: int) -> "View":
        """A view that only `copy` and `apply` can read."""
        axes = list(self.axes)
        axes[axis - 1] = Axis(len(positions), axes[axis - 1].stride, positions)
        return self.with_axes(axes)

    def transpose(self, order: Sequence[int]) -> "View":
        return self.with_axes(self.axes[axis - 1] for axis in order[1:])

    @property
    def mT(self) -> "View":
        return self.with_axes([*self.axes[:-2], self.axes[-1], self.axes[-2]])

    def broadcast_to(self, shape: Sequence[int]) -> "View":
        """Missing axes are added after that of the samples."""
        if shape == self.shape:
            return self
        axes = (Axis(1, 0),) * (len(shape) - self.ndim) + self.axes
        return self.with_axes(
            axis if axis.length == length else Axis(length, 0)
            for axis, length in zip(axes, shape[1:], strict=True)
        )

    def reshape(self, *shape: Any) -> "View":
        """Like NumPy's, it copies if it must."""
        lengths = list(shape[0] if len(shape) == 1 and isinstance(shape[0], tuple) else shape)
        if -1 in lengths:
            lengths[lengths.index(-1)] = self.size // -math.prod(lengths)
        remaining, axes = runs(self._even().axes), []
        run = Axis(1, 0)
        for length in reversed(lengths[1:]):
            if run.length == 1 and remaining:
                run = remaining.pop()
            if run.length % length:
                return self.copy().reshape(*lengths)
            axes.append(Axis(length, run.stride))
            run = Axis(run.length // length, run.stride * length)
        return self.with_axes(reversed(axes))

    def copy(self) -> "View":
        result = self.stretch.empty(self.shape, self.dtype)
        result[...] = self
        return result

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function is np.empty_like:
            shape, dtype = options.get("shape", self.shape), options.get("dtype", self.dtype)
            return self.stretch.empty(shape, dtype)
        if function is np.broadcast_to:
            return self.broadcast_to(*arguments[1:])
        return NotImplemented


def apply(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)` for an elementwise function, of arrays or of views and constants."""
    for operand in operands:
        if isinstance(operand, View):
            return operand.stretch.map(function, operands)
    return function(*operands)


def fold(
    ufunc: np.ufunc,
    initial: Any,
    axes: Sequence[int],
    *operands: Any,
    terms: Callable[..., Any] = lambda x: x,
) -> Any:
    """Reduce the elementwise `terms(*operands)` over `axes`, which stay with length 1.

    `initial` is a NumPy scalar that changes no result, and has the result's type.
    """
    for operand in operands:
        if isinstance(operand, View):
            return operand.stretch.fold(Reduction(ufunc, initial, axes, terms), operands)
    values = terms(*operands)
    return ufunc.reduce(values, tuple(axes), initial.dtype, keepdims=True, initial=initial)
