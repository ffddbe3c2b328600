"""Workloads that take indices as data. An index out of range raises `ValidationError`."""

from collections.abc import Sequence
from typing import ClassVar

import attrs
import numpy as np

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.rules import Count
from mldev.descriptors.typed import Shape, TypedQueueDescriptor, in_shape, integer, with_shape
from mldev.kernels import indexing
from mldev.kernels.elementwise import INDEX
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo


@attrs.frozen(eq=False)
class _IndexedQueueDescriptor(TypedQueueDescriptor):
    """Inputs: the data, and the indices."""

    nb_inputs: ClassVar[Count] = 2

    def index_limits(self, shape: Shape, indices: Shape) -> int | Array:
        raise NotImplementedError

    def validate_indices(self, info: WorkloadInfo) -> None:
        source, indices = info.input_infos[:2]
        self.validate_data_types(indices, ("int16", *INDEX), "indices")
        if (known := info.constant(1)) is not None:
            indexing.check_indices(known, self.index_limits(source.shape, indices.shape))

    def validate_types(self, info: WorkloadInfo) -> None:
        super().validate_types(info)
        self.validate_indices(info)


@attrs.frozen(eq=False)
class GatherQueueDescriptor(_IndexedQueueDescriptor):
    """Picks along `axis`. The data and the indices share their first `batch_dims` axes."""

    axis: int = 0
    batch_dims: int = 0

    def _axes(self, shape: Shape, indices: Shape) -> tuple[int, int]:
        axis = self.resolve_axis(self.axis, len(shape))
        shared = self.batch_dims + len(indices) * (self.batch_dims < 0)
        if not 0 <= shared <= min(axis, len(indices)) or shape[:shared] != indices[:shared]:
            self.refuse(f"batch_dims: {self.batch_dims} does not suit {shape} and {indices}")
        return axis, shared

    def index_limits(self, shape: Shape, indices: Shape) -> int:
        return shape[self.axis]

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        shape, indices = shapes
        axis, shared = self._axes(shape, indices)
        return (*shape[:axis], *indices[shared:], *shape[axis + 1 :])

    def function(self, info: WorkloadInfo) -> Function:
        shape, indices = (tensor.shape for tensor in info.input_infos)
        take = indexing.gather(shape, *self._axes(shape, indices))
        return in_shape(take, info.output_infos[0].shape)


@attrs.frozen(eq=False)
class EmbeddingLookupQueueDescriptor(GatherQueueDescriptor):
    """Picks rows of a table. An int8 table may have a float32 output, and a scale for each row."""

    axis: int = attrs.field(default=0, init=False, repr=False)
    batch_dims: int = attrs.field(default=0, init=False, repr=False)

    def validate_types(self, info: WorkloadInfo) -> None:
        table, output = info.input_infos[0], info.output_infos[0]
        if not (table.dtype == np.int8 and output.dtype == np.float32):
            return super().validate_types(info)
        if not table.scales or table.zero_point or table.quantized_dimension:
            self.refuse("an int8 table needs a scale for all rows or for each, and zero point 0")
        return self.validate_indices(info)

    def function(self, info: WorkloadInfo) -> Function:
        take, table = super().function(info), info.input_infos[0]
        if table.dtype == info.output_infos[0].dtype:
            return take
        scales = np.broadcast_to(np.array(table.scales, np.float32), table.shape[:1])
        scales = scales.reshape(-1, *[1] * (table.rank - 1))
        return lambda x, indices: take(x, indices) * scales[indices]


@attrs.frozen(eq=False)
class GatherNdQueueDescriptor(_IndexedQueueDescriptor):
    """The last axis of the indices holds coordinates along the data's first axes."""

    def index_limits(self, shape: Shape, indices: Shape) -> Array:
        return np.array(shape[: indices[-1]])

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        shape, indices = shapes
        if not indices or not 0 < indices[-1] <= len(shape):
            self.refuse(f"indices of shape {indices} do not suit data of shape {shape}")
        return (*indices[:-1], *shape[indices[-1] :])

    def function(self, info: WorkloadInfo) -> Function:
        return indexing.gather_nd


@attrs.frozen(eq=False)
class OneHotQueueDescriptor(TypedQueueDescriptor):
    """Inputs: the indices, the value for on, and the value for off.

    An index out of range is no error here: its row is all off.
    """

    nb_inputs: ClassVar[Count] = 3

    depth: int = attrs.field(default=1, converter=integer)
    axis: int = -1

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, self.nb_inputs)
        shape = list(input_infos[0].shape)
        shape.insert(self.resolve_axis(self.axis, len(shape) + 1), self.depth)
        return [with_shape(input_infos[1], shape)]

    def validate_types(self, info: WorkloadInfo) -> None:
        self.validate_data_types(info.input_infos[0], INDEX, "indices")
        for value in info.input_infos[1:]:
            self.validate_data_types_match(value, info.output_infos[0], "the values and output")
            if value.nb_elements != 1:
                self.refuse(f"on and off: expected one element, got shape {value.shape}")

    def function(self, info: WorkloadInfo) -> Function:
        axis = self.resolve_axis(self.axis, info.output_infos[0].rank) + 1
        return lambda indices, on, off: indexing.one_hot(indices, on, off, self.depth, axis)
