"""A long run on threads and processes with cancellation and faults: `soak.py [OPS [DEVICES]]`.

It needs psutil, which the test extra brings, and exits 1 at a lost, crossed or leaked thing.
"""

import asyncio
import collections
import contextlib
import gc
import itertools
import logging
import os
import random
import sys
import threading
import time

import numpy as np
import psutil

import mldev
from mldev import ErrorCode, Op
from mldev.faults import Crash, Delay, Fail, Hang

ROW = mldev.TensorInfo((1, 4), "int64")
POISON = 50_021
POISON_OF_A_CHILD, HANG_OF_A_CHILD = 9973, 17_389
MAX_GROWTH_BYTES = 8 << 20
EXCUSED = {ErrorCode.DEVICE_FAULT, ErrorCode.FLUSHED, ErrorCode.TIMEOUT}


def graph(factor):
    def kernel(x):
        if not (x[:, 0] % POISON).all():
            raise ValueError("poison")
        return factor * x

    return mldev.Graph.from_function(
        kernel, inputs=[ROW], outputs=[ROW], concurrent=factor == 2, name=f"times{factor}"
    )


class Soak:
    def __init__(self, device, models):
        self.device, self.models = device, models
        self.rng, self.serials = random.Random(0), itertools.count(1)
        self.ends = collections.Counter()
        self.in_flight = collections.deque()

    def new_op(self):
        serial, factor = next(self.serials), self.rng.choice([2, 3])
        x = np.full((1 + (serial % 16 == 0), 4), serial, np.int64)
        return Op(self.models[factor], x, user=(x, factor))

    def judge(self, user, error, outputs):
        x, factor = user
        poisoned = x[0, 0] % POISON == 0
        if error is None:
            assert not poisoned
            assert outputs[0].tobytes() == (factor * x).tobytes(), f"op {x[0, 0]} was crossed"
        else:
            assert error.code in EXCUSED or poisoned, error
        self.ends[error.code.name if error else "SUCCESS"] += 1

    def judge_op(self, op):
        self.judge(op.user, op.error, None if op.error else op.outputs)

    def collect(self, ops):
        for op in ops:
            assert op is self.in_flight.popleft(), "a queue pair completed out of order"
            self.judge_op(op)

    async def enqueue(self):
        ops = [self.new_op() for _ in range(self.rng.randint(1, 32))]
        await self.device.queue_pairs[0].enqueue_burst(ops)
        self.in_flight += ops

    async def dequeue(self):
        least = self.rng.randint(1, 16)
        self.collect(await self.device.queue_pairs[0].dequeue_burst(64, min_ops=least))

    async def map(self):
        ops = [self.new_op() for _ in range(self.rng.randint(1, 100))]
        expected = iter(ops)
        async with contextlib.aclosing(self.device.queue_pairs[1].map(ops)) as results:
            async for op in results:
                assert op is next(expected), "map yielded out of order"
                self.judge_op(op)
        assert next(expected, None) is None, "map lost ops"

    async def infer(self):
        op = self.new_op()
        try:
            self.judge(op.user, None, await op.model.infer(op.user[0]))
        except mldev.OpError as error:
            self.judge(op.user, error, None)

    async def repeat(self, call):
        while True:
            try:
                async with asyncio.timeout(self.rng.choice([None] * 6 + [0, 0.001, 0.01])):
                    await call()
            except TimeoutError:
                self.ends["cancelled calls"] += 1
            except mldev.StateError:  # Stopped or crashed, until the operator acts.
                await asyncio.sleep(0.005)

    async def operate(self):
        await asyncio.sleep(0.1)
        await self.device.reset()
        if self.rng.random() < 0.3:
            await self.device.stop(drain=self.rng.random() < 0.5)
            await self.device.reset()
            await self.device.start()


async def soak_one_device(nb_ops):
    faults = [
        Fail(probability=0.002),
        Delay(0.03, probability=0.0002),
        Hang(probability=0.00005),
        Crash(probability=0.00001),
    ]
    memory = {}
    async with mldev.Device(
        queue_pairs=2, queue_size=128, engines=3, op_timeout=0.05, faults=faults, timeline=10_000
    ) as device:
        models = {
            n: await device.deploy(graph(n), merge=True, max_wait=n % 2 / 1e3) for n in (2, 3)
        }
        soak = Soak(device, models)
        async with asyncio.TaskGroup() as group:
            calls = [soak.enqueue, soak.dequeue, soak.map] * 2 + [soak.infer] * 24
            tasks = [group.create_task(soak.repeat(call)) for call in calls]
            while (done := device.stats().enqueued_count) < nb_ops:
                await soak.operate()
                if 10 * done // nb_ops not in memory:
                    gc.collect()
                    memory[10 * done // nb_ops] = psutil.Process().memory_info().rss
            for task in tasks:
                task.cancel()
        await device.reset()
    soak.collect(device.queue_pairs[0].dequeue_burst_nowait(128))
    stats, sizes = device.stats(), list(memory.values())
    print(f"{stats.enqueued_count:,} ops:", dict(soak.ends))
    print("MiB at each tenth:", *(f"{size / 2**20:.1f}" for size in sizes))
    assert not soak.in_flight, "ops were lost"
    assert stats.enqueued_count == stats.dequeued_count + stats.dequeue_err_count, stats
    assert sizes[-1] - sizes[len(sizes) // 3] < MAX_GROWTH_BYTES, "memory grew"


def fragile_graph():
    def kernel(x):
        if not (x[:, 0] % POISON_OF_A_CHILD).all():
            os._exit(1)
        if not (x[:, 0] % HANG_OF_A_CHILD).all():
            time.sleep(3600)
        return 2 * x

    info = mldev.TensorInfo((1, None), "int64")
    return mldev.Graph.from_function(kernel, inputs=[info], outputs=[info])


def model_processes():
    """Not loky's resource trackers, which serve this process to its end."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.status() == psutil.STATUS_ZOMBIE or "--process-name" in child.cmdline():
                found.append(child)
    return found


async def soak_processes(nb_ops):
    """Children die, hang, are killed and are replaced, and only guilty ops may fail by that."""
    rng, serials, ends = random.Random(0), iter(range(1, nb_ops + 1)), collections.Counter()

    async def call():
        for serial in serials:
            x = np.full((1, 4 if serial % 64 else 20_000), serial, np.int64)
            try:
                (y,) = await model.infer(x, timeout=3)
            except mldev.OpError as error:
                excused = error.code is ErrorCode.TIMEOUT or "SIGKILL" in error.message
                if serial % POISON_OF_A_CHILD and not excused:
                    raise
                ends[error.code.name] += 1
            else:
                assert y.tobytes() == (2 * x).tobytes(), f"op {serial} was crossed"
                ends["SUCCESS"] += 1

    async def operate():
        while True:
            await asyncio.sleep(1)
            await model.replace(fragile_graph())
            with contextlib.suppress(psutil.NoSuchProcess):
                rng.choice(model_processes()).kill()
            ends["replacements and kills"] += 1

    async with mldev.Device(engines=2) as device, asyncio.TaskGroup() as group:
        model = await device.deploy(fragile_graph(), executor="process", merge=True, max_batches=8)
        operator = group.create_task(operate())
        await asyncio.gather(*(call() for _ in range(24)))
        operator.cancel()
    print(f"{nb_ops:,} ops in processes:", dict(ends))
    assert ends["SUCCESS"] > 0.98 * nb_ops, "too few ops succeeded"


async def soak_processes_for_leaks(nb_ops):
    logging.getLogger("mldev").setLevel(logging.ERROR)
    await soak_processes(1)  # It starts the resource trackers.
    before = await resources()
    await soak_processes(nb_ops)
    after = await resources()
    print(f"Before: {before}. After: {after}.")
    assert after == before


async def use_a_device(number):
    """Each way of leaving the block takes its turn."""
    fault = [Fail(), Hang(), Crash(), Delay(0.001), Delay(0)][number % 5]
    async with mldev.Device(engines=2, faults=[fault]) as device:
        model = await device.deploy(graph(2))
        ops = [Op(model, np.ones((1, 4), np.int64)) for _ in range(4)]
        await device.queue_pairs[0].enqueue_burst(ops)
        await device.queue_pairs[0].dequeue_burst(4, timeout=0.001)
        if number % 3 == 1:
            raise KeyError
        if number % 3 == 2:
            asyncio.current_task().cancel()


async def resources():
    await asyncio.sleep(0.5)  # An abandoned run may still be ending.
    gc.collect()
    return {
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "files": psutil.Process().num_fds(),
        "processes": len(model_processes()),
        "devices": sum(type(thing) is mldev.Device for thing in gc.get_objects()),
    }


async def soak_many_devices(count):
    before = await resources()
    for number in range(count):
        (end,) = await asyncio.gather(use_a_device(number), return_exceptions=True)
        assert isinstance(end, None | KeyError | asyncio.CancelledError | mldev.MLDevError), end
    del end
    after = await resources()
    print(f"Before {count:,} devices: {before}. After: {after}.")
    assert after == before


def main(nb_ops=1_000_000, nb_devices=1000):
    start = time.perf_counter()
    asyncio.run(soak_one_device(nb_ops))
    asyncio.run(soak_many_devices(nb_devices))
    asyncio.run(soak_processes_for_leaks(nb_ops // 10))
    print(f"Passed in {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
