"""What the elementwise families share: operation tables, rescaling and broadcasting."""

import math
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from mldev.errors import ValidationError
from mldev.kernels.fixed_point import activation_range, quantize_multiplier, rescale
from mldev.kernels.layout import Function, in_pieces
from mldev.kernels.tables import tabulate, tabulate_pairs
from mldev.tensor import Array, TensorInfo

FLOAT = ("float32",)
EIGHT_BIT = ("int8", "uint8")
QUANTIZED = (*EIGHT_BIT, "int16")
INDEX = ("int32", "int64")
NUMERIC = (*FLOAT, *QUANTIZED, *INDEX)

# NumPy pays for each pass of its inner loop, so a broadcast constant is repeated to this length.
_LONG_LOOP = 1024
_LARGEST_REPEAT = 1 << 16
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
        """Converts int32 steps of `scale` to steps of the output's scale."""
        return rescaler(scale / self.output.scale)

    def on_steps(self, formula: Function) -> Function:
        """A function of stored values, from one of int64 distances from the zero points."""
        output = self.output
        low, high = np.array(activation_range(self.activation, output), np.int64)
        zero_points = [tensor.zero_point for tensor in self.inputs]

        def convert(*codes: Array) -> Array:
            pairs = zip(codes, zero_points, strict=True)
            steps = formula(*[x.astype(np.int64) - zero for x, zero in pairs])
            return np.asarray((steps + output.zero_point).clip(low, high), output.dtype)

        return convert


@attrs.frozen
class Operation:
    """One elementwise operation, and the types that it runs in.

    `plain` takes unquantized arrays. `quantized` makes the function of stored values; without it,
    `plain` takes those too. `fusible` ones take a fused activation. `check` makes the function
    that refuses a last operand outside the domain, if there is a need.
    """

    types: tuple[str, ...]
    plain: Function
    quantized: Callable[[Operands], Function] | None = None
    fusible: bool = False
    check: Callable[[Operands], Callable[[Array], None] | None] | None = None


def uses_scales(tensor: TensorInfo) -> bool:
    """TFLite's arithmetic ignores the scale of a 32-bit or 64-bit tensor."""
    return tensor.is_quantized and tensor.dtype.itemsize <= 2


def rescaler(ratio: float) -> Function:
    """Multiplies int32 values, held in int64, by `ratio` in TFLite's fixed point."""
    multiplier, exponent = quantize_multiplier(ratio)
    if exponent > 0:
        return lambda x: rescale(x, multiplier, exponent)
    bits = 31 - exponent
    halves = 2**30 + (exponent < 0) * (1 << (bits - 1))

    def scale_down(x: Array) -> Array:
        # `rescale` in half the passes: its two roundings are one shift, whose ties go by the sign.
        product: Array = x * multiplier
        if exponent:
            product += (product >> 63) << 31
        product += halves
        product >>= bits
        return product

    return scale_down


def refuse_where(outside: Function, message: str) -> Callable[[Array], None]:
    def check(x: Array) -> None:
        if outside(x).any():
            raise ValidationError(message)

    return check


def prepare(operation: Operation, operands: Operands) -> Function:
    """The kernel of an operation on one or two inputs."""
    if operands.quantized and operation.quantized:
        function = tabulated(operation.quantized(operands), operands)
    else:
        function = _clamp(operation.plain, operands) if operation.fusible else operation.plain
    if len(operands.inputs) > 1:
        function = broadcasting(function, operands)
    check = operation.check(operands) if operation.check else None
    if check is None:
        return function

    def checked(*arrays: Array) -> Array:
        check(arrays[-1])
        return function(*arrays)

    return checked


def tabulated(function: Function, operands: Operands) -> Function:
    """The quickest form of a function of one or two arrays of stored values."""
    scalars = [x.ravel() if x is not None and x.size == 1 else None for x in operands.constants]
    free = [index for index, scalar in enumerate(scalars) if scalar is None] or [0]
    dtype = operands.inputs[free[0]].dtype
    index_bytes = dtype.itemsize * len(free)
    if index_bytes > (2 if operands.output.nb_elements >= _WORTH_A_LARGE_TABLE else 1):
        return in_pieces(function)
    if len(free) == 2:
        return tabulate_pairs(function, dtype)
    (index,) = free
    look_up = tabulate(lambda x: function(*scalars[:index], x, *scalars[index + 1 :]), dtype)
    return lambda *arrays: look_up(arrays[index])


def _clamp(function: Function, operands: Operands) -> Function:
    """Apply the fused activation. Even with none, TFLite clamps infinities to the largest float."""
    dtype = operands.output.dtype
    if dtype.kind != "f" and operands.activation is None:
        return function
    bounds = activation_range(operands.activation, TensorInfo((), dtype))
    low, high = np.nan_to_num(np.array(bounds, dtype))

    def clamped(a: Array, b: Array) -> Array:
        result = function(a, b)
        return result.clip(low, high, out=result)

    return clamped


def broadcasting(function: Function, operands: Operands) -> Function:
    """Give every input the output's rank, so that the leading axes of samples line up."""
    shape = operands.output.shape
    if all(tensor.shape == shape for tensor in operands.inputs):
        return function
    new_axes = [(slice(None), *[np.newaxis] * (len(shape) - x.rank)) for x in operands.inputs]
    repeats = [None if x is None else _repeat_for_long_loops(x, shape) for x in operands.constants]
    data = next((index for index, repeat in enumerate(repeats) if repeat is None), 0)

    def run(*arrays: Array) -> Array:
        # In a channels-first order, a constant for each channel has long loops as it is.
        in_order = arrays[data].flags.c_contiguous
        return function(
            *[
                repeat if in_order and repeat is not None else x[index]
                for x, index, repeat in zip(arrays, new_axes, repeats, strict=True)
            ]
        )

    return run


def _repeat_for_long_loops(constant: Array, shape: Sequence[int]) -> Array:
    """`constant` with the leading axis of samples, and repeated over the last axes of `shape`."""
    aligned = constant.reshape((1,) * (len(shape) + 1 - constant.ndim) + constant.shape)
    sizes = list(aligned.shape)
    for axis in range(len(shape), 0, -1):
        wider = [*sizes[:axis], *shape[axis - 1 :]]
        long_enough = math.prod(shape[axis:]) >= _LONG_LOOP
        if constant.size == 1 or long_enough or math.prod(wider) > _LARGEST_REPEAT:
            break
        sizes = wider
    return np.ascontiguousarray(np.broadcast_to(aligned, sizes))
