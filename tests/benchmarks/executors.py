"""What process engines gain and cost, and whether replacing a model loses ops or memory."""

import asyncio
import gc
import statistics
import time

import numpy as np
import psutil

import mldev

ROW = mldev.TensorInfo((1, 4), "float32")
X = np.ones((1, 4), np.float32)
ROUNDS = 9


def graph(function, inputs=ROW, outputs=ROW):
    return mldev.Graph.from_function(function, [inputs], [outputs])


def count_to(limit):
    total = 0
    for number in range(limit):
        total += number


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


async def seconds_a_call(model, x, calls, callers=1):
    async def call():
        for _ in range(calls // callers):
            await model.infer(x)

    start = time.perf_counter()
    await asyncio.gather(*(call() for _ in range(callers)))
    return (time.perf_counter() - start) / calls


async def two_engines_against_one():
    limit = int(1e5 * 0.005 / min(seconds(lambda: count_to(100_000)) for _ in range(20)))
    busy = graph(lambda x: count_to(limit) or x)
    async with mldev.Device(engines=1) as one, mldev.Device(engines=2) as two:
        models = [await device.deploy(busy, executor="process") for device in (one, two)]
        rounds = [[await seconds_a_call(m, X, 64, 8) for m in models] for _ in range(ROUNDS)]
    ratio = statistics.median(slow / quick for slow, quick in rounds)
    print(f"5 ms of Python, two process engines against one: {ratio:.2f}x (target 1.7x)")


async def added_by_a_process(model, x, calls):
    """Beside the same model on a thread."""
    async with mldev.Device() as device:
        models = [await device.deploy(model, executor=where) for where in (None, "process")]
        rounds = [[await seconds_a_call(m, x, calls) for m in models] for _ in range(ROUNDS)]
    return statistics.median(there - here for here, there in rounds)


async def cost_of_a_process():
    added = await added_by_a_process(graph(lambda x: x), X, 200)
    print(f"A process adds {added * 1e3:.2f} ms to a run with small tensors (target 1 ms)")
    for label, size_in, size_out in ("in", 16, 0), ("out", 0, 16), ("in and out", 16, 16):
        x, y = (np.ones((1, size << 20 or 1), np.uint8) for size in (size_in, size_out))
        infos = [mldev.TensorInfo(each.shape, "uint8") for each in (x, y)]
        added = await added_by_a_process(graph(lambda _, y=y: y, *infos), x, 8)
        copy = statistics.median(seconds(x.copy) + seconds(y.copy) for _ in range(30))
        print(
            f"With 16 MB {label}: {added * 1e3:.1f} ms, "
            f"which is {added / copy:.1f} times a copy of them (target 4)"
        )


def version(number):
    weights = np.full(1 << 20, number, np.float32)
    return graph(lambda x: x * weights[-1])


async def replace_under_load(executor, engines, times=100, callers=64):
    async def call():
        last = 0
        while last < times:
            (y,) = await model.infer(X)
            assert y[0, 0] == int(y[0, 0]) >= 0
            last = y[0, 0]

    memory, process = [], psutil.Process()
    async with mldev.Device(engines=engines) as device, asyncio.TaskGroup() as group:
        model = await device.deploy(version(0), merge=True, executor=executor)
        for _ in range(callers):
            group.create_task(call())
        for number in range(1, times + 1):
            await model.replace(version(number), warmup=X)
            if number % (times // 5) == 0:
                gc.collect()
                memory.append(f"{process.memory_info().rss / 2**20:.0f}")
    stats = model.stats()
    assert not stats.failed
    print(
        f"{times} replacements of 4 MB, executor={executor!r}: {stats.succeeded:,} ops, "
        f"none failed; MiB at each fifth: {' '.join(memory)}"
    )


async def main():
    await two_engines_against_one()
    await cost_of_a_process()
    await replace_under_load(None, engines=2)
    await replace_under_load("process", engines=1)


if __name__ == "__main__":
    asyncio.run(main())
