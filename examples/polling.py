"""A polling loop in the style of DPDK: neither call waits, and a short enqueue is retried.

Ops and their buffers are made once, lent to the device, and used again after each dequeue.
"""

import asyncio

import numpy as np

import mldev
from mldev.demo import tone_samples, tones_model

BURST = 32
POOL_SIZE = 96  # More than the queue holds, so some enqueues come up short.


async def main() -> None:
    clips, labels = tone_samples(1000)
    received = finished = correct = short_enqueues = 0

    async with mldev.Device(queue_size=48) as device:
        model = await device.deploy(tones_model())
        (queue_pair,) = device.queue_pairs
        free = [
            mldev.Op(model, clips[:1].copy(), outputs=[np.empty((1, 8), np.int8)], copy=False)
            for _ in range(POOL_SIZE)
        ]
        ready: list[mldev.Op] = []

        while finished < len(clips):
            while free and len(ready) < BURST and received < len(clips):
                op = free.pop()
                op.inputs[0][0], op.user = clips[received], labels[received]
                ready.append(op)
                received += 1

            del ready[: queue_pair.enqueue_burst_nowait(ready)]
            short_enqueues += bool(ready)

            for op in queue_pair.dequeue_burst_nowait(BURST):
                if op.status is mldev.OpStatus.SUCCESS:
                    correct += op.outputs[0].argmax() == op.user
                else:
                    print(op.error)
                finished += 1
                free.append(op)

            await device.poll()  # The device shares this event loop, so give it a turn.

    print(f"{finished} ops, accuracy {correct / finished:.1%}, {short_enqueues} short enqueues")


if __name__ == "__main__":
    asyncio.run(main())
