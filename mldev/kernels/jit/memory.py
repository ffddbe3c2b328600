"""Where a stretch's buffers lie."""

import bisect
import threading
from collections.abc import Collection, Sequence

import numpy as np

from mldev.kernels.gil import offer_gil
from mldev.kernels.jit.view import SLACK, Buffer
from mldev.tensor import Array

_ALIGNMENT = 64


def allocate(size: int) -> Array:
    """Aligned bytes, with the slack after them."""
    block = np.empty(size + SLACK + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    block[start + size :] = 0  # Stray bits could be subnormal floats, which are slow.
    return block[start : start + size]


def stored(array: Array) -> Array:
    """A copy that a kernel may read."""
    offer_gil()
    copy = allocate(array.nbytes)
    copy.view(array.dtype).reshape(array.shape)[...] = array
    return copy


def lay_out(uses: Sequence[Collection[Buffer]], samples: int) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in an arena, and the arena's size.

    `uses` has the buffers of each step. Those that are never needed at once may share a place.
    """
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    places: dict[Buffer, tuple[int, int]] = {}
    free: list[tuple[int, int]] = []  # Each place's size and offset, from the smallest up.
    end = 0
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in places:
                continue
            size = -(-(buffer.size * samples + SLACK) // _ALIGNMENT) * _ALIGNMENT
            if (index := bisect.bisect_left(free, (size, 0))) < len(free):
                places[buffer] = free.pop(index)
            else:
                places[buffer], end = (size, end), end + size
        for buffer in buffers:
            if last_use[buffer] == step:
                bisect.insort(free, places[buffer])
    return {buffer: offset for buffer, (_, offset) in places.items()}, end


class Arena(threading.local):
    """Each thread's working memory. Stretches may share one, since none leaves data in it."""

    def __init__(self) -> None:
        self._block: Array = np.empty(0, np.uint8)
        self._address = 0

    def reserve(self, size: int) -> int:
        """The address of at least `size` bytes."""
        if size > len(self._block):
            self._block = allocate(size)
            self._address = self._block.ctypes.data
        return self._address
