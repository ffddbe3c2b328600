"""A device's record of events, as a Chrome trace for Perfetto."""

import json
import os
from collections.abc import Iterator
from typing import Any

from mldev.core.events import DepthEvent, EventLog, FaultEvent, OpEvent, RunEvent, TransferEvent
from mldev.files.outputs import atomic_write

FORMAT_VERSION = 1

_ENGINES_PID = 1
_LINK_TIDS = {"in": 1, "out": 2}


class Timeline(EventLog):
    """The newest `max_events` events of a device: its ops, runs, transfers, depths and faults."""

    def chrome_trace(self) -> dict[str, Any]:
        """The trace as JSON values: a thread for each engine, and a process for each queue."""
        return {
            "traceEvents": list(self._trace_events()),
            "displayTimeUnit": "ns",
            "otherData": {"format_version": FORMAT_VERSION, "dropped_events": self.dropped},
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `chrome_trace()` as a JSON file."""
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
        links_pid = _ENGINES_PID + 1 + len(pids)
        if links := {event.link for event in self.events if isinstance(event, TransferEvent)}:
            yield _event("M", "process_name", 0, links_pid, args={"name": "links"})
            for link in sorted(links):
                yield _event(
                    "M", "thread_name", 0, links_pid, _LINK_TIDS[link], args={"name": link}
                )
        for event in self.events:
            match event:
                case RunEvent(engine, model, nb_ops, nb_batches, started, ended):
                    size = {"ops": nb_ops, "batches": nb_batches}
                    place = _ENGINES_PID, _tid(engine)
                    yield _event(
                        "X", model, started, *place, dur=(ended - started) / 1e3, args=size
                    )
                case TransferEvent(link, model, sequence, started, ended):
                    place, took = (links_pid, _LINK_TIDS[link]), (ended - started) / 1e3
                    yield _event("X", model, started, *place, dur=took, args={"op": sequence})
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
    details |= {"length": op.length, "priority": op.priority, "dropped": op.dropped}
    ready = op.completed if op.ready is None else op.ready
    ran = op.completed if op.ran is None else op.ran
    yield _event("b", "op", op.enqueued, pid, args=details, **identity)
    for name, begin, end in (
        ("on the way in", None if ready == op.enqueued else op.enqueued, ready),
        ("waiting", ready, op.completed if op.started is None else op.started),
        ("running", op.started, ran),
        ("on the way out", None if ran == op.completed else ran, op.completed),
        ("uncollected", op.completed, op.collected),
    ):
        if begin is not None:
            yield _event("b", name, begin, pid, **identity)
            yield _event("e", name, end, pid, **identity)
    yield _event("e", "op", op.collected, pid, **identity)
