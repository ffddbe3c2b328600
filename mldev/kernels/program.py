"""Kernels as lists of NumPy calls that are bound once to reused memory.

Slicing, reshaping and allocating cost as much as the arithmetic of a small layer, and hold the
GIL. A program does them once for each thread and sample count.
"""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from mldev.tensor import Array

Call: TypeAlias = Callable[[], object]

TILE_BYTES = 3 << 20
"""A layer works through its tensors in tiles that need about this much memory.

Smaller ones would fit L2, but make the calls so short that engines queue for the GIL.
"""

BYTES_PER_OUTPUT = 14
"""A sum, its float64 copy and the narrow result."""

_ALIGNMENT = 64
# Untouched pages cost nothing, and a roomy start lets all layers share the same hot lines.
_SMALLEST_BLOCK = 4 << 20
_MOST_PROGRAMS = 64


class Program(NamedTuple):
    """`first` runs, the inputs are copied to `inputs`, `calls` run, and `output` is copied out."""

    inputs: Sequence[Array]
    calls: Sequence[Call]
    output: Array
    first: Sequence[Call] = ()


class _Blocks(threading.local):
    def __init__(self) -> None:
        # Programs keep the blocks alive, so the memory goes when the last model does.
        self.by_role: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


class _Programs(threading.local):
    def __init__(self) -> None:
        self.by_samples: dict[int, Program] = {}


_blocks = _Blocks()


def scratch(role: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
    """An aligned array that overlaps this thread's other scratch arrays of the same role."""
    size = math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT
    block = _blocks.by_role.get(role)
    if block is None or len(block) < size:
        block = np.empty(max(_SMALLEST_BLOCK, 1 << size.bit_length()), np.uint8)
        _blocks.by_role[role] = block
    return np.ndarray(tuple(shape), dtype, block, -block.ctypes.data % _ALIGNMENT)


def even_slices(total: int, most: int) -> list[slice]:
    """Cut `range(total)` into as few, equal parts as keep each within `most` (at least 1)."""
    parts = max(1, -(-total // max(1, most)))
    return [slice(total * i // parts, total * (i + 1) // parts) for i in range(parts)]


def run_programs(build: Callable[[int], Program], dtype: np.dtype[Any]) -> Callable[..., Array]:
    """The function that runs `build(samples)`, and returns its output as a new array of `dtype`."""
    programs = _Programs()

    def run(*arrays: Array) -> Array:
        samples, known = max(map(len, arrays)), programs.by_samples
        program = known.get(samples)
        if program is None:
            if len(known) == _MOST_PROGRAMS:
                del known[next(iter(known))]
            program = known[samples] = build(samples)
        inputs, calls, output, first = program
        for call in first:
            call()
        for index, array in enumerate(arrays):
            inputs[index][...] = array
        for call in calls:
            call()
        return output.astype(dtype)

    return run
