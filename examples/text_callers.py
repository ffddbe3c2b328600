"""Many callers of `infer` share runs of one function of strings."""

import asyncio
from collections.abc import Sequence

import numpy as np

import mldev

run_sizes: list[int] = []


def measure(texts: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Stands for a tokenizer and an embedding model: it takes a whole batch at once."""
    run_sizes.append(len(texts))
    return [text.upper() for text in texts], np.array([len(text) for text in texts], np.int64)


async def main() -> None:
    graph = mldev.Graph.from_function(
        measure,
        inputs=[mldev.TensorInfo((1,), object)],
        outputs=[mldev.TensorInfo((1,), object), mldev.TensorInfo((1,), "int64")],
    )
    async with mldev.Device() as device:
        # merge=True promises that no row's result depends on the other rows.
        model = await device.deploy(graph, merge=True, max_batches=64, max_wait=0.002)

        async def handle_request(text: str) -> str:
            shouted, lengths = await model.infer([text])
            return f"{shouted[0]} has {lengths[0]} characters"

        replies = await asyncio.gather(*(handle_request(f"request {n}") for n in range(200)))

    print(replies[0], replies[-1], sep="\n")
    print(f"{len(replies)} calls took {len(run_sizes)} runs")


if __name__ == "__main__":
    asyncio.run(main())
