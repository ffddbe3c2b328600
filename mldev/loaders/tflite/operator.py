"""One operator of a model file, as the translators see it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn, TypeAlias

import attrs

from mldev.descriptors.base import QueueDescriptor
from mldev.errors import ModelError
from mldev.tensor import Array, TensorInfo

Rounding: TypeAlias = Literal["litert", "tflm"]

# The schema's ActivationFunctionType.
_ACTIVATIONS = {0: None, 1: "relu", 2: "relu_n1_to_1", 3: "relu6", 4: "tanh", 5: "sign_bit"}


class UnsupportedError(ModelError):
    """A sound file uses something that the native backend lacks."""


@attrs.frozen(kw_only=True, eq=False)
class Operator:
    """`inputs` holds None where the file leaves one out.

    `options` is the operator's table in circle-schema's object API, or None if it has none.
    """

    name: str
    inputs: tuple[TensorInfo | None, ...]
    outputs: tuple[TensorInfo, ...]
    options: Any = None
    constants: tuple[Array | None, ...] = ()
    rounding: Rounding = "litert"
    intermediates: tuple[TensorInfo, ...] = ()

    def input(self, index: int) -> TensorInfo | None:
        """None for an input that the file leaves out."""
        return self.inputs[index] if index < len(self.inputs) else None

    def constant(self, index: int) -> Array | None:
        """The value of an input, in its declared shape, if it is known at load."""
        return self.constants[index] if index < len(self.constants) else None

    def require_constant(self, index: int) -> Array:
        value = self.constant(index)
        if value is None:
            self.unsupported(f"input {index} must be a constant")
        return value

    @property
    def activation(self) -> str | None:
        """The fused activation: "relu", "relu_n1_to_1", "relu6", "tanh", "sign_bit" or None."""
        code = getattr(self.options, "fusedActivationFunction", 0)
        if code not in _ACTIVATIONS:
            self.unsupported(f"unknown fused activation {code}")
        return _ACTIVATIONS[code]

    def unsupported(self, reason: str) -> NoReturn:
        raise UnsupportedError(reason)


Translator: TypeAlias = Callable[[Operator], tuple[QueueDescriptor, Sequence[int]]]
"""Returns the descriptor, and the positions of the operator's inputs that it takes."""
