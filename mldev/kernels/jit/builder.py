"""Collects the calls that a run of layers comes to."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mldev.kernels.jit import cpu, matrices
from mldev.kernels.jit.calls import KernelCall, Operand
from mldev.kernels.jit.elementwise import Fold, Map
from mldev.kernels.jit.formula import Recording
from mldev.kernels.jit.multipliers import Sums
from mldev.kernels.jit.view import Axis, Buffer, Reduction, View, merged, packed
from mldev.tensor import Array

_Columns = tuple[Axis, ...]
"""One axis of each operand."""

_FEWEST_LANES = 4
_SPREAD_BYTES = 4 << 10

_joint_shape = functools.lru_cache(256)(np.broadcast_shapes)


class StretchBuilder:
    """The `Stretch` that keeps a call for each computation."""

    def __init__(self) -> None:
        self.cpu = cpu.host()
        self.calls: list[KernelCall] = []

    def empty(self, shape: Sequence[int], dtype: DTypeLike) -> View:
        item = np.dtype(dtype)
        axes = packed(shape[1:], item.itemsize)
        size = axes[0].length * axes[0].stride if axes else item.itemsize
        return View(self, Buffer(size), item, axes)

    def view(self, value: View | Array) -> View:
        if isinstance(value, View):
            return value
        array = np.asarray(value)
        axes = packed(array.shape[1:], array.itemsize)
        return View(self, Buffer(array.nbytes, array), array.dtype, axes)

    def _broadcast(self, operands: Sequence[Any], shape: Sequence[int] = (1,)) -> list[View]:
        """Views and arrays as views of one shape. Arrays line up with their last axes."""
        shape = _joint_shape(tuple(shape), *[operand.shape for operand in operands])
        return [
            self.view(
                one if isinstance(one, View) or one.ndim == len(shape) else one[np.newaxis]
            ).broadcast_to(shape)
            for one in operands
        ]

    def copy(self, value: Any, target: View) -> None:
        source = value if isinstance(value, View) else _constant(value, target)
        (source,) = self._broadcast([source], target.shape)
        # All types share the code for bytes, or else that for their size.
        pair, size = [target, source], target.itemsize
        if all(axis.stride == size for axis in _axes(pair)[-1]):
            pair = [one.view(np.uint8).with_axes([*one.axes, Axis(size, 1)]) for one in pair]
        else:
            pair = [one.view(f"u{size}") for one in pair]
        self.map(lambda x: x, pair[1:], pair[0])

    def map(
        self, function: Callable[..., Any], operands: Sequence[Any], target: View | None = None
    ) -> View:
        recording = Recording(function, [operand.dtype for operand in operands])
        sources = self._broadcast([*operands, *recording.arrays], target.shape if target else (1,))
        views = [target or self.empty(sources[0].shape, recording.dtype), *sources]
        *outer, columns = _axes(views)
        lanes, repeated = self._vectors(recording, views, columns)
        is_flat = not outer and all(
            view.buffer.sample_stride == axis.length * axis.stride
            for view, axis in zip(views, columns, strict=True)
        )
        kernel = Map(self.cpu, recording.formula, lanes, repeated[1:])
        grouped = _operands(views, plane=outer[:-1], row=outer[-1:], column=[columns])
        self.calls.append(KernelCall(kernel, grouped, "column" if is_flat else "plane", recording))
        return views[0]

    def fold(self, reduction: Reduction, operands: Sequence[Any]) -> View:
        ufunc, initial, axes, terms = reduction
        dtypes = [operand.dtype for operand in operands]
        recording = Recording(lambda *values: terms(*values).astype(initial.dtype), dtypes)
        sources = self._broadcast([*operands, *recording.arrays])
        shape = sources[0].shape
        result = self.empty([1 if i in axes else n for i, n in enumerate(shape)], recording.dtype)
        views = [result.broadcast_to(shape), *sources]
        *rows, columns = _axes(views, [i for i in range(1, len(shape)) if i not in axes])
        *lines, cells = _axes(views, axes)
        lanes, repeated = self._vectors(recording, views, columns)
        along = lanes == 1 or columns[0].length == 1
        if along:
            lanes, repeated = self._vectors(recording, views, cells)
        kernel = Fold(
            self.cpu, recording.formula, lanes, repeated[1:], ufunc, initial.item(), along
        )
        grouped = _operands(views, row=rows, column=[columns], line=lines, cell=[cells])
        self.calls.append(KernelCall(kernel, grouped, "row", recording))
        return result

    def sum_products(self, sums: Sums, inputs: View, weights: Any, nb_batch_axes: int) -> View:
        self.calls.append(call := matrices.products_call(sums, inputs, weights, nb_batch_axes))
        return call.target

    def sum_channel_products(self, sums: Sums, windows: View, weights: Any) -> View:
        self.calls.append(call := matrices.channel_products_call(sums, windows, weights))
        return call.target.reshape(*windows.shape[: 1 - weights.ndim], -1)

    def _vectors(
        self, recording: Recording, views: Sequence[View], axes: _Columns
    ) -> tuple[int, tuple[bool, ...]]:
        """The lanes of a vector along `axes`, and which views repeat one element in it."""
        pairs = zip(views, axes, strict=True)
        widest = min(4, max(step.dtype.itemsize for step in recording.formula))
        can_look_up = widest == 1 and self.cpu.has("avx512vbmi")
        is_strided = any(axis.stride not in (0, view.itemsize) for view, axis in pairs)
        lanes = self.cpu.vector_bytes // widest
        while lanes > axes[0].length and not self.cpu.masks_stores:
            lanes //= 2  # Else each row's store would first load what the last row's is writing.
        if lanes < _FEWEST_LANES or is_strided or (recording.tables and not can_look_up):
            return 1, (True,) * len(views)
        return lanes, tuple(not axis.stride for axis in axes)


def _constant(value: Any, target: View) -> Array:
    """A number is spread over short rows, so that filling them needs no kernel of its own."""
    array, row = np.asarray(value, target.dtype), target.shape[1:]
    while math.prod(row) * target.itemsize > _SPREAD_BYTES:
        row = row[1:]
    return np.full(row, array.flat[0]) if array.size == 1 else array


def _axes(views: Sequence[View], chosen: Sequence[int] | None = None) -> list[_Columns]:
    """The fewest axes that walk the views together. The last has even strides."""
    chosen = range(1, views[0].ndim) if chosen is None else chosen
    axes = merged([view.axes[index - 1] for view in views] for index in chosen)
    if not axes or any(axis.picks is not None for axis in axes[-1]):
        axes.append(tuple(Axis(1, view.itemsize) for view in views))
    return axes


def _operands(views: Sequence[View], **groups: Sequence[_Columns]) -> list[Operand]:
    return [
        Operand(view, {name: [axes[index] for axes in group] for name, group in groups.items()})
        for index, view in enumerate(views)
    ]
