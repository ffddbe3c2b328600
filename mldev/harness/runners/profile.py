"""Measuring how long a model's runs hold an engine, as a timing table."""

import asyncio
import functools
import platform
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mldev.arguments import nanoseconds, whole_number
from mldev.core.op import Op
from mldev.device.catalog import LoadSettings
from mldev.device.device import Device
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair
from mldev.errors import StateError, ValidationError
from mldev.harness.runners.samples import sample_inputs
from mldev.loaders import load_graph
from mldev.tensor import Array
from mldev.timing import Table

# The sizes take turns, so that a slow spell of the machine falls on all of them alike.
_ROUNDS = 5
_FIRST_PAUSE = 0.005
_MAX_RUNS_A_ROUND = 10_000


def profile(
    source: Any,
    *,
    max_batches: int | None = None,
    batches: Iterable[int] | None = None,
    inputs: Sequence[Array] | None = None,
    seconds: float = 0.25,
    engines: int = 1,
    backend: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    progress: Callable[[float], None] | None = None,
) -> Table:
    """Time a model file or a `Graph` on a real device, for about `seconds` at each batch count.

    The counts are `batches`, or else each one up to `max_batches` (past the first 32, eight for
    each doubling). A time is all that a run holds its engine for, with the hop to its thread,
    while `engines` are busy; below the largest count, some are lone calls from idle. `inputs` are
    samples joined on axis 0, one array per input, repeated as needed; the default is random data.
    The table says whether the model's runs can overlap.
    `progress` is called with each fraction of the work as it is done. Raises the `OpError` of a
    run that fails.
    """
    nanoseconds("seconds", seconds)
    whole_number("engines", engines)
    if asyncio._get_running_loop() is not None:
        raise StateError("profile() cannot run inside an event loop; use asyncio.to_thread")
    graph = load_graph(source, backend, backend_options)
    counts = _batch_counts(graph.batch_step, max_batches, batches)
    samples = sample_inputs(graph, inputs, counts[-1] // graph.batch_step)

    async def measure() -> dict[int, list[float]]:
        times: dict[int, list[float]] = {count: [] for count in counts}
        async with Device(engines=engines, queue_size=2 * engines) as device:
            model = await device.deploy(graph, max_batches=counts[-1], merge=False)
            time_runs = functools.partial(_time_runs, device.queue_pairs[0], model, engines)
            for turn, count in enumerate(counts * _ROUNDS):
                arrays = [sample[: len(sample) * count // counts[-1]] for sample in samples]
                if turn < len(counts):  # First runs start threads and allocate.
                    await time_runs(arrays, 0.0)
                # Under load, a run is short of full only if the queue has run dry, and then the
                # engine has often been idle: it has to be woken, and its caches are cold.
                if count < counts[-1] and turn // len(counts) % 2 == 0:
                    times[count] += await _time_from_idle(model, arrays, seconds / _ROUNDS)
                else:
                    times[count] += await time_runs(arrays, seconds / _ROUNDS)
                if progress is not None:
                    progress(1 / (len(counts) * _ROUNDS))
        return times

    times = asyncio.run(measure())
    about = {
        "model": graph.name,
        "model_version": graph.version,
        "backend": graph.backend,
        "engines": engines,
        "runs": sum(map(len, times.values())),
        "machine": f"{platform.system()} {platform.machine()}",
    }
    return Table.from_samples(times, about=about, concurrent=graph.concurrent)


def _batch_counts(step: int, max_batches: int | None, batches: Iterable[int] | None) -> list[int]:
    if batches is None:
        highest = LoadSettings().batch_range(step)[1] if max_batches is None else max_batches
        highest = whole_number("max_batches", highest, step)
        batches = [highest, *(step * groups for groups in _group_counts(highest // step))]
    elif max_batches is not None:
        raise ValidationError("expected batches or max_batches, got both")
    counts = sorted({whole_number("batches", count, step) for count in batches})
    if not counts or any(count % step for count in counts):
        raise ValidationError(f"batches: expected multiples of the batch step {step}, got {counts}")
    return counts


def _group_counts(below: int) -> Iterator[int]:
    # Kernels work in tiles, so a run of 3 can cost as much as one of 4, and no line predicts it.
    groups = 1
    while groups < below:
        yield groups
        groups += 1 if groups < 32 else 1 << (groups.bit_length() - 4)


async def _time_runs(
    queue_pair: QueuePair, model: Model, engines: int, arrays: list[Array], seconds: float
) -> list[float]:
    """Keep every engine busy for `seconds`, and for two runs each at the least."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds

    def ops() -> Iterator[Op]:
        for count in range(_MAX_RUNS_A_ROUND):
            if count >= 2 * engines and loop.time() > deadline:
                return
            yield Op(model, *arrays, copy=False)

    times = []
    async for op in queue_pair.map(ops()):
        if op.error is not None:
            raise op.error
        times.append((op.completed_at or 0.0) - (op.started_at or 0.0))
    return times


async def _time_from_idle(model: Model, arrays: list[Array], seconds: float) -> list[float]:
    """Time lone calls from end to end, each after a pause as long as the one before took."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    times: list[float] = []
    while len(times) < 2 or loop.time() < deadline:
        await asyncio.sleep(times[-1] if times else _FIRST_PAUSE)
        began = loop.time()
        await model.infer(*arrays)
        times.append(loop.time() - began)
    return times
