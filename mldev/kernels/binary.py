"""Arithmetic, comparison and logic on two tensors."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mldev.kernels.elementwise import (
    FLOAT,
    INDEX,
    NUMERIC,
    QUANTIZED,
    Operands,
    Operation,
    refuse_where,
    rescaler,
)
from mldev.kernels.fixed_point import high_multiply, quantize_multiplier, rounding_shift
from mldev.kernels.layout import Function
from mldev.kernels.tables import saturate
from mldev.kernels.transcendental import bit_length, reciprocal
from mldev.tensor import Array


def _on_common_scale(operands: Operands, headroom: int) -> tuple[Function, Function, float]:
    """Functions that bring each input to one finer scale, and that scale."""
    twice_largest = 2 * max(tensor.scale for tensor in operands.inputs)

    def converter(ratio: float) -> Function:
        if ratio == 0.5:  # The coarser input's, for which nothing rounds.
            return lambda x: x << (headroom - 1)
        rescale = rescaler(ratio)
        return lambda x: rescale(x << headroom)

    left, right = (converter(tensor.scale / twice_largest) for tensor in operands.inputs)
    return left, right, twice_largest / 2**headroom


def _sum(combine: Function, operands: Operands) -> Function:
    headroom = 20 if operands.output.dtype.itemsize == 1 else 15
    left, right, scale = _on_common_scale(operands, headroom)
    finish = operands.to_output(scale)
    return operands.on_steps(lambda a, b: finish(combine(left(a), right(b))), np.int32)


def power_of_two(scale: float) -> int | None:
    """The exponent, if TFLite takes the scale for a power of two."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def _shifted_sum(combine: Function, operands: Operands) -> Function:
    """The int16 sum of early converters, which shifts each input to the output's scale."""
    target = round(math.log2(operands.output.scale))
    left, right = (target - round(math.log2(tensor.scale)) for tensor in operands.inputs)
    return operands.on_steps(
        lambda a, b: combine(rounding_shift(a, left), rounding_shift(b, right))
    )


def _squared_difference(operands: Operands) -> Function:
    left, right, scale = _on_common_scale(operands, 7)
    finish = operands.to_output(scale * scale)
    return operands.on_steps(lambda a, b: finish(np.square(left(a) - right(b))), np.int32)


def _product(operands: Operands) -> Function:
    finish = operands.to_output(math.prod(tensor.scale for tensor in operands.inputs))
    return operands.on_steps(lambda a, b: finish(a * b), np.int32)


def _quotient(operands: Operands) -> Function:
    dividend, divisor = operands.inputs
    multiplier, exponent = quantize_multiplier(
        dividend.scale / (divisor.scale * operands.output.scale)
    )

    def divide(a: Array, b: Array) -> Array:
        a = np.where(b < 0, -a, a)
        inverse, length = reciprocal(np.maximum(np.abs(b), 1))
        headroom = 31 - bit_length(np.where(a < 0, ~a, a))
        unscaled = high_multiply(high_multiply(a << headroom, inverse), multiplier)
        # TFLite's shift count wraps outside 0 to 31. Here the result goes on to 0, or saturates.
        bits = (length - 1 + headroom - exponent).clip(-20, 40)
        return rounding_shift(unscaled << np.maximum(-bits, 0), np.maximum(bits, 0))

    return operands.on_steps(divide)


def _divide(a: Array, b: Array) -> Array:
    # C's integer division rounds toward zero.
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _floor_divide(a: Array, b: Array) -> Array:
    quotient = np.floor(np.divide(a, b, dtype=np.float64))
    return np.asarray(quotient, a.dtype) if a.dtype.kind == "f" else saturate(quotient, a.dtype)


def _power(a: Array, b: Array) -> Array:
    """For floats, `np.power` picks a method by its operands' strides, which depend on the run."""
    if a.dtype.kind != "f":
        return np.asarray(np.power(a, b))
    # A square is exact in float64, so the quick way gives the same bits.
    return np.asarray(a * a if b.size == 1 and b == 2 else np.float_power(a, b), a.dtype)


def _nonzero_divisor(operands: Operands, zero: int = 0) -> Callable[[Array], None]:
    return refuse_where(lambda b: b == zero, "division by zero")


def _nonzero_integer(operands: Operands) -> Callable[[Array], None] | None:
    return None if operands.output.dtype.kind == "f" else _nonzero_divisor(operands)


def _nonzero_real(operands: Operands) -> Callable[[Array], None] | None:
    if operands.quantized:
        return _nonzero_divisor(operands, operands.inputs[1].zero_point)
    return _nonzero_integer(operands)


def _whole_power(operands: Operands) -> Callable[[Array], None] | None:
    if operands.output.dtype.kind == "f":
        return None
    return refuse_where(lambda b: b < 0, "an integer power needs exponents of 0 or more")


def _comparison(compare: Function, operands: Operands) -> Function:
    scales, shift = [tensor.scale for tensor in operands.inputs], 8
    if operands.inputs[0].dtype == np.int16:
        scales, shift = [scale / (2 * max(scales)) for scale in scales], 14
    # TFLite's fixed point holds only scales under 1. In float64 the real values are exact.
    left, right = (
        rescaler(one) if max(scales) < 1 else partial(np.multiply, one) for one in scales
    )
    left_zero, right_zero = (tensor.zero_point for tensor in operands.inputs)
    return lambda a, b: compare(
        left(np.subtract(a, left_zero, dtype=np.int64) << shift),
        right(np.subtract(b, right_zero, dtype=np.int64) << shift),
    )


_SIGNED = ("int8", "int16", "int32")

ARITHMETIC = {
    "add": Operation(
        NUMERIC, np.add, partial(_sum, np.add), fusible=True, generated=NUMERIC, commutes=True
    ),
    "sub": Operation(
        NUMERIC, np.subtract, partial(_sum, np.subtract), fusible=True, generated=NUMERIC
    ),
    "mul": Operation(NUMERIC, np.multiply, _product, fusible=True, generated=NUMERIC),
    "div": Operation(
        (*FLOAT, *QUANTIZED, "int32"),
        _divide,
        _quotient,
        fusible=True,
        check=_nonzero_real,
        generated=FLOAT,
    ),
    # In TFLite only a NaN on the right comes through.
    "maximum": Operation(NUMERIC, lambda a, b: np.maximum(np.fmax(a, b), b), generated=NUMERIC),
    "minimum": Operation(NUMERIC, lambda a, b: np.minimum(np.fmin(a, b), b), generated=NUMERIC),
    "squared_difference": Operation(
        (*FLOAT, "int8", "int32"),
        lambda a, b: np.square(a - b),
        _squared_difference,
        generated=NUMERIC,
    ),
    "floor_div": Operation((*FLOAT, *_SIGNED), _floor_divide, check=_nonzero_divisor),
    "floor_mod": Operation((*FLOAT, "int8", "int16", *INDEX), np.mod, check=_nonzero_integer),
    "pow": Operation((*FLOAT, "int32"), _power, check=_whole_power),
    "atan2": Operation(FLOAT, np.arctan2),
}

SHIFTED_SUMS = {
    name: Operation(("int16",), combine, partial(_shifted_sum, combine), fusible=True)
    for name, combine in (("add", np.add), ("sub", np.subtract))
}

COMPARISONS: dict[str, Operation] = {
    compare.__name__: Operation(
        types, compare, partial(_comparison, compare), generated=(*FLOAT, *INDEX)
    )
    for types, functions in (
        ((*NUMERIC, "bool"), (np.equal, np.not_equal)),
        (NUMERIC, (np.less, np.less_equal, np.greater, np.greater_equal)),
    )
    for compare in functions
}

LOGICAL = {
    "logical_and": Operation(("bool",), np.logical_and),
    "logical_or": Operation(("bool",), np.logical_or),
}
