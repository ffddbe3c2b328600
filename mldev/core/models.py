# cython: boundscheck=False, wraparound=False
"""A model and the forms of its ops, as the scheduler sees them."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from mldev.core.durations import Durations
from mldev.core.heap import Heap
from mldev.core.lifecycle import ModelState
from mldev.core.limits import NEVER
from mldev.core.rules import Rules
from mldev.core.stats import ModelCounts
from mldev.errors import ErrorCode

_CHAIN_NS = 4_000_000
_MAX_CHAIN = 64


class Problem(NamedTuple):
    """Why an op fails."""

    code: ErrorCode
    message: str
    cause: BaseException | None = None


def timing_problem(error: Exception) -> Problem:
    # Its traceback leads back through the scheduler's frames to the op, which would be a cycle.
    cause = error.with_traceback(None)
    return Problem(ErrorCode.KERNEL_FAILED, f"the timing model raised {error!r}", cause)


class ScheduledModel:
    """A model's rules and lifecycle state, and its share of the scheduler's books."""

    def __init__(self, rules: Rules) -> None:
        self.state = ModelState.LOADED
        self.counts = ModelCounts()
        self.unfinished = 0
        self.running = 0  # Of the unfinished ops.
        self.stuck = 0  # Runs that are still computed, though nobody waits for them.
        self.claims = 0  # While there are any, no other run of it may start.
        self.claim_waiters: list[Any] = []  # The lanes that wait for that.
        self.warm_engines = Heap()  # Idle engines that last ran it, lowest first.
        self.cohorts: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self.adopt(rules)

    def adopt(self, rules: Rules) -> None:
        self.rules = rules
        self.name = rules.name
        self.min_batches, self.max_batches = rules.min_batches, rules.max_batches
        self.merge, self.max_wait = rules.merge, rules.max_wait
        self.buckets, self.pin = rules.buckets, rules.pin
        self._bounds = array("q", rules.buckets)  # Compiled, it is searched with no objects.
        self.max_total_length = NEVER if rules.max_total_length is None else rules.max_total_length
        self.stateful, self.revocable = rules.stateful, rules.revocable
        self.exclusive, self.chains = rules.exclusive, rules.chains
        self.run_time = Durations(rules.timing)
        self.transfer_in = Durations(rules.transfer_in)
        self.transfer_out = Durations(rules.transfer_out)

    def padded(self, length: int) -> int:
        """The length of the bucket for `length`, or -1 if no bucket holds it."""
        low, high = 0, len(self._bounds)
        while low < high:
            middle = (low + high) // 2
            if self._bounds[middle] < length:
                low = middle + 1
            else:
                high = middle
        return self._bounds[low] if low < len(self._bounds) else -1


class Form:
    """The shapes and types of an op's tensors. Like ops share one, so it is validated once.

    `tensors` is the driver's own description, and `nbytes` the size of the inputs.
    """

    def __init__(self, model: ScheduledModel, tensors: Any = None, nbytes: int = 0) -> None:
        self.model = model
        self.tensors = tensors
        self.nbytes = nbytes
        self.valid = False
        self.problem: Problem | None = None
        self.nb_batches = 0
        self.shapes: tuple[Any, ...] = ()
        self.merge_key: Hashable = None  # None for an op that must run alone.
        self.chain = 1  # How many such ops an engine takes at once, if its model `chains`.
        self.cohorts: dict[int, Any] = {}  # Those of the model's that its ops have joined.
        # The backlog's memory of where they went. A prime size, as buckets are often powers of two.
        self.recent_lanes: list[Any] = [None] * 13

    def approve(self, nb_batches: int, shapes: tuple[Any, ...], merge_key: Hashable) -> None:
        """Ops may share a run if their forms have equal `merge_key`s."""
        self.valid, self.nb_batches = True, nb_batches
        self.shapes, self.merge_key = shapes, merge_key

    def refuse(self, nb_batches: int, problem: Problem) -> None:
        self.nb_batches, self.problem = nb_batches, problem

    def note_time(self, took: int) -> None:
        self.chain = max(1, min(_CHAIN_NS // (took + 1), _MAX_CHAIN))
