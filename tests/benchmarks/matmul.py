"""The small function that the overhead benchmarks share, and how they time it."""

import asyncio
import gc
import statistics
import time

import numpy as np

import mldev

_rng = np.random.default_rng(0)
WEIGHTS = _rng.standard_normal((64, 16), np.float32)
SAMPLES = list(_rng.standard_normal((256, 1, 64), np.float32))


def matmul(rows):
    return rows @ WEIGHTS


def graph(**options):
    inputs, outputs = [mldev.TensorInfo((1, 64))], [mldev.TensorInfo((1, 16))]
    return mldev.Graph.from_function(matmul, inputs, outputs, **options)


def check(results):
    """`results[i]` must be the output for `SAMPLES[i]`."""
    expected = matmul(np.concatenate(SAMPLES[: len(results)]))
    np.testing.assert_allclose(np.reshape(results, expected.shape), expected, atol=1e-4)


async def timed(work, ops):
    """Seconds for each of the `ops` ops of `work`, which returns results to check."""
    gc.collect()
    start = time.perf_counter()
    results = await work
    seconds = time.perf_counter() - start
    check(results)
    return seconds / ops


def race(contenders, rounds=7):
    """Each contender's median seconds an op over interleaved rounds, each on a fresh loop."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            times[name].append(asyncio.run(contender()))
    return {name: statistics.median(values) for name, values in times.items()}


def verdict(ratio, target):
    return f"{ratio:.2f}x (target {target:g}x{'' if ratio >= target else ', MISSED'})"
