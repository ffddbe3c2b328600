"""Shows that a network with a free axis 0 keeps its rows apart, so that they may be cut and merged.

A free axis 0 may count batches, or it may be time. The network is assembled for one row and for
two. The axis that doubles in each tensor is where its rows are, and no workload may work along it.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from mldev import descriptors as d
from mldev.descriptors.elementwise import ElementwiseQueueDescriptor
from mldev.descriptors.window import WindowQueueDescriptor
from mldev.graph.network import Network, Workload
from mldev.tensor import Array, TensorInfo

_IN_ORDER = (d.ReshapeQueueDescriptor, d.ExpandDimsQueueDescriptor, d.SqueezeQueueDescriptor)
_BATCH_BLOCKS = (d.SpaceToBatchNdQueueDescriptor, d.BatchToSpaceNdQueueDescriptor)
_ON_IMAGES = (
    *(WindowQueueDescriptor, d.ResizeQueueDescriptor, *_BATCH_BLOCKS),
    *(d.SpaceToDepthQueueDescriptor, d.DepthToSpaceQueueDescriptor),
)
_ALONG_AXES = (
    *(d.SoftmaxQueueDescriptor, d.LogSoftmaxQueueDescriptor, d.L2NormalizationQueueDescriptor),
    *(d.CumulativeSumQueueDescriptor, d.ReverseV2QueueDescriptor, d.GatherQueueDescriptor),
)
# If one of these worked along the rows, its output's shape would show it.
_TOLD_BY_SHAPES = (
    *(ElementwiseQueueDescriptor, d.AddNQueueDescriptor, d.SelectQueueDescriptor),
    *(d.QuantizeQueueDescriptor, d.DequantizeQueueDescriptor, d.CastQueueDescriptor),
    *(d.ComplexPartQueueDescriptor, d.OneHotQueueDescriptor, d.BatchMatMulQueueDescriptor),
    *(d.ReduceQueueDescriptor, d.ArgMinMaxQueueDescriptor, d.TransposeQueueDescriptor),
    *(d.ConcatQueueDescriptor, d.StackQueueDescriptor, d.SplitterQueueDescriptor),
    *(d.SliceQueueDescriptor, d.PadQueueDescriptor, d.TileQueueDescriptor),
    d.BroadcastToQueueDescriptor,
)
_LONG = 1 << 20


class _Rows(NamedTuple):
    """Along `axis`, which has `size` for one row, the two rows take turns in runs of `run`."""

    axis: int
    size: int
    run: int


def rows_are_independent(one: Network, two: Network) -> bool:
    """Whether `two` gives, for twice the rows, the joined outputs of two runs of `one`."""
    if [step.guid for step in one.workloads] != [step.guid for step in two.workloads]:
        return False
    if one.constants.keys() != two.constants.keys() or not all(
        _serves_each_row(value, two.constants[index]) for index, value in one.constants.items()
    ):
        return False
    rows = {index: _joined(one.tensors[index]) for index in one.inputs}
    for small, large in zip(one.workloads, two.workloads, strict=True):
        sources = {at: rows[index] for at, index in enumerate(large.inputs) if index in rows}
        for index in large.outputs:
            single, double = one.tensors[index].shape, two.tensors[index].shape
            if large.inputs and not sources and single == double:
                continue  # It is a constant that was too large to fold.
            axis = _doubled_axis(single, double)
            if axis is None or not (run := _run(small, large, sources, double, axis)):
                return False
            rows[index] = _Rows(axis, single[axis], run)
    return all(
        index in rows and rows[index] == _joined(one.tensors[index]) for index in one.outputs
    )


def _joined(info: TensorInfo) -> _Rows:
    size = math.prod(info.shape[:1])
    return _Rows(0, size, size)


def _doubled_axis(single: tuple[int, ...], double: tuple[int, ...]) -> int | None:
    doublings = [(*single[:at], 2 * size, *single[at + 1 :]) for at, size in enumerate(single)]
    return doublings.index(double) if double in doublings and all(single) else None


def _serves_each_row(single: Array, double: Array) -> bool:
    """A constant may grow with the rows, as zeros do, but must not count or number them."""
    axis = _doubled_axis(single.shape, double.shape)
    if axis is not None and single.shape[axis] == 1:
        single = single.repeat(2, axis)
    return single.shape == double.shape and single.tobytes() == double.tobytes()


def _run(
    small: Workload,
    large: Workload,
    sources: Mapping[int, _Rows],
    shape: tuple[int, ...],
    axis: int,
) -> int | None:
    """The run of the rows along `axis` of an output of this shape, or None if they may be mixed."""
    descriptor, inputs = large.descriptor, large.info.input_infos
    if isinstance(descriptor, (*_IN_ORDER, d.FullyConnectedQueueDescriptor)):
        if list(sources) != [0]:
            return None
        # A fully connected layer turns each span of its depth into a span of its outputs.
        gives, takes = inputs[1].shape if len(inputs) > 1 else (1, 1)
        spans, split = divmod(
            sources[0].run * math.prod(inputs[0].shape[sources[0].axis + 1 :]), takes
        )
        run, uneven = divmod(spans * gives, math.prod(shape[axis + 1 :]))
        return None if split or uneven or shape[axis] % (2 * run or 1) else run
    runs = {rows.run for rows in sources.values()}
    for position, rows in sources.items():
        if rows.axis not in _untouched_axes(small, large, position, rows) or (
            2 * rows.size != shape[axis] and not isinstance(descriptor, _BATCH_BLOCKS)
        ):
            return None
    return runs.pop() if len(runs) == 1 else None


def _untouched_axes(
    small: Workload, large: Workload, position: int, rows: _Rows
) -> Collection[int]:
    """The axes of an input that the workload does not work along, as far as shapes cannot tell."""
    descriptor, source = large.descriptor, large.info.input_infos[position]
    axes = range(source.rank)
    if isinstance(descriptor, _TOLD_BY_SHAPES):
        return axes
    if position:
        is_index = isinstance(descriptor, d.GatherQueueDescriptor | d.GatherNdQueueDescriptor)
        return axes if is_index else ()
    if isinstance(descriptor, _ON_IMAGES):
        return axes[:1]
    if isinstance(descriptor, _ALONG_AXES):
        return set(axes) - {axis % source.rank for axis in np.ravel(descriptor.axis)}
    if isinstance(descriptor, d.TopKQueueDescriptor | d.Rfft2dQueueDescriptor):
        return axes[: -1 if isinstance(descriptor, d.TopKQueueDescriptor) else -2]
    if (
        isinstance(descriptor, d.StridedSliceQueueDescriptor)
        and min(descriptor.stride, default=1) > 0
    ):
        # A fixed end passes two rows whole, but not many.
        many = [_LONG if axis == rows.axis else source.shape[axis] for axis in axes]
        follows_rows = descriptor.end != getattr(small.descriptor, "end", None)
        return axes if follows_rows or _LONG in descriptor.output_shape(tuple(many)) else ()
    return ()
