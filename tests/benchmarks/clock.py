"""What virtual time costs in real time, and how closely the real clock follows a timing model."""

import asyncio
import time

import numpy as np

import mldev
from mldev.faults import Corrupt, Delay, Fail
from mldev.timing import Linear

ROW = mldev.TensorInfo((1, 4), "float32")
X = np.ones((1, 4), np.float32)


def doubler(blocking=True):
    return mldev.Graph.from_function(
        lambda x: 2 * x, inputs=[ROW], outputs=[ROW], blocking=blocking
    )


async def flaky_ops():
    faults = [Fail(probability=0.02), Delay(5.0, probability=0.01), Corrupt(probability=0.01)]
    async with mldev.Device(timing=Linear(1.0, 0.25), faults=faults) as device:
        model = await device.deploy(doubler())
        ops = [
            op async for op in device.queue_pairs[0].map(mldev.Op(model, X) for _ in range(5000))
        ]
    right = sum(not op.error and np.array_equal(op.outputs[0], 2 * X) for op in ops)
    assert len(ops) == 5000
    assert 4750 < right < 4950
    return asyncio.get_running_loop().time()


async def idle_hour():
    async with mldev.Device(engines=4, op_timeout=1.0) as device:
        await device.deploy(doubler())
        await asyncio.sleep(3600)
    return asyncio.get_running_loop().time()


async def share_of_modelled_throughput(nb_batches, waiting_runs, blocking):
    timing, runs = Linear(200e-6, 50e-6), 2000
    async with mldev.Device(timing=timing, queue_size=waiting_runs + 1) as device:
        model = await device.deploy(doubler(blocking))
        batch = X.repeat(nb_batches, axis=0)
        device_ops = (mldev.Op(model, batch) for _ in range(runs))
        start = time.perf_counter()
        async for op in device.queue_pairs[0].map(device_ops):
            assert op.outputs[0][0, 0] == 2
        return runs * timing.seconds(nb_batches) / (time.perf_counter() - start)


def main():
    for name, scenario in ("5,000 ops with faults", flaky_ops), ("An idle hour", idle_hour):
        best = float("inf")
        for _ in range(3):
            start = time.perf_counter()
            virtual = mldev.simulate(scenario)
            best = min(best, time.perf_counter() - start)
        print(f"{name}: {virtual:,.0f} virtual seconds in {best * 1e3:.1f} ms")
    print("Share of Linear(200e-6, 50e-6) on the real clock, with 8 runs waiting (3 trials):")
    for where, blocking in ("an engine's thread", True), ("the event loop", False):
        for size in 1, 8:
            shares = [
                asyncio.run(share_of_modelled_throughput(size, 8, blocking)) for _ in range(3)
            ]
            print(f"  runs of {size} on {where}:", ", ".join(f"{s:.1%}" for s in sorted(shares)))


if __name__ == "__main__":
    main()
