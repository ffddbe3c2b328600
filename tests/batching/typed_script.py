"""A user's script, for mypy. In strict mode an ignore that is not needed is an error too."""

import asyncio
from collections.abc import Sequence
from typing import Any, assert_type

import numpy as np
from numpy.typing import NDArray

import mldev
from mldev.timing import Linear


@mldev.batch
def bare(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]


@mldev.batch(max_size=8, length=len)
async def later(texts: Sequence[str]) -> tuple[bytes, ...]:
    return tuple(text.encode() for text in texts)


@mldev.batch(length=lambda text: len(text.split()))
def rows(texts: list[str]) -> NDArray[np.float32]:
    return np.zeros((len(texts), 3), np.float32)


class Scaler:
    @mldev.batch
    def plain(self, values: list[int]) -> list[float]:
        return [value / 2 for value in values]

    @mldev.batch(max_size=4)
    async def later(self, values: list[int]) -> list[str]:
        return [str(value) for value in values]


async def main() -> None:
    assert_type(await bare("a", priority=1, timeout=5), int)
    assert_type(await bare.many(["a"]), list[int])
    assert_type(await asyncio.create_task(later("a")), bytes)
    row: NDArray[Any] = await rows("a")
    assert row.shape == (3,)
    assert_type(await Scaler().plain(1), float)
    assert_type(await Scaler().later.many([1]), list[str])
    assert_type(bare.stats(), mldev.ModelStats)
    async with mldev.Device() as device, bare.on(device, timing=Linear(0.01)) as model:
        assert_type(model, mldev.Model)
        mldev.metrics.Collector(device, bare, Scaler().plain)


async def mistakes() -> None:
    await bare(1)  # type: ignore[arg-type]
    await later.many([1])  # type: ignore[list-item]
    await Scaler().plain("a")  # type: ignore[arg-type]
    mldev.batch(max_size="8")  # type: ignore[call-overload]
