"""Arithmetic on one tensor."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mldev.kernels.elementwise import (
    FLOAT,
    INDEX,
    Operands,
    Operation,
    refuse_where,
)
from mldev.kernels.fixed_point import quantize_multiplier, rescale
from mldev.kernels.layout import Function
from mldev.kernels.tables import sample_8_bit, sample_16_bit
from mldev.kernels.transcendental import inverse_sqrt
from mldev.tensor import Array


def precisely(function: Function) -> Function:
    """`function` rounded correctly to float32, as C's is and NumPy's quick float32 loop is not."""
    return lambda x: function(x.astype(np.float64)).astype(np.float32)


def sampled(transform: Function, operands: Operands) -> Function:
    """The table that TFLite makes of a float32 function."""
    source, target = operands.inputs[0], operands.output
    if source.dtype.itemsize == 1:
        return sample_8_bit(transform, source, target)
    return sample_16_bit(
        transform, np.float32(source.scale), source.zero_point, np.float32(target.scale)
    )


def _abs(operands: Operands) -> Function:
    finish = operands.to_output(operands.inputs[0].scale)
    return operands.on_steps(lambda x: finish(np.abs(x)))


def _log(operands: Operands) -> Function:
    output = operands.output
    lowest = np.float32(output.scale) * (np.iinfo(output.dtype).min - output.zero_point)
    return sampled(lambda x: np.where(x > 0, precisely(np.log)(x), lowest), operands)


def _sqrt(operands: Operands) -> Function:
    scale, output_scale = np.float32(operands.inputs[0].scale), np.float32(operands.output.scale)
    # TFLite truncates here.
    return operands.on_steps(
        lambda x: (np.sqrt(x.astype(np.float32) * scale) / output_scale).astype(np.int32)
    )


def _rsqrt(operands: Operands) -> Function:
    source, output = operands.inputs[0], operands.output
    if source.dtype == np.int16 and operands.rounding == "litert":
        highest = np.iinfo(np.int16).max * np.float32(output.scale)
        return sampled(lambda x: np.where(x > 0, 1 / np.sqrt(x), highest), operands)
    multiplier, exponent = quantize_multiplier(1 / (math.sqrt(source.scale) * output.scale))

    def formula(x: Array) -> Array:
        root, root_exponent = inverse_sqrt(np.maximum(x, 1))
        inverse = rescale(rescale(1, root, root_exponent + 20), multiplier, exponent - 20)
        return np.where(x > 0, inverse, 2**16)

    return operands.on_steps(formula)


def _not_negative(operands: Operands) -> Callable[[Array], None] | None:
    zero = operands.inputs[0].zero_point
    if not operands.quantized or zero == np.iinfo(operands.output.dtype).min:
        return None
    return refuse_where(lambda x: x < zero, "a quantized square root needs values of 0 or more")


_REAL = (*FLOAT, "int8", "int16")

UNARY = {
    "abs": Operation((*_REAL, "int32"), np.abs, _abs, generated=FLOAT),
    "neg": Operation((*_REAL, *INDEX), np.negative, generated=FLOAT),
    "sign": Operation((*FLOAT, "int32"), np.sign),
    "square": Operation(FLOAT, np.square, generated=FLOAT),
    "sqrt": Operation(_REAL, np.sqrt, _sqrt, check=_not_negative, generated=FLOAT),
    "rsqrt": Operation(
        _REAL, lambda x: 1 / np.sqrt(x), _rsqrt, check=_not_negative, generated=FLOAT
    ),
    "exp": Operation(_REAL, np.exp, partial(sampled, precisely(np.exp)), generated=FLOAT),
    "log": Operation(_REAL, np.log, _log),
    "sin": Operation(FLOAT, np.sin),
    "cos": Operation(FLOAT, np.cos),
    "floor": Operation(FLOAT, np.floor),
    "ceil": Operation(FLOAT, np.ceil),
    "round": Operation(FLOAT, np.rint),
    "logical_not": Operation(("bool",), np.logical_not),
}
