"""Bilinear and nearest-neighbour resizing of NHWC images."""

from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np

from mldev.kernels.fixed_point import round_away
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo

_ROWS, _COLUMNS = 2, 3
# Bands of output rows with about this many elements stay in the cache between passes.
_BAND_ELEMENTS = 1 << 16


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
    return lambda x: x.take(columns, _COLUMNS).take(rows, _ROWS)


def bilinear(source: TensorInfo, size: tuple[int, ...], sampling: Sampling) -> Function:
    """TFLite works in integers for int8 and int16, and in float32 for float32 and uint8."""
    _, height, width, depth = source.shape
    in_integers = source.dtype.kind == "i"
    taps = sampling.integer_taps if in_integers else sampling.float_taps
    working = np.dtype(f"i{4 * source.dtype.itemsize}" if in_integers else "f4")
    rows = [_Tap(at, weights[:, None].astype(working)) for at, weights in taps(height, size[0])]
    columns = [_Tap(at, weights.astype(working)) for at, weights in taps(width, size[1])]
    blender = _corner_blender if source.dtype == np.uint8 else _separable_blender
    row_size = size[1] * depth

    def resize(x: Array) -> Array:
        images = x.shape[0] * x.shape[1]
        sides = [x.take(tap.positions, _COLUMNS).astype(working, copy=False) for tap in columns]
        weights = [tap.weights.repeat(depth) for tap in columns]
        blend = blender([side.reshape(images, height, row_size) for side in sides], rows, weights)
        result = np.empty((images, size[0], row_size), x.dtype)
        band = max(1, _BAND_ELEMENTS // max(1, images * row_size))
        for start in range(0, size[0], band):
            result[:, start : start + band] = blend(slice(start, start + band))
        return result.reshape(*x.shape[:2], *size, depth)

    return resize


def _weighted_rows(image: Array, tap: _Tap, band: slice) -> Array:
    rows = image.take(tap.positions[band], 1)
    rows *= tap.weights[band]
    return rows


def _corner_blender(
    sides: list[Array], rows: list[_Tap], column_weights: list[Array]
) -> Callable[[slice], Array]:
    """For uint8, whose rounding depends on the order of TFLite's float32 steps."""

    def blend(band: slice) -> Array:
        corners = []
        for side, weights in zip(sides, column_weights, strict=True):
            for row in rows:
                corners.append(_weighted_rows(side, row, band))
                corners[-1] *= weights
        total = corners[0]
        for corner in corners[1:]:
            total += corner
        total += 0.5
        return total

    return blend


def _separable_blender(
    sides: list[Array], rows: list[_Tap], column_weights: list[Array]
) -> Callable[[slice], Array]:
    across = sides[0] * column_weights[0] + sides[1] * column_weights[1]

    def blend(band: slice) -> Array:
        total = _weighted_rows(across, rows[0], band)
        total += _weighted_rows(across, rows[1], band)
        if total.dtype.kind == "i":
            # Ties round away from zero: the shift gives -1 for a negative total.
            total += total >> (8 * total.itemsize - 1)
            total += 2**19
            total >>= 20
        return total

    return blend
