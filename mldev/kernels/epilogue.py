"""What follows a layer's sums of products: the bias, the rescaling and the activation."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from mldev.kernels.program import Call
from mldev.tensor import Array

Spread: TypeAlias = Callable[[Array], Array]
"""Shapes a vector with one value per output channel so that it broadcasts over a tile."""

# Up to this size, setting up a broadcast takes longer than reading a full operand.
_SMALL_TILE = 4096


class Epilogue(Protocol):
    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of `target`. Casting it to the output's type finishes the job."""

    def calls(self, sums: Array, target: Array, spread: Spread) -> list[Call]:
        """The calls that turn one tile of sums, which they may overwrite, into `target`."""


class Step(NamedTuple):
    """A ufunc applied in place. Its second operand, if it takes one, has a value per channel."""

    ufunc: np.ufunc
    operand: Array | None = None


def bind_steps(steps: Sequence[Step], tile: Array, spread: Spread) -> list[Call]:
    return [
        partial(ufunc, tile, tile)
        if operand is None
        else partial(ufunc, tile, _quickest_form(spread(operand), tile), tile)
        for ufunc, operand in steps
    ]


def bind_clip(source: Array, low: float, high: float, target: Array) -> Call:
    return partial(source.clip, np.array(low, source.dtype), np.array(high, source.dtype), target)


def _quickest_form(operand: Array, tile: Array) -> Array:
    if (operand == operand.flat[0]).all():
        return np.array(operand.flat[0], tile.dtype)
    if tile.size <= _SMALL_TILE:
        operand = np.broadcast_to(operand, tile.shape)
    return np.ascontiguousarray(operand, tile.dtype)


class FloatEpilogue:
    """Adds the bias, if there is one, and clamps."""

    dtype = np.dtype(np.float32)

    def __init__(self, bias: Array | None = None, low: float = -np.inf, high: float = np.inf):
        self._steps = [] if bias is None else [Step(np.add, bias)]
        self._low, self._high = low, high

    def calls(self, sums: Array, target: Array, spread: Spread) -> list[Call]:
        calls = bind_steps(self._steps, sums, spread)
        if self._low == -np.inf:
            return [*calls, partial(np.copyto, target, sums)]
        return [*calls, bind_clip(sums, self._low, self._high, target)]
