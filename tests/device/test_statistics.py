"""`model.stats()`."""

import asyncio
import contextlib
import sys
import threading
from itertools import pairwise

import attrs
import numpy as np
import pytest

import mldev
from mldev import ErrorCode
from mldev.device.statistics import combined
from mldev.faults import Fail
from mldev.timing import Linear

SAMPLE = np.zeros(1, np.float32)


def virtually(test):
    return lambda: mldev.simulate(test)


def really(test):
    return lambda: asyncio.run(test())


def graph(function=np.negative):
    return mldev.Graph.from_function(function, [mldev.TensorInfo((1,))], [mldev.TensorInfo((1,))])


def depths(stats):
    return stats.waiting, stats.queued, stats.running, stats.stuck


@virtually
async def test_every_figure_of_a_known_schedule():
    async with mldev.Device(queue_size=6, faults=[Fail(times=1)]) as device:
        model = await device.deploy(graph(), merge=True, max_batches=4, timing=Linear(0.1))
        at_first = model.stats()
        calls = asyncio.gather(*(model.infer(SAMPLE) for _ in range(9)), return_exceptions=True)
        await asyncio.sleep(0.05)
        assert depths(model.stats()) == (3, 2, 4, 0)
        await calls
    stats = model.stats()
    assert (depths(stats), stats.succeeded) == ((0, 0, 0, 0), 8)
    assert stats.failed == {ErrorCode.DEVICE_FAULT: 1}
    assert (stats.batch_size.sum, stats.queue_wait.count) == (9, 9)
    assert stats.run_time.mean == pytest.approx(0.1)
    runs = stats.run_time.count
    assert (stats.run_time.buckets[0.05], stats.run_time.buckets[0.1]) == (0, runs)
    assert at_first == combined([])
    assert at_first.run_time.mean is None
    assert combined([stats, at_first]) == stats
    assert combined([stats, stats]).run_time.buckets[0.1] == 2 * runs
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        stats.succeeded = 0


@virtually
async def test_waits_and_dropped_ops():
    async with mldev.Device() as device:
        model = await device.deploy(graph(), timing=Linear(1.0))
        calls = [model.infer(SAMPLE, timeout=timeout) for timeout in (9, 1.5, 9, 9)]
        await asyncio.gather(*calls, return_exceptions=True)
    stats = model.stats()
    assert (stats.failed, stats.dropped) == ({ErrorCode.TIMEOUT: 1}, 1)
    assert (stats.queue_wait.count, stats.queue_wait.sum) == (3, 0 + 1 + 2)


@really
async def test_an_abandoned_call_is_stuck_until_it_returns():
    entered, release = threading.Event(), threading.Event()
    async with mldev.Device() as device:
        model = await device.deploy(graph(lambda x: entered.set() or (release.wait(60) and x)))
        call = asyncio.create_task(model.infer(SAMPLE))
        await asyncio.to_thread(entered.wait)
        call.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await call
        assert depths(model.stats()) == (0, 0, 0, 1)
        release.set()
        await model.infer(SAMPLE)
        assert depths(model.stats()) == (0, 0, 0, 0)


@really
async def test_another_thread_reads_counts_that_only_grow():
    done, interval = threading.Event(), sys.getswitchinterval()

    def scrape():
        seen = []
        while not done.wait(1e-4):
            seen.append(model.stats())
        return [*seen, model.stats()]

    async def caller(priority):
        for _ in range(20):
            with contextlib.suppress(mldev.OpError):
                await model.infer(SAMPLE, priority=priority)

    async with mldev.Device(queue_size=1, faults=[Fail(probability=0.2)]) as device:
        model = await device.deploy(graph(), merge=True)
        scraping = asyncio.create_task(asyncio.to_thread(scrape))
        sys.setswitchinterval(1e-5)
        try:
            await asyncio.gather(*(caller(n % 25) for n in range(50)))
        finally:
            done.set()
            sys.setswitchinterval(interval)
    seen = await scraping
    ended = [stats.succeeded + sum(stats.failed.values()) for stats in seen]
    assert (sorted(ended), ended[-1]) == (ended, 1000)
    assert len(set(ended)) > 2
    for stats in seen:
        assert all(0 <= depth <= 50 for depth in depths(stats))
        counts = [*stats.queue_wait.buckets.values(), stats.queue_wait.count]
        assert all(low <= high for low, high in pairwise(counts))
