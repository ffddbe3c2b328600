"""The rules and the preparation shared by layers whose inputs are data, weights and a bias."""

from collections.abc import Sequence
from typing import ClassVar, get_args

import attrs
import numpy as np

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.rules import GeneratedQueueDescriptor, ViewKernel
from mldev.kernels.fixed_point import ACTIVATION_BOUNDS
from mldev.kernels.jit.view import View
from mldev.kernels.weighted import Formats, Rounding, Values
from mldev.tensor import TensorInfo, type_name

LAYER_TYPES = ("float32", "int8", "uint8", "int16")

_WEIGHT_TYPES = {
    "float32": ("float32", "int8", "uint8"),
    "int8": ("int8",),
    "uint8": ("uint8",),
    "int16": ("int8", "int16"),
}
_BIAS_TYPES = {
    "float32": ("float32",),
    "int8": ("int32",),
    "uint8": ("int32",),
    "int16": ("int64", "int32"),
}


def known_or_view(info: WorkloadInfo, index: int, view: View) -> Values:
    """An input's array if it is known at load, so that it is laid out only once."""
    constant = info.constant(index)
    return view if constant is None else constant[np.newaxis]


@attrs.frozen(kw_only=True, eq=False, slots=False)
class LayerQueueDescriptor(GeneratedQueueDescriptor):
    """A layer with a fused `activation`: "relu", "relu6", "relu_n1_to_1", "relu_0_to_1" or None."""

    activation: str | None = None

    def validate_layer(self, info: WorkloadInfo) -> None:
        """The activation is known, and the data and the output are of a supported kind."""
        if self.activation not in ACTIVATION_BOUNDS:
            self.refuse(f"fused activation {self.activation!r} is not supported")
        self.validate_data_types(info.input_infos[0], LAYER_TYPES, "input")
        for tensor in (*info.input_infos, *info.output_infos):
            if not tensor.nb_elements:
                self.refuse(f"expected no empty tensor, got shape {tensor.shape}")


@attrs.frozen(kw_only=True, eq=False, slots=False)
class WeightedQueueDescriptor(LayerQueueDescriptor):
    """Inputs are data, weights and an optional bias. Float data with 8-bit weights is hybrid.

    `rounding` chooses how integer sums are rescaled: "double" (TFLite's int32 rule), "wide" (its
    int64 rule) or "float" (one rounding of a float64 product). None follows LiteRT's reference.
    """

    channel_zero_points_input: ClassVar[int | None] = 1

    rounding: Rounding | None = None

    def channel_axis(self, weights: TensorInfo) -> int:
        """The weights' axis of output channels."""
        return 0

    def layer(self, formats: Formats, x: View, weights: Values, bias: Values | None) -> View:
        """The result, for centred weights in their declared layout."""
        raise NotImplementedError

    def data_and_weights(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, range(2, 4))
        return input_infos[:2]

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)
        self.validate_weighted(info)

    def validate_weighted(self, info: WorkloadInfo) -> None:
        self.validate_layer(info)
        if self.rounding not in (None, *get_args(Rounding)):
            self.refuse(f"rounding: expected one of {get_args(Rounding)}, got {self.rounding!r}")
        data, weights, *biases = info.input_infos
        self.validate_data_types(weights, _WEIGHT_TYPES[type_name(data.dtype)], "weights")
        if data.dtype.kind != "f":
            self.validate_per_tensor_quantization(data, "input")
            self.validate_per_tensor_quantization(info.output_infos[0], "output")
        if weights.dtype.kind != "f":
            self._validate_weight_quantization(data, weights)
        channels = weights.shape[self.channel_axis(weights)]
        for bias in biases:
            self.validate_data_types(bias, _BIAS_TYPES[type_name(data.dtype)], "bias")
            if bias.nb_elements != channels:
                self.refuse(f"bias: expected {channels} values, got shape {bias.shape}")
            if bias.zero_point:
                self.refuse(f"bias: expected zero point 0, got {bias.zero_point}")

    def _validate_weight_quantization(self, data: TensorInfo, weights: TensorInfo) -> None:
        if not weights.scales:
            self.refuse(f"weights: a tensor of type {weights.dtype} needs a scale")
        axis, actual = self.channel_axis(weights), weights.quantized_dimension
        if actual not in (None, axis):
            self.refuse(f"weights: expected scales along axis {axis}, got axis {actual}")
        may_have_offsets = data.dtype.kind != "f" and (actual is None or weights.dtype == np.uint8)
        if (offset := max(weights.zero_points, key=abs)) and not may_have_offsets:
            self.refuse(f"weights: expected zero point 0, got {offset}")
        if data.dtype.kind == "f" and weights.dtype == np.uint8 and actual is not None:
            self.refuse("weights: per-channel scales need type int8, got uint8")

    def macs(self, info: WorkloadInfo) -> int:
        weights = info.input_infos[1]
        depth = weights.nb_elements // weights.shape[self.channel_axis(weights)]
        return info.output_infos[0].nb_elements * depth

    def formats(self, info: WorkloadInfo) -> Formats:
        data, weights, *biases = info.input_infos
        is_wide = data.dtype == np.int16 and all(bias.dtype == np.int64 for bias in biases)
        return Formats(
            input=data,
            weights=weights,
            output=info.output_infos[0],
            activation=self.activation,
            rounding=self.rounding or ("wide" if is_wide else "double"),
        )

    def generate(self, info: WorkloadInfo) -> ViewKernel:
        formats = self.formats(info)

        def layer(x: View, weights: View, bias: View | None = None) -> list[View]:
            centred = formats.centred(known_or_view(info, 1, weights))
            addends = None if bias is None else known_or_view(info, 2, bias)
            return [self.layer(formats, x, centred, addends).reshape(1, *formats.output.shape)]

        return layer
