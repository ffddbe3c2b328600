"""Activation functions."""

import math
from functools import partial

import attrs
import numpy as np

from mldev.kernels import transcendental
from mldev.kernels.binary import power_of_two
from mldev.kernels.elementwise import (
    EIGHT_BIT,
    FLOAT,
    QUANTIZED,
    Operands,
    Operation,
)
from mldev.kernels.fixed_point import (
    ACTIVATION_BOUNDS,
    INT32_MAX,
    activation_range,
    quantize_multiplier,
    rescale,
    rounding_shift,
)
from mldev.kernels.layout import Function
from mldev.kernels.tables import saturate
from mldev.kernels.unary import precisely, sampled
from mldev.tensor import Array

_ZERO, _THREE, _SIX, _INFINITY = np.array([0, 3, 6, np.inf], np.float32)
_INT16 = np.dtype(np.int16)
_ALL = (*FLOAT, *QUANTIZED)

# GELU is x * logistic(x * P(x * x)). NumPy has no erf, so the first P is a minimax fit, which gives
# the normal distribution to 3e-8, finer than float32. The second is the usual tanh form.
_GELU_EXACT = (
    *(3.51234251e-09, -2.64526713e-07, 7.92948923e-06, -1.10612389e-04),
    *(-6.51899468e-05, 7.26661691e-02, 1.59576988),
)
_GELU_CUBIC, _GELU_GAIN = 0.044715, math.sqrt(2 / math.pi)
_GELU_APPROXIMATE = (2 * _GELU_GAIN * _GELU_CUBIC, 2 * _GELU_GAIN)

# TFLite's int16 logistic and tanh interpolate in a table of 65536 * logistic(i / 24). Its entries
# were nudged to cut the error: these digits are their excess over the floor.
_SIGMOID_EXCESS = (
    "0110101011111111111111111111221112121111111211111111111111111111"
    "1011101011111111111110111100011001111101000110111011101100010011"
    "0101001100011010111110111100110010000001010001000110101001110000"
    "0111001101101010101001011011001100110001100001110000011111000001"
)


def _bounded(name: str) -> Operation:
    low, high = np.array(ACTIVATION_BOUNDS[name], np.float32)

    def quantized(operands: Operands) -> Function:
        source = operands.inputs[0]
        if name == "relu6" and operands.rounding == "tflm":
            return lambda x: x.clip(*activation_range(name, source))
        finish = operands.to_output(source.scale)
        return attrs.evolve(operands, activation=name).on_steps(finish, np.int32)

    types = QUANTIZED if name in ("relu", "relu6") else EIGHT_BIT
    return Operation(
        (*FLOAT, *types), lambda x: x.clip(low, high), quantized, generated=(*FLOAT, *types)
    )


def _leak(x: Array, alpha: Array) -> Array:
    return np.where(x >= 0, x, x * alpha)


def leaky_relu(alpha: float) -> Operation:
    slope = np.array(alpha, np.float32)

    def quantized(operands: Operands) -> Function:
        scale = operands.inputs[0].scale
        above = operands.to_output(scale)
        below = operands.to_output(scale * float(slope))
        return operands.on_steps(lambda x: np.where(x >= 0, above(x), below(x)), np.int32)

    return Operation(_ALL, partial(_leak, alpha=slope), quantized, generated=_ALL)


def _quantized_prelu(operands: Operands) -> Function:
    scale, alpha_scale = (tensor.scale for tensor in operands.inputs)
    above, below = operands.to_output(scale), operands.to_output(scale * alpha_scale)
    return operands.on_steps(
        lambda x, slope: np.where(x >= 0, above(x), below(x * slope)), np.int32
    )


PRELU = Operation(_ALL, _leak, _quantized_prelu, generated=_ALL)


def _hard_swish(x: Array) -> Array:
    result: Array = x + _THREE
    result.clip(_ZERO, _SIX, out=result)
    result *= x
    result /= _SIX
    return result


def _int16_multiplier(ratio: float) -> tuple[int, int]:
    multiplier, exponent = map(int, quantize_multiplier(np.float32(ratio)))
    return min((multiplier + 2**15) >> 16, 2**15 - 1), exponent


def _quantized_hard_swish(operands: Operands) -> Function:
    """TFLite computes it in 16-bit fixed point, from the input shifted up by 7 bits."""
    fine_scale = operands.inputs[0].scale / 128
    multiplier, exponent = _int16_multiplier(fine_scale / operands.output.scale)
    gate_multiplier, gate_exponent = _int16_multiplier(fine_scale / (3 / 32768))

    def formula(x: Array) -> Array:
        fine = x << 7
        gate = saturate(fine << min(max(gate_exponent - 1, 0), 16), _INT16).astype(np.int64)
        gate = ((gate * gate_multiplier + 2**14) >> 15) << (gate_exponent > 0)
        gate = (rounding_shift(saturate(gate, _INT16), max(-gate_exponent, 0)) + 2**15) >> 1
        product = gate * ((fine * multiplier + 2**14) >> 15)
        truncated = np.sign(product) * (np.abs(product) >> 15)
        return rounding_shift(truncated << min(max(exponent, 0), 16), max(-exponent, 0))

    return operands.on_steps(formula)


def _gelu(coefficients: tuple[float, ...], x: Array) -> Array:
    square = x * x
    result: Array = square * -coefficients[0]
    for coefficient in coefficients[1:-1]:
        result -= coefficient
        result *= square
    result -= coefficients[-1]
    result *= x
    np.exp(result, out=result)
    result += 1
    np.divide(x, result, out=result)
    return result


def _gelu_by_erfc(x: Array) -> Array:
    result: Array = 0.5 * x * precisely(np.vectorize(math.erfc))(x * -math.sqrt(0.5))
    return result


def _gelu_by_tanh(x: Array) -> Array:
    result: Array = 0.5 * x * (1 + precisely(np.tanh)(_GELU_GAIN * (x + _GELU_CUBIC * x * x * x)))
    return result


def _elu(x: Array, expm1: Function = np.expm1) -> Array:
    result = expm1(x.clip(-_INFINITY, _ZERO))
    result += x.clip(_ZERO, _INFINITY)
    return result


def _logistic(x: Array, exp: Function = np.exp) -> Array:
    result = exp(-x)
    result += 1
    return np.reciprocal(result, out=result)


def _interpolated_sigmoid(x: Array, scale: float, bits: int) -> tuple[Array, Array]:
    """The inputs on the table's scale, and the table at their magnitudes with `bits` more bits."""
    exact = power_of_two(scale)
    if exact is not None and -12 <= exact <= -3 - bits:
        position = x * (3 << (exact + 12))
    else:
        multiplier, shift = scale * 4096 * 3, 0
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = multiplier * 2, shift + 1
        position = (x * min(int(multiplier), INT32_MAX) + ((1 << shift) >> 1)) >> shift
    table = (65536 * _logistic(np.arange(256) / 24)).astype(np.int64)
    table += np.array(list(_SIGMOID_EXCESS), np.int64)
    index, fraction = np.divmod(np.abs(position), 1 << bits)
    within = np.minimum(index, 254)
    value = (table[within] << bits) + fraction * np.diff(table)[within]
    return position, np.where(index < 255, value, (0xFFFF if bits == 8 else 0xFFFE) << bits)


def _in_q4(function: Function, scale: float, x: Array) -> Array:
    """TFLite Micro's int8 route: Q4 in and Q0 out, saturating where Q4 ends."""
    multiplier, exponent = quantize_multiplier(scale * 2**27)
    radius = math.floor(15 * 2.0 ** (27 - int(exponent)))
    inside = np.abs(x) < radius
    limit = np.where(x > -radius, 2**31, -(2**31))
    return np.where(inside, function(rescale(x * inside, multiplier, exponent)), limit)


def _quantized_logistic(operands: Operands) -> Function:
    source = operands.inputs[0]

    def wide(x: Array) -> Array:
        position, value = _interpolated_sigmoid(x, source.scale, 9)
        rounded: Array = np.where(position >= 0, value, 2**25 - value - 1) + 2**9
        return rounded >> 10

    if source.dtype == np.int16:
        return operands.on_steps(wide)
    if source.dtype == np.int8 and operands.rounding == "tflm":
        in_q0 = partial(_in_q4, transcendental.logistic, source.scale)
        return operands.on_steps(lambda x: rounding_shift(in_q0(x), 23))
    return sampled(partial(_logistic, exp=precisely(np.exp)), operands)


def _quantized_tanh(operands: Operands) -> Function:
    source = operands.inputs[0]

    def wide(x: Array) -> Array:
        position, value = _interpolated_sigmoid(x, source.scale, 8)
        rounded: Array = np.where(position >= 0, value - 2**23, 2**23 - value - 1) + 2**7
        return rounded >> 8

    if source.dtype == np.int16:
        return operands.on_steps(wide)
    if source.dtype == np.int8 and operands.rounding == "tflm":
        in_q0 = partial(_in_q4, transcendental.tanh, source.scale)
        return operands.on_steps(lambda x: rounding_shift(in_q0(x), 24))
    return sampled(precisely(np.tanh), operands)


_REAL = (*FLOAT, *EIGHT_BIT)

ACTIVATIONS = {
    **{name: _bounded(name) for name in ACTIVATION_BOUNDS if name},
    "elu": Operation(
        (*FLOAT, "int8"), _elu, partial(sampled, partial(_elu, expm1=precisely(np.expm1)))
    ),
    # There is no int16 GELU: TFLite's table depends on the last bit of the C library's erfc.
    "gelu": Operation(
        _REAL, partial(_gelu, _GELU_EXACT), partial(sampled, _gelu_by_erfc), generated=FLOAT
    ),
    "gelu_tanh": Operation(
        _REAL, partial(_gelu, _GELU_APPROXIMATE), partial(sampled, _gelu_by_tanh), generated=FLOAT
    ),
    "hard_swish": Operation(_REAL, _hard_swish, _quantized_hard_swish, generated=FLOAT),
    "logistic": Operation((*_REAL, "int16"), _logistic, _quantized_logistic, generated=FLOAT),
    "tanh": Operation((*_REAL, "int16"), np.tanh, _quantized_tanh),
}
