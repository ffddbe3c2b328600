"""Decorated functions in other processes, though their names lead to their wrappers."""

import asyncio
import os
import subprocess
import sys
import threading

import psutil
import pytest

import mldev
from mldev import ErrorCode
from support.batched_functions import Scaler, obey

SCRIPT = """
import asyncio, os, mldev

@mldev.batch(executor="process")
def where(items):
    return [os.getpid() for _ in items] if where.name == "where" else None

class Local:
    @mldev.batch(executor="process")
    def where(self, items):
        return [os.getpid() for _ in items] if isinstance(self, Local) else None

async def main():
    print(len({os.getpid(), await where(1), await Local().where(1)}))

asyncio.run(main())
"""


def test_a_function_of_a_module_runs_in_a_child_that_ends_with_the_loop():
    async def main():
        with pytest.raises(mldev.OpError, match="still loading"):
            await obey("go", timeout=1e-3)
        first = await obey("go")
        orders = ["go", "raise", "skip", "exit", "go"]
        _, own, wrong, died, last = await asyncio.gather(*map(obey, orders), return_exceptions=True)
        assert (type(own), own.args) == (KeyError, ("as ordered",))
        assert (wrong.code, died.code) == (ErrorCode.INVALID_OUTPUT, ErrorCode.KERNEL_FAILED)
        assert isinstance(last, int)
        with pytest.raises(mldev.OpError, match="TIMEOUT"):
            await obey("hang", timeout=0.5)
        return first, await obey("go")

    pids = asyncio.run(main())
    assert len({os.getpid(), *pids}) == 3
    assert not any(map(psutil.pid_exists, pids))


async def test_a_method_takes_its_instance_along():
    result, pid = await Scaler(3).scale(2)
    assert result == 6
    assert pid != os.getpid()


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("3\n", "")


async def test_what_cannot_be_pickled_is_refused_at_the_first_call():
    lock = threading.Lock()
    with pytest.raises(mldev.ModelError, match="cannot be pickled"):
        await mldev.batch(lambda items: lock and items, executor="process")(1)
    with pytest.raises(mldev.ValidationError, match="executor"):
        mldev.batch(executor="processes")
