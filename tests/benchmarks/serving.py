"""The decorator: against batching libraries, on texts of mixed lengths, and under overload."""

import asyncio
import contextlib
import time
from functools import partial

import numpy as np
import onnxruntime

import mldev
from benchmarks.batching import (
    CALLERS,
    SIZES,
    async_batcher_callers,
    batched_callers,
    best_settings,
    compare,
    many_callers,
    matmul_list,
)
from benchmarks.matmul import race, verdict
from mldev.timing import Linear
from support.minilm import embedding_server, minilm_file

TEXTS = 192
CARD, PATIENCE, SECONDS = Linear(5e-3, 2e-3), 0.2, 20


async def decorator_callers(size):
    return await many_callers(mldev.batch(matmul_list, max_size=size))


def race_peers():
    waits = (0, 1e-4, 1e-3)
    compare(
        f"{CALLERS} callers of a decorated function",
        best_settings(decorator_callers, SIZES),
        {
            "batched": (best_settings(batched_callers, SIZES, waits), 3.5),
            "async-batcher": (best_settings(async_batcher_callers, SIZES, waits), 1.7),
        },
    )


def pad_minilm():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # Its idle threads spin, which would count as CPU time.
    session = onnxruntime.InferenceSession(minilm_file("onnx/model.onnx"), options)
    model = embedding_server()["MiniLM"](session, minilm_file("tokenizer.json"))
    embed = partial(model.embed.__wrapped__, model)
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(20), 0.8, TEXTS), 3, 256).astype(int)
    texts = [rng.integers(1000, 20000, length).tolist() for length in lengths]
    expected = [embed([text])[0] for text in texts]

    async def cpu_seconds(batched):
        start = time.process_time()
        vectors = await asyncio.gather(*map(batched, texts))
        seconds = time.process_time() - start
        np.testing.assert_allclose(vectors, expected, atol=1e-5)
        return seconds

    ways = {
        "not merged": mldev.batch(embed, max_size=1),
        "merged": mldev.batch(embed),
        "length=len": mldev.batch(embed, length=len),
        "the example's buckets": model.embed,
    }
    times = race({name: partial(cpu_seconds, way) for name, way in ways.items()}, rounds=3)
    print(f"MiniLM, {TEXTS} texts of {lengths.min()} to {lengths.max()} tokens, CPU time a text:")
    for name, seconds in times.items():
        print(f"  {name}: {seconds / TEXTS * 1e3:.1f} ms, {seconds / times['not merged']:.2f}x")
    gain = times["not merged"] / times["the example's buckets"]
    print(f"  speed with buckets against not merging: {verdict(gain, 1)}")


async def answered_in_time(rate, tell_the_device):
    echo = mldev.batch(lambda items: items, timing=CARD)

    async def call():
        with contextlib.suppress(TimeoutError, mldev.OpError):
            async with asyncio.timeout(PATIENCE):
                return await echo(1, timeout=PATIENCE if tell_the_device else None)
        return 0

    calls = []
    for gap in np.random.default_rng(0).exponential(1 / rate, rate * SECONDS):
        await asyncio.sleep(gap)
        calls.append(asyncio.create_task(call()))
    return sum(await asyncio.gather(*calls)) / asyncio.get_running_loop().time()


async def urgent_p99(priority):
    echo, now = mldev.batch(lambda items: items, timing=CARD), asyncio.get_running_loop().time

    async def bulk_caller():
        while True:
            await echo(0)

    async def latency():
        start = now()
        await echo(0, priority=priority)
        return now() - start

    bulk, calls = [asyncio.create_task(bulk_caller()) for _ in range(2000)], []
    for gap in np.random.default_rng(0).exponential(1 / 20, 20 * SECONDS):
        await asyncio.sleep(gap)
        calls.append(asyncio.create_task(latency()))
    p99 = np.percentile(await asyncio.gather(*calls), 99)
    for caller in bulk:
        caller.cancel()
    return p99, (echo.stats().succeeded - len(calls)) / now()


def overload():
    print(f"A card that can serve 464 calls a second, and callers who wait {PATIENCE} s:")
    for rate in (400, 500, 700, 1400):
        alone, told = (mldev.simulate(answered_in_time, rate, tell) for tell in (False, True))
        print(f"  of {rate} a second, asyncio.timeout answers {alone:.0f}, timeout= {told:.0f}")
    print("20 urgent calls a second on it, beside 2,000 bulk callers:")
    for priority in (0, 1):
        p99, bulk = mldev.simulate(urgent_p99, priority)
        print(f"  priority={priority}: p99 {p99 * 1e3:.0f} ms, and {bulk:.0f} bulk calls a second")


if __name__ == "__main__":
    race_peers()
    overload()
    pad_minilm()
