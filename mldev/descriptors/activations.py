"""Activation functions, and normalizations along an axis."""

import math
from collections.abc import Collection, Sequence
from typing import ClassVar

import attrs
import numpy as np

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.elementwise import ElementwiseQueueDescriptor
from mldev.descriptors.rules import Count
from mldev.descriptors.typed import Shape, TypedQueueDescriptor, real
from mldev.kernels import activations, normalization
from mldev.kernels.elementwise import EIGHT_BIT, FLOAT, QUANTIZED, Operation
from mldev.kernels.layout import Function
from mldev.kernels.normalization import AlongAxis
from mldev.tensor import TensorInfo


def _lowest(tensor: TensorInfo) -> int:
    return int(np.iinfo(tensor.dtype).min)


@attrs.frozen(eq=False)
class ActivationQueueDescriptor(ElementwiseQueueDescriptor):
    """`operation` is relu, relu6, relu_n1_to_1, relu_0_to_1, leaky_relu (with the slope `alpha`),
    elu, gelu, gelu_tanh, hard_swish, logistic or tanh.
    """

    operation: str
    alpha: float = attrs.field(default=0.0, converter=real)

    def chosen_operation(self, info: WorkloadInfo) -> Operation:
        leaky = {"leaky_relu": activations.leaky_relu(self.alpha)}
        return self.choose(self.operation, activations.ACTIVATIONS | leaky)

    def _fixed_output(self, source: TensorInfo) -> tuple[float, int] | None:
        """The quantization that fixed-point logistic and tanh kernels produce."""
        if self.operation not in ("logistic", "tanh") or not source.is_quantized:
            return None
        if source.dtype == np.int16:
            return 2**-15, 0
        lowest = _lowest(source)
        return (1 / 256, lowest) if self.operation == "logistic" else (1 / 128, lowest + 128)

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        (output,) = super().infer_outputs(input_infos)
        fixed = self._fixed_output(output)
        return [output.replace(scale=fixed[0], zero_point=fixed[1]) if fixed else output]

    def validate_types(self, info: WorkloadInfo) -> None:
        super().validate_types(info)
        if not math.isfinite(self.alpha):
            self.refuse(f"alpha: expected a finite number, got {self.alpha}")
        (output,) = info.output_infos
        fixed = self._fixed_output(output)
        # LiteRT's 8-bit tables take any output scale.
        if fixed and (output.dtype == np.int16 or self.rounding == "tflm"):
            self.validate_fixed_output(output, *fixed)


@attrs.frozen(eq=False)
class PreluQueueDescriptor(ElementwiseQueueDescriptor):
    """Inputs: the data, and the slopes for negative values, which broadcast to it."""

    nb_inputs: ClassVar[Count] = 2

    def chosen_operation(self, info: WorkloadInfo) -> Operation:
        return activations.PRELU

    def validate_inputs_match(self, tensors: Sequence[TensorInfo]) -> None:
        """The slopes count as weights, so those of int16 data are int8."""
        dtype = tensors[0].dtype
        self.validate_data_types(tensors[1], ["int8" if dtype == np.int16 else dtype], "slopes")

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        if self.broadcast_shape(*shapes) != shapes[0]:
            self.refuse(f"slopes of shape {shapes[1]} do not broadcast to {shapes[0]}")
        return shapes[0]


@attrs.frozen(eq=False)
class _AlongAxisQueueDescriptor(TypedQueueDescriptor):
    """The arithmetic of these fixes the quantization of their output."""

    axis: int = attrs.field(default=-1, kw_only=True)

    @property
    def data_types(self) -> Collection[str]:
        return (*FLOAT, *EIGHT_BIT)

    def output_quantization(self, source: TensorInfo, output: TensorInfo) -> tuple[float, int]:
        raise NotImplementedError

    def along_axis(self, source: TensorInfo, output: TensorInfo) -> AlongAxis:
        raise NotImplementedError

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        (output,) = super().infer_outputs(input_infos)
        self.resolve_axis(self.axis, output.rank)
        if output.dtype.name not in QUANTIZED or output.dtype.name not in self.data_types:
            return [output]
        scale, zero_point = self.output_quantization(output, output)
        return [output.replace(scale=scale, zero_point=zero_point)]

    def output_types(self, source: TensorInfo) -> Collection[str]:
        return [source.dtype.name]

    def validate_types(self, info: WorkloadInfo) -> None:
        (source,), (output,) = info.input_infos, info.output_infos
        self.validate_data_types(source, self.data_types, "input")
        self.validate_data_types(output, self.output_types(source), "output")
        if source.dtype.kind != "f":
            self.validate_scales(info)
            self.validate_fixed_output(output, *self.output_quantization(source, output))

    def takes_views(self, info: WorkloadInfo) -> bool:
        return info.input_infos[0].dtype.kind == "f"

    def function(self, info: WorkloadInfo) -> Function:
        (source,), (output,) = info.input_infos, info.output_infos
        if not source.nb_elements:
            return lambda x: x.astype(output.dtype)
        axis = self.resolve_axis(self.axis, source.rank)
        along_axis = self.along_axis(source, output)
        return lambda x: along_axis(x, axis + 1)


@attrs.frozen(eq=False)
class SoftmaxQueueDescriptor(_AlongAxisQueueDescriptor):
    """An 8-bit input may also have an int16 output."""

    beta: float = attrs.field(default=1.0, converter=real)

    @property
    def data_types(self) -> Collection[str]:
        return (*FLOAT, *QUANTIZED)

    def output_types(self, source: TensorInfo) -> Collection[str]:
        return [source.dtype.name, *["int16"] * (source.dtype.name in EIGHT_BIT)]

    def output_quantization(self, source: TensorInfo, output: TensorInfo) -> tuple[float, int]:
        if source.dtype == np.int16:
            return 2**-15, 0
        return 256**-output.dtype.itemsize, _lowest(output)

    def validate_types(self, info: WorkloadInfo) -> None:
        super().validate_types(info)
        if not 0 <= self.beta < math.inf:
            self.refuse(f"beta: expected a finite number of 0 or more, got {self.beta}")

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def along_axis(self, source: TensorInfo, output: TensorInfo) -> AlongAxis:
        if source.dtype.kind == "f":
            return normalization.float_softmax(self.beta)
        if source.dtype == np.int16:
            return normalization.softmax_16_bit(source, self.beta)
        return normalization.softmax_8_bit(source, output, self.beta)


@attrs.frozen(eq=False)
class LogSoftmaxQueueDescriptor(_AlongAxisQueueDescriptor):
    """`x - log(sum(exp(x)))` along `axis`."""

    def output_quantization(self, source: TensorInfo, output: TensorInfo) -> tuple[float, int]:
        return 1 / 16, _lowest(output) + 255

    def along_axis(self, source: TensorInfo, output: TensorInfo) -> AlongAxis:
        if source.dtype.kind == "f":
            return normalization.float_log_softmax
        return normalization.log_softmax_8_bit(source)


@attrs.frozen(eq=False)
class L2NormalizationQueueDescriptor(_AlongAxisQueueDescriptor):
    """A float norm below `epsilon` counts as `epsilon`."""

    epsilon: float = attrs.field(default=1e-6, converter=real)

    def output_quantization(self, source: TensorInfo, output: TensorInfo) -> tuple[float, int]:
        return 1 / 128, _lowest(output) + 128

    def along_axis(self, source: TensorInfo, output: TensorInfo) -> AlongAxis:
        if source.dtype.kind == "f":
            return normalization.float_l2_normalization(self.epsilon)
        return normalization.l2_normalization_8_bit(source, output)
