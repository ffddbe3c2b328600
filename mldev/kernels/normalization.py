"""Softmax, log-softmax and L2 normalization, along one axis."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mldev.kernels.elementwise import rescaler
from mldev.kernels.fixed_point import (
    INT32_MAX,
    high_multiply,
    quantize_multiplier,
    rescale,
    rounding_shift,
)
from mldev.kernels.jit.view import apply, fold
from mldev.kernels.layout import Function
from mldev.kernels.reductions import lowest
from mldev.kernels.tables import sample_16_bit, saturate, table_of, tabulate
from mldev.kernels.transcendental import (
    bit_length,
    exp_of_negative,
    inverse_sqrt,
    log_of_sum,
    reciprocal,
)
from mldev.tensor import Array, TensorInfo

AlongAxis: TypeAlias = Callable[[Array, int], Array]

_INT16 = np.dtype(np.int16)


def _highest(x: Array, axis: int) -> Array:
    start = np.float32(-np.inf) if x.dtype.kind == "f" else lowest(x.dtype)
    highest: Array = fold(np.maximum, start, [axis], x)
    return highest


def _distances(x: Array, highest: Array) -> Array:
    """How far each integer is below its row's highest, which may need the sign's bit too."""
    distances: Array = highest - x
    return distances.view(f"u{x.dtype.itemsize}")


def float_softmax(beta: float) -> AlongAxis:
    def softmax(x: Array, axis: int) -> Array:
        gain = np.float32(beta)
        powers = apply(lambda x, highest: np.exp((x - highest) * gain), x, _highest(x, axis))
        result: Array = apply(np.divide, powers, fold(np.add, np.float32(0), [axis], powers))
        return result

    return softmax


def float_log_softmax(x: Array, axis: int) -> Array:
    shifted = apply(np.subtract, x, _highest(x, axis))
    total = fold(np.add, np.float32(0), [axis], shifted, terms=np.exp)
    result: Array = apply(np.subtract, shifted, apply(np.log, total))
    return result


def _row_totals(table: Function, x: Array, highest: Array, axis: int) -> Array:
    """Each row's sum of the table's entries at its distances."""
    totals: Array = fold(
        np.add, np.int64(0), [axis], x, highest, terms=lambda *pair: table(_distances(*pair))
    )
    return totals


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
    exponential, addend = table_of(exponentials), table_of(rounding_shift(exponentials, 12))
    limits = np.iinfo(target.dtype)

    def share(x: Array, highest: Array, inverse: Array, total: Array) -> Array:
        bits = np.minimum(bit_length(total) + (11 - limits.bits), 32)
        steps = rounding_shift(high_multiply(exponential(_distances(x, highest)), inverse), bits)
        return saturate(steps + limits.min, target.dtype)

    def softmax(x: Array, axis: int) -> Array:
        highest = _highest(x, axis)
        total = _row_totals(addend, x, highest, axis)
        result: Array = apply(share, x, highest, apply(lambda t: reciprocal(t)[0], total), total)
        return result

    return softmax


def softmax_16_bit(source: TensorInfo, beta: float) -> AlongAxis:
    unit = np.float64(1 / 65535)
    exp = sample_16_bit(np.exp, 10 * unit, 32767, 2 * unit)
    inverse_of = tabulate(sample_16_bit(lambda x: 1 / (1 + x), unit, -32768, 2 * unit), _INT16)
    to_table = rescaler(source.scale * beta / (10 / 65535))
    exponential = table_of(exp(saturate(to_table(-np.arange(65536)) + 32767, _INT16)))

    def share(x: Array, highest: Array, total: Array) -> Array:
        length = bit_length(total)
        normal = ((total << 17 >> (length - 14)) + 2**13) >> 14
        inverse = inverse_of(saturate(normal - 3 * 2**15, _INT16))
        product = exponential(_distances(x, highest)).astype(np.int64) * inverse
        return saturate(rounding_shift(product, length - 1), _INT16)

    def softmax(x: Array, axis: int) -> Array:
        highest = _highest(x, axis)
        result: Array = apply(share, x, highest, _row_totals(exponential, x, highest, axis))
        return result

    return softmax


def log_softmax_8_bit(source: TensorInfo) -> AlongAxis:
    values, exponentials, radius = _exponentials(source.scale)
    addend = table_of(rounding_shift(exponentials, 12))
    multiplier, exponent = quantize_multiplier(min(source.scale * 2**26, INT32_MAX))
    to_steps = rescaler(2.0 ** (31 - int(exponent)) / max(int(multiplier), 1))
    limits = np.iinfo(source.dtype)

    def log_softmax(x: Array, axis: int) -> Array:
        highest = _highest(x, axis)
        distances, log = _distances(x, highest), log_of_sum(_row_totals(addend, x, highest, axis))
        within = distances < np.minimum(radius + 1, -to_steps(log - 2**31))
        steps = rounding_shift(values.take(distances) - log, 22) + limits.max
        return saturate(np.where(within, steps, limits.min), source.dtype)

    return log_softmax


def float_l2_normalization(epsilon: float) -> AlongAxis:
    def normalize(x: Array, axis: int) -> Array:
        total, least = fold(np.add, np.float32(0), [axis], x, terms=np.square), np.float32(epsilon)
        result: Array = apply(lambda x, total: x / np.maximum(np.sqrt(total), least), x, total)
        return result

    return normalize


def l2_normalization_8_bit(source: TensorInfo, target: TensorInfo) -> AlongAxis:
    def normalize(x: Array, axis: int) -> Array:
        steps = np.subtract(x, source.zero_point, dtype=np.int64)
        multiplier, exponent = inverse_sqrt(
            np.maximum(np.square(steps).sum(axis, keepdims=True), 1)
        )
        # TFLite gains the factor of 128 before the product for uint8, and after it for int8.
        early = 7 if target.dtype == np.uint8 else 0
        steps = rescale(steps << early, multiplier, exponent + 7 - early)
        return saturate(steps + target.zero_point, target.dtype)

    return normalize
