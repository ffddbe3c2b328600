"""What a file's free axes mean for an op."""

from collections.abc import Sequence
from itertools import chain

from mldev.errors import ModelError

Shape = tuple[int, ...]
"""As in a `TensorInfo`, a free axis is None."""


def has_free_rows(shapes: Sequence[Shape]) -> bool:
    return all(None in shape[:1] for shape in shapes)


def is_batched(shapes: Sequence[Shape]) -> bool:
    """Axis 0 is no batch axis if it is free in only some inputs, or if it is all that they have."""
    if has_free_rows(shapes):
        return any(len(shape) > 1 for shape in shapes)
    return not any(None in shape[:1] for shape in shapes)


def pinned(allowed: Sequence[Shape], shapes: Sequence[Sequence[int]]) -> list[Shape]:
    """The user's `input_shapes`, which may differ from the file's only in its free axes."""
    if list(map(len, shapes)) != list(map(len, allowed)) or any(
        fixed not in (None, size)
        for fixed, size in zip(chain(*allowed), chain(*shapes), strict=True)
    ):
        raise ModelError(f"input_shapes: expected {allowed}, where None is any size, got {shapes}")
    return list(map(tuple, shapes))


def doubled(shapes: Sequence[Shape]) -> list[Shape]:
    """With twice the rows."""
    return [(2 * shape[0], *shape[1:]) for shape in shapes]
