"""What an engine is given, and what it gives back. Neither holds an op."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from mldev.tensor import Array

Outputs: TypeAlias = tuple[Array, ...] | list[Any]
"""An op's arrays or, if it has just one flat array of objects, perhaps only the objects."""


class Job(NamedTuple):
    """The tensors and states of a run's ops, or of a part of them. It can be pickled."""

    inputs: Sequence[Any]
    """For each op, the bytes or items of its one input, or a list with those of each input."""
    shapes: tuple[tuple[int, ...], ...]
    """Those of the first op's inputs. The other ops' differ only on axis 0."""
    batches: Sequence[int]
    """Each op's batch count."""
    nb_batches: int
    """Their sum."""
    states: Sequence[Any] | None
    """For a model with state, that of each op's session."""
    merged: bool
    """The ops go to the model in one call, not in turn."""


class Result(NamedTuple):
    outputs: Iterable[Outputs]
    """Those of each op."""
    states: Sequence[Any] | None
    marks: Sequence[int]
    """In nanoseconds, when each call of the model began, and when the last ended."""
