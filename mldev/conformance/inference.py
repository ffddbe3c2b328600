"""`inference_ordered` and `inference_interleave`."""

import asyncio
from collections.abc import Iterator, Sequence

from mldev.conformance.options import FileList, Options
from mldev.conformance.report import Measurement, Report, Result
from mldev.conformance.vectors import Vector
from mldev.core.op import Op
from mldev.device.device import Device
from mldev.device.queue_pair import QueuePair


async def inference_ordered(device: Device, options: Options, report: Report) -> None:
    await _infer(device, [[files] for files in options.filelist], options, report)


async def inference_interleave(device: Device, options: Options, report: Report) -> None:
    await _infer(device, [options.filelist], options, report)


async def _infer(
    device: Device, rounds: Sequence[Sequence[FileList]], options: Options, report: Report
) -> None:
    """The models of one round are loaded together, and share the queue pairs."""
    for flag, wanted, limit in (
        ("queue_pairs", options.queue_pairs, device.info.max_queue_pairs),
        ("queue_size", options.queue_size, device.info.max_desc),
        ("filelist", len(rounds[0]), device.info.max_models),
    ):
        if wanted > limit:
            report.result = Result.UNSUPPORTED
            report.messages.append(f"--{flag}: {wanted} is above the device's limit of {limit}")
            return
    device.configure(queue_pairs=options.queue_pairs, queue_size=options.queue_size)
    async with device:
        for together in rounds:
            vectors = [await _deploy(device, files, options) for files in together]
            report.measurements.append(await _measure(device, vectors, options, report))
            for vector in vectors:
                await _retire(device, vector, options, report)
        if options.stats:
            report.statistics.append(("Device Statistics", dict(device.xstats())))


async def _deploy(device: Device, files: FileList, options: Options) -> Vector:
    graph = await asyncio.to_thread(options.load, files.model)
    # Merging may change the order of a float sum, and a reference is compared byte for byte.
    results = (info for workload in graph.workloads for info in workload.info.output_infos)
    has_floats = any(info.dtype.kind == "f" for info in results)
    return Vector(await device.deploy(graph, merge=False if has_floats else None), files, options)


async def _retire(device: Device, vector: Vector, options: Options, report: Report) -> None:
    name = vector.model.info.name
    if vector.first_problem:
        report.fail(
            f"{name}: {vector.failed_ops} failed ops and {vector.wrong_results} wrong results "
            f"in {options.repetitions}; first, {vector.first_problem}"
        )
    await asyncio.to_thread(vector.write_outputs)
    if options.stats:
        report.statistics.append((f"Model Statistics: {name}", dict(device.xstats(vector.model))))
    await vector.model.stop()
    await vector.model.unload()


async def _measure(
    device: Device, vectors: Sequence[Vector], options: Options, report: Report
) -> Measurement:
    share, remainder = divmod(options.repetitions, options.queue_pairs)
    clock = asyncio.get_running_loop().time
    started = clock()
    latencies = await asyncio.gather(
        *(
            _pump(qp, _bursts(vectors, share + remainder * (index == 0), options), options, report)
            for index, qp in enumerate(device.queue_pairs)
        )
    )
    seconds, ops = clock() - started, options.repetitions * len(vectors)
    return Measurement(
        models=[vector.model.info.name for vector in vectors],
        ops=ops,
        failed_ops=sum(vector.failed_ops for vector in vectors),
        wrong_results=sum(vector.wrong_results for vector in vectors),
        seconds=seconds,
        average_latency=sum(latencies) / ops,
        throughput=ops / seconds if seconds else 0.0,
    )


def _bursts(vectors: Sequence[Vector], repetitions: int, options: Options) -> Iterator[list[Op]]:
    for done in range(0, repetitions, options.burst_size):
        size = min(options.burst_size, repetitions - done)
        for vector in vectors:
            yield [Op(vector.model, *vector.inputs, user=vector) for _ in range(size)]


async def _pump(
    queue_pair: QueuePair, bursts: Iterator[list[Op]], options: Options, report: Report
) -> float:
    """Keep the queue pair full and check all that comes out. Returns the sum of the latencies."""
    clock = asyncio.get_running_loop().time
    waiting = next(bursts, [])
    in_flight, latency = 0, 0.0
    while waiting or in_flight:
        # The form that does not wait takes a prefix, so a burst may be larger than the queue.
        while waiting and (taken := queue_pair.enqueue_burst_nowait(waiting)):
            in_flight += taken
            waiting = waiting[taken:] or next(bursts, [])
        ops = await queue_pair.dequeue_burst(options.burst_size)
        now = clock()
        for op in ops:
            op.user.check(op)
            latency += now - (op.enqueued_at or 0.0)
        in_flight -= len(ops)
        report.advance(len(ops))
    return latency
