"""Softmax, log-softmax and L2 normalization, along one axis."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mldev.kernels.elementwise import rescaler
from mldev.kernels.fixed_point import INT32_MAX, quantize_multiplier, rescale, rounding_shift
from mldev.kernels.layout import Function
from mldev.kernels.tables import sample_16_bit, saturate
from mldev.kernels.transcendental import (
    bit_length,
    exp_of_negative,
    inverse_sqrt,
    log_of_sum,
    reciprocal,
)
from mldev.tensor import Array, TensorInfo

AlongAxis: TypeAlias = Callable[[Array, int], Array]

_SHORT_ROW = 48
_INT16 = np.dtype(np.int16)


def along(function: AlongAxis, shape: tuple[int, ...], axis: int) -> Function:
    """A kernel that applies `function` along an axis of the declared shape."""
    if shape[axis] > _SHORT_ROW:
        return lambda x: function(x, axis + 1)
    # NumPy is slow along short rows, so their axis becomes the outermost.
    order = (axis + 1, *(other for other in range(len(shape) + 1) if other != axis + 1))
    back = tuple(np.argsort(order).tolist())
    return lambda x: function(np.ascontiguousarray(x.transpose(order)), 0).transpose(back)


def _highest(x: Array, axis: int) -> Array:
    highest: Array = np.maximum.reduce(x, axis, keepdims=True)
    return highest


def _total(x: Array, axis: int) -> Array:
    total: Array = np.add.reduce(x, axis, keepdims=True)
    return total


def _below_highest(x: Array, axis: int) -> Array:
    """How far each integer is below its row's highest, as an index."""
    return (_highest(x, axis) - x).view(f"u{x.itemsize}").astype(np.intp)


def float_softmax(beta: float) -> AlongAxis:
    def softmax(x: Array, axis: int) -> Array:
        result: Array = x - _highest(x, axis)
        if beta != 1:
            result *= beta
        np.exp(result, out=result)
        result /= _total(result, axis)
        return result

    return softmax


def float_log_softmax(x: Array, axis: int) -> Array:
    result: Array = x - _highest(x, axis)
    result -= np.log(_total(np.exp(result), axis))
    return result


def _exponentials(gain: float) -> tuple[Array, Array, int]:
    """For each distance below the highest: its value in Q5, and the exponential in Q0.

    The third result is the largest distance that counts. Beyond it the exponential is 0.
    """
    multiplier, exponent = quantize_multiplier(min(gain * 2**26, INT32_MAX))
    radius = math.floor(31 * 2.0 ** (26 - int(exponent)))
    distances = np.arange(256)
    values = rescale(-np.minimum(distances, radius), multiplier, exponent)
    return values, exp_of_negative(values) * (distances <= radius), radius


def softmax_8_bit(source: TensorInfo, target: TensorInfo, beta: float) -> AlongAxis:
    """Where a row's exponentials sum to 512 or more, TFLite aborts. Here they round as usual."""
    _, exponentials, _ = _exponentials(beta * source.scale)
    addends = rounding_shift(exponentials, 12)
    limits = np.iinfo(target.dtype)

    def softmax(x: Array, axis: int) -> Array:
        distances = _below_highest(x, axis)
        total = _total(addends.take(distances), axis)
        # The reciprocal's thirty steps are ten times as quick on a scalar as on a small array.
        inverse, length = reciprocal(total.flat[0] if total.size == 1 else total)
        bits = np.minimum(length + (11 - limits.bits), 32)
        # No value is negative, so the two roundings merge into one shift.
        result = exponentials.take(distances)
        result *= inverse
        result += (2**30 << bits) + 2**30
        result >>= bits + 31
        result += limits.min
        return np.minimum(result, limits.max, out=result).astype(target.dtype)

    return softmax


def softmax_16_bit(source: TensorInfo, beta: float) -> AlongAxis:
    unit = np.float64(1 / 65535)
    exp = sample_16_bit(np.exp, 10 * unit, 32767, 2 * unit)
    inverse_of = sample_16_bit(lambda x: 1 / (1 + x), unit, -32768, 2 * unit)
    to_table = rescaler(source.scale * beta / (10 / 65535))
    exponentials = exp(saturate(to_table(-np.arange(65536)) + 32767, _INT16)).astype(np.int64)

    def softmax(x: Array, axis: int) -> Array:
        result = exponentials.take(_below_highest(x, axis))
        total = _total(result, axis)
        length = bit_length(total)
        normal = (np.ldexp(total, 31 - length).astype(np.int64) + 2**13) >> 14
        result *= inverse_of(np.minimum(normal - 3 * 2**15, 32767))
        result += 1 << (length - 2)
        result >>= length - 1
        return np.minimum(result, 32767, out=result).astype(np.int16)

    return softmax


def log_softmax_8_bit(source: TensorInfo) -> AlongAxis:
    values, exponentials, radius = _exponentials(source.scale)
    addends = rounding_shift(exponentials, 12)
    multiplier, exponent = quantize_multiplier(min(source.scale * 2**26, INT32_MAX))
    to_steps = rescaler(2.0 ** (31 - int(exponent)) / max(int(multiplier), 1))
    limits = np.iinfo(source.dtype)

    def log_softmax(x: Array, axis: int) -> Array:
        distances = _below_highest(x, axis)
        log = log_of_sum(_total(addends.take(distances), axis))
        within = distances < np.minimum(radius + 1, -to_steps(log - 2**31))
        steps = rounding_shift(values.take(distances) - log, 22) + limits.max
        return saturate(np.where(within, steps, limits.min), source.dtype)

    return log_softmax


def float_l2_normalization(epsilon: float) -> AlongAxis:
    return lambda x, axis: x / np.maximum(np.sqrt(_total(x * x, axis)), epsilon)


def l2_normalization_8_bit(source: TensorInfo, target: TensorInfo) -> AlongAxis:
    def normalize(x: Array, axis: int) -> Array:
        steps = np.subtract(x, source.zero_point, dtype=np.int64)
        multiplier, exponent = inverse_sqrt(np.maximum(_total(steps * steps, axis), 1))
        # TFLite gains the factor of 128 before the product for uint8, and after it for int8.
        early = 7 if target.dtype == np.uint8 else 0
        steps = rescale(steps << early, multiplier, exponent + 7 - early)
        return saturate(steps + target.zero_point, target.dtype)

    return normalize
