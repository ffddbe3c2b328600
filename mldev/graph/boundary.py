"""A graph's inputs and outputs, as the device and its users see them."""

import math
from collections.abc import Sequence

from mldev.errors import ValidationError
from mldev.graph.limits import check_tensor_size
from mldev.tensor import TensorInfo


def require_infos(infos: object, role: str) -> tuple[TensorInfo, ...]:
    """Check a user's argument. One info may stand for a list of it."""
    listed = [infos] if isinstance(infos, TensorInfo) else infos
    if not isinstance(listed, Sequence) or not all(isinstance(one, TensorInfo) for one in listed):
        raise ValidationError(f"{role}: expected a list of TensorInfo, got {infos!r}")
    return tuple(listed)


def boundary_infos(
    infos: Sequence[TensorInfo], role: str, batched: bool = True
) -> tuple[TensorInfo, ...]:
    """Give each tensor a name of its own and, if `batched`, a fixed axis 0 to join batches on."""
    if not infos:
        raise ValidationError(f"a graph needs at least one {role}")
    shown: dict[str, TensorInfo] = {}
    for position, info in enumerate(infos):
        name, shape = info.name or f"{role}_{position}", info.shape
        while name in shown:
            name += f"_{position}"
        if batched:
            if shape[:1] == (0,):
                raise ValidationError(f"{role} {name!r}: axis 0 of {shape} holds no batch")
            shape = ((shape[0] if shape else None) or 1, *shape[1:])
        shown[name] = info.replace(name=name, shape=shape)
        check_tensor_size(shown[name])
    return tuple(shown.values())


def joined_shape(shape: tuple[int, ...], groups: int) -> tuple[int, ...]:
    """The shape of that many groups. One of them may be unbatched, and have no fixed axis 0."""
    return shape if groups == 1 else (groups * math.prod(shape[:1]), *shape[1:])
