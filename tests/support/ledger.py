"""A simple model of the device's contract: what may become of an op, whatever the schedule."""

import asyncio
import itertools
from dataclasses import dataclass, field

import numpy as np

import mldev
from mldev import ErrorCode, OpStatus
from mldev.descriptors import ConcatQueueDescriptor

ROW = mldev.TensorInfo((1, 2), "float32")
MAX_BATCHES = 4
CORRUPT = "corrupt"

# What each model must return for an op that runs alone.
ORACLES = {
    "merging": lambda x: 2 * x + 1,
    "solo": lambda x: x + x.sum(),
    "async": lambda x: 3 * x,
    "native": lambda x: np.concatenate([x, x], axis=1),
}
FLAWS = {
    "shape": ErrorCode.INVALID_INPUT,
    "dtype": ErrorCode.INVALID_INPUT,
    "range": ErrorCode.BATCH_OUT_OF_RANGE,
    "poison": ErrorCode.KERNEL_FAILED,
}


def make_graph(name, run_sizes):
    """The model `name`. Its function notes the size of each run, and raises on negative rows."""
    if name == "native":
        builder = mldev.GraphBuilder(name)
        row = builder.input(ROW)
        return builder.build(*builder.add(ConcatQueueDescriptor(axis=1), row, row))

    def function(x):
        run_sizes.append(len(x))
        if (x < 0).any():
            raise ValueError("poison")
        return ORACLES[name](x)

    async def awaited(x):
        await asyncio.sleep(0.001)
        return function(x)

    body = awaited if name == "async" else function
    return mldev.Graph.from_function(body, inputs=[ROW], outputs=[ROW])


_serials = itertools.count(1)


def make_input(nb_batches, flaw=None):
    """An input unlike any recent one, so that a crossed result shows."""
    shape = (MAX_BATCHES + 1 if flaw == "range" else nb_batches, 3 if flaw == "shape" else 2)
    values = np.arange(shape[0] * shape[1]) + next(_serials) % 50_000 * 16
    x = values.reshape(shape).astype("float64" if flaw == "dtype" else "float32")
    return -1 - x if flaw == "poison" else x


@dataclass(eq=False)
class Attempt:
    """One trip of an op or an `infer` call through the device."""

    name: str
    flaw: str | None
    x: np.ndarray
    op: mldev.Op | None = None
    memory: str = "copied"
    """Or "lent" for copy=False, or "buffer" for outputs=."""
    buffer: np.ndarray | None = None
    excuses: set = field(default_factory=set)
    """The errors that events since it was sent could have caused."""
    ending: tuple | None = None

    def __post_init__(self):
        self.expected = ORACLES[self.name](self.x)
        if self.flaw == "poison" and self.name == "native":
            self.flaw = None

    def make_op(self, model):
        if self.memory == "buffer" and self.flaw in (None, "poison"):
            self.buffer = np.zeros_like(self.expected)
        outputs = None if self.buffer is None else [self.buffer]
        self.op = mldev.Op(model, self.x, outputs=outputs, copy=self.memory != "lent")

    def judge(self, error, outputs):
        if error is not None:
            assert error.code in self.excuses | {FLAWS.get(self.flaw)}, (self, error)
            return
        assert self.flaw is None, self
        (output,) = outputs
        assert (output.shape, output.dtype) == (self.expected.shape, self.expected.dtype)
        assert CORRUPT in self.excuses or np.array_equal(output, self.expected), (self, output)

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
        self.ending = ending
        self.judge(op.error, outputs)
        assert op.enqueued_at <= (op.started_at or op.enqueued_at) <= op.completed_at
        if op_timeout is not None:
            overdue = op.completed_at - op.enqueued_at - op_timeout
            assert overdue < 1e-10, "an op outlived op_timeout"
            if op.error and op.error.code is ErrorCode.TIMEOUT:
                assert overdue > -1e-10, "an op timed out early"
