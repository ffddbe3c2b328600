"""Picking elements by indices that come with the data."""

import math

import numpy as np

from mldev.errors import ValidationError
from mldev.kernels.layout import Function
from mldev.tensor import Array


def check_indices(indices: Array, sizes: int | Array) -> None:
    """`sizes` is one axis's size, or one for each position in the last axis of `indices`."""
    outside = (indices < 0) | (indices >= sizes)
    if outside.any():
        size = np.broadcast_to(sizes, indices.shape)[outside][0]
        raise ValidationError(f"expected an index from 0 to {size - 1}, got {indices[outside][0]}")


def gather(shape: tuple[int, ...], axis: int, batch_dims: int) -> Function:
    """The results have the right order but another shape."""
    batches, outer = math.prod(shape[:batch_dims]), math.prod(shape[batch_dims:axis])
    size, inner = shape[axis], math.prod(shape[axis + 1 :])

    def take(x: Array, indices: Array) -> Array:
        check_indices(indices, size)
        blocks = len(x) * batches * outer
        starts = np.arange(blocks).reshape(len(x), batches, outer, 1) * size
        picks = indices.reshape(
            len(indices), batches, 1, math.prod(indices.shape[1 + batch_dims :])
        )
        return x.reshape(blocks * size, inner).take(starts + picks, 0)

    return take


def gather_nd(x: Array, indices: Array) -> Array:
    """The last axis of `indices` holds coordinates."""
    depth = indices.shape[-1]
    check_indices(indices, np.array(x.shape[1 : 1 + depth]))
    samples = np.arange(len(x)).reshape(-1, *[1] * (indices.ndim - 2))
    picked: Array = x[(samples, *(indices[..., axis] for axis in range(depth)))]
    return picked


def one_hot(indices: Array, on: Array, off: Array, depth: int, axis: int) -> Array:
    """An index out of range gives a row of `off`. `axis` is the new one, in the result array."""
    classes = np.arange(depth).reshape(-1, *[1] * (indices.ndim - axis))
    per_sample = (-1, *[1] * indices.ndim)
    hot = np.expand_dims(indices, axis) == classes
    return np.where(hot, on.reshape(per_sample), off.reshape(per_sample))
