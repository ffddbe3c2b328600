"""Workloads that cut tensors apart or stack them. Any type will do."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import ONE_OR_MORE, Count
from mldev.descriptors.typed import Shape, TypedQueueDescriptor, integer, integers, with_shape
from mldev.kernels.concat import joined
from mldev.kernels.layout import Function
from mldev.tensor import TensorInfo


@attrs.frozen(eq=False)
class SliceQueueDescriptor(TypedQueueDescriptor):
    """A `size` of -1 runs to the end of its axis."""

    begin: Shape = attrs.field(default=(), converter=integers)
    size: Shape = attrs.field(default=(), converter=integers)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        (shape,) = shapes
        self.validate_length("begin", self.begin, len(shape))
        self.validate_length("size", self.size, len(shape))
        sizes = []
        for whole, begin, size in zip(shape, self.begin, self.size, strict=True):
            sizes.append(whole - begin if size == -1 else size)
            if not 0 <= begin <= begin + sizes[-1] <= whole:
                self.refuse(f"a slice of {self.size} from {self.begin} does not fit {shape}")
        return sizes

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        ranges = zip(self.begin, info.output_infos[0].shape, strict=True)
        index = (slice(None), *(slice(begin, begin + size) for begin, size in ranges))
        return lambda x: x[index]


@attrs.frozen(eq=False)
class StridedSliceQueueDescriptor(TypedQueueDescriptor):
    """NumPy's basic indexing, as TensorFlow encodes it: bit `i` of a mask is about entry `i`.

    With `offset`, `end` counts from `begin`.
    """

    begin: Shape = attrs.field(default=(), converter=integers)
    end: Shape = attrs.field(default=(), converter=integers)
    stride: Shape = attrs.field(default=(), converter=integers)
    begin_mask: int = 0
    end_mask: int = 0
    shrink_axis_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    offset: bool = False

    def _entry(self, position: int) -> Any:
        begin, end, stride = self.begin[position], self.end[position], self.stride[position]
        bit = 1 << position
        if self.ellipsis_mask & bit:
            return Ellipsis
        if self.new_axis_mask & bit:
            return np.newaxis
        if self.shrink_axis_mask & bit:
            return 0 if self.begin_mask & bit else begin
        end += begin * self.offset
        return slice(
            None if self.begin_mask & bit else begin, None if self.end_mask & bit else end, stride
        )

    def _index(self) -> tuple[Any, ...]:
        return (slice(None), *map(self._entry, range(len(self.begin))))

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        self.validate_length("end", self.end, len(self.begin))
        self.validate_length("stride", self.stride, len(self.begin))
        try:
            return tuple(np.broadcast_to(False, (1, *shapes[0]))[self._index()].shape[1:])
        except (IndexError, ValueError):
            self.refuse(f"{list(self._index()[1:])} is no valid index for shape {shapes[0]}")

    def validate_types(self, info: WorkloadInfo) -> None:
        super().validate_types(info)
        self.validate_quantization_space(info.input_infos[0], info.output_infos[0])

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        index = self._index()
        return lambda x: x[index]


@attrs.frozen(eq=False)
class SplitterQueueDescriptor(TypedQueueDescriptor):
    """Cuts along `axis` into `num_splits` equal parts, or into `sizes`, of which one may be -1.

    Without `keep_dims` each part has size 1, and loses the axis.
    """

    axis: int = attrs.field(default=0, converter=integer)
    num_splits: int = attrs.field(default=1, converter=integer)
    sizes: Shape = attrs.field(default=(), converter=integers)
    keep_dims: bool = True

    def _sizes(self, whole: int) -> list[int]:
        if not self.sizes and self.num_splits not in ONE_OR_MORE:
            self.refuse(f"num_splits: expected 1 to {ONE_OR_MORE[-1]}, got {self.num_splits}")
        sizes = list(self.sizes) or [whole // self.num_splits] * self.num_splits
        if -1 in sizes:
            sizes[sizes.index(-1)] = whole - sum(sizes) - 1
        if min(sizes) < 0 or sum(sizes) != whole or not (self.keep_dims or set(sizes) == {1}):
            parts = (
                self.sizes or f"{self.num_splits} {'equal' if self.keep_dims else 'single'} parts"
            )
            self.refuse(f"an axis of size {whole} does not split into {parts}")
        return sizes

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        (source,) = super().infer_outputs(input_infos)
        shape, axis = source.shape, self.resolve_axis(self.axis, source.rank)
        return [
            with_shape(source, (*shape[:axis], *[size] * self.keep_dims, *shape[axis + 1 :]))
            for size in self._sizes(shape[axis])
        ]

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def prepare(self, info: WorkloadInfo) -> Kernel:
        (source,) = info.input_infos
        axis = self.resolve_axis(self.axis, source.rank)
        bounds = itertools.accumulate(self._sizes(source.shape[axis]), initial=0)
        indices = [
            (*[slice(None)] * (axis + 1), slice(start, stop) if self.keep_dims else start)
            for start, stop in itertools.pairwise(bounds)
        ]
        return lambda x: [x[index] for index in indices]


@attrs.frozen(eq=False)
class StackQueueDescriptor(TypedQueueDescriptor):
    """Joins tensors of one shape along a new axis."""

    nb_inputs: ClassVar[Count] = ONE_OR_MORE

    axis: int = attrs.field(default=0, converter=integer)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        if len(set(shapes)) > 1:
            self.refuse(f"the inputs must have one shape, got {' and '.join(map(str, shapes))}")
        axis = self.resolve_axis(self.axis, len(shapes[0]) + 1)
        return (*shapes[0][:axis], len(shapes), *shapes[0][axis:])

    def validate_types(self, info: WorkloadInfo) -> None:
        for tensor in info.input_infos:
            self.validate_data_types_match(tensor, info.output_infos[0])
            self.validate_quantization_space(tensor, info.output_infos[0])

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        axis = self.resolve_axis(self.axis, info.output_infos[0].rank) + 1
        index = (*[slice(None)] * axis, np.newaxis)
        return lambda *arrays: joined([array[index] for array in arrays], axis)
