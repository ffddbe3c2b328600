"""The books on ops: each is accepted once, ends once and is collected once."""

from collections.abc import Callable
from typing import Any, TypeAlias

from mldev.core.events import EventLog, OpEvent
from mldev.core.lifecycle import ModelState
from mldev.core.models import Problem, ScheduledModel
from mldev.core.op import Line, Op, Outlet
from mldev.core.queues import Queue
from mldev.core.sessions import SessionState
from mldev.core.stack import Stack
from mldev.errors import ErrorCode

OnFailure: TypeAlias = Callable[[str, ErrorCode], object]
"""Hears a failed op's model and code, and must not call the scheduler."""

_STARTED, _STOPPING = ModelState.STARTED, ModelState.STOPPING


class Ledger:
    def __init__(self, log: EventLog | None, on_failure: OnFailure | None) -> None:
        self.accepted = 0
        self.next_steps = Line()  # Steps whose session has just become free.
        self.model_stops = 0
        self._log, self._on_failure = log, on_failure
        self._unfinished = Stack()
        self.news = Stack()  # The outlets in which more ops have become ready.

    def count_unfinished(self) -> int:
        return self._unfinished.size

    def count_ended(self) -> int:
        return self.accepted - self._unfinished.size

    def unfinished(self, model: ScheduledModel | None = None) -> list[Op]:
        """Those of one model or of all, oldest first."""
        ops = []
        for op in self._unfinished.items():
            if model is None or op._form.model is model:
                ops.append(op)
        return in_order(ops)

    def holds_any(self, queue: Queue, models: set[ScheduledModel]) -> bool:
        """Whether `queue` has an unfinished op of one of these models."""
        for op in self._unfinished.items():
            if op._outlet.queue is queue and op._form.model in models:
                return True
        return False

    def accept(self, op: Op, now: int, since: int) -> None:
        model, queue = op._form.model, op._outlet.queue
        self.accepted += 1
        queue.in_flight += 1
        op._accept(self.accepted, self._unfinished.size, now, since)
        self._unfinished.push(op)
        op._outlet.note_accepted(op)
        queue.counters.enqueued += 1
        if model.state is _STARTED:
            model.unfinished += 1
        else:
            message = f"model {model.name!r} is {model.state.value}, not started"
            op._disown(Problem(ErrorCode.MODEL_NOT_STARTED, message))
        if op._session is not None:
            session: SessionState = op._session
            session.unfinished += 1
        self.note_depth(queue, now)

    def fail(self, op: Op, now: int, problem: Problem) -> None:
        op._fail_with(problem)
        self.end(op, now)

    def end(self, op: Op, now: int) -> None:
        """End an op that stands in no line any more. It succeeds unless it has met a problem."""
        model, outlet = op._form.model, op._outlet
        if op._problem is None and op._targets is not None:
            op._doom(_fill(op._targets, op._arrays()))
        if op._session is not None:
            session: SessionState = op._session
            step = session.end(op)
            if step is not None:
                self.next_steps.append(step)
        op._end(now)
        last: Op = self._unfinished.pop()
        if last is not op:
            self._unfinished.replace(op._index, last)
            last._move_to(op._index)
        if op.error is None:
            model.counts.add_success(op._ran - op._started)
        else:
            model.counts.add_failure(op.error.code, op._dropped)
            if self._on_failure is not None:
                self._on_failure(model.name, op.error.code)
        if not op._stray:
            model.unfinished -= 1
            self.settle_stop(model)
        if outlet.note_ended(op) and not outlet.has_news:
            outlet.has_news = True
            self.news.push(outlet)

    def settle_stop(self, model: ScheduledModel) -> None:
        if model.state is _STOPPING and not model.unfinished:
            model.state = ModelState.LOADED
            self.model_stops += 1

    def pop_news(self) -> Outlet:
        outlet: Outlet = self.news.pop()
        outlet.has_news = False
        return outlet

    def collect(self, outlet: Outlet, max_ops: int, now: int, keep: bool) -> list[Any]:
        """Dequeue ready ops, which frees their room. With `keep`, they await `outlet.let_go`."""
        ops = []
        for _ in range(min(outlet.ready, max_ops)):
            ops.append(self.collect_one(outlet, now, keep))
        self.note_depth(outlet.queue, now)
        return ops

    def collect_one(self, outlet: Outlet, now: int, keep: bool) -> Op:
        """A step of `collect`, which `note_depth` ends."""
        op, queue = outlet.take(), outlet.queue
        queue.in_flight -= 1
        if op.error is None:
            queue.counters.succeeded += 1
        else:
            queue.counters.failed += 1
        if self._log is not None:
            self._log.add(_event_of(op, now))
        if not keep:
            outlet.let_go(op)
        return op

    def note_depth(self, queue: Queue, now: int) -> None:
        if self._log is not None:
            self._log.add_depth(queue.name, now, queue.in_flight)


def _sequence_of(op: Op) -> int:
    return op._sequence


def in_order(ops: list[Op]) -> list[Op]:
    """Accepted ops, oldest first."""
    return sorted(ops, key=_sequence_of)


def _fill(targets: Any, outputs: Any) -> Problem | None:
    """Copy results into a caller's buffers, all or none."""
    for index, (target, output) in enumerate(zip(targets, outputs, strict=True)):
        if target.shape != output.shape or target.dtype != output.dtype:
            wanted, came = f"{output.dtype} {output.shape}", f"{target.dtype} {target.shape}"
        elif not target.flags.writeable:
            wanted, came = "a writable array", "a read-only one"
        else:
            continue
        message = f"output buffer {index}: expected {wanted}, got {came}"
        return Problem(ErrorCode.INVALID_OUTPUT, message)
    for target, output in zip(targets, outputs, strict=True):
        target[...] = output
    return None


def _event_of(op: Op, collected: int) -> OpEvent:
    return OpEvent(
        queue=op._outlet.queue.name,
        sequence=op._sequence,
        model=op._form.model.name,
        nb_batches=op._form.nb_batches,
        length=op._length,
        priority=op._outlet.queue.priority,
        outcome="SUCCESS" if op.error is None else op.error.code.name,
        dropped=op._dropped,
        enqueued=op._enqueued,
        ready=op._ready if op._ready >= 0 else None,
        started=op._started if op._started >= 0 else None,
        ran=op._ran if op._ran >= 0 else None,
        completed=op._ended,
        collected=collected,
    )
