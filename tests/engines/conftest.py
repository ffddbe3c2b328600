import pytest

import mldev
from support.processes import children


@pytest.fixture
async def device():
    """Its children must end with it."""
    before = children()
    async with mldev.Device() as device:
        yield device
    assert children() <= before
