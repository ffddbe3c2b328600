"""Computes a job: joins its ops' inputs, calls the graph, and hands each op its outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise, repeat
from typing import Any, TypeAlias

import numpy as np

from mldev.core.job import Job, Outputs, Result
from mldev.engines.packing import Packing
from mldev.errors import ErrorCode, OpError
from mldev.graph import Graph
from mldev.tensor import Array, TensorInfo

# From here on NumPy copies better than `bytes`: it releases the GIL, and may ask for huge pages.
LARGE_BYTES = 64 << 10
# Smaller outputs stay views of their run's, since a copy would cost more than it could free.
_OWN_MEMORY_BYTES = 1 << 10

Outcome: TypeAlias = Result | BaseException


class Program:
    """A graph and the layout of its ops. `now` gives the nanoseconds for a result's marks."""

    def __init__(self, graph: Graph, *, packed: bool) -> None:
        self.graph = graph
        self._step = graph.batch_step
        self._has_unchecked_rows = graph.backend != "function"  # Its runner checks shapes.
        self._gives_items = [info.dtype for info in graph.output_infos] == [object]
        self._input_infos = graph.input_infos + graph.optional_infos
        self._packings = (
            (Packing(graph.input_infos), Packing(graph.output_infos)) if packed else None
        )

    def compute(self, job: Job, now: Callable[[], int]) -> Outcome:
        """The job's result, or what the model raised."""
        marks = [now()]
        try:
            if job.merged:
                return Result(*self._share_out(job, self._call(job)), (marks[0], now()))
            outputs: list[Outputs] = []
            for inputs, nb_batches in zip(job.inputs, job.batches, strict=True):
                lone = Job((inputs,), job.shapes, (nb_batches,), nb_batches, None, True)
                outputs += self._share_out(lone, self._call(lone))[0]
                marks.append(now())
            return Result(outputs, None, marks)
        except BaseException as error:
            return error

    async def compute_async(self, job: Job, now: Callable[[], int]) -> Outcome:
        began = now()
        try:
            return Result(*self._share_out(job, await self._call(job)), (began, now()))
        except BaseException as error:
            return error

    def _call(self, job: Job) -> Any:
        graph, groups = self.graph, job.nb_batches // self._step
        if self._packings is not None:
            inputs = self._packings[0].unpack(np.frombuffer(_join_bytes(job.inputs), np.uint8))
            for array in inputs:
                array.flags.writeable = False
        elif len(job.shapes) == 1:
            inputs = [_join(job.inputs, self._input_infos[0], job.shapes[0], groups)]
        else:
            pieces = zip(*job.inputs, strict=True)
            inputs = list(map(_join, pieces, self._input_infos, job.shapes, repeat(groups)))
        if graph.state is None or job.states is None:
            return graph.run(inputs, groups)
        return graph.state.step(inputs, groups, job.states)

    def _share_out(self, job: Job, returned: Any) -> tuple[Iterable[Outputs], Any]:
        """Each op's outputs, and their new states."""
        outputs, states = (returned, None) if job.states is None else returned
        batches = job.batches
        if self._packings is not None:
            outputs = [_pack(self._packings[1], outputs, job.nb_batches // self._step)]
        elif self._has_unchecked_rows and len(batches) > 1:
            self.graph.check_rows(outputs, job.nb_batches // self._step)
        if len(batches) == 1:
            return [tuple(outputs)], states
        if self._gives_items and outputs[0].ndim == 1 and outputs[0].dtype == object:
            rows = _rows(outputs[0], batches)
            return rows.tolist() if isinstance(rows, np.ndarray) else list(map(list, rows)), states
        return _Shares([_cut(whole, batches) for whole in outputs]), states


class _Shares:
    """Each op's outputs, from each output's parts.

    The views are made by whoever reads them: many small objects are slow to reach another core.
    """

    __slots__ = ("_parts",)

    def __init__(self, parts: list[Array | list[Array]]) -> None:
        self._parts = parts

    def __iter__(self) -> Iterator[Outputs]:
        # To ask an array for a row past its last costs as much as six rows.
        return islice(zip(*self._parts), len(self._parts[0]))  # noqa: B905


def _pack(packing: Packing, outputs: Sequence[Array], groups: int) -> Array:
    """A packed buffer says nothing of shapes, so here the declared ones must hold."""
    if (shapes := [output.shape for output in outputs]) != packing.shapes(groups):
        message = f"expected packed outputs of shapes {packing.shapes(groups)}, got {shapes}"
        raise OpError(ErrorCode.INVALID_OUTPUT, message)
    return packing.pack(outputs, groups)


def _join_bytes(pieces: Sequence[Any]) -> bytes | memoryview:
    """Read-only."""
    if len(pieces) == 1:
        return memoryview(pieces[0]).toreadonly()
    if len(pieces[0]) < LARGE_BYTES:
        return b"".join(pieces)
    return np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces]).data.toreadonly()


def _join(
    pieces: Sequence[Any], info: TensorInfo, like: tuple[int, ...] | None, groups: int
) -> Any:
    """A read-only array of the pieces that the intake copied, or None for an input left out.

    `like` is the first piece's shape, which a lone piece keeps.
    """
    if like is None:
        return None
    dtype = info.dtype
    shape = like if len(pieces) == 1 else (info.shape[0] * groups, *like[1:])
    if dtype.hasobject:
        array = np.fromiter(chain.from_iterable(pieces), object).reshape(shape)
        array.flags.writeable = False
        return array
    return np.ndarray(shape, dtype, _join_bytes(pieces))


def _rows(whole: Array, batches: Sequence[int]) -> Array | list[Array]:
    """Each op's rows. Equal ones come along a new first axis, which is quicker to take apart."""
    count = len(batches)
    if batches.count(batches[0]) == count:
        return whole.reshape(count, len(whole) // count, *whole.shape[1:])
    total = sum(batches)
    edges = [edge * len(whole) // total for edge in accumulate(batches, initial=0)]
    return [whole[start:end] for start, end in pairwise(edges)]


def _cut(whole: Array, batches: Sequence[int]) -> Array | list[Array]:
    rows = _rows(whole, batches)
    largest = max(one.nbytes for one in rows) if type(rows) is list else whole.nbytes // len(rows)
    # A view keeps the whole alive, and with it the objects of all the other ops.
    if largest >= _OWN_MEMORY_BYTES or whole.dtype.hasobject:
        return [part.copy() for part in rows]
    return rows
