"""MemCopy, and the Input and Output workloads that check an op's own tensors."""

from collections.abc import Sequence

import attrs

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import BuiltinQueueDescriptor
from mldev.errors import ValidationError
from mldev.tensor import TensorInfo


class BatchRangeError(ValidationError):
    """A tensor holds too few or too many batches, or a count that is off the step."""


def fits(shape: Sequence[int | None], declared: Sequence[int | None]) -> bool:
    """Whether the ranks agree, and every axis that is free in neither."""
    return len(shape) == len(declared) and all(
        None in sizes or sizes[0] == sizes[1] for sizes in zip(shape, declared, strict=True)
    )


def matches_after_axis_0(shape: tuple[int, ...], declared: Sequence[int | None]) -> bool:
    return fits(shape, [None, *declared[1:]])


@attrs.frozen(eq=False)
class MemCopyQueueDescriptor(BuiltinQueueDescriptor):
    """Copies one tensor's elements. The output's shape and quantization are free."""

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, 1)
        return input_infos

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_num_inputs(info, 1)
        self.validate_num_outputs(info, 1)
        self.validate_num_elements_match(info.input_infos[0], info.output_infos[0])
        self.validate_data_types_match(info.input_infos[0], info.output_infos[0])
        if len(self.inputs) != len(self.outputs):
            self.refuse(
                "expected as many input as output handles, "
                f"got {len(self.inputs)} and {len(self.outputs)}"
            )
        self.validate_inputs_outputs(len(self.inputs), len(self.outputs))

    def prepare(self, info: WorkloadInfo) -> Kernel:
        shape = info.output_infos[0].shape
        return lambda array: [array.copy().reshape(len(array), *shape)]


@attrs.frozen(eq=False)
class _BoundaryQueueDescriptor(MemCopyQueueDescriptor):
    """A copy of whole batches of `declared`, which itself holds `batch_step` of them.

    If it is not `batched`, the tensor is one batch, and must have the declared shape.
    """

    declared: TensorInfo
    batch_step: int
    min_batches: int
    max_batches: int
    batched: bool = True

    def validate(self, info: WorkloadInfo) -> None:
        super().validate(info)
        actual, declared = info.input_infos[0], self.declared
        if actual.dtype != declared.dtype:
            self.refuse(f"{declared.name!r}: expected type {declared.dtype}, got {actual.dtype}")
        if not self.batched:
            if not fits(actual.shape, declared.shape):
                self.refuse(
                    f"{declared.name!r}: expected shape {declared.shape}, got {actual.shape}"
                )
            return
        if not matches_after_axis_0(actual.shape, declared.shape):
            self._refuse_shape(actual)
        batches, remainder = divmod(actual.shape[0] * self.batch_step, declared.shape[0])
        if remainder:
            self._refuse_shape(actual)
        if not self.min_batches <= batches <= self.max_batches or batches % self.batch_step:
            step = f" in steps of {self.batch_step}" if self.batch_step > 1 else ""
            raise BatchRangeError(
                f"{type(self).__name__}: {declared.name!r}: expected {self.min_batches} to "
                f"{self.max_batches} batches{step}, got {batches}"
            )

    def count_batches(self, actual: TensorInfo) -> int:
        """Validate one of an op's tensors, and return how many batches it holds."""
        self.validate(WorkloadInfo([actual], [actual]))
        return actual.shape[0] * self.batch_step // self.declared.shape[0] if self.batched else 1

    def _refuse_shape(self, actual: TensorInfo) -> None:
        self.refuse(
            f"{self.declared.name!r}: expected shape {self.declared.shape}, or several of them "
            f"joined on axis 0, got {actual.shape}"
        )


@attrs.frozen(eq=False)
class InputQueueDescriptor(_BoundaryQueueDescriptor):
    """Brings one of an op's inputs into the graph."""


@attrs.frozen(eq=False)
class OutputQueueDescriptor(_BoundaryQueueDescriptor):
    """Takes one of the graph's outputs to an op's buffer."""
