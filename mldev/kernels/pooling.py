"""Max and average pooling. Padding takes no part, and quantized codes are not rescaled."""

from typing import Any

import numpy as np

from mldev.kernels import blocks
from mldev.kernels.fixed_point import activation_range, round_away
from mldev.kernels.jit.view import View, fold
from mldev.kernels.reductions import lowest, sum_type
from mldev.kernels.window import Slide, windows
from mldev.tensor import Array, TensorInfo

_TAPS = (4, 5)


def max_pool(
    output: TensorInfo, activation: str | None, x: View, down: Slide, across: Slide
) -> View:
    # The reference starts from the lowest finite value, and passes over NaN.
    highest = _pool(np.fmax, lowest(x.dtype), x, down, across)
    if activation is None and x.dtype.kind != "f":
        return highest
    low, high = np.array(activation_range(activation, output), x.dtype)
    return x.stretch.map(lambda x: x.clip(low, high), [highest])


def average_pool(
    output: TensorInfo, activation: str | None, x: View, down: Slide, across: Slide
) -> View:
    zero = sum_type(x.dtype, min(down.taps, down.size) * min(across.taps, across.size)).type(0)
    counts: Any = np.array(down.taps * across.taps, np.float64)
    if any(down.margins + across.margins):
        ones = x.stretch.view(np.ones(1, np.int32)).broadcast_to((1, 1, down.size, across.size, 1))
        counts = _pool(np.add, np.int32(0), ones, down, across)
    # In float64, no quotient of integers is rounded onto a tie that it does not lie on.
    real = np.float32 if x.dtype.kind == "f" else np.float64
    low, high = np.array(activation_range(activation, output), real)

    def mean(total: Array, count: Array) -> Array:
        quotient: Array = total.astype(real) / count.astype(real)
        if output.dtype.kind == "f":
            return quotient.clip(low, high)
        return round_away(quotient).clip(low, high).astype(np.int32).astype(output.dtype)

    return x.stretch.map(mean, [_pool(np.add, zero, x, down, across), counts])


def _pool(ufunc: np.ufunc, initial: Any, x: View, down: Slide, across: Slide) -> View:
    down, across = _trimmed(down), _trimmed(across)
    frame = blocks.framed(x, [(0, 0), down.margins, across.margins, (0, 0)], initial.item())
    result: View = fold(ufunc, initial, _TAPS, windows(frame, down, across))
    return result[..., 0, 0, :]


def _trimmed(slide: Slide) -> Slide:
    """Without the taps that are padding in every window. A window may dwarf its image."""
    before = min(slide.before, (slide.windows - 1) * slide.stride)
    taps = min(slide.taps - (slide.before - before), before + slide.size)
    return slide._replace(before=before, taps=taps)
