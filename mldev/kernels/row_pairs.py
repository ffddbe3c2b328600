"""Convolves two rows of output at once, with four products in place of six: Winograd's F(2, 3).

For input rows `a, b, c, d` and rows of weights `u, v, w`, let

    p = (a - c) * 2u    q = (b + c) * (u + v + w)    r = (c - b) * (u - v + w)    s = (b - d) * 2w

Then `au + bv + cw = (p + q + r) / 2`, and `bu + cv + dw = (q - r - s) / 2`. In integers with room
to spare, that is exact.
"""

from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from mldev.kernels.jit.multipliers import Sums
from mldev.kernels.jit.view import View, apply
from mldev.kernels.window import Slide, windows
from mldev.tensor import Array

_MOST_TERMS = 2**14  # Twice the sum of so many products of 9-bit numbers fits int32.


def suits(sums: Sums, weights: Array, down: Slide, across: Slide) -> bool:
    """Whether it is exact for a layer, and saves more than its passes over memory cost."""
    if not sums.has_headroom or (down.taps, down.stride, down.dilation) != (3, 1, 1):
        return False
    outputs, pixels, terms = weights.shape[1], down.windows * across.windows, weights[0, 0].size
    is_large = outputs >= 16 and pixels >= 48 and terms >= 144
    return is_large and down.windows % 2 == 0 and terms <= _MOST_TERMS


def convolve(
    sums: Sums, frame: View, weights: Array, down: Slide, across: Slide, dtype: DTypeLike
) -> View:
    """The finished sums, of that type, for images with their padding."""
    stretch, pairs = frame.stretch, down.windows // 2
    plain = sums._replace(initial=np.zeros(sums.initial.shape, np.int32), finish=lambda x: x)

    def product(rows: View, row_weights: Array) -> View:
        patches = windows(rows, down._replace(taps=1, windows=pairs), across)
        return stretch.sum_products(plain, patches, row_weights, 0)

    def finish(combine: np.ufunc, x: Array, y: Array, z: Array, initial: Array) -> Array:
        finished: Array = sums.finish((combine(x, y + z) >> 1) + initial)
        return finished

    a, b, c, d = (frame[:, :, first : first + down.windows : 2] for first in range(4))
    u, v, w = np.split(weights, 3, axis=2)
    p = product(apply(np.subtract, a, c), 2 * u)
    q = product(apply(np.add, b, c), u + v + w)
    r = product(apply(np.subtract, c, b), u - v + w)
    s = product(apply(np.subtract, b, d), 2 * w)
    result = stretch.empty((*p.shape[:2], down.windows, *p.shape[3:]), dtype)
    stretch.map(partial(finish, np.add), [p, q, r, sums.initial], result[:, :, 0::2])
    stretch.map(partial(finish, np.subtract), [q, r, s, sums.initial], result[:, :, 1::2])
    return result
