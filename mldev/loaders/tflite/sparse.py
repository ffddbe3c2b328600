"""Expands weights that a file stores in TFLite's sparse format."""

from typing import Any

import numpy as np

from mldev.errors import ModelError
from mldev.tensor import Array, TensorInfo

_DENSE = 0  # In the schema's DimensionType.


def densify(values: Array, sparsity: Any, info: TensorInfo, file_size: int) -> Array:
    """`sparsity` is the tensor's SparsityParameters, in the schema's object API.

    Its levels nest as a tree's do: first the axes, counted in blocks, then those within a block.
    A level holds either every position or, as in CSR, those listed for each of its parents.
    """
    coordinates: dict[int, Array] = {}
    count = 1
    for axis, level in zip(sparsity.traversalOrder, sparsity.dimMetadata, strict=True):
        is_dense = level.format == _DENSE
        total = count * level.denseSize if is_dense else int(level.arraySegments.values[-1])
        # Each position has a value, or its children's segment, somewhere in the file.
        if not 0 <= total <= min(info.nb_elements, file_size):
            raise ModelError(f"sparse tensor {info.name!r} ({info}) lists {total} positions")
        if is_dense:
            parents, positions = np.divmod(np.arange(total), level.denseSize)
        else:
            parents = np.searchsorted(level.arraySegments.values[1:], np.arange(total), "right")
            positions = level.arrayIndices.values.astype(np.intp) if total else parents
        coordinates = {known: one[parents] for known, one in coordinates.items()}
        if axis >= info.rank:
            axis = sparsity.blockMap[axis - info.rank]
            positions += coordinates[axis] * level.denseSize
        coordinates[axis], count = positions, total
    if len(values) != count:
        raise ModelError(f"sparse tensor {info.name!r} needs {count} values, but has {len(values)}")
    dense = np.zeros(info.shape, info.dtype)
    dense[tuple(coordinates[axis] for axis in range(info.rank))] = values
    return dense
