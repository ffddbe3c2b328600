"""Bilinear and nearest-neighbour resizing of NHWC images."""

from typing import NamedTuple

import attrs
import numpy as np

from mldev.kernels.fixed_point import round_away
from mldev.kernels.jit.view import apply
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo

_ROWS, _COLUMNS = 2, 3
_LONGEST_RUN = 1 << 15  # The weights of a longer one would fall out of the cache.


class _Tap(NamedTuple):
    """For each output position along an axis, one input position and its weight."""

    positions: Array
    weights: Array


@attrs.frozen
class Sampling:
    """Where output pixels fall on the input, along either axis."""

    align_corners: bool
    half_pixel_centers: bool

    def _spans(self, size: int, new_size: int) -> tuple[int, int]:
        return (size - 1, new_size - 1) if self.align_corners and new_size > 1 else (size, new_size)

    def _centres(self, size: int, new_size: int) -> Array:
        span, new_span = map(np.float32, self._spans(size, new_size))
        offset = np.float32(self.half_pixel_centers / 2)
        return (np.arange(new_size, dtype=np.float32) + offset) * (span / new_span)

    def nearest(self, size: int, new_size: int) -> Array:
        rounding = round_away if self.align_corners else np.floor
        return np.minimum(rounding(self._centres(size, new_size)).astype(np.intp), size - 1)

    def float_taps(self, size: int, new_size: int) -> tuple[_Tap, _Tap]:
        centres = self._centres(size, new_size) - np.float32(self.half_pixel_centers / 2)
        lower, upper = np.floor(centres).clip(0, size - 1), np.ceil(centres).clip(0, size - 1)
        weights = centres - lower
        return _Tap(lower.astype(np.intp), 1 - weights), _Tap(upper.astype(np.intp), weights)

    def integer_taps(self, size: int, new_size: int) -> tuple[_Tap, _Tap]:
        """The weights have 10 fractional bits."""
        span, new_span = self._spans(size, new_size)
        step = (1024 * span + new_span // 2) // new_span
        centres = np.arange(new_size) * step + self.half_pixel_centers * (step // 2 - 512)
        centres = centres.clip(0, (size - 1) << 10)
        weights = centres & 1023
        return _Tap(centres >> 10, 1024 - weights), _Tap((centres + 1023) >> 10, weights)


def nearest_neighbor(source: TensorInfo, size: tuple[int, ...], sampling: Sampling) -> Function:
    rows, columns = map(sampling.nearest, source.shape[1:3], size)
    return lambda x: x.take(columns, _COLUMNS).take(rows, _ROWS).copy()


def bilinear(source: TensorInfo, size: tuple[int, ...], sampling: Sampling) -> Function:
    """TFLite works in integers for int8 and int16, and in float32 for float32 and uint8."""
    _, height, width, channels = source.shape
    in_integers = source.dtype.kind == "i"
    taps = sampling.integer_taps if in_integers else sampling.float_taps
    working = np.dtype(f"i{4 * source.dtype.itemsize}" if in_integers else "f4")
    rows, columns = taps(height, size[0]), taps(width, size[1])
    weights = [tap.weights.astype(working)[:, np.newaxis, np.newaxis] for tap in rows]
    # Where several rows share their sides, it pays to lay those out: a row is then one long run.
    in_runs = size[0] >= 2 * height and size[1] * channels <= _LONGEST_RUN
    repeats = channels if in_runs else 1
    weights += [tap.weights.astype(working)[:, np.newaxis].repeat(repeats, 1) for tap in columns]

    def blend(*operands: Array) -> Array:
        *corners, top, bottom, left, right = (operand.astype(working) for operand in operands)
        # The rounding of uint8 depends on the order of these float32 steps.
        total = corners[0] * top * left + corners[1] * bottom * left
        total = total + corners[2] * top * right + corners[3] * bottom * right
        if in_integers:  # Ties round away from zero.
            total = (total + 2**19 - (total < 0)) >> 20
        elif source.dtype == np.uint8:
            total = (total + 0.5).astype(np.int32)
        result: Array = total.astype(source.dtype)
        return result

    def resize(x: Array) -> Array:
        sides = [x.take(column.positions, _COLUMNS) for column in columns]
        if in_runs:
            sides = [apply(lambda x: x.astype(working), side) for side in sides]
        corners = [side.take(row.positions, _ROWS) for side in sides for row in rows]
        result: Array = apply(blend, *corners, *weights)
        return result

    return resize
