"""Small function models whose results and runs a test can predict."""

import asyncio

import numpy as np

from mldev import Graph, Op, OpError, TensorInfo

ROW = TensorInfo((1, 2), "float32")


def sample(value, batches=1):
    return np.full((batches, 2), value, np.float32)


def graph_of(function, info=ROW, **options):
    return Graph.from_function(function, [info], [info], **options)


def doubler(runs=None, **options):
    """Doubles its input, and appends each run's first column to `runs`."""

    def double(rows):
        if runs is not None:
            runs.append(rows[:, 0].tolist())
        return rows * 2

    return graph_of(double, **options)


def accumulator():
    """A running total, and the `state=` that makes it one."""
    inputs = [ROW.replace(name="x"), ROW.replace(name="total")]
    outputs = [ROW.replace(name="y"), ROW.replace(name="next")]
    graph = Graph.from_function(lambda x, total: (total + x, total + x), inputs, outputs)
    return graph, {"total": "next"}


def ops_of(model, values, **options):
    return [Op(model, sample(value), user=value, **options) for value in values]


def users(ops):
    return [op.user for op in ops]


def codes(ops):
    return [op.error and op.error.code.name for op in ops]


def starts(ops):
    return [op.started_at for op in ops]


def ends(ops):
    return [op.completed_at for op in ops]


def now():
    return asyncio.get_running_loop().time()


async def call(model, value=0, *, after=0, **options):
    """Wait `after` seconds and `infer`. Returns the error code's name or None, and the time."""
    await asyncio.sleep(after)
    try:
        (output,) = await model.infer(sample(value), **options)
    except OpError as error:
        return error.code.name, now()
    assert output.tolist() == sample(2 * value).tolist()
    return None, now()


async def run_all(qp, ops):
    await qp.enqueue_burst(ops)
    return await qp.dequeue_burst(len(ops), min_ops=len(ops))


async def settle():
    """Let every task that can run do so."""
    for _ in range(20):
        await asyncio.sleep(0)


class Gate:
    """A doubling model whose calls wait until it is opened."""

    def __init__(self, **options):
        self.entered = asyncio.Event()
        self._opened = asyncio.Event()
        self.open = self._opened.set
        self.runs = []
        self.graph = graph_of(self._double, name="gate", **options)

    async def _double(self, rows):
        self.runs.append(rows[:, 0].tolist())
        self.entered.set()
        await self._opened.wait()
        return rows * 2
