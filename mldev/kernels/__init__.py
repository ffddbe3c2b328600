"""NumPy functions: arrays in, arrays out."""

from mldev.kernels.concat import (
    ConcatenationParams,
    concatenation,
    concatenation_with_scaling,
)

__all__ = ["ConcatenationParams", "concatenation", "concatenation_with_scaling"]
