"""The rules that built-in descriptors share, after Arm NN's `Validate...` helpers."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar, TypeAlias

import attrs
import numpy as np

from mldev.descriptors.base import Cost, Kernel, QueueDescriptor, WorkloadInfo
from mldev.kernels.jit.lazy import executable_type
from mldev.tensor import Array, TensorInfo, type_name

Count: TypeAlias = int | range
"""An exact number, or the numbers allowed."""

ViewKernel: TypeAlias = Callable[..., Sequence[Any]]
"""A `Kernel` that takes and returns views. It runs once, at load."""

ONE_OR_MORE = range(1, 1 << 16)


def fits_generated_code(tensor: TensorInfo) -> bool:
    """Whether the tensor has elements, of a type that vector units work in."""
    return tensor.nb_elements > 0 and (tensor.dtype.kind in "biu" or tensor.dtype in ("f4", "f8"))


def _within(actual: int, allowed: Count) -> bool:
    return actual in allowed if isinstance(allowed, range) else actual == allowed


def _spell(allowed: Count) -> str:
    return f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else str(allowed)


@attrs.frozen(eq=False)
class BuiltinQueueDescriptor(QueueDescriptor):
    """A descriptor whose kernel is mldev's own and takes all merged samples at once.

    A subclass defines `infer_outputs` and `prepare`, and usually a `validate` that checks its
    rules and ends with `validate_inferred_outputs`. One that multiplies also defines `macs`.
    In the helpers, `role` names the tensor for the message: "input", "weights", "bias".
    """

    channel_zero_points_input: ClassVar[int | None] = None
    """The input that may have a zero point for each channel, if it is a constant."""

    def __init_subclass__(cls) -> None:
        # A user's subclass that overrides `execute` expects it to be called.
        if "execute" in vars(cls) and "prepare" not in vars(cls):
            cls.prepare = QueueDescriptor.prepare  # type: ignore[method-assign]

    @property
    def runs_user_code(self) -> bool:
        """Whether the kernel calls a user's function, and so needs a thread to itself."""
        return False

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)

    def prepare(self, info: WorkloadInfo) -> Kernel:
        raise NotImplementedError

    def takes_views(self, info: WorkloadInfo) -> bool:
        """Whether `generate` has a kernel, if each tensor `fits_generated_code`."""
        return False

    def generate(self, info: WorkloadInfo) -> ViewKernel:
        """The kernel for views, whose code joins its neighbours' in one native call."""
        return self.prepare(info)

    def execute(self, *arrays: Array) -> Sequence[Array]:
        """Compute one sample of plain, unquantized arrays, outside any graph."""
        arrays = tuple(map(np.asarray, arrays))
        input_infos = [TensorInfo(array.shape, array.dtype) for array in arrays]
        info = WorkloadInfo(input_infos, self.infer_outputs(input_infos), arrays)
        self.validate(info)
        overrides = (vars(cls).get("prepare") for cls in type(self).__mro__)
        prepare = next(one for one in overrides if one and one is not QueueDescriptor.prepare)
        with np.errstate(all="ignore"):
            results = prepare(self, info)(*(array[np.newaxis] for array in arrays))
        return [np.array(result[0, ...]) for result in results]

    def macs(self, info: WorkloadInfo) -> int:
        """Multiply-accumulates for the declared shapes."""
        return 0

    def cost(self, info: WorkloadInfo) -> Cost:
        """Constants count as weights, and every other input and output as activations."""
        weight_bytes = sum(
            tensor.size
            for index, tensor in enumerate(info.input_infos)
            if info.constant(index) is not None
        )
        all_bytes = sum(tensor.size for tensor in (*info.input_infos, *info.output_infos))
        return Cost(
            macs=self.macs(info),
            weight_bytes=weight_bytes,
            activation_bytes=all_bytes - weight_bytes,
        )

    def validate_inferred_outputs(self, info: WorkloadInfo, *, types: bool = True) -> None:
        """The declared outputs have the inferred count, shapes and (unless `types=False`) types.

        Quantization is the declaration's to choose.
        """
        inferred = self.infer_outputs(info.input_infos)
        self.validate_num_outputs(info, len(inferred))
        for index, (actual, expected) in enumerate(zip(info.output_infos, inferred, strict=True)):
            if actual.shape != expected.shape:
                self.refuse(f"output {index}: expected shape {expected.shape}, got {actual.shape}")
            if types:
                self.validate_data_types(actual, [expected.dtype], f"output {index}")
        for index, tensor in enumerate((*info.input_infos, *info.output_infos)):
            is_read = index == self.channel_zero_points_input and info.constant(index) is not None
            if len(tensor.zero_points) > 1 and not is_read:
                self.refuse(f"tensor {tensor.name!r}: only weights may have several zero points")

    def validate_num_inputs(
        self, info: WorkloadInfo | Sequence[TensorInfo], allowed: Count
    ) -> None:
        """It also takes bare infos, since `infer_outputs` runs before `validate`."""
        actual = len(info.input_infos if isinstance(info, WorkloadInfo) else info)
        if not _within(actual, allowed):
            self.refuse(f"expected {_spell(allowed)} input(s), got {actual}")

    def validate_num_outputs(self, info: WorkloadInfo, allowed: Count) -> None:
        """The number of outputs is one of those `allowed`."""
        if not _within(len(info.output_infos), allowed):
            self.refuse(f"expected {_spell(allowed)} output(s), got {len(info.output_infos)}")

    def validate_num_dimensions(self, tensor: TensorInfo, allowed: Count, role: str) -> None:
        """The tensor's rank is one of those `allowed`."""
        if not _within(tensor.rank, allowed):
            self.refuse(f"{role}: expected rank {_spell(allowed)}, got shape {tensor.shape}")

    def validate_data_types(self, tensor: TensorInfo, allowed: Collection[Any], role: str) -> None:
        """`allowed` holds dtypes or their names."""
        names = [name if isinstance(name, str) else type_name(np.dtype(name)) for name in allowed]
        if type_name(tensor.dtype) not in names:
            self.refuse(f"{role}: expected type {' or '.join(names)}, got {tensor.dtype}")

    def validate_data_types_match(
        self, first: TensorInfo, second: TensorInfo, roles: str = "input and output"
    ) -> None:
        """The tensors have one type, whatever their quantization."""
        if first.dtype != second.dtype:
            self.refuse(f"{roles} must have one data type, got {first.dtype} and {second.dtype}")

    def validate_shapes_match(
        self, first: TensorInfo, second: TensorInfo, roles: str = "input and output"
    ) -> None:
        """The tensors have one shape."""
        if first.shape != second.shape:
            self.refuse(f"{roles} must have one shape, got {first.shape} and {second.shape}")

    def validate_num_elements_match(
        self, first: TensorInfo, second: TensorInfo, roles: str = "input and output"
    ) -> None:
        """The tensors have equally many elements, whatever their shapes."""
        if first.nb_elements != second.nb_elements:
            self.refuse(
                f"{roles} must have the same number of elements, "
                f"got {first.nb_elements} and {second.nb_elements}"
            )

    def validate_quantization_space(
        self, first: TensorInfo, second: TensorInfo, roles: str = "input and output"
    ) -> None:
        """If both are quantized, they have one type, scale and zero point."""
        if not (first.is_quantized and second.is_quantized):
            return
        self.validate_data_types_match(first, second, roles)
        if (first.scales, first.zero_point) != (second.scales, second.zero_point):
            self.refuse(
                f"{roles} must have one scale and zero point, got "
                f"{first.scale:g}, {first.zero_point} and {second.scale:g}, {second.zero_point}"
            )

    def validate_per_tensor_quantization(self, tensor: TensorInfo, role: str) -> None:
        """The tensor has exactly one scale."""
        if len(tensor.scales) != 1:
            self.refuse(f"{role}: type {tensor.dtype} needs 1 scale, got {len(tensor.scales)}")

    def broadcast_shape(self, *shapes: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that NumPy's rules give. Unlike Arm NN's, they allow unequal ranks."""
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            self.refuse(f"shapes {' and '.join(map(str, shapes))} do not broadcast")

    def resolve_axis(self, axis: int, rank: int) -> int:
        """The axis counted from the front."""
        if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
            self.refuse(f"axis {axis!r} is out of range for rank {rank}")
        return int(axis) % rank


@attrs.frozen(eq=False, slots=False)
class GeneratedQueueDescriptor(BuiltinQueueDescriptor):
    """A descriptor whose only kernel is generated. A subclass defines `generate`."""

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def generate(self, info: WorkloadInfo) -> ViewKernel:
        raise NotImplementedError

    def prepare(self, info: WorkloadInfo) -> Kernel:
        kernel = self.generate(info)
        return executable_type()(lambda _, views: kernel(*views), info.input_infos)
