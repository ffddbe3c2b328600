"""What the layers with state share. Their kernels take arrays or views.

A state comes as an input and leaves as an output, so each sample has its own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mldev.kernels.fixed_point import ACTIVATION_BOUNDS, quantize_multiplier, rescaler
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo

Step: TypeAlias = Callable[..., Sequence[Any]]
"""Takes one step's input and the states. Gives the output and the next state."""


class Weights(NamedTuple):
    info: TensorInfo
    value: Array

    @property
    def scale(self) -> np.float32:
        return np.float32(self.info.scale)

    def as_floats(self) -> Array:
        """Old converters call a hybrid layer's signed codes uint8."""
        if self.info.dtype.kind == "f":
            return self.value
        floats: Array = self.value.view(np.int8) * self.scale
        return floats


Multiplier: TypeAlias = Callable[[Sequence[Weights]], Function]
"""Prepares the product of each row with these matrices, whose results it puts side by side.

For int8 rows, the results are the int32 sums of the raw codes.
"""


def scaled_sums(ratio: np.float32, matrix: Array, zero_point: int, bias: Array | int) -> Function:
    """From raw sums of `x * matrix`, to `((x - zero_point) * matrix + bias) * ratio` in int32."""
    offset = (bias - zero_point * matrix.sum(1, np.int64)).astype(np.int32)
    scale = rescaler(*quantize_multiplier(ratio))
    return lambda sums: scale(sums + offset)


def _tanh(x: Array) -> Array:
    """Generated code has only `exp`, which would lose the digits of a small result."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    result: Array = np.where(square < 1 / 25, series, 1 - 2 / (np.exp(x + x) + 1))
    return result


def float_activation(name: str | None) -> Function:
    if name == "tanh":
        return _tanh
    low, high = np.array(ACTIVATION_BOUNDS[name], np.float32)
    return lambda x: x.clip(low, high)
