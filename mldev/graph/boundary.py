"""A graph's inputs and outputs, as the device and its users see them."""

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


def boundary_infos(infos: Sequence[TensorInfo], role: str) -> tuple[TensorInfo, ...]:
    """Give each tensor a name of its own, and a fixed axis 0 on which batches can be joined."""
    if not infos:
        raise ValidationError(f"a graph needs at least one {role}")
    shown: dict[str, TensorInfo] = {}
    for position, info in enumerate(infos):
        name = info.name or f"{role}_{position}"
        while name in shown:
            name += f"_{position}"
        if info.shape[:1] == (0,):
            raise ValidationError(f"{role} {name!r}: axis 0 of {info.shape} holds no batch")
        rows = info.shape[0] if info.shape else None
        shown[name] = info.replace(name=name, shape=(rows or 1, *info.shape[1:]))
        check_tensor_size(shown[name])
    return tuple(shown.values())
