"""Padding, and moves of spatial blocks to and from the batch or the channels. Any type will do."""

import math
from collections.abc import Sequence
from typing import ClassVar

import attrs

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.rules import Count
from mldev.descriptors.typed import Shape, TypedQueueDescriptor, in_shape, integer, integers, pairs
from mldev.kernels import blocks
from mldev.kernels.blocks import Margins
from mldev.kernels.layout import Function


@attrs.frozen(eq=False)
class PadQueueDescriptor(TypedQueueDescriptor):
    """`pad_list` has `(before, after)` for each axis. `mode` is constant, reflect or symmetric.

    The constant is real zero, or the one stored value of a second input.
    """

    nb_inputs: ClassVar[Count] = range(1, 3)

    pad_list: Margins = attrs.field(default=(), converter=pairs)
    mode: str = "constant"

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        shape = shapes[0]
        self.validate_length("pad_list", self.pad_list, len(shape))
        if self.mode != "constant":
            for size, pair in zip(shape, self.pad_list, strict=True):
                if max(pair) > max(size - (self.mode == "reflect"), 0):
                    self.refuse(f"{self.mode} padding of {pair} is too wide for size {size}")
        return blocks.grown(shape, self.pad_list)

    def validate_types(self, info: WorkloadInfo) -> None:
        super().validate_types(info)
        self.validate_choice("mode", self.mode, ("constant", "reflect", "symmetric"))
        if self.mode != "constant":
            self.validate_num_inputs(info, 1)
        for value in info.input_infos[1:]:
            if value.nb_elements != 1:
                self.refuse(f"the padding value: expected one element, got shape {value.shape}")
            self.validate_inputs_match(info.input_infos)
            self.validate_quantization_space(value, info.output_infos[0], "the value and output")

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        margins, zero = self.pad_list, info.output_infos[0].zero_point
        if self.mode == "constant":
            return lambda x, value=zero: blocks.pad(x, margins, value)
        return lambda x: blocks.mirror_pad(x, margins, self.mode == "symmetric")


@attrs.frozen(eq=False)
class _BatchBlocksQueueDescriptor(TypedQueueDescriptor):
    """`block_shape` is about the axes that follow the batch."""

    block_shape: Shape = attrs.field(default=(), converter=integers)

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def all_margins(self, shape: Shape, role: str, margins: Margins) -> Margins:
        """Check the parameters, and give margins for the other axes too."""
        count = len(self.block_shape)
        if not 0 < count < len(shape) or min(self.block_shape) < 1:
            self.refuse(f"block_shape: {self.block_shape} does not suit shape {shape}")
        self.validate_length(role, margins, count)
        return [(0, 0), *margins, *[(0, 0)] * (len(shape) - count - 1)]


@attrs.frozen(eq=False)
class SpaceToBatchNdQueueDescriptor(_BatchBlocksQueueDescriptor):
    """Pads by `pad_list`, and moves each position within a `block_shape` to the batch."""

    pad_list: Margins = attrs.field(default=(), converter=pairs)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        shape = list(
            blocks.grown(shapes[0], self.all_margins(shapes[0], "pad_list", self.pad_list))
        )
        for axis, side in enumerate(self.block_shape, 1):
            if shape[axis] % side:
                self.refuse(f"the padded size {shape[axis]} is no multiple of the block's {side}")
            shape[0], shape[axis] = shape[0] * side, shape[axis] // side
        return shape

    def function(self, info: WorkloadInfo) -> Function:
        (source,), (output,) = info.input_infos, info.output_infos
        margins = self.all_margins(source.shape, "pad_list", self.pad_list)
        return lambda x: blocks.space_to_batch(
            blocks.pad(x, margins, output.zero_point), self.block_shape, output.shape
        )


@attrs.frozen(eq=False)
class BatchToSpaceNdQueueDescriptor(_BatchBlocksQueueDescriptor):
    """Weaves the batch into blocks of `block_shape`, and then cuts off `crops`."""

    crops: Margins = attrs.field(default=(), converter=pairs)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        whole, crops = list(shapes[0]), self.all_margins(shapes[0], "crops", self.crops)
        if whole[0] % math.prod(self.block_shape):
            self.refuse(f"a batch of {whole[0]} does not fill blocks of {self.block_shape}")
        for axis, side in enumerate(self.block_shape, 1):
            whole[0], whole[axis] = whole[0] // side, whole[axis] * side
        shape = blocks.grown(whole, crops, -1)
        if min(shape) < 0:
            self.refuse(f"crops: {self.crops} is more than shape {tuple(whole)} has")
        return shape

    def function(self, info: WorkloadInfo) -> Function:
        shape = info.output_infos[0].shape
        crops = self.all_margins(shape, "crops", self.crops)
        return lambda x: blocks.batch_to_space(x, self.block_shape, crops, shape)


@attrs.frozen(eq=False)
class _DepthBlocksQueueDescriptor(TypedQueueDescriptor):
    """Moves square blocks of an NHWC tensor."""

    to_depth: ClassVar[bool]

    block_size: int = attrs.field(default=1, converter=integer)

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        self.validate_length("the input's shape", shapes[0], 4)
        (batch, height, width, depth), side = shapes[0], self.block_size
        if side < 1 or (height % side or width % side if self.to_depth else depth % side**2):
            self.refuse(f"block_size: {side} does not divide shape {shapes[0]}")
        if self.to_depth:
            return batch, height // side, width // side, depth * side**2
        return batch, height * side, width * side, depth // side**2

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        (source,), (output,) = info.input_infos, info.output_infos
        _, rows, columns, _ = (output if self.to_depth else source).shape
        return in_shape(
            lambda x: blocks.swap_space_and_depth(x, rows, columns, self.block_size, self.to_depth),
            output.shape,
        )


@attrs.frozen(eq=False)
class SpaceToDepthQueueDescriptor(_DepthBlocksQueueDescriptor):
    """Moves the pixels of each square of `block_size` to the channels."""

    to_depth: ClassVar[bool] = True


@attrs.frozen(eq=False)
class DepthToSpaceQueueDescriptor(_DepthBlocksQueueDescriptor):
    """Spreads each pixel's channels over a square of `block_size`."""

    to_depth: ClassVar[bool] = False
