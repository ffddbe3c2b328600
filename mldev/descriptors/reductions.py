"""Reductions over axes, running sums, and the positions of extremes."""

from collections.abc import Collection, Sequence

import attrs
import numpy as np

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.typed import (
    Shape,
    TypedQueueDescriptor,
    in_shape,
    integer,
    integers,
    with_shape,
)
from mldev.kernels import reductions
from mldev.kernels.elementwise import FLOAT, INDEX, NUMERIC, uses_scales
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo


@attrs.frozen(eq=False)
class ReduceQueueDescriptor(TypedQueueDescriptor):
    """`operation` is sum, mean, prod, max, min, any or all.

    `axis` lists the axes, which may be negative or repeat. None is all of them.
    """

    operation: str
    axis: Shape | None = attrs.field(default=None, converter=attrs.converters.optional(integers))
    keep_dims: bool = False

    @property
    def data_types(self) -> Collection[str]:
        self.validate_choice("operation", self.operation, reductions.REDUCTIONS)
        return reductions.REDUCTIONS[self.operation][0]

    def _axes(self, rank: int) -> Shape:
        if self.axis is None or not rank:
            return tuple(range(rank))
        return tuple(sorted({self.resolve_axis(axis, rank) for axis in self.axis}))

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        axes = self._axes(len(shapes[0]))
        kept = [(axis, 1 if axis in axes else size) for axis, size in enumerate(shapes[0])]
        return [size for axis, size in kept if self.keep_dims or axis not in axes]

    def validate_types(self, info: WorkloadInfo) -> None:
        super().validate_types(info)
        tensors = (*info.input_infos, *info.output_infos)
        if any(map(uses_scales, tensors)):
            self.validate_scales(info)
            if self.operation in ("max", "min"):
                self.validate_quantization_space(tensors[0], tensors[1])

    def takes_views(self, info: WorkloadInfo) -> bool:
        return reductions.takes_views(self.operation, info.input_infos[0])

    def function(self, info: WorkloadInfo) -> Function:
        (source,), (output,) = info.input_infos, info.output_infos
        reduce = reductions.REDUCTIONS[self.operation][1](source, output, self._axes(source.rank))
        return in_shape(reduce, output.shape)


@attrs.frozen(eq=False)
class MeanQueueDescriptor(ReduceQueueDescriptor):
    """The reduction whose operation is the mean."""

    operation: str = attrs.field(default="mean", init=False, repr=False)


@attrs.frozen(eq=False)
class ArgMinMaxQueueDescriptor(TypedQueueDescriptor):
    """The first position of the extreme. `operation` is max or min."""

    operation: str
    axis: int = attrs.field(default=-1, converter=integer)
    output_type: str = "int32"

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        shape = list(super().infer_outputs(input_infos)[0].shape)
        if not shape.pop(self.resolve_axis(self.axis, len(shape))):
            self.refuse(f"axis {self.axis} is empty")
        return [TensorInfo(shape, self.output_type)]

    def validate_types(self, info: WorkloadInfo) -> None:
        self.validate_choice("operation", self.operation, ("max", "min"))
        self.validate_data_types(info.input_infos[0], (*NUMERIC, "bool"), "input")
        self.validate_data_types(info.output_infos[0], INDEX, "output")

    def takes_views(self, info: WorkloadInfo) -> bool:
        return info.input_infos[0].dtype in ("int8", "uint8", "int16")

    def function(self, info: WorkloadInfo) -> Function:
        (source,), (output,) = info.input_infos, info.output_infos
        axis, largest = self.resolve_axis(self.axis, source.rank), self.operation == "max"
        if self.takes_views(info):
            find = reductions.arg_extreme_of_codes(source, axis, largest, output.dtype)
            return in_shape(find, output.shape)
        return lambda x: reductions.arg_extreme(x, axis + 1, largest).astype(output.dtype)


@attrs.frozen(eq=False)
class CumulativeSumQueueDescriptor(TypedQueueDescriptor):
    """With `exclusive`, each sum leaves out its own element."""

    axis: int = attrs.field(default=0, converter=integer)
    exclusive: bool = False
    reverse: bool = False

    @property
    def data_types(self) -> Collection[str]:
        return (*FLOAT, *INDEX)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        self.resolve_axis(self.axis, len(shapes[0]))
        return shapes[0]

    def function(self, info: WorkloadInfo) -> Function:
        axis = self.resolve_axis(self.axis, info.input_infos[0].rank) + 1
        return lambda x: reductions.cumulative_sum(x, axis, self.exclusive, self.reverse)


@attrs.frozen(eq=False)
class TopKQueueDescriptor(TypedQueueDescriptor):
    """Outputs: the `k` largest values along the last axis, and their positions."""

    k: int = attrs.field(default=1, converter=integer)

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        (source,) = super().infer_outputs(input_infos)
        if not source.rank or not 0 <= self.k <= source.shape[-1]:
            self.refuse(f"k: {self.k} values do not fit the last axis of {source.shape}")
        shape = (*source.shape[:-1], self.k)
        return [with_shape(source, shape), TensorInfo(shape, np.int32)]

    def validate_types(self, info: WorkloadInfo) -> None:
        self.validate_num_outputs(info, 2)
        self.validate_data_types(info.input_infos[0], NUMERIC, "input")
        self.validate_data_types_match(info.input_infos[0], info.output_infos[0])
        self.validate_data_types(info.output_infos[1], ("int16", *INDEX), "positions")

    def prepare(self, info: WorkloadInfo) -> Kernel:
        def run(x: Array) -> Sequence[Array]:
            values, positions = reductions.top_k(x, self.k)
            return values, positions.astype(info.output_infos[1].dtype)

        return run
