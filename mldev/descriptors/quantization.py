"""Conversions between types."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import attrs

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.typed import TypedQueueDescriptor
from mldev.kernels import quantization
from mldev.kernels.elementwise import NUMERIC, QUANTIZED
from mldev.kernels.jit.view import apply
from mldev.kernels.layout import Function
from mldev.tensor import TensorInfo

_REAL = ("float32", "float16")
_STORED = (*QUANTIZED, "int32")
_CASTABLE = (*NUMERIC, "float16", "float64", "uint16", "uint32", "bool")


@attrs.frozen(eq=False)
class _ConversionQueueDescriptor(TypedQueueDescriptor):
    def formula(self, info: WorkloadInfo) -> Function:
        """The elementwise function."""
        raise NotImplementedError

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        return partial(apply, self.formula(info))


@attrs.frozen(eq=False)
class QuantizeQueueDescriptor(_ConversionQueueDescriptor):
    """Quantizes floats, or requantizes integers.

    The fields describe the output that is inferred. A declared output has its own.
    """

    data_type: str = "int8"
    scale: float = 1.0
    zero_point: int = 0

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        (source,) = super().infer_outputs(input_infos)
        return [TensorInfo(source.shape, self.data_type, self.scale, self.zero_point)]

    def validate_types(self, info: WorkloadInfo) -> None:
        (source,), (output,) = info.input_infos, info.output_infos
        self.validate_data_types(source, (*_REAL, *_STORED), "input")
        self.validate_data_types(output, _STORED, "output")
        if source.dtype.kind != "f":
            self.validate_scales(info)
        elif not output.scales:
            self.refuse("output: it has no scale")

    def formula(self, info: WorkloadInfo) -> Function:
        (source,), (output,) = info.input_infos, info.output_infos
        if source.dtype.kind == "f":
            return quantization.quantize(output)
        return quantization.requantize(source, output)


@attrs.frozen(eq=False)
class DequantizeQueueDescriptor(_ConversionQueueDescriptor):
    """Makes float32 of quantized integers, with one scale or several, or of float16."""

    channel_zero_points_input: ClassVar[int | None] = 0

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        return [TensorInfo(super().infer_outputs(input_infos)[0].shape, "float32")]

    def validate_types(self, info: WorkloadInfo) -> None:
        (source,), (output,) = info.input_infos, info.output_infos
        self.validate_data_types(source, (*QUANTIZED, "float16"), "input")
        self.validate_data_types(output, ["float32"], "output")
        if source.dtype.kind != "f" and not source.scales:
            self.refuse("input: it has no scale")

    def formula(self, info: WorkloadInfo) -> Function:
        return quantization.dequantize(info.input_infos[0])


@attrs.frozen(eq=False)
class CastQueueDescriptor(_ConversionQueueDescriptor):
    """Converts stored values and ignores scales. `data_type` is that of an inferred output."""

    data_type: str = "float32"

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        return [TensorInfo(super().infer_outputs(input_infos)[0].shape, self.data_type)]

    def validate_types(self, info: WorkloadInfo) -> None:
        self.validate_data_types(info.input_infos[0], _CASTABLE, "input")
        self.validate_data_types(info.output_infos[0], _CASTABLE, "output")

    def formula(self, info: WorkloadInfo) -> Function:
        return quantization.cast(info.input_infos[0].dtype, info.output_infos[0].dtype)
