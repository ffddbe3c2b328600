"""Workloads that make a tensor, reshape it, reorder its axes or repeat it. Any type will do."""

import math
from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.rules import Count
from mldev.descriptors.typed import Shape, TypedQueueDescriptor, integer, integers
from mldev.kernels.elementwise import FLOAT, INDEX
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo


@attrs.frozen(eq=False)
class _SourceQueueDescriptor(TypedQueueDescriptor):
    nb_inputs: ClassVar[Count] = 0

    def output_info(self) -> TensorInfo:
        raise NotImplementedError

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, self.nb_inputs)
        return [self.output_info()]

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)


@attrs.frozen(eq=False)
class ConstantQueueDescriptor(_SourceQueueDescriptor):
    """Has no input, and gives `value`, which it does not copy."""

    value: Array = attrs.field(converter=np.asarray, repr=False)

    def output_info(self) -> TensorInfo:
        return TensorInfo(self.value.shape, self.value.dtype)

    def function(self, info: WorkloadInfo) -> Function:
        return lambda: self.value[np.newaxis]


@attrs.frozen(eq=False)
class RangeQueueDescriptor(_SourceQueueDescriptor):
    """Has no input, and counts from `start` by `delta` up to but not including `limit`."""

    start: float
    limit: float
    delta: float = 1
    data_type: str = "int32"

    def output_info(self) -> TensorInfo:
        self.validate_choice("data_type", self.data_type, (*FLOAT, *INDEX))
        with np.errstate(all="ignore"):
            start, limit, delta = np.array([self.start, self.limit, self.delta], self.data_type)
            count = float((limit - start) / delta)
        if not 0 <= count < math.inf:
            self.refuse(f"steps of {delta} do not lead from {start} to {limit}")
        return TensorInfo([math.ceil(count)], self.data_type)

    def function(self, info: WorkloadInfo) -> Function:
        def count() -> Array:
            # TFLite adds the step again and again, which in float32 differs from a product.
            steps = np.full((1, *info.output_infos[0].shape), self.delta, self.data_type)
            steps[:, :1] = self.start
            return steps.cumsum(1, steps.dtype)

        return count


@attrs.frozen(eq=False)
class _ViewQueueDescriptor(TypedQueueDescriptor):
    """The elements keep their order."""

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        shape = info.output_infos[0].shape
        return lambda x: x.reshape(len(x), *shape)


@attrs.frozen(eq=False)
class ReshapeQueueDescriptor(_ViewQueueDescriptor):
    """One size in `target_shape` may be -1, for whatever fits."""

    target_shape: Shape = attrs.field(default=(), converter=integers)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        target, count = list(self.target_shape), math.prod(shapes[0])
        if target.count(-1) == 1:
            # Empty axes take no part, so that an empty tensor can have a free size too.
            whole, rest = (math.prod(filter(None, sizes)) for sizes in (shapes[0], target))
            target[target.index(-1)] = (whole if 0 in target else count) // -rest
        if min(target, default=0) < 0 or math.prod(target) != count:
            self.refuse(f"the {count} elements of {shapes[0]} do not fit {self.target_shape}")
        return target


@attrs.frozen(eq=False)
class ExpandDimsQueueDescriptor(_ViewQueueDescriptor):
    """Inserts an axis of size 1."""

    axis: int = attrs.field(default=0, converter=integer)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        axis = self.resolve_axis(self.axis, len(shapes[0]) + 1)
        return (*shapes[0][:axis], 1, *shapes[0][axis:])


@attrs.frozen(eq=False)
class SqueezeQueueDescriptor(_ViewQueueDescriptor):
    """Removes the listed axes of size 1, or all of them if none is listed."""

    axis: Shape = attrs.field(default=(), converter=integers)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        (shape,) = shapes
        ones = {axis for axis, size in enumerate(shape) if size == 1}
        removed = {self.resolve_axis(axis, len(shape)) for axis in self.axis} or ones
        if not removed <= ones:
            self.refuse(f"axes {self.axis} of {shape} must have size 1")
        return [size for axis, size in enumerate(shape) if axis not in removed]


@attrs.frozen(eq=False)
class TransposeQueueDescriptor(TypedQueueDescriptor):
    """Output axis `i` is input axis `dim_mappings[i]`, as in NumPy."""

    dim_mappings: Shape = attrs.field(default=(), converter=integers)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        (shape,) = shapes
        order = [self.resolve_axis(axis, len(shape)) for axis in self.dim_mappings]
        if sorted(order) != list(range(len(shape))):
            self.refuse(f"dim_mappings: {self.dim_mappings} is no order of the axes of {shape}")
        return [shape[axis] for axis in order]

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        order = (0, *(axis % len(self.dim_mappings) + 1 for axis in self.dim_mappings))
        return lambda x: x.transpose(order)


@attrs.frozen(eq=False)
class ReverseV2QueueDescriptor(TypedQueueDescriptor):
    """Reverses the order along each axis in `axis`."""

    axis: Shape = attrs.field(default=(), converter=integers)

    def _axes(self, rank: int) -> Shape:
        axes = tuple(self.resolve_axis(axis, rank) + 1 for axis in self.axis)
        if len(set(axes)) != len(axes):
            self.refuse(f"axis: {self.axis} repeats an axis")
        return axes

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        self._axes(len(shapes[0]))
        return shapes[0]

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        axes = self._axes(info.input_infos[0].rank)
        index = tuple(slice(None, None, -1 if i in axes else 1) for i in range(max((0, *axes)) + 1))
        return lambda x: x[index]


@attrs.frozen(eq=False)
class TileQueueDescriptor(TypedQueueDescriptor):
    """Repeats the input along each axis, as often as `multiples` says."""

    multiples: Shape = attrs.field(default=(), converter=integers)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        self.validate_length("multiples", self.multiples, len(shapes[0]))
        if min(self.multiples, default=0) < 0:
            self.refuse(f"multiples: expected counts of 0 or more, got {self.multiples}")
        return [size * times for size, times in zip(shapes[0], self.multiples, strict=True)]

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        (source,), (output,) = info.input_infos, info.output_infos
        woven = [size for pair in zip(self.multiples, source.shape, strict=True) for size in pair]
        index = (slice(None), *[np.newaxis, slice(None)] * source.rank)
        return lambda x: np.broadcast_to(x[index], (len(x), *woven)).reshape(len(x), *output.shape)


@attrs.frozen(eq=False)
class BroadcastToQueueDescriptor(TypedQueueDescriptor):
    """Repeats the input to `target_shape`, by NumPy's rules."""

    target_shape: Shape = attrs.field(default=(), converter=integers)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        if self.broadcast_shape(shapes[0], self.target_shape) != self.target_shape:
            self.refuse(f"shape {shapes[0]} does not broadcast to {self.target_shape}")
        return self.target_shape

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        source, target = info.input_infos[0].shape, self.target_shape
        aligned = (1,) * (len(target) - len(source)) + source
        return lambda x: np.broadcast_to(x.reshape(len(x), *aligned), (len(x), *target)).copy()
