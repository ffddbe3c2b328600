"""Every async test in this folder runs unchanged on asyncio, uvloop and the virtual loop."""

import asyncio
import sys

import pytest

import mldev
from support.functions import doubler


def pytest_asyncio_loop_factories(config, item):
    factories = {"asyncio": asyncio.new_event_loop, "virtual": mldev.new_virtual_loop}
    if sys.platform != "win32":
        import uvloop

        factories["uvloop"] = uvloop.new_event_loop
    return factories


@pytest.fixture
async def device():
    async with mldev.Device(queue_pairs=2, queue_size=8) as device:
        yield device


@pytest.fixture
def qp(device):
    return device.queue_pairs[0]


@pytest.fixture
async def model(device):
    return await device.deploy(doubler(), merge=True, max_batches=4)
