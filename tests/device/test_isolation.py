"""One caller's bad op, context or stuck call costs the others nothing."""

import asyncio
import contextvars
import math
import threading
import time

import pytest

import mldev
from mldev import Device, MLDevError
from mldev.clock.virtual import VirtualLoop
from mldev.timing import Linear
from support.functions import call, codes, ends, graph_of, ops_of, run_all, sample

virtual = pytest.mark.mldev_virtual


async def run_with_poison(count, guilty, **options):
    """Each call takes a second, and raises if it has a guilty op."""
    calls = []

    async def picky(rows):
        calls.append(rows[:, 0].tolist())
        await asyncio.sleep(1)
        if set(calls[-1]) & guilty:
            raise ValueError("poison")
        return rows * 2

    async with Device() as device:
        model = await device.deploy(graph_of(picky), merge=True, max_batches=count)
        return await run_all(device.queue_pairs[0], ops_of(model, range(count), **options)), calls


@virtual
@pytest.mark.parametrize(
    "guilty", [{0}, {63}, {21}, {5, 40}, {30, 31, 32}, set(range(64))], ids=len
)
async def test_a_failed_run_is_halved_until_only_the_guilty_fail(guilty):
    ops, calls = await run_with_poison(64, guilty)
    assert codes(ops) == ["KERNEL_FAILED" if op.user in guilty else None for op in ops]
    assert all(op.error or op.outputs[0][0, 0] == 2 * op.user for op in ops)
    assert len(calls) <= min(1 + 2 * math.log2(64) * len(guilty), 127)


@virtual
async def test_each_part_is_delivered_as_it_ends():
    ops, calls = await run_with_poison(8, {7})
    assert [len(rows) for rows in calls] == [8, 4, 4, 2, 2, 1, 1]
    assert ends(ops) == [2, 2, 2, 2, 4, 4, 6, 7]


@virtual
async def test_the_callers_of_a_part_hear_at_once():
    async def picky(rows):
        await asyncio.sleep(1)
        return rows * 2 if rows.max() < 3 else 1 / 0

    async with Device() as device:
        model = await device.deploy(graph_of(picky), merge=True)
        outcomes = await asyncio.gather(*(call(model, value) for value in range(4)))
    assert outcomes == [(None, 2), (None, 2), (None, 4), ("KERNEL_FAILED", 5)]


@virtual
async def test_ops_that_have_ended_meanwhile_are_not_tried_again():
    ops, calls = await run_with_poison(8, {7}, timeout=2.5)
    assert (codes(ops), len(calls)) == ([None] * 4 + ["TIMEOUT"] * 4, 3)


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize("engines", [1, 3])
async def test_a_function_sees_no_callers_context_nor_an_earlier_calls(kind, engines):
    variable, seen = contextvars.ContextVar("variable", default=None), []

    def look(rows):
        seen.append(variable.get())
        variable.set("an earlier call")
        return rows * 2

    async def look_later(rows):
        await asyncio.sleep(0)
        return look(rows)

    async def request(name):
        variable.set(name)
        await call(model)
        await run_all(device.queue_pairs[0], ops_of(model, [0]))
        assert variable.get() == name

    variable.set("the owner")
    async with Device(engines=engines) as device:
        function = look if kind == "plain" else look_later
        model = await device.deploy(graph_of(function, concurrent=True))
        for restart in device.reset, device.stop:
            await asyncio.gather(*map(request, "abc"))
            await restart()
        await device.start()
        await request("d")
    assert seen == [None] * 14


async def assert_stuck_until(device, model, release):
    assert (await call(model, timeout=0.05))[0] == "TIMEOUT"
    await device.reset()
    assert (model.stats().stuck, "stuck: a call of 'glue'" in device.dump()) == (1, True)
    with pytest.raises(MLDevError, match="'glue' has not returned"):
        await device.selftest()
    release()
    assert await device.selftest()
    assert (model.stats().stuck, "stuck" in device.dump()) == (0, False)
    assert (await call(model))[0] is None


def test_a_stuck_thread_shows_until_it_returns():
    async def main():
        free = threading.Event()
        async with Device(engines=2) as device:
            graph = graph_of(lambda rows: rows * 2 * free.wait(30), name="glue")
            await assert_stuck_until(device, await device.deploy(graph), free.set)

    asyncio.run(main())


@virtual
async def test_so_does_an_async_function_that_resists_cancellation():
    free = asyncio.Event()

    async def resist(rows):
        try:
            await free.wait()
        finally:
            await free.wait()
        return rows * 2

    async with Device() as device:
        await assert_stuck_until(
            device, await device.deploy(graph_of(resist, name="glue")), free.set
        )


@pytest.mark.parametrize("queue_size", [4, 64], ids=["most wait for room", "all are accepted"])
@pytest.mark.parametrize("links", [None, Linear(0.3)], ids=["no links", "links"])
def test_the_order_in_which_callers_are_cancelled_leaves_no_trace(queue_size, links):
    """A TaskGroup cancels in the order of a set, which changes from run to run."""

    async def main(step):
        async with Device(timing=Linear(1.0), queue_size=queue_size, timeline=True) as device:
            model = await device.deploy(graph_of(lambda rows: rows * 2), transfer_in=links)
            group = [asyncio.create_task(call(model, priority=k % 2)) for k in range(23)]
            others = asyncio.gather(*(call(model, after=0.5) for _ in range(6)))
            await asyncio.sleep(2.5)
            for k in range(23):
                group[k * step % 23].cancel()
            await others
        return device.timeline.chrome_trace()

    first, *others = (mldev.simulate(main, step) for step in (1, 22, 7, 10))
    assert others == [first] * 3


async def test_the_loop_goes_on_between_the_tries_of_a_run_that_never_leaves_it():
    if isinstance(asyncio.get_running_loop(), VirtualLoop):
        pytest.skip("a try takes no virtual time")
    answered, seen = [], []

    def picky(rows):
        seen.append(len(answered))
        time.sleep(0.002)
        if 15 in rows:
            raise ValueError("poison")
        return rows

    async def caller(number):
        await model.infer(sample(number))
        answered.append(number)

    async with Device() as device:
        model = await device.deploy(graph_of(picky, blocking=False), merge=True)
        await asyncio.gather(*map(caller, range(16)), return_exceptions=True)
    assert seen == [0, 0, 8, 8, 12, 12, 14, 14, 15]
