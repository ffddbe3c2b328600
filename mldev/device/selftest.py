"""A known job for the engines, whose every result is checked."""

import asyncio
import contextlib
from errno import ETIME

import numpy as np

from mldev.core.lifecycle import ModelState
from mldev.core.stats import Counters
from mldev.descriptors.concat import ConcatQueueDescriptor
from mldev.device.catalog import Catalog
from mldev.device.driver import Driver
from mldev.device.endpoint import Endpoint
from mldev.device.settings import LoadSettings
from mldev.engines.local import local_engine
from mldev.engines.program import Program
from mldev.errors import MLDevError
from mldev.graph import GraphBuilder
from mldev.tensor import TensorInfo

TIMEOUT_SECONDS = 5.0
_OPS = 16
_GRACE_SECONDS = 0.25  # For a call that was only just abandoned.


async def run_selftest(driver: Driver, catalog: Catalog) -> int:
    """The model takes no slot and no on-chip bytes, and its ops show in no statistics."""
    await _require_no_stuck_call(driver)
    builder = GraphBuilder("selftest")
    coarse = builder.input(TensorInfo((1, 2), "uint8", scale=0.5))
    fine = builder.input(TensorInfo((1, 2), "uint8", scale=0.25))
    wide = TensorInfo((1, 4), "uint8", scale=0.25)
    graph = builder.build(*builder.add(ConcatQueueDescriptor(axis=1), coarse, fine, outputs=[wide]))
    engine = local_engine(Program(graph, packed=False), driver.clock, driver.threads)
    deployment = catalog.build(graph, engine, LoadSettings(max_batches=4), -1, _OPS, Counters())
    deployment.attach()
    driver.scheduler.move_model(deployment.scheduled, ModelState.STARTED)
    model = Endpoint(deployment)

    samples = np.arange(2 * _OPS, dtype=np.uint8).reshape(_OPS, 1, 2)
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            results = await asyncio.gather(
                *(model.infer(sample, sample) for sample in samples), return_exceptions=True
            )
    except TimeoutError:
        raise MLDevError(f"selftest: no result in {TIMEOUT_SECONDS:g} s", errno=ETIME) from None
    finally:
        deployment.detach()
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, BaseException):
            raise MLDevError(f"selftest: an op failed: {result}") from result
        expected = np.hstack([2 * sample, sample])
        if not np.array_equal(result[0], expected):
            raise MLDevError(f"selftest: expected {expected.tolist()}, got {result[0].tolist()}")
    return _OPS


async def _require_no_stuck_call(driver: Driver) -> None:
    def stuck() -> list[str]:
        return sorted({run.model.name for run in driver.leases if run.abandoned})

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_GRACE_SECONDS):
            while stuck():
                await driver.watchers.wait(driver.clock)
    if names := stuck():
        models = ", ".join(map(repr, names))
        raise MLDevError(f"selftest: an abandoned call of {models} has not returned", errno=ETIME)
