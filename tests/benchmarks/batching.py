"""mldev's overhead against batching libraries and hand-written batchers, each at its best size."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np
from async_batcher.batcher import AsyncBatcher
from batched.aio import AsyncBatchProcessor

import mldev
from benchmarks.matmul import SAMPLES, graph, matmul, race, timed, verdict

CALLERS, CALLS_EACH = 256, 60
BURST, BURSTS = 64, 500
SIZES = (64, 128, 256)


def matmul_list(items):
    return list(matmul(np.concatenate(items)))


async def many_callers(call):
    async def caller(sample):
        for _ in range(CALLS_EACH):
            result = await call(sample)
        return result

    async def everyone():
        return await asyncio.gather(*map(caller, SAMPLES[:CALLERS]))

    await call(SAMPLES[0])
    return await timed(everyone(), CALLERS * CALLS_EACH)


async def mldev_callers(size):
    async with mldev.Device() as device:
        model = await device.deploy(graph(), merge=True, max_batches=size)
        return await many_callers(model.infer)


async def batched_callers(size, wait):
    return await many_callers(
        AsyncBatchProcessor(matmul_list, batch_size=size, timeout_ms=wait * 1e3)
    )


async def async_batcher_callers(size, wait):
    class Batcher(AsyncBatcher):
        def process_batch(self, batch):
            return matmul_list(batch)

    return await many_callers(Batcher(max_batch_size=size, max_queue_time=wait).process)


@contextlib.asynccontextmanager
async def hand_written(size, executor):
    """The least that a batcher can do: no copies, checks, bounds, errors or statistics."""
    loop, queue = asyncio.get_running_loop(), asyncio.Queue()

    def submit(sample):
        future = loop.create_future()
        queue.put_nowait((sample, future))
        return future

    async def serve():
        while True:
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), size - 1))]
            rows = np.concatenate([sample for sample, _ in batch])
            out = await loop.run_in_executor(executor, matmul, rows) if executor else matmul(rows)
            for (_, future), result in zip(batch, out, strict=True):
                future.set_result(result)

    server = asyncio.create_task(serve())
    yield submit
    server.cancel()


async def hand_written_callers(size):
    with ThreadPoolExecutor(1) as executor:
        async with hand_written(size, executor) as submit:
            return await many_callers(submit)


async def bursts_of(burst):
    async def all_bursts():
        for _ in range(BURSTS):
            results = await burst(SAMPLES[:BURST])
        return results

    return await timed(all_bursts(), BURST * BURSTS)


async def mldev_bursts():
    async with mldev.Device() as device:
        model = await device.deploy(graph(blocking=False), merge=True, max_batches=BURST)
        qp, Op = device.queue_pairs[0], mldev.Op

        async def burst(samples):
            await qp.enqueue_burst([Op(model, sample) for sample in samples])
            return [op.outputs[0] for op in await qp.dequeue_burst(BURST, min_ops=BURST)]

        return await bursts_of(burst)


async def hand_written_bursts(gather):
    async with hand_written(BURST, None) as submit:

        async def burst(samples):
            futures = [submit(sample) for sample in samples]
            return await asyncio.gather(*futures) if gather else [await each for each in futures]

        return await bursts_of(burst)


async def one_caller(call, count=2000):
    async def calls():
        for _ in range(count):
            result = await call(SAMPLES[0])
        return [result]

    await call(SAMPLES[0])
    return await timed(calls(), count)


async def mldev_alone():
    async with mldev.Device() as device:
        return await one_caller((await device.deploy(graph(), merge=True)).infer)


def best_settings(contender, *choices):
    trials = race({each: partial(contender, *each) for each in product(*choices)}, rounds=3)
    return partial(contender, *min(trials, key=trials.get))


def compare(title, ours, peers):
    times = race({"mldev": ours} | {name: peer for name, (peer, _) in peers.items()}, rounds=11)
    print(f"{title}: {1e-3 / times['mldev']:.0f} k ops/s, {times['mldev'] * 1e6:.2f} us an op")
    for name, (_, target) in peers.items():
        ratio = times[name] / times["mldev"]
        print(f"  against {name} ({1e-3 / times[name]:.0f} k ops/s): {verdict(ratio, target)}")


def main():
    waits = (0, 1e-4, 1e-3)
    compare(
        f"{CALLERS} callers of infer, on a thread",
        best_settings(mldev_callers, SIZES),
        {
            "batched": (best_settings(batched_callers, SIZES, waits), 2.5),
            "async-batcher": (best_settings(async_batcher_callers, SIZES, waits), 2.5),
            "a hand-written batcher": (best_settings(hand_written_callers, SIZES), 1.2),
        },
    )
    compare(
        f"Bursts of {BURST}, inline",
        mldev_bursts,
        {
            "futures and gather": (partial(hand_written_bursts, True), 2),
            "futures awaited in turn": (partial(hand_written_bursts, False), 1),
        },
    )
    to_thread = partial(one_caller, partial(asyncio.to_thread, matmul))
    compare("One caller alone", mldev_alone, {"asyncio.to_thread": (to_thread, 0.67)})


if __name__ == "__main__":
    main()
