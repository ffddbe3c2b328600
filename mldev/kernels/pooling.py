"""Max and average pooling. Padding takes no part, and quantized codes are not rescaled."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mldev.kernels.fixed_point import activation_range
from mldev.kernels.weighted import Layer, exact_float_type
from mldev.kernels.window import Slide
from mldev.tensor import Array, TensorInfo

_DOWN, _ACROSS = 2, 3


def max_pool(output: TensorInfo, activation: str | None, down: Slide, across: Slide) -> Layer:
    dtype = output.dtype
    lowest = np.finfo(dtype).min if dtype.kind == "f" else np.iinfo(dtype).min
    # The reference starts from the lowest finite value, and passes over NaN.
    maximum = np.fmax if dtype.kind == "f" else np.maximum
    rows = _reducer(maximum, lowest, dtype, down, _DOWN)
    columns = _reducer(maximum, lowest, dtype, across, _ACROSS)
    return lambda x: _clamp(columns(rows(x)), activation, output)


def average_pool(output: TensorInfo, activation: str | None, down: Slide, across: Slide) -> Layer:
    is_integer = output.dtype.kind != "f"
    # Spare bits keep a quotient's rounding error below its distance from any tie but its own.
    bound = (
        8 * min(down.taps, down.size) * min(across.taps, across.size) << 8 * output.dtype.itemsize
    )
    dtype = exact_float_type(bound) if is_integer else output.dtype
    rows, columns = (
        _reducer(np.add, 0, dtype, down, _DOWN),
        _reducer(np.add, 0, dtype, across, _ACROSS),
    )

    @cache  # It is as large as the output, so loading does not make it.
    def divisors() -> Array:
        counts = np.outer(*(np.ptp(_windows(slide), axis=1) for slide in (down, across)))
        return np.array(counts[..., np.newaxis] if np.ptp(counts) else counts[0, 0], dtype)

    def run(x: Array) -> Array:
        means = columns(rows(x.astype(dtype, copy=False)))
        means /= divisors()
        if is_integer:
            # The stretch takes ties away from zero, where rint would take them to even.
            means *= 1 + np.finfo(dtype).eps
            means = np.rint(means, means).astype(output.dtype)
        return _clamp(means, activation, output)

    return run


def _clamp(x: Array, activation: str | None, output: TensorInfo) -> Array:
    return x if activation is None else x.clip(*activation_range(activation, output), x)


def _windows(slide: Slide) -> Array:
    """The start and the stop of each window's cells inside the input."""
    starts = np.arange(slide.windows) * slide.stride - slide.before
    return np.column_stack([starts, starts + slide.taps]).clip(0, slide.size)


def _reducer(
    ufunc: np.ufunc, initial: Any, dtype: np.dtype[Any], slide: Slide, axis: int
) -> Callable[[Array], Array]:
    """Reduce the windows along one axis, with a call per window or per tap, whichever is fewer."""
    lead: tuple[Any, ...] = (slice(None),) * axis

    def allocate(x: Array) -> Array:
        return np.empty_like(x, shape=(*x.shape[:axis], slide.windows, *x.shape[axis + 1 :]))

    if slide.windows < slide.taps:
        windows = [slice(*ends) for ends in _windows(slide).tolist()]

        def by_window(x: Array) -> Array:
            result = allocate(x)
            for index, window in enumerate(windows):
                ufunc.reduce(x[*lead, window], axis, dtype, result[*lead, index], initial=initial)
            return result

        return by_window

    taps = []
    for start in range(-slide.before, slide.taps - slide.before):
        first = max(0, -(start // slide.stride))
        stop = min(slide.windows, (slide.size - 1 - start) // slide.stride + 1)
        if first < stop:
            cells = slice(start + first * slide.stride, start + stop * slide.stride, slide.stride)
            taps.append(((*lead, slice(first, stop)), (*lead, cells)))

    def by_tap(x: Array) -> Array:
        result = allocate(x)
        result.fill(initial)
        for outputs, cells in taps:
            part = result[outputs]
            ufunc(part, x[cells], out=part)
        return result

    return by_tap
