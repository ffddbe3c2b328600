"""Measuring how long a model's runs hold an engine, as a timing table."""

import asyncio
import gc
import itertools
import platform
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from mldev.arguments import as_seconds, whole_number
from mldev.clock.nanoseconds import new_punctual_loop
from mldev.core.op import Op
from mldev.device.device import Device
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair
from mldev.device.settings import LoadSettings
from mldev.errors import StateError, ValidationError
from mldev.graph import Graph
from mldev.harness.runners.samples import as_op, sample_inputs
from mldev.loaders import load_graph
from mldev.tensor import Array
from mldev.timing import Table

_SECONDS_EACH = 0.25
# A short profile misses the stalls that set the tail.
_SECONDS_IN_ALL = 8.0
_MIN_RUNS = 10
# The counts take short turns, so that a slow spell of the machine falls on all of them alike.
_RUNS_A_TURN = 4
_SHARE_FROM_IDLE = 0.6
_PAUSE_IN_RUNS = 2
_MAX_PAUSE = 0.02
_MAX_OPS_A_RUN = 32
_MAX_SEQUENCE = 4096


def profile(
    source: Any,
    *,
    max_batches: int | None = None,
    batches: Iterable[int] | None = None,
    inputs: Sequence[Array] | None = None,
    seconds: float | None = None,
    engines: int = 1,
    backend: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    batched: bool | None = None,
    signature: str | None = None,
    progress: Callable[[float], None] | None = None,
) -> Table:
    """Time a model file or a `Graph` on a real device, and return its timing table.

    The counts are `batches`, or else each one up to `max_batches` (past the first 32, eight for
    each doubling). Each gets about `seconds`, or by default its share of 8 s or more. A time runs
    from sending a run's ops to having them back, with `engines` busy. The table also holds the
    order of slow runs, the host's stalls, how late it wakes, and whether runs can overlap.
    `inputs` are samples joined on axis 0, one array per input, repeated as needed;
    the default is random data. `progress` is called with each fraction of the work as it is done.
    Raises the `OpError` of a run that fails. A model with state is timed as the steps of streams.
    """
    as_seconds(0 if seconds is None else seconds, "seconds")
    whole_number("engines", engines)
    if asyncio._get_running_loop() is not None:
        raise StateError("profile() cannot run inside an event loop; use asyncio.to_thread")
    graph = load_graph(source, backend, backend_options, batched=batched, signature=signature)
    counts = _batch_counts(graph, max_batches, batches)
    graph = _without_sessions(graph)
    samples = sample_inputs(graph, inputs, counts[-1] // graph.batch_step)

    if seconds is None:
        seconds = max(_SECONDS_EACH, _SECONDS_IN_ALL / len(counts))
    trial = _Trial(counts, seconds, progress or (lambda share: None))

    async def measure() -> None:
        lanes = engines if graph.concurrent else 1
        async with Device(engines=lanes, queue_pairs=lanes, queue_size=_MAX_OPS_A_RUN) as device:
            # A model for each engine, so that one engine's ops cannot join another's run.
            models = [
                await device.deploy(graph, name=str(index), max_batches=counts[-1])
                for index in range(lanes)
            ]
            gc.collect()  # One that the load has made due would pass for a stall of the host.
            callers = zip(device.queue_pairs, models, strict=True)
            await asyncio.gather(*(trial.take_turns(*each, samples, graph) for each in callers))

    with asyncio.Runner(loop_factory=new_punctual_loop) as runner:
        runner.run(measure())
    about = {
        "model": graph.name,
        "model_version": graph.version,
        "backend": graph.backend,
        "engines": engines,
        "runs": sum(map(len, trial.times.values())),
        "machine": f"{platform.system()} {platform.machine()}",
    }
    return Table.from_samples(
        trial.times,
        share_stalls=True,
        sequence=trial.sequence(),
        host=trial.host,
        about=about,
        concurrent=graph.concurrent,
    )


def _without_sessions(graph: Graph) -> Graph:
    """A graph whose runs take as long as steps do."""
    state, kept = graph.state, threading.local()
    if state is None or state.revocable:
        return load_graph(graph, state="reset")

    # A reset would make a new interpreter for each run.
    def run(inputs: Sequence[Array], groups: int) -> Any:
        key = f"of_{groups}"
        outputs, (latest,) = state.step(inputs, groups, [getattr(kept, key, None)])
        setattr(kept, key, latest)
        return outputs

    return attrs.evolve(graph, run=run, state=None, independent_rows=False)


def _batch_counts(
    graph: Graph, max_batches: int | None, batches: Iterable[int] | None
) -> list[int]:
    step, usual = graph.batch_step, LoadSettings().batch_range(graph)[1]
    if graph.state is not None and not graph.state.revocable:
        usual = step  # Its steps never merge.
    if batches is None:
        highest = usual if max_batches is None else max_batches
        highest = whole_number("max_batches", highest, step)
        batches = [highest, *(step * groups for groups in _group_counts(highest // step))]
    elif max_batches is not None:
        raise ValidationError("expected batches or max_batches, got both")
    counts = sorted({whole_number("batches", count, step) for count in batches})
    if not counts or any(count % step for count in counts):
        raise ValidationError(f"batches: expected multiples of the batch step {step}, got {counts}")
    if counts != [1] and not graph.batched:
        raise ValidationError(f"batches: an op of an unbatched model is 1 batch, got {counts}")
    return counts


def _group_counts(below: int) -> Iterator[int]:
    # Kernels work in tiles, so a run of 3 can cost as much as one of 4, and no line predicts it.
    groups = 1
    while groups < below:
        yield groups
        groups += 1 if groups < 32 else 1 << (groups.bit_length() - 4)


class _Trial:
    """Whose turn it is, and what has been measured, for all the engines together."""

    def __init__(
        self, counts: list[int], seconds: float, progress: Callable[[float], None]
    ) -> None:
        self.times: dict[int, list[float]] = {count: [] for count in counts}
        self.host: list[float] = []
        self._counts, self._seconds, self._progress = counts, seconds, progress
        self._order: list[tuple[int, float]] = []
        self._spent = dict.fromkeys(counts, 0.0)
        self._rng = random.Random(0)

    def sequence(self) -> list[float]:
        """How far up its own count's times each run was, in the order of the runs."""
        kept = self._order[:: 1 + len(self._order) // _MAX_SEQUENCE]
        counts, times = np.array(kept).T
        shares = np.empty_like(times)
        for count in self._counts:
            ranks = times[counts == count].argsort().argsort()
            shares[counts == count] = (ranks + 0.5) / max(ranks.size, 1)
        return list(shares.round(4).tolist())

    def _done(self, count: int) -> float:
        by_time = self._spent[count] / self._seconds if self._seconds else 1.0
        return min(1.0, by_time, len(self.times[count]) / _MIN_RUNS)

    async def take_turns(
        self, queue_pair: QueuePair, model: Model, samples: list[Array], graph: Graph
    ) -> None:
        step, counts = graph.batch_step, self._counts
        inputs = {n: _inputs_of_ops(graph, samples, n // step, counts[-1] // step) for n in counts}
        # First runs start threads, compile and allocate.
        last = {count: await _run(queue_pair, model, inputs[count], 0.0) for count in counts}
        quickest_send = {count: run.sending for count, run in last.items()}
        while self._done(count := min(counts, key=self._done)) < 1:
            # Under load, a run is short of full only if the queue has run dry. The engine has then
            # often been idle: it has to be woken, and its caches are cold.
            is_full = count == counts[-1] and len(counts) > 1
            if is_full:  # Full runs follow one another.
                await _run(queue_pair, model, inputs[count], last[count].seconds)
            for _ in range(_RUNS_A_TURN):
                began, late = time.perf_counter(), None
                if not is_full and self._rng.random() < _SHARE_FROM_IDLE:
                    pause = min(_PAUSE_IN_RUNS * last[counts[0]].seconds, _MAX_PAUSE)
                    late = await _oversleep(pause * self._rng.expovariate(1))
                last[count] = run = await _run(
                    queue_pair, model, inputs[count], last[count].seconds
                )
                quickest_send[count], seconds = min(quickest_send[count], run.sending), run.seconds
                if late is not None:
                    # A host that has just woken is slow to send, which a busy one is not.
                    drowsiness = run.sending - quickest_send[count]
                    self.host.append(late + drowsiness)
                    seconds -= drowsiness
                ended, done = time.perf_counter(), self._done(count)
                self.times[count].append(seconds)
                self._order.append((count, seconds))
                self._spent[count] += ended - began
                self._progress((self._done(count) - done) / len(counts))


def _inputs_of_ops(graph: Graph, samples: list[Array], groups: int, all_groups: int) -> list[Any]:
    """One run's samples, cut into the ops that it would be merged from."""
    nb_ops = min(groups, _MAX_OPS_A_RUN) if graph.independent_rows else 1
    edges = [groups * index // nb_ops for index in range(nb_ops + 1)]
    return [
        as_op(
            graph, [x[len(x) * start // all_groups : len(x) * end // all_groups] for x in samples]
        )
        for start, end in itertools.pairwise(edges)
    ]


async def _oversleep(seconds: float) -> float:
    """Sleep, and return by how much that took too long."""
    due = time.perf_counter() + seconds
    await asyncio.sleep(seconds)
    return max(0.0, time.perf_counter() - due)


class _Timed(NamedTuple):
    seconds: float
    sending: float
    """The part of `seconds` before the run started."""


async def _run(
    queue_pair: QueuePair, model: Model, inputs: list[list[Array]], usual: float
) -> _Timed:
    """Send one run's ops, wait for them, and return how long that took.

    Sending and collecting count too: they take turns with a short run on one thread, and contend
    with a long one, so the next run has to wait for them. So do the next run's ops, each of which
    wakes the loop as it comes. A run takes about `usual` seconds.
    """
    loop = asyncio.get_running_loop()
    began = time.perf_counter()
    ops = [Op(model, *arrays, copy=False) for arrays in inputs]
    making = time.perf_counter() - began
    await queue_pair.enqueue_burst(ops)
    gap = usual / len(ops)
    arrivals = [loop.call_later(gap * (index + 0.5), lambda: None) for index in range(len(ops))]
    while queue_pair.in_flight:
        for op in await queue_pair.dequeue_burst(len(ops)):
            if op.error is not None:
                raise op.error
    for arrival in arrivals:
        arrival.cancel()
    seconds = time.perf_counter() - began
    queued = (ops[0].started_at or 0.0) - (ops[0].enqueued_at or 0.0)  # `loop.time` may be coarse.
    return _Timed(seconds, min(seconds, making + queued))
