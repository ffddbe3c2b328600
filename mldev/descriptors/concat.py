"""Concatenation, with rescaling for 8-bit inputs."""

from collections.abc import Sequence

import attrs

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import BuiltinQueueDescriptor
from mldev.errors import ValidationError
from mldev.kernels.concat import joined, joined_shape, rescale_codes
from mldev.kernels.jit.view import apply
from mldev.kernels.layout import Function
from mldev.kernels.tables import tabulate
from mldev.tensor import Array, TensorInfo


@attrs.frozen(eq=False)
class ConcatQueueDescriptor(BuiltinQueueDescriptor):
    """Joins tensors of one type along `axis`, which may be negative.

    uint8 and int8 inputs are brought to the output's scale and zero point. An inferred output
    takes those of the first input.
    """

    axis: int = 0

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        try:
            shape = joined_shape([tensor.shape for tensor in input_infos], self.axis)
        except ValidationError as error:
            self.refuse(str(error))
        return [input_infos[0].replace(shape=shape)]

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)
        (output,) = info.output_infos
        for index, tensor in enumerate(info.input_infos):
            roles = f"input {index} and output"
            self.validate_data_types_match(tensor, output, roles)
            if tensor.is_quantized and output.is_quantized:
                self.validate_per_tensor_quantization(tensor, f"input {index}")
                self.validate_per_tensor_quantization(output, "output")
            if output.dtype.itemsize > 1:
                self.validate_quantization_space(tensor, output, roles)

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def prepare(self, info: WorkloadInfo) -> Kernel:
        (output,) = info.output_infos
        axis = 1 + self.resolve_axis(self.axis, output.rank)
        tables = [_rescaling_table(tensor, output) for tensor in info.input_infos]

        def concatenate(*arrays: Array) -> list[Array]:
            parts = [
                array if table is None else apply(table, array)
                for array, table in zip(arrays, tables, strict=True)
            ]
            return [joined(parts, axis)]

        return concatenate


def _rescaling_table(tensor: TensorInfo, output: TensorInfo) -> Function | None:
    """Looks up the output's codes, or None if the codes stay as they are."""
    spaces = (tensor.scale, tensor.zero_point), (output.scale, output.zero_point)
    if not (tensor.is_quantized and output.is_quantized) or spaces[0] == spaces[1]:
        return None
    return tabulate(lambda codes: rescale_codes(codes, *spaces[0], *spaces[1]), tensor.dtype)
