"""Elementwise arithmetic, comparisons, logic and selection. Inputs broadcast as NumPy's do."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar

import attrs
import numpy as np

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.rules import ONE_OR_MORE, Count
from mldev.descriptors.typed import Shape, TypedQueueDescriptor, with_shape
from mldev.kernels import binary, elementwise
from mldev.kernels.elementwise import FLOAT, QUANTIZED, Operands, Operation
from mldev.kernels.fixed_point import ACTIVATION_BOUNDS
from mldev.kernels.jit.view import apply
from mldev.kernels.layout import Function
from mldev.kernels.unary import UNARY
from mldev.tensor import TensorInfo


@attrs.frozen(eq=False)
class ElementwiseQueueDescriptor(TypedQueueDescriptor):
    """The base of descriptors that run one `Operation`.

    `activation` is a fused one. `rounding` is "litert", or "tflm" for TFLite Micro's.
    """

    activation: str | None = attrs.field(default=None, kw_only=True)
    rounding: str = attrs.field(default="litert", kw_only=True)

    def chosen_operation(self, info: WorkloadInfo) -> Operation:
        raise NotImplementedError

    def choose(self, name: str, operations: Mapping[str, Operation]) -> Operation:
        self.validate_choice("operation", name, operations)
        return operations[name]

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        return self.broadcast_shape(*shapes)

    def validate_types(self, info: WorkloadInfo) -> None:
        operation, first = self.chosen_operation(info), info.input_infos[0]
        self.validate_data_types(first, operation.types, "input")
        self.validate_inputs_match(info.input_infos)
        self.validate_inferred_outputs(info)
        self.validate_choice("rounding", self.rounding, ("litert", "tflm"))
        fused = ACTIVATION_BOUNDS if operation.fusible else [None]
        self.validate_choice("fused activation", self.activation, fused)
        # Narrow integers with no scale at all are plain numbers, if the operation has such a form.
        scaled = any(tensor.scales for tensor in (*info.input_infos, *info.output_infos))
        needs_scales = scaled or "int32" not in operation.types
        if operation.quantized and first.dtype.name in QUANTIZED and needs_scales:
            self.validate_scales(info)

    def takes_views(self, info: WorkloadInfo) -> bool:
        return elementwise.takes_views(self.chosen_operation(info), _operands(info))

    def function(self, info: WorkloadInfo) -> Function:
        operands = _operands(info, activation=self.activation, rounding=self.rounding)
        return elementwise.prepare(self.chosen_operation(info), operands)


def _operands(
    info: WorkloadInfo, activation: str | None = None, rounding: str = "litert"
) -> Operands:
    constants = tuple(map(info.constant, range(len(info.input_infos))))
    return Operands(info.input_infos, info.output_infos[0], constants, activation, rounding)


@attrs.frozen(eq=False)
class ElementwiseUnaryQueueDescriptor(ElementwiseQueueDescriptor):
    """`operation` is abs, neg, sign, square, sqrt, rsqrt, exp, log, sin, cos, floor, ceil, round
    or logical_not.
    """

    operation: str

    def chosen_operation(self, info: WorkloadInfo) -> Operation:
        return self.choose(self.operation, UNARY)


@attrs.frozen(eq=False)
class ElementwiseBinaryQueueDescriptor(ElementwiseQueueDescriptor):
    """`operation` is add, sub, mul, div, maximum, minimum, squared_difference, floor_div,
    floor_mod, pow or atan2.

    With `pot_scale_int16`, an int16 sum or difference whose scales are all powers of two shifts
    its inputs and does not rescale them, as files from early converters ask.
    """

    nb_inputs: ClassVar[Count] = 2

    operation: str
    pot_scale_int16: bool = attrs.field(default=False, kw_only=True)

    def chosen_operation(self, info: WorkloadInfo) -> Operation:
        tensors = (*info.input_infos, *info.output_infos)
        shifts = self.pot_scale_int16 and self.rounding == "litert"
        if shifts and all(x.dtype == np.int16 and x.scales for x in tensors):
            exponents = [binary.power_of_two(tensor.scale) for tensor in tensors]
            known = [exponent for exponent in exponents if exponent is not None]
            if len(known) == len(tensors) and max(known[:2]) == known[2]:
                return self.choose(self.operation, binary.SHIFTED_SUMS)
        return self.choose(self.operation, binary.ARITHMETIC)


def _fixed(operation: str) -> str:
    return attrs.field(default=operation, init=False, repr=False)


@attrs.frozen(eq=False)
class AdditionQueueDescriptor(ElementwiseBinaryQueueDescriptor):
    """`a + b`, with broadcasting."""

    operation: str = _fixed("add")


@attrs.frozen(eq=False)
class SubtractionQueueDescriptor(ElementwiseBinaryQueueDescriptor):
    """`a - b`, with broadcasting."""

    operation: str = _fixed("sub")


@attrs.frozen(eq=False)
class MultiplicationQueueDescriptor(ElementwiseBinaryQueueDescriptor):
    """`a * b`, with broadcasting."""

    operation: str = _fixed("mul")


@attrs.frozen(eq=False)
class DivisionQueueDescriptor(ElementwiseBinaryQueueDescriptor):
    """`a / b`, with broadcasting. Plain integers round toward zero."""

    operation: str = _fixed("div")


@attrs.frozen(eq=False)
class MaximumQueueDescriptor(ElementwiseBinaryQueueDescriptor):
    """The larger of each pair of elements, with broadcasting."""

    operation: str = _fixed("maximum")


@attrs.frozen(eq=False)
class MinimumQueueDescriptor(ElementwiseBinaryQueueDescriptor):
    """The smaller of each pair of elements, with broadcasting."""

    operation: str = _fixed("minimum")


@attrs.frozen(eq=False)
class LogicalBinaryQueueDescriptor(ElementwiseQueueDescriptor):
    """`operation` is logical_and or logical_or."""

    nb_inputs: ClassVar[Count] = 2

    operation: str

    def chosen_operation(self, info: WorkloadInfo) -> Operation:
        return self.choose(self.operation, binary.LOGICAL)


@attrs.frozen(eq=False)
class ComparisonQueueDescriptor(ElementwiseQueueDescriptor):
    """`operation` is equal, not_equal, less, less_equal, greater or greater_equal."""

    nb_inputs: ClassVar[Count] = 2

    operation: str

    def chosen_operation(self, info: WorkloadInfo) -> Operation:
        return self.choose(self.operation, binary.COMPARISONS)

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        return [TensorInfo(super().infer_outputs(input_infos)[0].shape, "bool")]


@attrs.frozen(eq=False)
class AddNQueueDescriptor(TypedQueueDescriptor):
    """The sum of any number of tensors of one shape."""

    nb_inputs: ClassVar[Count] = ONE_OR_MORE

    @property
    def data_types(self) -> Collection[str]:
        return (*FLOAT, "int32")

    def validate_types(self, info: WorkloadInfo) -> None:
        super().validate_types(info)
        self.validate_inputs_match(info.input_infos)
        for tensor in info.input_infos:
            self.validate_shapes_match(info.input_infos[0], tensor, "the inputs")

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        (output,) = info.output_infos
        add = elementwise.clamped(np.add, None, output.dtype)
        return lambda *arrays: functools.reduce(functools.partial(apply, add), arrays)


@attrs.frozen(eq=False)
class SelectQueueDescriptor(TypedQueueDescriptor):
    """Inputs: a condition, the values where it holds, and the values elsewhere.

    With `by_rows`, a condition of rank 1 runs along the first axis and not the last.
    """

    nb_inputs: ClassVar[Count] = 3

    by_rows: bool = False

    def _condition_shape(self, condition: Shape, values: Shape) -> Shape:
        by_rows = self.by_rows and len(condition) == 1
        return condition + (1,) * (len(values) - 1) * by_rows

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, self.nb_inputs)
        condition, chosen, other = (tensor.shape for tensor in input_infos)
        shape = self.broadcast_shape(self._condition_shape(condition, chosen), chosen, other)
        return [with_shape(input_infos[1], shape)]

    def validate_types(self, info: WorkloadInfo) -> None:
        self.validate_data_types(info.input_infos[0], ["bool"], "condition")
        self.validate_inputs_match(info.input_infos[1:])
        self.validate_data_types_match(info.input_infos[1], info.output_infos[0])

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        condition, *values = info.input_infos
        shape = self._condition_shape(condition.shape, values[0].shape)
        turned = WorkloadInfo([condition.replace(shape=shape), *values], info.output_infos)
        select = elementwise.broadcasting(functools.partial(apply, np.where), _operands(turned))
        return lambda mask, chosen, other: select(mask.reshape(len(mask), *shape), chosen, other)
