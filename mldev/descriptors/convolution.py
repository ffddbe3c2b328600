"""Convolutions over (batch, height, width, channels) images, with TFLite's weight layouts."""

from collections.abc import Sequence

import attrs

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.weighted import WeightedQueueDescriptor
from mldev.descriptors.window import Pair, WindowQueueDescriptor, as_pair
from mldev.errors import ErrorCode, OpError
from mldev.kernels.convolution import convolution, transpose_convolution
from mldev.kernels.jit.view import View
from mldev.kernels.weighted import Formats, Values
from mldev.tensor import Array, TensorInfo

# Padding takes memory, so it may not dwarf the image.
_PADDED_PER_PIXEL, _PADDED_ANYWAY = 64, 1 << 16


@attrs.frozen(kw_only=True, eq=False, slots=False)
class _ConvolutionQueueDescriptor(WindowQueueDescriptor, WeightedQueueDescriptor):
    def data_and_weights(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        data, weights = super().data_and_weights(input_infos)
        self.validate_num_dimensions(data, 4, "input")
        self.validate_num_dimensions(weights, 4, "weights")
        self.validate_channels(data.shape[3], weights.shape)
        return data, weights

    def validate_channels(self, channels: int, weights: tuple[int, ...]) -> None:
        raise NotImplementedError

    def formats(self, info: WorkloadInfo) -> Formats:
        return super().formats(info)._replace(hybrid_rank=3)


@attrs.frozen(kw_only=True, eq=False, slots=False)
class Convolution2dQueueDescriptor(_ConvolutionQueueDescriptor):
    """Weights are (outputs, height, width, inputs). Fewer inputs than channels make groups."""

    dilation: Pair = attrs.field(default=(1, 1), converter=as_pair)

    def validate_channels(self, channels: int, weights: tuple[int, ...]) -> None:
        if not 0 < weights[3] <= channels or channels % weights[3]:
            self.refuse(f"weights {weights}: axis 3 must divide the input's {channels} channels")
        if weights[0] % (groups := channels // weights[3]):
            self.refuse(f"weights {weights}: axis 0 must be a multiple of the {groups} groups")

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        data, weights = self.data_and_weights(input_infos)
        down, across = self.slides(data, weights.shape[1:3], self.dilation)
        limit = _PADDED_PER_PIXEL * down.size * across.size + _PADDED_ANYWAY
        if (padded := down.padded_size * across.padded_size) > limit:
            self.refuse(
                f"padding gives {padded} pixels, above the limit of {limit} for {data.shape}"
            )
        outputs = weights.shape[self.channel_axis(weights)]
        return [data.replace(shape=(data.shape[0], down.windows, across.windows, outputs), name="")]

    def formats(self, info: WorkloadInfo) -> Formats:
        data, weights = info.input_infos[:2]
        # LiteRT quantizes symmetrically only for one plain group with one scale.
        is_plain = self.channel_axis(weights) == 0 and weights.shape[3] == data.shape[3]
        is_symmetric = is_plain and len(set(weights.scales)) == 1
        return super().formats(info)._replace(hybrid_asymmetric=not is_symmetric)

    def layer(self, formats: Formats, x: View, weights: Values, bias: Values | None) -> View:
        down, across = self.slides(formats.input, weights.shape[2:4], self.dilation)
        return convolution(formats, x, weights, bias, down, across)


@attrs.frozen(kw_only=True, eq=False, slots=False)
class DepthwiseConvolution2dQueueDescriptor(Convolution2dQueueDescriptor):
    """Weights are (1, height, width, channels * multiplier)."""

    def channel_axis(self, weights: TensorInfo) -> int:
        return 3

    def validate_channels(self, channels: int, weights: tuple[int, ...]) -> None:
        if weights[0] != 1:
            self.refuse(f"weights {weights}: axis 0 must be 1")
        if not channels or weights[3] % channels:
            self.refuse(f"weights {weights}: axis 3 must be a multiple of the {channels} channels")

    def layer(self, formats: Formats, x: View, weights: Values, bias: Values | None) -> View:
        # It is a grouped convolution with one input in each group.
        return super().layer(formats, x, weights.transpose((0, 4, 2, 3, 1)), bias)


@attrs.frozen(kw_only=True, eq=False, slots=False)
class TransposeConvolution2dQueueDescriptor(_ConvolutionQueueDescriptor):
    """Weights are (outputs, height, width, inputs).

    `output_size` is the height and width; by default, the usual size for the stride and padding.
    With `shape_input`, a last input holds the output's shape, and a sample that disagrees fails.
    """

    output_size: Pair | None = attrs.field(default=None, converter=as_pair)
    shape_input: bool = False

    def validate_channels(self, channels: int, weights: tuple[int, ...]) -> None:
        if weights[3] != channels:
            self.refuse(f"weights {weights}: axis 3 must be the input's {channels} channels")

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        data, weights = self.data_and_weights(input_infos[: -1 if self.shape_input else None])
        size = self.output_size or self._usual_size(data, weights)
        self.validate_pair("output_size", size)
        output = data.replace(shape=(data.shape[0], *size, weights.shape[0]), name="")
        self.slides(output, weights.shape[1:3])
        return [output]

    def _usual_size(self, data: TensorInfo, weights: TensorInfo) -> tuple[int, ...]:
        self.validate_pair("stride", self.stride)
        axes = zip(data.shape[1:3], weights.shape[1:3], self.stride, self.paddings(), strict=True)
        return tuple(
            size * stride
            if padding == "same"
            else (size - 1) * stride + taps - (0 if padding == "valid" else sum(padding))
            for size, taps, stride, padding in axes
        )

    def _without_shape(self, info: WorkloadInfo) -> WorkloadInfo:
        if not self.shape_input:
            return info
        return WorkloadInfo(info.input_infos[:-1], info.output_infos, info.constants)

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)
        self.validate_weighted(self._without_shape(info))
        if self.shape_input:
            shape = info.input_infos[-1]
            self.validate_data_types(shape, ["int32"], "output shape")
            if shape.shape != (4,):
                self.refuse(f"output shape: expected 4 values, got a tensor of shape {shape.shape}")

    def macs(self, info: WorkloadInfo) -> int:
        data, weights = info.input_infos[:2]
        return data.nb_elements * weights.nb_elements // weights.shape[3]

    def layer(self, formats: Formats, x: View, weights: Values, bias: Values | None) -> View:
        down, across = self.slides(formats.output, weights.shape[2:4])
        return transpose_convolution(formats, x, weights, bias, down, across)

    def takes_views(self, info: WorkloadInfo) -> bool:
        return not self.shape_input

    def prepare(self, info: WorkloadInfo) -> Kernel:
        kernel, declared = super().prepare(self._without_shape(info)), info.output_infos[0].shape
        if not self.shape_input:
            return kernel

        def check_and_run(*arrays: Array) -> Sequence[Array]:
            *operands, shapes = arrays
            wrong = shapes[(shapes != declared).any(axis=1)]
            if len(wrong):
                raise OpError(
                    ErrorCode.INVALID_INPUT,
                    f"{type(self).__name__}: expected the declared output shape {declared}, "
                    f"got {tuple(wrong[0].tolist())}",
                )
            return kernel(*operands)

        return check_and_run
