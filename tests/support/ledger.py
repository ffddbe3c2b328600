"""A simple model of the device's contract: what may become of an op, whatever the schedule."""

import asyncio
import contextlib
import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import mldev
from mldev import ErrorCode, OpStatus
from mldev.core.events import OpEvent, RunEvent, TransferEvent
from mldev.descriptors import ConcatQueueDescriptor
from mldev.loaders import load_graph

ROW = mldev.TensorInfo((1, 2), "float32")
MAX_BATCHES = 4
CORRUPT = "corrupt"

# What each model must return for an op that runs alone.
ORACLES = {
    "merging": lambda x: 2 * x + 1,
    "solo": lambda x: x + x.sum(),
    "async": lambda x: 3 * x,
    "native": lambda x: np.concatenate([x, x], axis=1),
    "nested": lambda x: 5 * x,
    "stateful": lambda x: x.copy(),  # But for the last column: the first of the step before.
}
FLAWS = {
    "shape": ErrorCode.INVALID_INPUT,
    "dtype": ErrorCode.INVALID_INPUT,
    "range": ErrorCode.BATCH_OUT_OF_RANGE,
    "poison": ErrorCode.KERNEL_FAILED,
    "no session": ErrorCode.INVALID_INPUT,
}


class Spec(NamedTuple):
    """What to send. `priority` is for `infer`, and `session` for the model with state."""

    name: str
    nb_batches: int
    flaw: str | None = None
    memory: str = "copied"
    """Or "lent" for copy=False, or "buffer" for outputs=."""
    timeout: float | None = None
    length: int = 1
    priority: int = 0
    session: int = 0


def make_graph(name, note_run, call_the_device):
    """The model `name`. Its function tells `note_run` its rows, and raises on negative ones."""
    if name == "native":
        builder = mldev.GraphBuilder(name)
        row = builder.input(ROW)
        return builder.build(*builder.add(ConcatQueueDescriptor(axis=1), row, row))

    def answer(x):
        if (x < 0).any():
            raise ValueError("poison")
        return ORACLES[name](x)

    def plain(x):
        note_run(x)
        return answer(x)

    async def awaited(x):
        note_run(x)
        await (call_the_device() if name == "nested" else asyncio.sleep(0.001))
        return answer(x)

    def step(x, last):
        return np.stack([plain(x)[:, 0], last[:, 0]], axis=1), x

    if name == "stateful":
        x, last, y, kept = (ROW.replace(name=label) for label in ("x", "last", "y", "kept"))
        return load_graph(
            mldev.Graph.from_function(step, [x, last], [y, kept]), state={"last": "kept"}
        )
    body = awaited if name in ("async", "nested") else plain
    return mldev.Graph.from_function(body, [ROW], [ROW], concurrent=name == "nested")


_serials = itertools.count(1)


def make_input(nb_batches, flaw=None):
    """An input unlike any recent one, so that a crossed result shows."""
    shape = (MAX_BATCHES + 1 if flaw == "range" else nb_batches, 3 if flaw == "shape" else 2)
    values = np.arange(shape[0] * shape[1]) + (1 + next(_serials) % 50_000) * 16
    x = values.reshape(shape).astype("float64" if flaw == "dtype" else "float32")
    return -1 - x if flaw == "poison" else x


def serial_of(value):
    """That of the input which holds `value`."""
    return int(-1 - value if value < 0 else value) // 16


class Stream:
    """A session's steps. Those that succeed must form one chain, or a new one after each reset."""

    def __init__(self, session):
        self.session = session
        self.fresh_starts = 1
        self.steps = {}  # By serial.
        self.accepted = []  # Those whose order is known.
        self.callers, self.was_given_up = set(), False

    @contextlib.contextmanager
    def calling(self):
        self.callers.add(task := asyncio.current_task())
        try:
            yield
        finally:
            self.callers.remove(task)
            self.was_given_up |= task.cancelling() > 0

    def may_be_lost(self):
        """A cancellation can come too late to take a step back."""
        return self.was_given_up or any(task.cancelling() for task in self.callers)

    def follow(self, serial):
        """A step has succeeded, and saw the state that the step `serial` left."""
        if not serial:
            self.fresh_starts -= 1
            assert self.fresh_starts >= 0, "a session lost its state"
            return
        assert serial in self.steps, "a step saw another session's state, or one used before"
        before = self.steps.pop(serial)
        assert not before.failed, "a failed step moved the state on"
        before.followed = True

    def note_end(self, attempt):
        if attempt in self.accepted and attempt.started is not None:
            for earlier in self.accepted[: self.accepted.index(attempt)]:
                ended = earlier.ending[0] if earlier.ending else earlier.op.completed_at
                assert ended is not None and ended <= attempt.started, "steps overlapped"  # noqa: PT018


@dataclass(eq=False)
class Attempt:
    """One trip of an op or an `infer` call through the device."""

    spec: Spec
    model: mldev.Model
    stream: Stream | None
    x: np.ndarray
    op: mldev.Op | None = None
    buffer: np.ndarray | None = None
    priority: int | None = None
    inherited: set = field(default_factory=set)
    """The priorities of its session's earlier steps that may have been waiting for room."""
    excuses: set = field(default_factory=set)
    """The errors that events since it was sent could have caused."""
    ending: tuple | None = None
    started: float | None = None
    failed: bool = False
    followed: bool = False

    def __post_init__(self):
        self.name, self.flaw = self.spec.name, self.spec.flaw
        self.serial, self.expected = serial_of(self.x[0, 0]), ORACLES[self.name](self.x)
        self.target = self.model if self.stream is None else self.stream.session
        if self.flaw == "poison" and self.name == "native":
            self.flaw = None
        if self.spec.timeout:
            self.excuses.add(ErrorCode.TIMEOUT)
        if self.stream is not None:
            self.stream.steps[self.serial] = self
        if self.name == "stateful" and self.flaw in (None, "poison"):
            if self.stream is None:
                self.flaw = "no session"
            elif len(self.x) > 1:
                self.flaw = "range"

    def make_op(self):
        spec = self.spec
        if spec.memory == "buffer" and self.flaw in (None, "poison"):
            self.buffer = np.zeros_like(self.expected)
        self.op = mldev.Op(
            self.target,
            self.x,
            outputs=None if self.buffer is None else [self.buffer],
            copy=spec.memory != "lent",
            timeout=spec.timeout,
            length=spec.length,
        )

    def judge(self, error, outputs):
        if error is not None:
            if "session.reset()" in error.message:
                assert self.stream.may_be_lost(), (self, error)
            else:
                assert error.code in self.excuses | {FLAWS.get(self.flaw)}, (self, error)
            assert not self.followed, "a failed step moved the state on"
            self.failed = True
            return
        assert self.flaw is None, self
        (output,) = outputs
        assert (output.shape, output.dtype) == (self.expected.shape, self.expected.dtype)
        if CORRUPT in self.excuses:
            return
        if self.stream is not None:
            self.expected[0, 1] = output[0, 1]
            self.stream.follow(serial_of(output[0, 1]))
        assert np.array_equal(output, self.expected), (self, output)

    def observe(self, op_timeout):
        """Judge the op once it has ended, and check that it never changes again."""
        op = self.op
        if self.buffer is not None:
            filled = op.status is OpStatus.SUCCESS
            assert np.array_equal(self.buffer, op.outputs[0]) if filled else not self.buffer.any()
        if op.status is OpStatus.NOT_PROCESSED:
            assert self.ending is None, "an op that had ended is unfinished again"
            return
        assert (op.status is OpStatus.SUCCESS) == (op.error is None)
        outputs = None if op.error else op.outputs
        ending = (op.completed_at, str(op.error) if op.error else outputs[0].tobytes())
        if self.ending is not None:
            assert ending == self.ending, "an op ended twice"
            return
        self.ending, self.started = ending, op.started_at
        self.judge(op.error, outputs)
        if self.stream is not None:
            self.stream.note_end(self)
        assert op.enqueued_at <= (op.started_at or op.enqueued_at) <= op.completed_at
        limit = min(op_timeout or math.inf, self.spec.timeout or math.inf)
        overdue = op.completed_at - op.enqueued_at - limit
        assert overdue < 1e-10, "an op outlived its timeout"
        dropped = self.spec.timeout and "dropped" in str(op.error)
        if op.error and op.error.code is ErrorCode.TIMEOUT and not dropped:
            assert overdue > -1e-10, "an op timed out early"


def check_run(attempts, options):
    """The ops that shared one call of a model, which was loaded with `options`."""
    buckets = options["buckets"] or []
    padded = [min((b for b in buckets if b >= a.spec.length), default=None) for a in attempts]
    priorities = [{a.priority, *a.inherited} for a in attempts]
    assert set.intersection(*priorities), "a run mixed priorities"
    assert len(set(padded)) == 1, "a run mixed buckets"
    total = sum(len(a.x) * (padded[0] or a.spec.length) for a in attempts)
    assert total <= (options["max_total_length"] or math.inf), "a run was too long"
    streams = [a.stream for a in attempts if a.stream is not None]
    assert len(streams) == len(set(streams)), "two steps of a session shared a run"


def check_timeline(events, options):
    """No op ends twice, no engine or link does two things at once, and pins hold."""
    ended = [event.sequence for event in events if isinstance(event, OpEvent)]
    assert sorted(ended) == list(range(1, len(ended) + 1))
    free_from = {}
    for event in events:
        if isinstance(event, RunEvent | TransferEvent):
            assert event.started >= free_from.get(event[0], 0), f"{event} overlaps another"
            free_from[event[0]] = event.ended
        if isinstance(event, RunEvent) and event.model in options:
            assert event.engine in (options[event.model]["pin"] or [event.engine])
