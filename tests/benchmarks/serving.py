"""The decorator against batching libraries."""

import mldev
from benchmarks.batching import (
    CALLERS,
    SIZES,
    async_batcher_callers,
    batched_callers,
    best_settings,
    compare,
    many_callers,
    matmul_list,
)


async def decorator_callers(size):
    return await many_callers(mldev.batch(matmul_list, max_size=size))


def race_peers():
    waits = (0, 1e-4, 1e-3)
    compare(
        f"{CALLERS} callers of a decorated function",
        best_settings(decorator_callers, SIZES),
        {
            "batched": (best_settings(batched_callers, SIZES, waits), 3.5),
            "async-batcher": (best_settings(async_batcher_callers, SIZES, waits), 1.7),
        },
    )


if __name__ == "__main__":
    race_peers()
