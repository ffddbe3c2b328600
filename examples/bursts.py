"""Burst inference with the calls that wait.

One task feeds a queue pair and another drains it. The queue's size is the back-pressure.
"""

import asyncio

import numpy as np

import mldev
from mldev.demo import tone_samples, tones_model

BURST = 32


async def main() -> None:
    clips, labels = tone_samples(1000)
    found = np.full(len(clips), -1)

    async with mldev.Device(queue_size=4 * BURST) as device:
        model = await device.deploy(tones_model(), max_batches=BURST)
        (queue_pair,) = device.queue_pairs

        async def feed() -> None:
            ops = [mldev.Op(model, clip[np.newaxis], user=i) for i, clip in enumerate(clips)]
            for start in range(0, len(ops), BURST):
                await queue_pair.enqueue_burst(ops[start : start + BURST])  # Waits for room.

        async def drain() -> None:
            remaining = len(clips)
            while remaining:
                for op in await queue_pair.dequeue_burst(BURST):  # Waits for one op at least.
                    found[op.user] = op.outputs[0].argmax()  # A failed op would raise here.
                    remaining -= 1

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(feed())
            tasks.create_task(drain())

        print(f"{device.stats().dequeued_count} ops, accuracy {np.mean(found == labels):.1%}")


if __name__ == "__main__":
    asyncio.run(main())
