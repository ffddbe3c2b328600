"""The scheduler's view of models, ops' shapes, runs and engines. Times are nanoseconds."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from random import Random
from typing import Any, TypeAlias

import attrs

from mldev.core.lifecycle import ModelState
from mldev.core.op import Op
from mldev.core.queues import Queue
from mldev.core.stats import RunStats
from mldev.errors import ErrorCode

NEVER = 1 << 126

Columns: TypeAlias = Sequence[Any]
"""A run's results: `columns[output][position]` is that output of the op at that position.

A column of equal shares is one array, so that a view is made only for an op that is read.
"""


@attrs.define(eq=False, kw_only=True)
class ModelSlot:
    """A loaded model's scheduling rules and state."""

    name: str
    min_batches: int = 1
    max_batches: int = 1
    merge: bool = True
    max_wait: int = 0
    # (nb_batches, whether the engine last ran another model) -> how long a run holds its engine.
    timing: Callable[[int, bool], int] | None = None
    state: ModelState = ModelState.STARTED
    owner: Any = None  # The driver's own model.
    # Set by a driver during a call that may not overlap, so that other engines serve other models.
    in_call: bool = attrs.field(default=False, init=False)
    stats: RunStats = attrs.field(factory=RunStats, init=False)


@attrs.define(eq=False)
class Form:
    """The ops of one model that may share a run. Those of a form that is not `valid` all fail."""

    model: ModelSlot
    valid: bool = True
    # The same lanes as in `Queue.lanes`, the next to be asked for company first.
    lanes: dict[Queue, deque[Op]] = attrs.field(factory=dict, init=False)
    waiting_batches: int = attrs.field(default=0, init=False)
    held_until: int = attrs.field(default=0, init=False)


@attrs.define(eq=False)
class Verdict:
    """What validation found for ops of one model, shape and type."""

    form: Form
    nb_batches: int
    error: tuple[ErrorCode, str] | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    nbytes: int = 0
    # How many such ops an engine may take in one go if they cannot merge, to run them in turn.
    chain: int = 1


@attrs.define(eq=False)
class Span:
    started: int | None
    ended: int | None
    columns: Columns = ()


@attrs.define(eq=False)
class Engine:
    index: int
    run: Run | None = None
    last_model: ModelSlot | None = None
    hung: bool = False


class Run(Span):
    """Ops on an engine. An op still belongs to the run while its `_span` is the run."""

    __slots__ = ("corrupted", "duration", "engine", "failed", "model", "nb_batches", "ops")
    started: int

    def __init__(self, engine: Engine, model: ModelSlot, started: int) -> None:
        self.engine = engine
        self.model = model
        self.started = started
        self.ended = None
        self.columns = ()
        self.ops: list[Op] = []
        self.nb_batches = 0
        self.duration = 0  # Modelled time and injected delays.
        self.failed: Sequence[int] = ()  # Positions in `ops`, drawn by fault rules.
        self.corrupted: Sequence[tuple[int, Random]] = ()
