"""A decorated function's devices come with a loop or an instance, and go with it."""

import asyncio
import copy
import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest

import mldev


def double(items):
    return [2 * item for item in items]


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __eq__(self, other):  # Equal, and so not hashable: neither may matter.
        return True

    @mldev.batch(max_size=8)
    def scale(self, items):
        return [self.factor * item for item in items]

    @mldev.batch
    async def scale_later(self, items):
        return [self.factor * item for item in items]

    @staticmethod
    @mldev.batch
    def negate(items):
        return [-item for item in items]


def run_on_a_bare_loop(coroutine):
    loop = asyncio.new_event_loop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


def run_on_uvloop(coroutine):
    with asyncio.Runner(loop_factory=pytest.importorskip("uvloop").new_event_loop) as runner:
        return runner.run(coroutine)


def run_virtually(coroutine):
    return mldev.simulate(lambda: coroutine)


async def until_only_this_task_is_left():
    async with asyncio.timeout(30):
        while len(asyncio.all_tasks()) > 1:
            await asyncio.sleep(0.001)


@pytest.mark.parametrize("run", [asyncio.run, run_on_a_bare_loop, run_on_uvloop, run_virtually])
def test_each_loop_has_a_device_that_ends_with_it(run, caplog):
    batched, references, threads = mldev.batch(double), [], set(threading.enumerate())

    async def main():
        assert await batched.many(range(5)) == double(range(5))
        (model,) = batched.models
        references.extend(map(weakref.ref, [model, asyncio.get_running_loop()]))

    for _ in range(3):
        run(main())
    gc.collect()
    assert [reference() for reference in references] == [None] * 6
    assert set(threading.enumerate()) <= threads
    assert (batched.stats().succeeded, caplog.records) == (15, [])


@pytest.mark.parametrize("turns", range(8))
@pytest.mark.parametrize("run", [asyncio.run, run_virtually])
def test_a_loop_may_end_at_any_step_of_the_start(run, turns, caplog):
    batched, tasks = mldev.batch(double), []

    async def main():
        tasks.append(asyncio.create_task(batched(1)))
        for _ in range(turns):
            await asyncio.sleep(0)

    run(main())
    assert (batched.models, caplog.records) == ((), [])
    assert run(batched(2)) == 4


def test_a_script_that_never_closes_its_loop_ends_in_silence():
    script = (
        "import asyncio, mldev\n"
        "same = mldev.batch(lambda items: items)\n"
        "loop = asyncio.new_event_loop()\n"
        "print(loop.run_until_complete(same(7)))"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "7\n", "")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot fork")
def test_a_child_that_a_caller_forks_gets_a_device_of_its_own():
    script = (
        "import asyncio, os, mldev\n"
        "where = mldev.batch(lambda items: [os.getpid()] * len(items))\n"
        "async def main():\n"
        "    await where(0)\n"
        "    if os.fork() == 0:\n"
        "        os._exit(asyncio.run(where(0, timeout=30)) != os.getpid())\n"
        "    print(os.wait()[1], await where(0) == os.getpid())\n"
        "asyncio.run(main())"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "0 True\n", result.stderr


def test_loops_on_several_threads_never_overlap_calls_of_the_function():
    inside = threading.Lock()

    @mldev.batch(max_size=4)
    def alone(items):
        assert inside.acquire(blocking=False)
        threading.Event().wait(0.0005)
        inside.release()
        return double(items)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: asyncio.run(alone.many(range(40))), range(8)))
    assert results == [double(range(40))] * 8
    assert (alone.stats().succeeded, alone.stats().failed) == (320, {})


def test_two_loops_that_take_turns_on_one_thread():
    @mldev.batch
    async def where(items):
        return [asyncio.get_running_loop()] * len(items)

    with asyncio.Runner() as first, asyncio.Runner() as second:
        for runner in (first, first, second, first, second):
            assert runner.run(where(0)) is runner.get_loop()


async def test_a_dropped_function_ends_its_device():
    assert await mldev.batch(double)(1) == 2
    await until_only_this_task_is_left()


async def test_an_object_that_wraps_its_own_bound_method_is_not_kept_alive():
    class Service:
        def __init__(self):
            self.call = mldev.batch(self.compute, length=lambda item: self.size)
            self.size = 1

        def compute(self, items):
            return items

    service = Service()
    reference = weakref.ref(service)
    assert await service.call(1) == 1
    del service
    gc.collect()
    assert reference() is None
    await until_only_this_task_is_left()


@pytest.mark.parametrize("name", ["scale", "scale_later"])
async def test_each_instance_has_its_own_batches_and_is_not_kept_alive(name):
    before = getattr(Scaler, name).stats().succeeded
    two, three = Scaler(2), Scaler(3)
    calls = [getattr(each, name)(n) for n in range(4) for each in (two, three)]
    assert await asyncio.gather(*calls) == [0, 0, 2, 3, 4, 6, 6, 9]
    assert getattr(two, name).stats().batch_size.mean == 4
    assert vars(two) == {"factor": 2}
    assert await getattr(copy.deepcopy(three), name)(1) == 3
    assert await getattr(Scaler(5), name)(1) == 5
    reference = weakref.ref(two)
    del two, three
    assert reference() is None
    await until_only_this_task_is_left()
    assert getattr(Scaler, name).stats().succeeded == before + 10


async def test_a_static_method_and_a_class_with_slots():
    class Slotted:
        __slots__ = ()
        same = mldev.batch(lambda self, items: items)

    assert (await Scaler.negate(1), await Scaler(2).negate(2)) == (-1, -2)
    with pytest.raises(mldev.ValidationError, match="__slots__ need __weakref__"):
        await Slotted().same(1)


async def test_a_crash_costs_only_the_calls_in_flight():
    @mldev.batch
    def fragile(items):
        return sys.exit(1) if 0 in items else items

    for _ in range(2):
        with pytest.raises(mldev.OpError, match="DEVICE_FAULT"):
            await fragile(0)
        assert await fragile(1) == 1


@pytest.mark.mldev_virtual
async def test_a_crash_that_no_caller_sees_costs_no_call():
    @mldev.batch
    async def fragile(items):
        try:
            return await asyncio.sleep(items[0], items)
        except asyncio.CancelledError:
            pytest.fail("This is no Exception.")

    with pytest.raises(mldev.OpError, match="TIMEOUT"):
        await fragile(2, timeout=1)
    await asyncio.sleep(1)
    assert await fragile(1) == 1


async def test_it_starts_again_after_all_tasks_were_cancelled():
    batched = mldev.batch(double)
    await batched(1)
    for task in asyncio.all_tasks() - {asyncio.current_task()}:
        task.cancel()
    await until_only_this_task_is_left()
    assert await batched(2) == 4


async def test_a_start_that_fails_tells_every_caller_and_leaves_nothing():
    batched = mldev.batch(double, pin=[3])
    for error in await asyncio.gather(batched(1), batched.many([2]), return_exceptions=True):
        assert isinstance(error, mldev.ValidationError)
        assert "names engine 3" in str(error)
    await until_only_this_task_is_left()


async def test_the_first_callers_context_stays_its_own():
    request = ContextVar("request", default=None)
    batched = mldev.batch(lambda items: [request.get() for _ in items])
    request.set("first")
    assert await batched(1) is None


def test_importing_a_device_imports_no_serving():
    script = (
        "import sys, mldev\n"
        "mldev.Device\n"
        "assert not {'mldev.batching', 'mldev.metrics'} & sys.modules.keys()\n"
        "mldev.batch(print)\n"
        "assert not {'prometheus_client', 'loky', 'llvmlite'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
