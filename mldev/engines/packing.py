"""The packed layout: tensors in index order, unpadded, one `batch_step` group after another."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from mldev.errors import ValidationError
from mldev.graph.boundary import joined_shape
from mldev.tensor import Array, TensorInfo


def as_bytes(buffer: Any) -> Array:
    """A view of a byte buffer as a flat uint8 array."""
    array = buffer
    if isinstance(buffer, bytes | bytearray):
        return np.frombuffer(buffer, np.uint8)
    if isinstance(buffer, memoryview):
        array = np.asarray(buffer)
    if isinstance(array, np.ndarray) and array.dtype == np.uint8 and array.ndim == 1:
        return array
    came = f"{array.dtype} {array.shape}" if isinstance(array, np.ndarray) else type(array).__name__
    raise ValidationError(f"expected a packed buffer (bytes or a flat uint8 array), got {came}")


class Packing:
    """Converts between a packed buffer and the inputs, or the outputs, of a model."""

    def __init__(self, infos: Sequence[TensorInfo]) -> None:
        for info in infos:
            if info.dtype.hasobject or not info.is_static or not info.size:
                raise ValidationError(
                    f"packed tensors need a fixed size in bytes, and {info.name!r} is {info}"
                )
        *starts, self.group_size = accumulate((info.size for info in infos), initial=0)
        self._places = list(zip(infos, starts, strict=True))

    def count_groups(self, nbytes: int) -> int:
        groups, extra = divmod(nbytes, self.group_size)
        if extra:
            raise ValidationError(
                f"expected a packed buffer of {self.group_size} bytes or a multiple, got {nbytes}"
            )
        return groups

    def shapes(self, groups: int) -> list[tuple[int, ...]]:
        return [joined_shape(info.shape, groups) for info, _ in self._places]

    def pack(self, arrays: Sequence[Array], groups: int) -> Array:
        columns = [array.ravel().view(np.uint8).reshape(groups, -1) for array in arrays]
        return np.concatenate(columns, axis=1).ravel()

    def unpack(self, buffer: Array) -> list[Array]:
        """The arrays may be views of `buffer`."""
        groups = self.count_groups(len(buffer))
        table = buffer.reshape(groups, self.group_size)
        arrays = []
        for info, start in self._places:
            flat = table[:, start : start + info.size].ravel().view(info.dtype)
            aligned = flat if flat.flags.aligned else flat.copy()
            arrays.append(aligned.reshape(joined_shape(info.shape, groups)))
        return arrays
