"""What the elementwise families share: operation tables, rescaling and broadcasting."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import attrs
import numpy as np
from numpy.typing import DTypeLike

from mldev.errors import ValidationError
from mldev.kernels import fixed_point
from mldev.kernels.jit.view import apply
from mldev.kernels.layout import Function, in_pieces
from mldev.kernels.tables import tabulate
from mldev.tensor import Array, TensorInfo

FLOAT = ("float32",)
EIGHT_BIT = ("int8", "uint8")
QUANTIZED = (*EIGHT_BIT, "int16")
INDEX = ("int32", "int64")
NUMERIC = (*FLOAT, *QUANTIZED, *INDEX)

# A table of 65536 entries takes a millisecond to fill, which a smaller tensor would not repay.
_WORTH_A_LARGE_TABLE = 256


@attrs.frozen
class Operands:
    """The tensors and options of one workload."""

    inputs: tuple[TensorInfo, ...]
    output: TensorInfo
    constants: tuple[Array | None, ...]
    activation: str | None = None
    rounding: str = "litert"

    @property
    def quantized(self) -> bool:
        return uses_scales(self.inputs[0])

    def to_output(self, scale: float) -> Function:
        """Converts int32 steps of `scale` to the output's, as the last thing in `on_steps`."""
        parts = fixed_point.quantize_multiplier(scale / self.output.scale)
        negatives = fixed_point.keeps_negatives(self.activation, self.output)
        return fixed_point.output_rescaler(*parts, negatives)

    def on_steps(self, formula: Function, dtype: DTypeLike = np.int64) -> Function:
        """A function of stored values, from one of distances from the zero points, in `dtype`."""
        encode = fixed_point.encoder(self.activation, self.output)
        zero_points = np.array([tensor.zero_point for tensor in self.inputs], dtype)

        def convert(*codes: Array) -> Array:
            pairs = zip(codes, zero_points, strict=True)
            return encode(formula(*[x.astype(dtype) - zero for x, zero in pairs]))

        return convert


@attrs.frozen
class Operation:
    """One elementwise operation, and the types that it runs in.

    `plain` takes unquantized arrays. `quantized` makes the function of stored values; without it,
    `plain` takes those too. `fusible` ones take a fused activation. `check` makes the function
    that refuses a last operand outside the domain, if there is a need. For the `generated` types,
    the function uses only what a formula's terms offer, so it can become machine code.
    """

    types: tuple[str, ...]
    plain: Function
    quantized: Callable[[Operands], Function] | None = None
    fusible: bool = False
    check: Callable[[Operands], Callable[[Array], None] | None] | None = None
    generated: tuple[str, ...] = ()
    commutes: bool = False
    """The coarser input then goes first, so that both orders share their code."""


def uses_scales(tensor: TensorInfo) -> bool:
    """TFLite's arithmetic ignores the scale of a 32-bit or 64-bit tensor."""
    return tensor.is_quantized and tensor.dtype.itemsize <= 2


def rescaler(ratio: float) -> Function:
    """Multiplies int32 values, held in int32 or int64, by `ratio` in TFLite's fixed point."""
    return fixed_point.rescaler(*fixed_point.quantize_multiplier(ratio))


def refuse_where(outside: Function, message: str) -> Callable[[Array], None]:
    def check(x: Array) -> None:
        if outside(x).any():
            raise ValidationError(message)

    return check


def takes_views(operation: Operation, operands: Operands) -> bool:
    """Whether the kernel that `prepare` makes can be generated."""
    is_checked = operation.check is not None and operation.check(operands) is not None
    is_generated = operands.inputs[0].dtype.name in operation.generated
    return not is_checked and (is_generated or _table_input(operation, operands) is not None)


def prepare(operation: Operation, operands: Operands) -> Function:
    """The kernel of an operation on one or two inputs."""
    if operation.commutes and operands.inputs[0].scale < operands.inputs[1].scale:
        swapped = attrs.evolve(
            operands, inputs=operands.inputs[::-1], constants=operands.constants[::-1]
        )
        kernel = prepare(operation, swapped)
        return lambda a, b: kernel(b, a)
    if operands.quantized and operation.quantized:
        formula = operation.quantized(operands)
    else:
        formula = operation.plain
        if operation.fusible:
            formula = clamped(formula, operands.activation, operands.output.dtype)
    if (index := _table_input(operation, operands)) is not None:
        function = _tabulated(formula, operands, index)
    elif takes_views(operation, operands):
        function = broadcasting(partial(apply, formula), operands)
    else:
        function = broadcasting(in_pieces(formula), operands)
    check = operation.check(operands) if operation.check else None
    if check is None:
        return function

    def checked(*arrays: Array) -> Array:
        check(arrays[-1])
        return function(*arrays)

    return checked


def _table_input(operation: Operation, operands: Operands) -> int | None:
    """The only input that varies, if a table of its values is the quickest form."""
    if not (operands.quantized and operation.quantized):
        return None
    varying = [i for i, x in enumerate(operands.constants) if x is None or x.size != 1]
    index, *others = varying or [0]
    dtype = operands.inputs[index].dtype
    is_worth_it = dtype.itemsize == 1 or (
        dtype.name not in operation.generated
        and operands.output.nb_elements >= _WORTH_A_LARGE_TABLE
    )
    return index if is_worth_it and not others else None


def _tabulated(formula: Function, operands: Operands, index: int) -> Function:
    values = [None if x is None else x.ravel() for x in operands.constants]
    look_up = tabulate(
        lambda codes: formula(*values[:index], codes, *values[index + 1 :]),
        operands.inputs[index].dtype,
    )
    shape = operands.output.shape
    return lambda *arrays: apply(look_up, arrays[index]).reshape(len(arrays[index]), *shape)


def clamped(function: Function, activation: str | None, dtype: np.dtype[Any]) -> Function:
    """Apply the fused activation."""
    if dtype.kind != "f" and activation is None:
        return function
    bounds = fixed_point.activation_range(activation, TensorInfo((), dtype))
    low, high = np.array(bounds, dtype)

    def clamp(a: Array, b: Array) -> Array:
        result = function(a, b)
        return result.clip(low, high, out=result)

    return clamp


def broadcasting(function: Function, operands: Operands) -> Function:
    """Give every input the output's rank, so that the leading axes of samples line up."""
    rank = operands.output.rank
    new_axes = [(slice(None), *[np.newaxis] * (rank - x.rank)) for x in operands.inputs]
    return lambda *arrays: function(*map(operator.getitem, arrays, new_axes))
