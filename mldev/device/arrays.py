"""What users pass as an op's inputs and output buffers, as arrays in index order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mldev.engines.packing import as_bytes
from mldev.errors import ValidationError
from mldev.graph import Graph
from mldev.graph.function import object_array
from mldev.tensor import Array, TensorInfo

ABSENT = np.empty(0, [("absent", np.uint8)])
"""Holds the place of an optional input that an op leaves out, while it gives another."""


def _mapping(values: Sequence[Any]) -> Mapping[Any, Any] | None:
    is_mapping = (
        len(values) == 1
        and not isinstance(values[0], np.ndarray)
        and isinstance(values[0], Mapping)
    )
    return values[0] if is_mapping else None


def arrange(values: Sequence[Any], infos: Sequence[TensorInfo], role: str) -> Sequence[Any]:
    """Values in index order, from values in that order or from one mapping by name."""
    if (given := _mapping(values)) is not None:
        names = [info.name for info in infos]
        if given.keys() != set(names):
            raise ValidationError(f"expected {role}s named {names}, got {list(given)}")
        return [given[name] for name in names]
    if len(values) != len(infos):
        raise ValidationError(f"expected {len(infos)} {role}(s), got {len(values)}")
    return values


class Inputs:
    """How a model's inputs may be given. It holds no graph, since an op may outlive one."""

    def __init__(self, graph: Graph) -> None:
        self.infos, self._optional = graph.input_infos, graph.optional_infos
        own = {info.name for info in self.infos}
        self._aliases = {key: name for key, name in graph.input_aliases.items() if key not in own}

    def arrange(self, values: Sequence[Any]) -> list[tuple[Any, TensorInfo]]:
        """Each value and its input. If a mapping gives any optional input, all of those follow."""
        infos = self.infos
        if (given := _mapping(values)) is not None:
            named = {self._aliases.get(key, key): value for key, value in given.items()}
            if len(named) < len(given):
                raise ValidationError(f"expected one name for each input, got {list(given)}")
            if any(info.name in named for info in self._optional):
                infos += self._optional
                named = {info.name: ABSENT for info in self._optional} | named
            values = [named]
        return list(zip(arrange(values, infos, "input"), infos, strict=True))

    def arrays(self, values: Sequence[Any], packed: bool) -> list[Array]:
        if not packed:
            return [_as_array(value, info) for value, info in self.arrange(values)]
        if len(values) != 1:
            raise ValidationError(f"expected one packed buffer, got {len(values)} inputs")
        return [as_bytes(values[0])]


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
    return array.reshape(declared.shape) if {array.shape, declared.shape} == {(), (1,)} else array
