"""What every queue descriptor provides: rules, output shapes, cost and a kernel."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Self, TypeAlias

import attrs
import numpy as np

from mldev.errors import ErrorCode, OpError, ValidationError
from mldev.tensor import Array, TensorInfo

Kernel: TypeAlias = Callable[..., Sequence[Array]]
"""Takes one array per input and returns one per output.

Every array has one private leading axis before its declared shape. That axis counts the merged
samples, and is 1 for a constant. A kernel never writes to its inputs, and may return views of
them. Several engines may call it at once.
"""


# mypy cannot follow a bare `tuple` as a converter.
def _infos(infos: Iterable[TensorInfo]) -> tuple[TensorInfo, ...]:
    return tuple(infos)


def _arrays(arrays: Iterable[Array | None]) -> tuple[Array | None, ...]:
    return tuple(arrays)


@attrs.frozen
class WorkloadInfo:
    """The tensors around one workload.

    `constants[i]` is the value of input `i`, in its declared shape, if it is known at load.
    """

    input_infos: tuple[TensorInfo, ...] = attrs.field(default=(), converter=_infos)
    output_infos: tuple[TensorInfo, ...] = attrs.field(default=(), converter=_infos)
    constants: tuple[Array | None, ...] = attrs.field(
        default=(), converter=_arrays, eq=False, repr=False
    )

    def constant(self, index: int) -> Array | None:
        """The value of that input if it is known at load, and else None."""
        return self.constants[index] if index < len(self.constants) else None


@attrs.frozen(kw_only=True)
class Cost:
    """A workload's cost. Weights are read once a run; the rest is paid per `batch_step` group."""

    macs: int = 0
    weight_bytes: int = 0
    activation_bytes: int = 0


@attrs.define(kw_only=True, eq=False, slots=False, on_setattr=attrs.setters.NO_OP)
class QueueDescriptor:
    """One workload's parameters and rules.

    A subclass needs `validate`, `infer_outputs` and `execute`, and may be a plain class, a
    dataclass or an attrs class. Built-in ones are frozen, and override `prepare` in place of
    `execute`, to run all merged samples in one call.
    """

    inputs: tuple[Array | None, ...] = attrs.field(default=(), converter=_arrays, repr=False)
    outputs: tuple[Array | None, ...] = attrs.field(default=(), converter=_arrays, repr=False)
    additional_info_object: Any = attrs.field(default=None, repr=False)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A subclass's own __init__ need not call ours.
        self = super().__new__(cls)
        vars(self).update(inputs=(), outputs=(), additional_info_object=None)
        return self

    def get_additional_information(self) -> Any:
        """The `additional_info_object`, under Arm NN's name."""
        return self.additional_info_object

    def refuse(self, reason: str) -> NoReturn:
        """Raise the `ValidationError` for a broken rule."""
        raise ValidationError(f"{type(self).__name__}: {reason}")

    def validate_inputs_outputs(self, nb_inputs: int, nb_outputs: int) -> None:
        """Check that the first `nb_inputs` and `nb_outputs` handles are present."""
        for role, handles, count in (
            ("input", self.inputs, nb_inputs),
            ("output", self.outputs, nb_outputs),
        ):
            for index in range(count):
                if index >= len(handles) or handles[index] is None:
                    self.refuse(f"{role} handle {index} is missing")

    def validate(self, info: WorkloadInfo) -> None:
        """Raise `ValidationError` at the first rule that `info` breaks."""
        self.refuse("define validate(info)")

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        """The outputs that these inputs give. Every descriptor defines it."""
        self.refuse("define infer_outputs(input_infos)")

    def execute(self, *arrays: Array) -> Sequence[Array]:
        """Compute one sample, in the declared shapes."""
        self.refuse("define execute(*arrays)")

    def cost(self, info: WorkloadInfo) -> Cost | None:
        """None if it is unknown."""
        return None

    def prepare(self, info: WorkloadInfo) -> Kernel:
        """Do all that can be done at load for a validated `info`, and return the kernel."""

        def run_each_sample(*arrays: Array) -> list[Array]:
            samples = max(map(len, arrays), default=1)
            # Broadcast views are read-only, which also keeps user code off other ops' data.
            whole = [np.broadcast_to(array, (samples, *array.shape[1:])) for array in arrays]
            outputs = [np.empty((samples, *out.shape), out.dtype) for out in info.output_infos]
            for sample in range(samples):
                results = self.execute(*(array[sample, ...] for array in whole))
                checked = self._check_results(results, info.output_infos)
                for output, result in zip(outputs, checked, strict=True):
                    output[sample, ...] = result  # Copied now, as `execute` may reuse its buffer.
            return outputs

        return run_each_sample

    def _check_results(self, results: object, declared: Sequence[TensorInfo]) -> list[Array]:
        source = f"{type(self).__name__}.execute"
        if not isinstance(results, Sequence) or len(results) != len(declared):
            came = len(results) if isinstance(results, Sequence) else type(results).__name__
            raise OpError(
                ErrorCode.INVALID_OUTPUT,
                f"{source}: expected a sequence of {len(declared)} arrays, got {came}",
            )
        arrays = [np.asarray(result) for result in results]
        for index, (array, expected) in enumerate(zip(arrays, declared, strict=True)):
            if array.shape != expected.shape or array.dtype != expected.dtype:
                raise OpError(
                    ErrorCode.INVALID_OUTPUT,
                    f"{source}: output {index}: expected {expected}, "
                    f"got {array.dtype} {array.shape}",
                )
        return arrays
