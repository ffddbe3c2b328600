import asyncio
import contextlib
import logging

import pytest

from mldev import Device, OpError
from mldev.faults import Crash, Fail
from support.functions import call, doubler, graph_of, sample

pytestmark = pytest.mark.mldev_virtual


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, "mldev")
    return lambda level: [each.getMessage() for each in caplog.records if each.levelno == level]


async def test_a_failed_op_is_logged_without_its_data(lines):
    def leak(rows):
        raise ValueError(f"bad {rows}")

    async with Device() as device:
        with pytest.raises(OpError, match="4711"):
            await (await device.deploy(graph_of(leak))).infer(sample(4711))
    assert lines(logging.DEBUG) == ["an op of model 'leak' ended KERNEL_FAILED"]
    assert lines(logging.WARNING) == []


async def test_a_crash_is_one_warning(lines):
    async with Device(faults=[Crash()]) as device:
        with pytest.raises(OpError):
            await (await device.deploy(doubler())).infer(sample(0))
        await device.reset()
    (warning,) = lines(logging.WARNING)
    assert "crashed with InjectedCrash" in warning


@pytest.mark.parametrize(("lingers", "warnings"), [(0.1, 0), (5, 1)])
async def test_only_a_call_that_stays_stuck_is_a_warning(lines, lingers, warnings):
    async def resists(rows):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
        await asyncio.sleep(lingers)
        return rows

    async with Device() as device:
        with pytest.raises(OpError, match="TIMEOUT"):
            await (await device.deploy(graph_of(resists))).infer(sample(0), timeout=1)
        await asyncio.sleep(10)
    assert ["'resists' is stuck" in line for line in lines(logging.WARNING)] == [True] * warnings


async def test_a_fault_rule_for_a_model_that_never_ran_is_logged_at_the_close(caplog):
    rules = [Fail(model=name) for name in ("idle", "gone", "misspelt")]
    async with Device(faults=rules) as device:
        await device.deploy(doubler(), name="idle")
        gone = await device.deploy(doubler(), name="gone")
        await call(gone)
        await gone.stop()
        await gone.unload()
    await device.close()
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "'misspelt'" in warning.getMessage()
