"""Before Python 3.13, Windows' monotonic clock, which asyncio reads, ticks every 15.6 ms."""

import asyncio
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

import mldev
from mldev import harness
from mldev.timing import Linear
from support.functions import call, doubler, graph_of, ops_of, run_all

TICK_NS = 15_625_000
BUSY = 0.002


@pytest.fixture(autouse=True)
def windows_clock(monkeypatch):
    """It also has another zero than `perf_counter`."""
    fine_ns, real_info = time.monotonic_ns, time.get_clock_info
    coarse = SimpleNamespace(implementation="GetTickCount64()", resolution=TICK_NS / 1e9)

    def coarse_ns():
        return (fine_ns() // TICK_NS + 64_000) * TICK_NS

    monkeypatch.setattr(time, "monotonic_ns", coarse_ns)
    monkeypatch.setattr(time, "monotonic", lambda: coarse_ns() / 1e9)
    monkeypatch.setattr(
        time, "get_clock_info", lambda n: coarse if n == "monotonic" else real_info(n)
    )


def busy(rows):
    time.sleep(BUSY)
    return rows * 2


def test_short_runs_are_timed_finely_and_on_the_loops_scale():
    async def main():
        async with mldev.Device() as device:
            model = await device.deploy(graph_of(busy))
            before = asyncio.get_running_loop().time()
            ops = await run_all(device.queue_pairs[0], ops_of(model, range(20)))
            assert model.stats().run_time.buckets[0.001] == 0
            return before, ops, asyncio.get_running_loop().time()

    before, ops, after = asyncio.run(main())
    assert min(op.completed_at - op.started_at for op in ops) >= BUSY
    assert (
        before - TICK_NS / 1e9 <= ops[0].enqueued_at < ops[-1].completed_at <= after + TICK_NS / 1e9
    )


@pytest.mark.parametrize("wait", ["timing", "max_wait", "timeout", "room", "dequeue"])
def test_no_wait_ends_early(wait):
    """Asyncio fires a timer as much as a tick before its time."""
    options = {"timing": {"timing": Linear(0.01)}, "max_wait": {"max_wait": 0.01}}

    async def main():
        async with mldev.Device(queue_size=1) as device:
            model = await device.deploy(
                doubler(), merge=True, **options.get(wait, {"timing": Linear(60)})
            )
            ahead = asyncio.gather(*[call(model)] if wait == "room" else [])
            ticker = asyncio.create_task(keep_the_loop_awake())
            waits = []
            for _ in range(5):
                began = time.perf_counter()
                if wait == "dequeue":
                    await device.queue_pairs[0].dequeue_burst(1, timeout=0.01)
                else:
                    await call(model, timeout=None if wait in options else 0.01)
                waits.append(time.perf_counter() - began)
            await device.reset()
            await ahead
            ticker.cancel()
        return min(waits)

    async def keep_the_loop_awake():
        while True:
            await asyncio.sleep(0)

    assert asyncio.run(main()) >= 0.01


def test_a_kernel_that_is_shorter_than_a_tick_stays_off_the_loop(monkeypatch):
    builder, threads = mldev.GraphBuilder(), []
    row = builder.input(mldev.TensorInfo((1, 2)))
    graph = builder.build(*builder.add(mldev.descriptors.ConcatQueueDescriptor(axis=1), row, row))
    compute = mldev.engines.program.Program._call

    def slow_kernel(program, job):
        threads.append(threading.current_thread())
        time.sleep(BUSY)
        return compute(program, job)

    async def main():
        async with mldev.Device() as device:
            model = await device.deploy(graph)
            for _ in range(20):
                await model.infer(np.ones((1, 2), "float32"))

    monkeypatch.setattr(mldev.engines.program.Program, "_call", slow_kernel)
    asyncio.run(main())
    assert len(threads) == 20
    assert threading.current_thread() not in threads


def test_a_profile_sees_runs_that_are_shorter_than_a_tick():
    table = harness.profile(graph_of(busy), batches=[1], seconds=0)
    assert min(table.spread[1]) >= BUSY
