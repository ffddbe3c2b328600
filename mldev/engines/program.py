"""Computes a run: joins its ops' inputs, calls the graph, and hands each op its outputs."""

import asyncio
import time
import traceback
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise, repeat
from typing import Any

import attrs
import numpy as np

from mldev.core.work import Columns, Run, Verdict
from mldev.device.intake import LARGE_BYTES
from mldev.engines.packing import Packing
from mldev.errors import ErrorCode, OpError
from mldev.graph import Graph
from mldev.tensor import Array, TensorInfo

_HOP_NS = 40_000  # To an engine's thread and back.
_CHAIN_NS = 4_000_000
_MAX_CHAIN = 64
_GRAPH_VERDICTS = (ErrorCode.INVALID_INPUT, ErrorCode.INVALID_OUTPUT)


@attrs.define
class Outcome:
    """Results and failures by the op's position in its run."""

    columns: Columns
    failures: dict[int, OpError] | None = None
    marks: Sequence[int] = ()  # For a chain: when each op started, and the last ended.
    elapsed: int = 0


def take_inputs(run: Run) -> tuple[Run, list[Any], list[Verdict]]:
    """The arguments of `compute`, taken now: an op that times out may be enqueued again."""
    ops = run.ops
    if run.nb_batches == len(ops) * run.model.min_batches:
        verdicts = [ops[0]._verdict] * len(ops)
    else:
        verdicts = [op._verdict for op in ops]
    return run, [op._data for op in ops], verdicts


class Executor:
    def __init__(self, graph: Graph, *, packed: bool) -> None:
        self.graph = graph
        self.is_async = graph.execution == "async"
        self.uses_blas = graph.uses_blas
        self._step = graph.batch_step
        self._packings = (
            (Packing(graph.input_infos), Packing(graph.output_infos)) if packed else None
        )
        # Only a kernel that is not user code takes as long next time as it did last time.
        self.is_steady = graph.execution == "native" or graph.backend in ("litert", "onnxruntime")
        self._quick_batches = 0
        self._no_outputs: Sequence[Any] = [None] * (1 if packed else len(graph.output_infos))

    def needs_thread(self, nb_batches: int) -> bool:
        execution = self.graph.execution
        return execution == "thread" or (execution == "native" and nb_batches > self._quick_batches)

    def learn(self, verdicts: list[Verdict], nb_batches: int, outcome: Outcome) -> None:
        """Save hops: run inline what is quicker than one, and chain ops that cannot merge."""
        if not outcome.failures:
            if outcome.elapsed < _HOP_NS:
                self._quick_batches = max(self._quick_batches, nb_batches)
            else:
                self._quick_batches = min(self._quick_batches, nb_batches - 1)
            fitting = _CHAIN_NS * len(verdicts) // (outcome.elapsed + 1)
            verdicts[0].chain = max(1, min(fitting, _MAX_CHAIN))

    async def compute(self, run: Run, data: list[Any], verdicts: list[Verdict]) -> Outcome:
        """It suspends only for an async function, so a thread can `finish_now` it."""
        ops, began = run.ops, time.monotonic_ns()
        if run.model.merge and len(data) > 1:
            try:
                merged = await self._call(data, verdicts[0], run.nb_batches)
                columns = _share_out(merged, verdicts, run.nb_batches)
                return Outcome(columns, None, (), time.monotonic_ns() - began)
            except (Exception, asyncio.CancelledError) as error:
                self._let_cancellation_out(error)  # Or go on apart, so only the guilty op fails.
        results, failures, marks = [], {}, [began]
        for position, op in enumerate(ops):
            outputs = self._no_outputs
            if op._span is run:
                verdict = verdicts[position]
                try:
                    outputs = await self._call([data[position]], verdict, verdict.nb_batches)
                except (Exception, asyncio.CancelledError) as error:
                    self._let_cancellation_out(error)
                    failures[position] = _as_op_error(error, run.model.name)
            results.append(outputs)
            marks.append(time.monotonic_ns())
        chained = len(ops) > 1 and not run.model.merge
        columns = list(zip(*results))  # noqa: B905 - `strict` costs more than the rest of the line.
        return Outcome(columns, failures, marks if chained else (), marks[-1] - began)

    def _let_cancellation_out(self, error: BaseException) -> None:
        """A CancelledError is the function's own failure, unless its call is being cancelled."""
        if self.is_async and isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise error

    async def _call(self, data: list[Any], like: Verdict, nb_batches: int) -> Sequence[Array]:
        graph, groups = self.graph, nb_batches // self._step
        if self._packings is not None:
            inputs = self._packings[0].unpack(np.frombuffer(_join_bytes(data), np.uint8))
            for array in inputs:
                array.flags.writeable = False
        elif len(like.shapes) == 1:
            inputs = [_join(data, graph.input_infos[0], like.shapes[0], groups)]
        else:
            pieces = zip(*data, strict=True)
            inputs = list(map(_join, pieces, graph.input_infos, like.shapes, repeat(groups)))
        outputs: Sequence[Array] = (
            await graph.run(inputs, groups) if self.is_async else graph.run(inputs, groups)
        )
        return outputs if self._packings is None else [self._packings[1].pack(outputs, groups)]


def finish_now(executor: Executor, job: tuple[Run, list[Any], list[Verdict]]) -> Outcome:
    try:
        executor.compute(*job).send(None)
    except StopIteration as stop:
        outcome: Outcome = stop.value
        return outcome
    raise RuntimeError("a graph that is not async has suspended")


def _join_bytes(pieces: Sequence[Any]) -> Any:
    if len(pieces) == 1:
        return pieces[0]
    if len(pieces[0]) < LARGE_BYTES:
        return b"".join(pieces)
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces]).data.toreadonly()


def _join(pieces: Sequence[Any], info: TensorInfo, like: tuple[int, ...], groups: int) -> Array:
    """A read-only array of the pieces that `intake` held."""
    dtype, shape = info.dtype, (info.shape[0] * groups, *like[1:])
    if not dtype.hasobject:
        return np.ndarray(shape, dtype, _join_bytes(pieces))
    array = np.fromiter(chain.from_iterable(pieces), object).reshape(shape)
    array.flags.writeable = False
    return array


def _share_out(outputs: Sequence[Array], verdicts: list[Verdict], nb_batches: int) -> Columns:
    count = len(verdicts)
    if verdicts.count(verdicts[0]) == count:
        return [whole.reshape((count, len(whole) // count, *whole.shape[1:])) for whole in outputs]
    edges = list(accumulate((verdict.nb_batches for verdict in verdicts), initial=0))
    return [
        [
            whole[start * len(whole) // nb_batches : end * len(whole) // nb_batches]
            for start, end in pairwise(edges)
        ]
        for whole in outputs
    ]


def _as_op_error(error: BaseException, model: str) -> OpError:
    if isinstance(error, OpError) and error.code in _GRAPH_VERDICTS:
        return OpError(error.code, f"model {model!r}: {error.message}")
    # Unlike str(), this survives an exception whose __str__ raises.
    text = traceback.format_exception_only(error)[0].strip()
    return OpError(ErrorCode.KERNEL_FAILED, f"model {model!r} raised {text}", error)
