"""The Fourier transform of audio front ends, and the way back from complex numbers."""

from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

import attrs
import numpy as np

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.typed import Shape, TypedQueueDescriptor, integers
from mldev.kernels.elementwise import FLOAT
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo

_PARTS: dict[str, Callable[[Array], Array]] = {"abs": np.abs, "real": np.real, "imag": np.imag}


@attrs.frozen(eq=False)
class _RetypingQueueDescriptor(TypedQueueDescriptor):
    output_type: ClassVar[str]

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        return [TensorInfo(super().infer_outputs(input_infos)[0].shape, self.output_type)]

    def validate_types(self, info: WorkloadInfo) -> None:
        self.validate_data_types(info.input_infos[0], self.data_types or (), "input")
        self.validate_data_types(info.output_infos[0], [self.output_type], "output")


@attrs.frozen(eq=False)
class Rfft2dQueueDescriptor(_RetypingQueueDescriptor):
    """The transform of the last two axes, which are first cut or padded to `fft_length`."""

    output_type: ClassVar[str] = "complex64"

    fft_length: Shape = attrs.field(default=(), converter=integers)

    @property
    def data_types(self) -> Collection[str]:
        return FLOAT

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        self.validate_length("fft_length", self.fft_length, 2)
        if len(shapes[0]) < 2 or min(self.fft_length) < 1:
            self.refuse(f"fft_length {self.fft_length} does not fit an input of shape {shapes[0]}")
        height, width = self.fft_length
        return (*shapes[0][:-2], height, width // 2 + 1)

    def function(self, info: WorkloadInfo) -> Function:
        # TFLite works in float64 too. In float32, a logarithm would expose the error of quiet bins.
        return lambda x: np.fft.rfft2(x.astype(np.float64), self.fft_length).astype(np.complex64)


@attrs.frozen(eq=False)
class ComplexPartQueueDescriptor(_RetypingQueueDescriptor):
    """`operation` is abs, real or imag."""

    output_type: ClassVar[str] = "float32"

    operation: str

    @property
    def data_types(self) -> Collection[str]:
        self.validate_choice("operation", self.operation, _PARTS)
        return ["complex64"]

    def function(self, info: WorkloadInfo) -> Function:
        return _PARTS[self.operation]
