"""Operators that move elements and compute nothing."""

from mldev.descriptors import blocks, shapes, slices
from mldev.descriptors.typed import integers
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import Translation, bind, binding, option

_MIRROR_MODES = {0: "reflect", 1: "symmetric"}


def _reshape(operator: Operator) -> Translation:
    """The shape is the second input if that is a vector. Early converters wrote an option."""
    operand = operator.inputs[1] if len(operator.inputs) > 1 else None
    if operand is not None and operand.rank == 1 and operand.dtype.kind == "i":
        return bind(operator, shapes.ReshapeQueueDescriptor(), target_shape=1)
    shape = integers(option(operator, "newShape", operator.outputs[0].shape))
    # They also wrote [0] for a scalar.
    return shapes.ReshapeQueueDescriptor(() if shape == (0,) else shape), (0,)


def _pad(operator: Operator) -> Translation:
    has_value = len(operator.inputs) > 2 and operator.inputs[2] is not None
    return bind(operator, blocks.PadQueueDescriptor(), (0, 2) if has_value else (0,), pad_list=1)


def _mirror_pad(operator: Operator) -> blocks.PadQueueDescriptor:
    mode = option(operator, "mode")
    return blocks.PadQueueDescriptor(mode=_MIRROR_MODES.get(mode, str(mode)))


def _strided_slice(operator: Operator) -> slices.StridedSliceQueueDescriptor:
    return slices.StridedSliceQueueDescriptor(
        begin_mask=option(operator, "beginMask"),
        end_mask=option(operator, "endMask"),
        shrink_axis_mask=option(operator, "shrinkAxisMask"),
        ellipsis_mask=option(operator, "ellipsisMask"),
        new_axis_mask=option(operator, "newAxisMask"),
        offset=option(operator, "offset", False),
    )


def _split(operator: Operator) -> slices.SplitterQueueDescriptor:
    return slices.SplitterQueueDescriptor(
        option(operator, "axis"), len(operator.outputs), keep_dims=operator.name != "UNPACK"
    )


OPERATORS: dict[str, Translator] = {
    "RESHAPE": _reshape,
    "EXPAND_DIMS": binding(lambda _: shapes.ExpandDimsQueueDescriptor(), axis=1),
    "SQUEEZE": binding(lambda op: shapes.SqueezeQueueDescriptor(option(op, "squeezeDims", ()))),
    "TRANSPOSE": binding(lambda _: shapes.TransposeQueueDescriptor(), dim_mappings=1),
    "REVERSE_V2": binding(lambda _: shapes.ReverseV2QueueDescriptor(), axis=1),
    "TILE": binding(lambda _: shapes.TileQueueDescriptor(), multiples=1),
    "BROADCAST_TO": binding(lambda _: shapes.BroadcastToQueueDescriptor(), target_shape=1),
    "FILL": binding(lambda _: shapes.BroadcastToQueueDescriptor(), target_shape=0),
    "SLICE": binding(lambda _: slices.SliceQueueDescriptor(), begin=1, size=2),
    "STRIDED_SLICE": binding(_strided_slice, begin=1, end=2, stride=3),
    "SPLIT": binding(_split, axis=0),
    "SPLIT_V": binding(_split, sizes=1, axis=2),
    "UNPACK": binding(_split),
    "PACK": binding(lambda op: slices.StackQueueDescriptor(option(op, "axis"))),
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": binding(_mirror_pad, pad_list=1),
    "SPACE_TO_BATCH_ND": binding(
        lambda _: blocks.SpaceToBatchNdQueueDescriptor(), block_shape=1, pad_list=2
    ),
    "BATCH_TO_SPACE_ND": binding(
        lambda _: blocks.BatchToSpaceNdQueueDescriptor(), block_shape=1, crops=2
    ),
    "SPACE_TO_DEPTH": binding(
        lambda op: blocks.SpaceToDepthQueueDescriptor(option(op, "blockSize"))
    ),
    "DEPTH_TO_SPACE": binding(
        lambda op: blocks.DepthToSpaceQueueDescriptor(option(op, "blockSize"))
    ),
}
