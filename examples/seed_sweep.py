"""A client with a rare bug, which a sweep of seeds finds and one seed replays.

python examples/seed_sweep.py                      # sweep, then replay
pytest examples/seed_sweep.py --mldev-seeds=100    # the same under pytest
"""

import numpy as np
import pytest

import mldev
from mldev.faults import Fail
from mldev.timing import Linear

DEVICE = {"timing": Linear(0.002, 0.001), "faults": [Fail(probability=0.005)]}


async def buggy_client(queue_pair, ops):
    """The bug: a retried op goes to the back of the queue, so later results move up a place."""
    await queue_pair.enqueue_burst(ops)
    results = []
    while len(results) < len(ops):
        for op in await queue_pair.dequeue_burst(len(ops)):
            if op.error:
                await queue_pair.enqueue_burst([op])
            else:
                results.append(op.outputs[0])
    return results


async def fixed_client(queue_pair, ops):
    await buggy_client(queue_pair, ops)
    return [op.outputs[0] for op in ops]


async def squares(device, client):
    row = mldev.TensorInfo((1,), "int64")
    model = await device.deploy(mldev.Graph.from_function(np.square, inputs=[row], outputs=[row]))
    ops = [mldev.Op(model, np.array([number], np.int64)) for number in range(8)]
    return [result.item() for result in await client(device.queue_pairs[0], ops)]


EXPECTED = [0, 1, 4, 9, 16, 25, 36, 49]


@pytest.mark.mldev_virtual
@pytest.mark.mldev_device(**DEVICE)
@pytest.mark.parametrize("client", [buggy_client, fixed_client])
async def test_results_keep_their_order(mldev_device, client):
    assert await squares(mldev_device, client) == EXPECTED


async def trial(client, seed):
    async with mldev.Device(seed=seed, **DEVICE) as device:
        return await squares(device, client)


def main():
    for client in buggy_client, fixed_client:
        failing = [seed for seed in range(100) if mldev.simulate(trial, client, seed) != EXPECTED]
        print(f"{client.__name__} fails on {len(failing)} of 100 seeds.")
        if failing:
            print(f"Seed {failing[0]} replays it:", mldev.simulate(trial, client, failing[0]))


if __name__ == "__main__":
    main()
