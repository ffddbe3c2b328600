"""A bounded record of what a device did, and its export as a Chrome trace for Perfetto."""

import json
import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mldev.core.op import Op
from mldev.core.queues import Queue
from mldev.core.work import Run
from mldev.files.outputs import atomic_write

DEFAULT_MAX_EVENTS = 200_000
FORMAT_VERSION = 1

_ENGINES_PID = 1


class OpEvent(NamedTuple):
    """One collected op. `outcome` is "SUCCESS" or the error code. Times are nanoseconds."""

    queue: str
    sequence: int
    model: str
    nb_batches: int
    outcome: str
    enqueued: int
    started: int | None
    completed: int
    collected: int


class RunEvent(NamedTuple):
    engine: int
    model: str
    nb_ops: int
    nb_batches: int
    started: int
    ended: int


class DepthEvent(NamedTuple):
    queue: str
    time: int
    in_flight: int


class FaultEvent(NamedTuple):
    kind: str
    model: str | None
    engine: int | None
    time: int


class Timeline:
    """The newest `max_events` events, in the order in which they were recorded."""

    def __init__(self, max_events: int = DEFAULT_MAX_EVENTS) -> None:
        self.events: deque[OpEvent | RunEvent | DepthEvent | FaultEvent] = deque(maxlen=max_events)
        self._recorded = 0

    @property
    def dropped(self) -> int:
        """How many old events have made way for newer ones."""
        return self._recorded - len(self.events)

    def _add(self, event: OpEvent | RunEvent | DepthEvent | FaultEvent) -> None:
        self._recorded += 1
        self.events.append(event)

    def record_depth(self, queue: Queue, now: int) -> None:
        self._add(DepthEvent(queue.name, now, queue.in_flight))

    def record_run(self, run: Run, now: int) -> None:
        engine, model = run.engine.index, run.model.name
        self._add(RunEvent(engine, model, len(run.ops), run.nb_batches, run.started, now))

    def record_fault(self, kind: str, model: str | None, engine: int | None, now: int) -> None:
        self._add(FaultEvent(kind, model, engine, now))

    def record_ops(self, queue: Queue, ops: Sequence[Op], now: int) -> None:
        for op in ops:
            self._add(
                OpEvent(
                    queue.name,
                    op._sequence,
                    op._verdict.form.model.name,
                    op._verdict.nb_batches,
                    "SUCCESS" if op.error is None else op.error.code.name,
                    op._enqueued,
                    op._span.started if op._span else None,
                    (op._span and op._span.ended) or 0,
                    now,
                )
            )
        self.record_depth(queue, now)

    def chrome_trace(self) -> dict[str, Any]:
        """The trace as JSON values: a thread for each engine, and a process for each queue."""
        return {
            "traceEvents": list(self._trace_events()),
            "displayTimeUnit": "ns",
            "otherData": {"format_version": FORMAT_VERSION, "dropped_events": self.dropped},
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_write(path) as stream:
            stream.write(json.dumps(self.chrome_trace(), separators=(",", ":")).encode())

    def _trace_events(self) -> Iterator[dict[str, Any]]:
        queues = {event.queue for event in self.events if isinstance(event, OpEvent | DepthEvent)}
        pids = {name: pid for pid, name in enumerate(sorted(queues), _ENGINES_PID + 1)}
        engines = {
            event.engine for event in self.events if isinstance(event, RunEvent | FaultEvent)
        }
        yield _event("M", "process_name", 0, _ENGINES_PID, args={"name": "engines"})
        for engine in sorted(engines, key=_tid):
            name = "control calls" if engine is None else f"engine {engine}"
            yield _event("M", "thread_name", 0, _ENGINES_PID, _tid(engine), args={"name": name})
        for name, pid in pids.items():
            yield _event("M", "process_name", 0, pid, args={"name": name})
            yield _event("M", "thread_name", 0, pid, args={"name": name})
        for event in self.events:
            match event:
                case RunEvent(engine, model, nb_ops, nb_batches, started, ended):
                    size = {"ops": nb_ops, "batches": nb_batches}
                    place = _ENGINES_PID, _tid(engine)
                    yield _event(
                        "X", model, started, *place, dur=(ended - started) / 1e3, args=size
                    )
                case FaultEvent(kind, model, engine, time):
                    place = _ENGINES_PID, _tid(engine)
                    yield _event("i", kind, time, *place, s="t", args={"model": model})
                case DepthEvent(queue, time, in_flight):
                    yield _event("C", "in flight", time, pids[queue], args={"ops": in_flight})
                case OpEvent():
                    yield from _op_slices(event, pids[event.queue])


def _tid(engine: int | None) -> int:
    return 1 if engine is None else engine + 2


def _event(phase: str, name: str, ns: int, pid: int, tid: int = 0, **rest: Any) -> dict[str, Any]:
    return {"ph": phase, "name": name, "ts": ns / 1e3, "pid": pid, "tid": tid, **rest}


def _op_slices(op: OpEvent, pid: int) -> Iterator[dict[str, Any]]:
    """Ops of a queue overlap without nesting, so they are async slices, one id an op."""
    identity: dict[str, Any] = {"cat": "op", "id2": {"local": hex(op.sequence)}}
    details = {"model": op.model, "batches": op.nb_batches, "outcome": op.outcome}
    yield _event("b", "op", op.enqueued, pid, args=details, **identity)
    for name, begin, end in (
        ("waiting", op.enqueued, op.completed if op.started is None else op.started),
        ("running", op.started, op.completed),
        ("uncollected", op.completed, op.collected),
    ):
        if begin is not None:
            yield _event("b", name, begin, pid, **identity)
            yield _event("e", name, end, pid, **identity)
    yield _event("e", "op", op.collected, pid, **identity)
