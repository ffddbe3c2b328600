"""The base of descriptors that list their types and derive their shapes from parameters."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import BuiltinQueueDescriptor, Count
from mldev.errors import ValidationError
from mldev.kernels.layout import Function
from mldev.tensor import TensorInfo

Shape: TypeAlias = tuple[int, ...]


def integers(values: ArrayLike) -> Shape:
    """Convert a parameter that holds whole numbers, in any nesting, to a flat tuple."""
    array = np.asarray(values, object).ravel()
    if not all(isinstance(value, int | np.integer) for value in array):
        raise ValidationError(f"expected whole numbers, got {values!r}")
    return tuple(map(int, array))


def integer(value: ArrayLike) -> int:
    values = integers(value)
    if len(values) != 1:
        raise ValidationError(f"expected one whole number, got {values}")
    return values[0]


def real(value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise ValidationError(f"expected a number, got {value!r}")
    return float(value)


def pairs(values: ArrayLike) -> tuple[tuple[int, int], ...]:
    """Convert a parameter that holds `(before, after)` for each axis."""
    flat = integers(values)
    if len(flat) % 2 or min(flat, default=0) < 0:
        raise ValidationError(f"expected pairs of sizes of 0 or more, got {flat}")
    return tuple(zip(flat[::2], flat[1::2], strict=True))


def with_shape(tensor: TensorInfo, shape: Sequence[int]) -> TensorInfo:
    """Scales along an axis do not survive a change of shape. One scale does."""
    if len(tensor.scales) <= 1 and tensor.shape == shape:
        return tensor
    return tensor.replace(shape=shape, scale=tensor.scales if len(tensor.scales) == 1 else None)


def in_shape(function: Function, shape: Shape) -> Function:
    """`function`, with its results in the declared shape after the axis of samples."""
    return lambda *arrays: function(*arrays).reshape(max(map(len, arrays)), *shape)


@attrs.frozen(eq=False)
class TypedQueueDescriptor(BuiltinQueueDescriptor):
    """By default there is one output, of the first input's type.

    A subclass defines `output_shape` and `function`, or `infer_outputs` and `prepare`.
    """

    nb_inputs: ClassVar[Count] = 1

    @property
    def data_types(self) -> Collection[str] | None:
        """The types that the first input may have. None is any."""
        return None

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        """The output's shape for these inputs, which it also checks against the parameters."""
        return shapes[0]

    def function(self, info: WorkloadInfo) -> Function:
        """The kernel of the one output."""
        raise NotImplementedError

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, self.nb_inputs)
        shape = self.output_shape(*(tensor.shape for tensor in input_infos))
        return [with_shape(input_infos[0], shape)]

    def validate_types(self, info: WorkloadInfo) -> None:
        """The rules that hold whatever the shapes are."""
        if self.data_types is not None:
            self.validate_data_types(info.input_infos[0], self.data_types, "input")
        for output in info.output_infos:
            self.validate_data_types_match(info.input_infos[0], output)

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info, types=False)
        self.validate_types(info)

    def prepare(self, info: WorkloadInfo) -> Kernel:
        # Tables cover every stored value, also those where a function overflows or is undefined.
        with np.errstate(all="ignore"):
            function = self.function(info)
        return lambda *arrays: (function(*arrays),)

    def validate_inputs_match(self, tensors: Sequence[TensorInfo]) -> None:
        for tensor in tensors[1:]:
            self.validate_data_types_match(tensors[0], tensor, "the inputs")

    def validate_scales(self, info: WorkloadInfo) -> None:
        """Each input and output that is not boolean has one scale."""
        for role, tensors in (("input", info.input_infos), ("output", info.output_infos)):
            for index, tensor in enumerate(tensors):
                if tensor.dtype != np.bool_:
                    self.validate_per_tensor_quantization(tensor, f"{role} {index}")

    def validate_fixed_output(self, output: TensorInfo, scale: float, zero_point: int) -> None:
        """For kernels whose arithmetic fixes the output's quantization."""
        if abs(output.scale / scale - 1) > 1e-3 or output.zero_point != zero_point:
            self.refuse(
                f"output: expected scale {scale:g} and zero point {zero_point}, "
                f"got {output.scale:g} and {output.zero_point}"
            )

    def validate_choice(self, role: str, value: Any, choices: Collection[Any]) -> None:
        if value not in list(choices):
            self.refuse(f"{role}: expected one of {', '.join(map(str, choices))}, got {value!r}")

    def validate_length(self, role: str, values: Sequence[Any], length: int) -> None:
        if len(values) != length:
            self.refuse(f"{role}: expected {length} entries, got {values}")
