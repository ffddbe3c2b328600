"""A graph built by hand: MemCopy, a Concat that rescales, and Debug."""

import asyncio

import numpy as np

import mldev
from mldev.descriptors import ConcatQueueDescriptor, DebugQueueDescriptor, MemCopyQueueDescriptor


def build_graph() -> mldev.Graph:
    builder = mldev.GraphBuilder("join")
    fine = builder.input(mldev.TensorInfo((1, 2, 1), "uint8", scale=0.1, zero_point=7), "fine")
    coarse = builder.input(mldev.TensorInfo((1, 2), "uint8", scale=0.2, zero_point=100), "coarse")

    # MemCopy may change the shape, as long as the element count stays.
    row = mldev.TensorInfo((1, 2), "uint8", scale=0.1, zero_point=7)
    (flat,) = builder.add(MemCopyQueueDescriptor(), fine, outputs=[row])

    # The first input is brought to the output's scale. The second already has it.
    wide = mldev.TensorInfo((1, 4), "uint8", scale=0.2, zero_point=100)
    (joined,) = builder.add(ConcatQueueDescriptor(axis=1), flat, coarse, outputs=[wide])

    # With no callback, Debug prints each batch as Arm NN does.
    (seen,) = builder.add(DebugQueueDescriptor(guid=1, layer_name="join"), joined)
    return builder.build(seen)


async def main() -> None:
    async with mldev.Device() as device:
        model = await device.deploy(build_graph())
        inputs = {"fine": np.uint8([[[2], [6]]]), "coarse": np.uint8([[105, 110]])}
        (real,) = model.dequantize(*await model.infer(inputs))
        print("real values:", " ".join(f"{value:.1f}" for value in real[0]))


if __name__ == "__main__":
    asyncio.run(main())
