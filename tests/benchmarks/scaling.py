"""The cost of an op through each interface and at each scale, memory, and the loop's stalls."""

import asyncio
import gc
import itertools
import time
from functools import partial

import numpy as np
import psutil

import mldev
from benchmarks.matmul import SAMPLES, check, graph, matmul, race, timed, verdict
from support.corpus import Expected, model_paths

OPS = 16_384


def make_ops(models, count, samples=SAMPLES):
    pairs = zip(itertools.cycle(models), itertools.cycle(samples))
    return (mldev.Op(model, sample) for model, sample in itertools.islice(pairs, count))


def first_outputs(ops):
    return [op.outputs[0] for op in ops][: len(SAMPLES)]


async def bursts(device, models, size=64, count=OPS, samples=SAMPLES):
    """Each round gives every queue pair one burst, then collects them all."""
    source, done = make_ops(models, count, samples), []
    for _ in range(count // size // len(device.queue_pairs)):
        for qp in device.queue_pairs:
            await qp.enqueue_burst(itertools.islice(source, size))
        for qp in device.queue_pairs:
            outputs = first_outputs(await qp.dequeue_burst(size, min_ops=size))
            done += outputs[: len(SAMPLES) - len(done)]
    return done


async def mapped(device, models):
    return first_outputs([op async for op in device.queue_pairs[0].map(make_ops(models, OPS))])


async def mapped_async(device, models):
    async def source():
        for op in make_ops(models, OPS):
            yield op

    return first_outputs([op async for op in device.queue_pairs[0].map(source())])


async def polled(device, models):
    qp, ops, sent, done = device.queue_pairs[0], list(make_ops(models, OPS)), 0, []
    while len(done) < OPS:
        sent += qp.enqueue_burst_nowait(ops[sent : sent + 64])
        done += qp.dequeue_burst_nowait(64)
        await device.poll()
    return first_outputs(done)


async def packed(device, models):
    buffers = await bursts(device, models, samples=[sample.view("u1")[0] for sample in SAMPLES])
    return [models[0].unpack(buffer)[0] for buffer in buffers]


async def measure(drive, count=OPS, models=1, blocking=False, layout="split", **settings):
    async with mldev.Device(**settings) as device:
        deploy = partial(device.deploy, graph(blocking=blocking), merge=True, layout=layout)
        return await timed(drive(device, [await deploy() for _ in range(models)]), count)


async def simulated():
    return await asyncio.to_thread(mldev.simulate, partial(measure, bursts))


def backlog(size, count=100_000):
    drive = partial(bursts, size=size, count=count)
    return partial(measure, drive, count, queue_size=size)


def costs():
    cases = {
        "bursts of 64": partial(measure, bursts),
        "bursts of 1": partial(measure, partial(bursts, size=1, count=2048), 2048),
        "bursts of 1,024": partial(measure, partial(bursts, size=1024)),
        "bursts of 64, packed": partial(measure, packed, layout="packed"),
        "bursts of 64, simulate": simulated,
        "bursts of 64, on a thread": partial(measure, bursts, blocking=True),
        "map": partial(measure, mapped),
        "map, async source": partial(measure, mapped_async),
        "map, on a thread": partial(measure, mapped, blocking=True),
        "polling": partial(measure, polled),
        "polling, on a thread": partial(measure, polled, blocking=True),
        "4,096 ops over 1 queue pair": partial(
            measure, partial(bursts, size=4096), queue_size=4096
        ),
        "4,096 ops over 64 queue pairs": partial(measure, bursts, queue_pairs=64),
        "4,096 ops over 64 models": partial(
            measure, partial(bursts, size=4096), models=64, queue_size=4096
        ),
        "a backlog of 100": backlog(100),
        "a backlog of 100,000": backlog(100_000),
    }
    times = race(cases, rounds=5)
    for name, seconds in times.items():
        print(f"{name:32} {seconds * 1e6:6.2f} us an op")
    for harder, easier in [
        ("bursts of 64, packed", "bursts of 64"),
        ("4,096 ops over 64 queue pairs", "4,096 ops over 1 queue pair"),
        ("4,096 ops over 64 models", "4,096 ops over 1 queue pair"),
        ("a backlog of 100,000", "a backlog of 100"),
    ]:
        print(f"rate of {harder} against {easier}: {verdict(times[easier] / times[harder], 0.5)}")


async def waiting_models(count, calls=20_000):
    """Each of `count` models gets lone calls, all of which wait out `max_wait`."""
    async with mldev.Device() as device:
        loaded = graph(blocking=False)
        models = [await device.deploy(loaded, merge=True, max_wait=1) for _ in range(count)]

        async def caller(index):
            await asyncio.sleep(index / count)
            for _ in range(calls // count):
                result = await models[index].infer(SAMPLES[0])
            return result

        return await cpu_time(asyncio.gather(*map(caller, range(count))), calls)


async def awaiting_engines(count, calls=20_000):
    """Each of `count` engines is in an async function, and they return one by one."""

    async def slow(rows):
        await asyncio.sleep(1)
        return matmul(rows)

    async with mldev.Device(engines=count) as device:
        plain = graph()
        infos = plain.input_infos, plain.output_infos
        model = await device.deploy(mldev.Graph.from_function(slow, *infos, concurrent=True))

        async def caller(index):
            await asyncio.sleep(index / count)
            for _ in range(calls // count):
                result = await model.infer(SAMPLES[0])
            return result

        return await cpu_time(asyncio.gather(*map(caller, range(count))), calls)


async def cpu_time(work, ops):
    start = time.process_time()
    results = await work
    seconds = time.process_time() - start
    check(results[:1])
    return seconds / ops


def crowds():
    for what, measure, few, many in [
        ("models that wait out max_wait", waiting_models, 100, 1000),
        ("engines in async functions", awaiting_engines, 50, 500),
    ]:
        rounds = [[mldev.simulate(measure, count) for count in (few, many)] for _ in range(3)]
        small, large = map(min, zip(*rounds, strict=True))
        print(
            f"{many:,} {what}: {large * 1e6:.0f} us an op; "
            f"rate against {few}: {verdict(small / large, 0.5)}"
        )


async def tensor_size(elements, count, copy):
    info, rows = mldev.TensorInfo((1, elements)), np.ones((1, elements), np.float32)
    async with mldev.Device() as device:
        model = await device.deploy(
            mldev.Graph.from_function(np.negative, [info], [info]), merge=True
        )
        ops = (mldev.Op(model, rows, copy=copy) for _ in range(count))
        start = time.perf_counter()
        async for op in device.queue_pairs[0].map(ops):
            assert op.outputs[0][0, -1] == -1
        seconds = (time.perf_counter() - start) / count
    print(f"map of {info.size:,} byte tensors, copy={copy}: {seconds * 1e6:,.1f} us an op")


async def memory_over_a_long_map(count=1_000_000):
    process, sizes = psutil.Process(), []
    async with mldev.Device() as device:
        model = await device.deploy(graph(), merge=True)
        done = 0
        async for _ in device.queue_pairs[0].map(make_ops([model], count)):
            done += 1
            if done % (count // 10) == 0:
                sizes.append(process.memory_info().rss)
    print(f"memory grew {(sizes[-1] - sizes[0]) / 1e6:.1f} MB from op {count // 10:,} to {done:,}")


async def longest_stall(work):
    """The work's result, and the loop's longest wait with and without full garbage collections."""
    task, waits, phases = asyncio.ensure_future(work), [], []

    def note(phase, info):  # The loop may get its turn while a collection calls back.
        if info["generation"] == 2:
            phases.append(phase)

    gc.callbacks.append(note)
    while not task.done():
        before, start = len(phases), time.perf_counter()
        await asyncio.sleep(0.001)
        wait = (time.perf_counter() - start - 0.001) * 1e3
        waits.append((wait, wait if len(phases) == before else 0))
    gc.callbacks.remove(note)
    whole, own = map(max, zip(*waits, strict=True))
    return task.result(), f"{whole:.1f} ms ({own:.1f} without full garbage collections)"


async def stalls(path):
    expected = Expected(path)

    async def run(qp, model):
        async for op in qp.map(mldev.Op(model, *expected.inputs[0]) for _ in range(64)):
            last = op.outputs
        return last

    async with mldev.Device(engines=2) as device:
        model, loading = await longest_stall(device.deploy(path))
        outputs, running = await longest_stall(run(device.queue_pairs[0], model))
    expected.check(0, outputs)
    print(f"{path.stem} held the loop {loading} loading, and {running} running")


def main():
    for path in model_paths("wide"):
        if path.stem.startswith(("mobilenet_v2", "movenet")):
            asyncio.run(stalls(path))
    asyncio.run(memory_over_a_long_map())
    costs()
    crowds()
    for elements, count in ((1, 100_000), (4 << 20, 64)):
        for copy in (True, False):
            asyncio.run(tensor_size(elements, count, copy))


if __name__ == "__main__":
    main()
