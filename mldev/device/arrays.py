"""What users pass as an op's inputs and output buffers, as arrays in index order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mldev.engines.packing import as_bytes
from mldev.errors import ValidationError
from mldev.graph.function import object_array
from mldev.tensor import Array, TensorInfo


def arrange(values: Sequence[Any], infos: Sequence[TensorInfo], role: str) -> Sequence[Any]:
    """Values in index order, from values in that order or from one mapping by name."""
    if (
        len(values) == 1
        and not isinstance(values[0], np.ndarray)
        and isinstance(values[0], Mapping)
    ):
        names = [info.name for info in infos]
        if values[0].keys() != set(names):
            raise ValidationError(f"expected {role}s named {names}, got {list(values[0])}")
        return [values[0][name] for name in names]
    if len(values) != len(infos):
        raise ValidationError(f"expected {len(infos)} {role}(s), got {len(values)}")
    return values


def input_arrays(inputs: Sequence[Any], infos: Sequence[TensorInfo], packed: bool) -> list[Array]:
    if not packed:
        return list(map(_as_array, arrange(inputs, infos, "input"), infos))
    if len(inputs) != 1:
        raise ValidationError(f"expected one packed buffer, got {len(inputs)} inputs")
    return [as_bytes(inputs[0])]


def output_buffers(buffers: Any, infos: Sequence[TensorInfo], packed: bool) -> tuple[Array, ...]:
    listed = buffers if isinstance(buffers, list | tuple) else [buffers]
    if packed:
        if len(listed) != 1:
            raise ValidationError(f"expected one packed output buffer, got {len(listed)}")
        return (as_bytes(listed[0]),)
    arrays = tuple(arrange(listed, infos, "output buffer"))
    for array in arrays:
        if not isinstance(array, np.ndarray):
            raise ValidationError(f"expected an output array, got {type(array).__name__}")
    return arrays


def _as_array(value: Any, declared: TensorInfo) -> Array:
    try:
        array = (
            object_array(value, declared.rank) if declared.dtype.hasobject else np.asarray(value)
        )
    except Exception as error:  # A foreign tensor's __array__ may raise anything.
        raise ValidationError(f"{declared.name!r}: expected {declared}, but {error}") from error
    if array.dtype.hasobject and not declared.dtype.hasobject and not isinstance(value, np.ndarray):
        raise ValidationError(f"{declared.name!r}: expected {declared}, got {type(value).__name__}")
    return array.reshape(1) if array.ndim == 0 and declared.shape == (1,) else array
