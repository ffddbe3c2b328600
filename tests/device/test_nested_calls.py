"""Functions that call a model of their own device, or of one that calls theirs."""

import asyncio
import contextlib
import sys
import time
from functools import partial

import pytest

import mldev
from mldev import Device, Op, OpError
from mldev.faults import Hang
from mldev.timing import Linear
from support.functions import (
    accumulator,
    call,
    codes,
    doubler,
    graph_of,
    now,
    ops_of,
    run_all,
    sample,
    settle,
)

virtual = pytest.mark.mldev_virtual


async def by_infer(device, inner, rows):
    return (await inner.infer(rows))[0]


async def by_many_at_once(device, inner, rows):
    """More than the queue holds."""
    return (await asyncio.gather(*(inner.infer(rows) for _ in range(5))))[0][0]


async def by_burst(device, inner, rows):
    (qp,) = device.queue_pairs
    await qp.enqueue_burst([Op(inner, rows)])
    return (await qp.dequeue_burst(1))[0].outputs[0]


async def by_map(device, inner, rows):
    ops = (Op(inner, rows) for _ in range(5))
    return [op.outputs[0] async for op in device.queue_pairs[0].map(ops)][-1]


async def by_map_of_answers(device, inner, rows):
    """The source of the map calls the device too."""

    async def source():
        yield Op(inner, await by_infer(device, inner, rows) / 2)

    return [op.outputs[0] async for op in device.queue_pairs[0].map(source())][-1]


async def by_polling(device, inner, rows):
    (qp,) = device.queue_pairs
    qp.enqueue_burst_nowait([Op(inner, rows)])
    while not (ops := qp.dequeue_burst_nowait(1)):
        await device.poll()
    return ops[0].outputs[0]


WAYS = pytest.mark.parametrize(
    "way", [by_infer, by_many_at_once, by_burst, by_map, by_map_of_answers, by_polling]
)


async def deploy_outer(device, inner, way=by_infer, concurrent=False, **options):
    async def outer(rows):
        return await way(device, inner, rows)

    return await device.deploy(graph_of(outer, concurrent=concurrent), **options)


async def answers(model, count=4):
    async with asyncio.timeout(5):
        return [code for code, _ in await asyncio.gather(*(call(model, i) for i in range(count)))]


@WAYS
@pytest.mark.parametrize("timing", [None, Linear(1e-3)], ids=["untimed", "timed"])
async def test_an_async_function_gets_its_answer_on_one_engine(way, timing):
    async with Device(queue_size=2, timing=timing) as device:
        outer = await deploy_outer(device, await device.deploy(doubler()), way)
        assert await answers(outer) == [None] * 4


@WAYS
def test_so_does_a_blocking_function_from_its_thread(way):
    async def main():
        def outer(rows):
            return asyncio.run_coroutine_threadsafe(way(device, inner, rows), loop).result(5)

        loop = asyncio.get_running_loop()
        async with Device(queue_size=2) as device:
            inner = await device.deploy(doubler())
            return await answers(await device.deploy(graph_of(outer)))

    assert asyncio.run(main()) == [None] * 4


async def test_calls_nest_deeply_among_concurrent_runs_pinned_to_one_engine():
    async with Device(engines=2, queue_size=2) as device:
        model = await device.deploy(doubler(), pin=[1])
        for _ in range(4):
            model = await deploy_outer(device, model, concurrent=True, pin=[1])
        assert await answers(model, 8) == [None] * 8


@virtual
async def test_a_run_takes_an_engine_back_before_it_goes_on_and_before_any_new_run():
    resumed = []

    async def pause_after(device, inner, rows):
        result = await by_infer(device, inner, rows)
        resumed.append(now())
        await asyncio.sleep(10)
        return result

    async with Device() as device:
        inner, other = [await device.deploy(doubler(), timing=Linear(t)) for t in (1.0, 3.0)]
        outer = await deploy_outer(device, inner, pause_after)
        calls = call(outer), call(other, after=0.5), call(other, after=0.5)
        assert await asyncio.gather(*calls) == [(None, 14), (None, 4), (None, 17)]
    assert resumed == [4]


@virtual
@pytest.mark.parametrize("moment", [0.5, 2], ids=["awaiting the op", "awaiting an engine"])
@pytest.mark.parametrize("how", ["timeout", "cancel", "reset"])
async def test_a_run_that_ends_while_its_engine_is_lent_loses_no_engine(how, moment):
    async with Device() as device:
        inner, other = [await device.deploy(doubler(), timing=Linear(t)) for t in (1.0, 3.0)]
        outer = await deploy_outer(device, inner)
        first = asyncio.create_task(call(outer, timeout=moment if how == "timeout" else None))
        second = asyncio.create_task(call(other, after=0.25))
        await asyncio.sleep(moment)
        if how == "cancel":
            first.cancel()
        elif how == "reset":
            await device.reset()
        await asyncio.wait([first, second])
        await asyncio.sleep(10 - now())
        assert first.cancelled() or first.result()[1] == moment
        assert await asyncio.gather(call(other), call(outer)) == [(None, 13), (None, 14)]
        assert outer.stats().stuck == 0


@virtual
async def test_the_error_of_the_inner_op_is_the_cause_of_the_outer_ones():
    async with Device() as device:
        outer = await deploy_outer(device, await device.load(doubler()))
        with pytest.raises(OpError) as raised:
            await outer.infer(sample(0))
    assert raised.value.code is mldev.ErrorCode.KERNEL_FAILED
    assert raised.value.__cause__.code is mldev.ErrorCode.MODEL_NOT_STARTED


@virtual
async def test_a_task_that_outlives_its_function_holds_and_frees_no_engine():
    left = []

    async def leave_a_task(device, inner, rows):
        left.append(asyncio.gather(call(inner), call(inner, after=5)))
        await settle()
        return rows * 2

    async with Device() as device:
        inner = await device.deploy(doubler(), timing=Linear(2.0))
        assert await call(await deploy_outer(device, inner, leave_a_task)) == (None, 0)
        assert await call(inner, after=4) == (None, 6)
        assert await left[0] == [(None, 2), (None, 8)]


@virtual
@WAYS
async def test_a_draining_stop_finishes_ops_whose_functions_call_the_device(way):
    async with Device(timing=Linear(1.0), queue_size=3) as device:
        outer = await deploy_outer(device, await device.deploy(doubler()), way)
        calls = asyncio.gather(*(call(outer) for _ in range(3)))
        await asyncio.sleep(0.5)
    assert [code for code, _ in await calls] == [None] * 3


@virtual
async def test_a_task_that_outlives_its_function_cannot_hold_a_stop_up():
    left = []

    async def keep_calling(inner):
        while True:
            await call(inner)

    async def leave_a_task(device, inner, rows):
        left.append(asyncio.create_task(keep_calling(inner)))
        return rows * 2

    async with Device() as device:
        inner = await device.deploy(doubler(), timing=Linear(2.0))
        await call(await deploy_outer(device, inner, leave_a_task))
        await asyncio.sleep(3)
    assert (now(), type(left[0].exception())) == (4, mldev.StateError)


@virtual
@pytest.mark.parametrize("engines", [1, 2])
async def test_a_stop_does_not_wait_for_a_hang_of_the_inner_op(engines):
    async with Device(engines=engines, faults=[Hang(model="inner")]) as device:
        outer = await deploy_outer(device, await device.deploy(doubler(), name="inner"))
        calling = asyncio.create_task(call(outer))
        await asyncio.sleep(1)
        await device.stop()
        assert (await calling)[1] == 1


@virtual
async def test_a_pinned_run_waits_for_its_own_engine_beside_an_idle_one():
    async with Device(engines=2) as device:
        inner = await device.deploy(doubler(), timing=Linear(1.0), pin=[1])
        other = await device.deploy(doubler(), timing=Linear(3.0), pin=[0])
        outer = await deploy_outer(device, inner, pin=[0])
        assert await asyncio.gather(call(outer), call(other, after=0.5)) == [(None, 3.5)] * 2


@virtual
async def test_a_models_stop_does_not_wait_for_a_hang_of_another_that_it_awaits():
    async def outer(rows):
        return (await inner.infer(rows))[0]

    async with Device(engines=2, faults=[Hang(model="inner")]) as device:
        inner = await device.deploy(doubler(), name="inner")
        model = await device.deploy(graph_of(outer))
        op = Op(model, sample(1))
        await device.queue_pairs[0].enqueue_burst([op])
        await model.stop()
        assert op.error.code is mldev.ErrorCode.FLUSHED


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
@WAYS
def test_a_function_lends_its_engine_under_an_eager_task_factory(way):
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        async with Device(queue_size=2) as device:
            inner = await device.deploy(doubler())
            return await answers(await deploy_outer(device, inner, way))

    assert mldev.simulate(main) == [None] * 4


@virtual
async def test_a_functions_enqueue_is_not_cancelled_after_it_has_taken_its_ops():
    async def by_impatient_burst(device, inner, rows):
        async with asyncio.timeout(2):
            await qp.enqueue_burst([Op(inner, rows)])
        return (await qp.dequeue_burst(1))[0].outputs[0]

    async with Device(queue_size=1) as device:
        inner, other = [await device.deploy(doubler(), timing=Linear(t)) for t in (0.0, 5.0)]
        outer, (qp,) = await deploy_outer(device, inner, by_impatient_burst), device.queue_pairs
        await qp.enqueue_burst([Op(inner, sample(1))])
        calls = asyncio.gather(call(outer), call(other, after=0.5))
        await asyncio.sleep(1)
        await qp.dequeue_burst(1)  # Room comes while the other model has the engine.
        assert await calls == [(None, 5.5)] * 2


@virtual
@WAYS
@pytest.mark.parametrize("stopped", ["device", "model"])
async def test_a_stop_does_not_wait_for_a_later_call_to_a_hung_engine(way, stopped):
    async def after_a_pause(device, inner, rows):
        await asyncio.sleep(2)
        return await way(device, inner, rows)

    async with Device(engines=2, faults=[Hang(model="inner")]) as device:
        inner = await device.deploy(doubler(), name="inner", pin=[1])
        outer = await deploy_outer(device, inner, after_a_pause, pin=[0])
        calls = asyncio.gather(call(inner, timeout=0.5), call(outer))
        await asyncio.sleep(1)
        await (device if stopped == "device" else outer).stop()
        (_, (code, ended)) = await calls
    assert code is not None
    assert ended == pytest.approx(2, abs=0.01)


@virtual
@WAYS
@pytest.mark.parametrize("timing", [None, Linear(1e-3)], ids=["untimed", "timed"])
@pytest.mark.parametrize("between", [1, 2])
async def test_a_function_calls_its_own_device_through_others(way, timing, between):
    async with contextlib.AsyncExitStack() as stack:
        home, *others = [
            await stack.enter_async_context(Device(queue_size=2, timing=timing))
            for _ in range(1 + between)
        ]
        model, called = await home.deploy(doubler()), home
        for device in [*others, home]:
            outer = graph_of(partial(way, called, model), concurrent=way is by_infer)
            model, called = await device.deploy(outer), device
        assert await answers(model, 6) == [None] * 6


@virtual
async def test_a_run_keeps_its_engine_while_it_awaits_a_device_that_does_not_call_back():
    async with Device() as host, Device(engines=2, timing=Linear(1.0)) as card:
        outer = await deploy_outer(host, await card.deploy(doubler()), concurrent=True)
        assert await asyncio.gather(call(outer), call(outer)) == [(None, 1), (None, 2)]


@virtual
@pytest.mark.parametrize("depth", [1, 3])
async def test_a_function_maps_on_the_queue_pair_that_its_callers_fill(depth):
    async with Device(queue_size=2) as device:
        model, (qp,) = await device.deploy(doubler()), device.queue_pairs
        for _ in range(depth):
            model = await deploy_outer(device, model, by_map)
        results = [op.outputs[0].tolist() async for op in qp.map(ops_of(model, range(6)))]
    assert results == [sample(2 * value).tolist() for value in range(6)]


@virtual
async def test_a_function_enqueues_on_the_queue_pair_that_a_map_of_its_callers_fills():
    async with Device(queue_size=2) as device:
        outer = await deploy_outer(device, await device.deploy(doubler()), by_burst)
        ops = [op async for op in device.queue_pairs[0].map(ops_of(outer, range(6)))]
    assert codes(ops) == [None] * 6


@virtual
async def test_a_function_waits_for_room_in_a_queue_of_its_own():
    depths = []

    async def by_bursts(device, inner, rows):
        async def feed():
            for _ in range(6):
                await qp.enqueue_burst([Op(inner, rows)])
                depths.append(qp.in_flight)

        async def drain():
            return [await qp.dequeue_burst(1) for _ in range(6)][-1][0].outputs[0]

        return (await asyncio.gather(feed(), drain()))[1]

    async with Device(queue_size=2, timing=Linear(0.1)) as device:
        outer = await deploy_outer(device, await device.deploy(doubler()), by_bursts)
        (qp,) = device.queue_pairs
        assert await answers(outer, 1) == [None]
    assert max(depths) == 2


@virtual
async def test_a_function_that_dequeues_behind_its_own_op_is_told_so():
    async with Device() as device:
        outer = await deploy_outer(device, await device.deploy(doubler()), by_burst)
        op, (qp,) = Op(outer, sample(1)), device.queue_pairs
        await qp.enqueue_burst([op])
        await asyncio.sleep(1)
    assert "a queue pair of its own" in op.error.message


@virtual
async def test_a_concurrent_function_calls_itself_deeper_than_its_queue():
    @mldev.batch(concurrent=True, queue_size=2, max_size=1)
    async def leaves(depths):
        return [sum(await leaves.many([depth - 1] * 2)) if depth else 1 for depth in depths]

    assert await leaves.many([4, 3, 2]) == [16, 8, 4]


@virtual
async def test_a_function_that_awaits_itself_is_told_that_it_needs_concurrent():
    @mldev.batch
    async def count(depths):
        return [1 + await count(depth - 1) if depth else 0 for depth in depths]

    with pytest.raises(mldev.StateError, match="concurrent=True"):
        await count(2)
    assert await count(0) == 0


@virtual
@pytest.mark.parametrize("awaited", [True, False])
async def test_a_task_of_a_function_may_call_it_and_only_a_long_wait_is_logged(awaited, caplog):
    tasks = []

    @mldev.batch
    async def again(items):
        if items == ["first"]:
            tasks.append(asyncio.create_task(again("second")))
            await asyncio.wait(tasks, timeout=5 if awaited else 0.1)
        return items

    assert (await again("first"), await tasks[0]) == ("first", "second")
    await asyncio.sleep(5)
    assert ("concurrent=True" in caplog.text) is awaited


@virtual
@pytest.mark.parametrize("way", [by_infer, by_burst, by_map])
@pytest.mark.parametrize("between", ["nothing", "its device", "another device"])
async def test_a_function_that_awaits_itself_in_a_roundabout_way_is_logged(way, between, caplog):
    async def outer(rows):
        async with asyncio.TaskGroup() as group:
            task = group.create_task(way(home, called, rows))
        return task.result()

    async with Device() as home, Device() as other:
        called = model = await home.deploy(graph_of(outer), name="outer")
        if between == "another device":
            called = await deploy_outer(other, called, concurrent=True)
        if between != "nothing":
            called = await deploy_outer(home, called, concurrent=True)
        assert await call(model, timeout=5) == ("TIMEOUT", 5)
        await home.reset()
    assert "'outer' has called itself" in caplog.text


async def in_a_task_group(wait):
    async with asyncio.TaskGroup() as group:
        group.create_task(wait)


async def by_an_event(wait):
    task, done = asyncio.create_task(wait), asyncio.Event()
    task.add_done_callback(lambda _: done.set())
    await done.wait()
    task.result()


UNSEEN_WAYS = [
    in_a_task_group,
    by_an_event,
    asyncio.shield,
    lambda wait: next(asyncio.as_completed([wait])),
]


@virtual
@pytest.mark.parametrize("way", [by_infer, by_burst, by_map])
@pytest.mark.parametrize("join", UNSEEN_WAYS)
async def test_a_function_that_awaits_itself_in_any_way_ends_after_a_minute(join, way):
    async def outer(rows):
        if rows[0, 0]:
            await join(way(device, model, 0 * rows))
        return rows

    async with Device() as device:
        model = await device.deploy(graph_of(outer), name="outer")
        assert await call(model, 1) == ("KERNEL_FAILED", 60)
        assert await call(model, 0) == (None, 60)


@virtual
async def test_so_does_a_map_of_its_own_model_whose_source_is_late():
    async def source(rows):
        await asyncio.sleep(5)
        while True:
            yield Op(model, 0 * rows)

    async def outer(rows):
        if rows[0, 0]:
            async for _ in device.queue_pairs[0].map(source(rows)):
                pass
        return rows

    async with Device() as device:
        model = await device.deploy(graph_of(outer))
        assert await call(model, 1) == ("KERNEL_FAILED", 60)


@virtual
async def test_so_does_a_dequeue_of_its_own_models_op_that_comes_late():
    async def enqueue_late(rows):
        await asyncio.sleep(5)
        await qp.enqueue_burst([Op(model, 0 * rows)])

    async def outer(rows):
        if rows[0, 0]:
            await asyncio.gather(enqueue_late(rows), qp.dequeue_burst(1))
        return rows

    async with Device() as device:
        model, (qp,) = await device.deploy(graph_of(outer)), device.queue_pairs
        assert await call(model, 1) == ("KERNEL_FAILED", 60)


@virtual
async def test_so_does_its_stop_once_another_callers_timeout_has_passed():
    async def outer(rows):
        await asyncio.sleep(1)
        await in_a_task_group(model.stop())

    async with Device() as device:
        model = await device.deploy(graph_of(outer))
        outcomes = await asyncio.gather(call(model, 1), call(model, after=0.5, timeout=100))
        assert outcomes == [("KERNEL_FAILED", 101), ("TIMEOUT", 100.5)]


@virtual
async def test_other_calls_meanwhile_do_not_put_that_off():
    async def beat():
        while True:
            await pulse.infer(sample(0))
            await asyncio.sleep(0.3)

    async def outer(rows):
        async with asyncio.TaskGroup() as group:
            group.create_task(model.infer(rows))
            group.create_task(beat())

    async with Device() as device:
        model, pulse = await device.deploy(graph_of(outer)), await device.deploy(doubler())
        assert await call(model) == ("KERNEL_FAILED", 60)


@virtual
async def test_a_timeout_lets_a_functions_task_wait_for_it_for_longer():
    tasks = []

    @mldev.batch
    async def again(items):
        if items == ["first"]:
            tasks.append(asyncio.create_task(again("second", timeout=1000)))
            await asyncio.sleep(500)
        return items

    assert (await again("first"), await tasks[0]) == ("first", "second")


@virtual
async def test_of_two_functions_that_come_to_await_each_other_one_fails(caplog):
    @mldev.batch
    async def left(items):
        await asyncio.sleep(2)
        return [await right(0, timeout=patience) if item else 0 for item in items]

    @mldev.batch
    async def right(items):
        await asyncio.sleep(4)
        return [await left(0) if item else 0 for item in items]

    patience = None
    assert await asyncio.gather(left(1), right(0)) == [0, 0]  # A long wait alone is no circle.
    result, failure = await asyncio.gather(left(1), right(1), return_exceptions=True)
    assert (result, caplog.text) == (0, "")
    assert "'right' awaits itself through its calls" in str(failure)

    patience = 20  # A timeout ends the circle by itself.
    failure, result = await asyncio.gather(left(1), right(1), return_exceptions=True)
    assert (failure.code, result) == (mldev.ErrorCode.TIMEOUT, 0)
    assert "has called itself" in caplog.text


@virtual
@pytest.mark.parametrize("delay", [0, 2, 100])
async def test_a_circle_ends_however_many_calls_it_has_and_however_late_they_are_awaited(delay):
    async def ask(other, items):
        if not any(items):
            return items
        await asyncio.sleep(0.1)
        calls = asyncio.gather(other(0), other(0), return_exceptions=True)
        await asyncio.sleep(delay)
        return [[getattr(outcome, "code", outcome) for outcome in await calls]]

    @mldev.batch
    async def left(items):
        return await ask(right, items)

    @mldev.batch
    async def right(items):
        return await ask(left, items)

    outcomes = await asyncio.gather(left(1), right(1))
    outcomes.remove([0, 0])
    expected = "FLUSHED" if delay < 60 else "for a minute"
    assert [expected in repr(outcome) for outcome in outcomes[0]] == [True, True]


async def beside_a_long_run(device, function):
    """Calls `function`, whose engine another model takes at the first chance after 0.5, for 5."""
    outer = await device.deploy(graph_of(function))
    other = await device.deploy(doubler(), timing=Linear(5.0))
    return (await asyncio.gather(call(outer, 1, timeout=60), call(other, after=0.5)))[0]


@virtual
async def test_a_task_that_awaits_an_engine_goes_on_when_another_lends_it_again():
    async def feed_and_drain(rows):
        async def feed():
            for _ in range(2):
                await qp.enqueue_burst([Op(inner, rows)])
                await asyncio.sleep(2)

        async def drain():
            return [await qp.dequeue_burst(1) for _ in range(2)][-1][0].outputs[0]

        return (await asyncio.gather(feed(), drain()))[1]

    async with Device(queue_size=1) as device:
        inner, (qp,) = await device.deploy(doubler(), timing=Linear(1.0)), device.queue_pairs
        assert await beside_a_long_run(device, feed_and_drain) == (None, 7)


@virtual
async def test_a_step_that_is_cancelled_while_its_caller_awaits_an_engine_does_not_count():
    async def resend(rows):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2):
                await session.infer(rows * 2)
        return (await session.infer(rows * 2))[0]

    async with Device() as device:
        graph, state = accumulator()
        session = (await device.deploy(graph, state=state, timing=Linear(1.0))).session()
        assert await beside_a_long_run(device, resend) == (None, 7)


@virtual
async def test_a_dequeue_whose_ops_are_taken_while_it_awaits_an_engine_waits_for_more():
    async def take_its_op():
        await asyncio.sleep(2)
        await run_all(qp, [Op(inner, sample(1))])

    async with Device() as device:
        inner, (qp,) = await device.deploy(doubler(), timing=Linear(1.0)), device.queue_pairs
        outer = partial(by_burst, device, inner)
        outcome, _ = await asyncio.gather(beside_a_long_run(device, outer), take_its_op())
    assert outcome == (None, 7)


@virtual
@pytest.mark.parametrize("way", [by_infer, by_burst, by_map])
async def test_a_draining_stop_accepts_the_calls_of_another_device_that_it_awaits(way):
    async def after_a_pause(device, inner, rows):
        await asyncio.sleep(1)
        return await by_infer(device, inner, rows)

    async with Device(engines=2) as other:
        async with Device() as home:
            inner = await home.deploy(doubler(), timing=Linear(1.0))
            middle = await deploy_outer(other, inner, after_a_pause, concurrent=True)
            outer = await home.deploy(graph_of(partial(way, other, middle)))
            calls = asyncio.gather(call(outer), call(middle))
            await asyncio.sleep(0.5)
        assert [code for code, _ in await calls] == [None, "KERNEL_FAILED"]


@virtual
@pytest.mark.parametrize("depth", [0, 1, 2])
async def test_a_function_stops_waiting_for_room_once_the_queue_waits_for_it(depth):
    async def mapped(model):
        return codes([op async for op in device.queue_pairs[0].map(ops_of(model, [1]))])

    async with Device(engines=2, queue_size=1) as device:
        inner = await device.deploy(doubler(), timing=Linear(1.0))
        outer = await deploy_outer(device, inner, by_map, concurrent=depth == 2)
        if depth == 2:
            outer = await deploy_outer(device, outer)
        caller = await deploy_outer(device, outer) if depth else outer
        calls = mapped(inner), mapped(caller), call(outer, after=0.5, timeout=60)
        *mapped_codes, (code, _) = await asyncio.gather(*calls)
    assert (mapped_codes, code) == ([[None]] * 2, None)


@virtual
@pytest.mark.parametrize("way", [by_infer, by_burst, by_map])
async def test_a_models_stop_finishes_a_run_that_awaits_healthy_ops_beside_a_hang(way):
    async with Device(engines=2, faults=[Hang(model="hung")]) as device:
        hung = await device.deploy(doubler(), name="hung")
        outer = await deploy_outer(device, await device.deploy(doubler(), timing=Linear(2.0)), way)
        calls = asyncio.gather(call(hung, timeout=60), call(outer))
        await asyncio.sleep(1)
        await outer.stop()
        assert [code for code, _ in await calls] == ["TIMEOUT", None]


@virtual
@pytest.mark.parametrize("behind", ["a step", "a run", "a call"])
async def test_a_models_stop_does_not_wait_for_an_op_that_is_behind_a_hung_one(behind):
    graph, state = accumulator()
    async with Device(engines=2, faults=[Hang(model="hung", times=1)]) as device:
        called = (await device.deploy(graph, state=state, name="hung")).session()
        if behind != "a step":
            called = await deploy_outer(device, called)
        outer = await deploy_outer(device, called)
        first = call(called, after=0.75 if behind == "a run" else 0, timeout=60)
        calls = asyncio.gather(first, call(outer, after=0.5))
        await asyncio.sleep(1)
        await outer.stop()
        assert (await calls)[1] == ("FLUSHED", 1)


async def test_a_map_hears_of_an_op_that_ends_just_as_its_function_lends_its_engine():
    async def dawdle(device, inner, rows):
        ops = [Op(inner, rows), Op(slow, rows, timeout=0.05)]
        async for _ in device.queue_pairs[0].map(ops):
            await settle()
            time.sleep(0.06)  # The timeout falls due, and the loop has no turn to tell of it.
        return ops[0].outputs[0]

    async with Device(engines=2) as device:
        slow = await device.deploy(doubler(), transfer_in=Linear(60.0))
        outer = await deploy_outer(device, await device.deploy(doubler()), dawdle)
        assert await answers(outer, 1) == [None]


@virtual
async def test_a_function_frees_its_engine_for_a_model_that_it_stops():
    async def by_stopping(device, inner, rows):
        device.queue_pairs[0].enqueue_burst_nowait([op := Op(inner, rows)])
        await inner.stop()
        return op.outputs[0]

    async with Device() as device:
        outer = await deploy_outer(device, await device.deploy(doubler()), by_stopping)
        assert await answers(outer, 1) == [None]


ENDLESS = {
    "its own stop": lambda device, session, rows: session.model.stop(),
    "its device's stop": lambda device, session, rows: device.stop(),
    "a later step": lambda device, session, rows: session.infer(rows),
}


async def deploy_waiting_for(device, wait):
    """A session whose first step awaits `wait`."""
    waits = [wait]

    async def step(x, total):
        if waits:
            await waits.pop()(device, session, x)
        return 2 * x, total

    graph, state = accumulator()
    graph = mldev.Graph.from_function(step, graph.input_infos, graph.output_infos, concurrent=True)
    session = (await device.deploy(graph, state=state)).session()
    return session


@virtual
@pytest.mark.parametrize("what", ENDLESS)
async def test_a_function_that_awaits_what_waits_for_it_is_refused_and_nothing_changes(what):
    async with Device() as device:
        session = await deploy_waiting_for(device, ENDLESS[what])
        with pytest.raises(OpError, match=f"awaits {what}"):
            await session.infer(sample(1))
        assert await call(session, 2) == (None, 0)


@virtual
@pytest.mark.parametrize("what", ENDLESS)
@pytest.mark.parametrize("awaited", [False, True])
async def test_such_a_wait_in_a_task_ends_or_else_is_logged(what, awaited, caplog):
    tasks = []

    async def in_a_task(*arguments):
        tasks.append(asyncio.create_task(ENDLESS[what](*arguments)))
        await (asyncio.wait(tasks) if awaited else asyncio.sleep(0.5))

    async with Device() as device:
        session = await deploy_waiting_for(device, in_a_task)
        assert await call(session, timeout=5) == (("TIMEOUT", 5) if awaited else (None, 0.5))
        await asyncio.wait(tasks)
    assert ("it cannot end" in caplog.text) is awaited


@virtual
@pytest.mark.parametrize("what", ENDLESS)
@pytest.mark.parametrize("awaited", [False, True])
async def test_with_no_timeout_it_is_refused_after_a_minute_and_other_ops_go_on(what, awaited):
    tasks = []

    async def in_a_task(*arguments):
        tasks.append(asyncio.create_task(ENDLESS[what](*arguments)))
        await (asyncio.wait(tasks) if awaited else asyncio.sleep(90))

    async with Device() as device:
        session, end = await deploy_waiting_for(device, in_a_task), 60 if awaited else 90
        assert await asyncio.gather(call(session), call(session)) == [(None, end)] * 2
        with pytest.raises(mldev.StateError, match="for a minute"):
            await tasks[0]
        await asyncio.sleep(1)
        assert (device.state.name == "STOPPED") is (what == "its device's stop")


@virtual
@pytest.mark.parametrize(
    "again",
    [
        lambda depth, item: asyncio.create_task(depth(item)),
        lambda depth, item: asyncio.gather(asyncio.sleep(1), depth(item)),
        lambda depth, item: depth.many([item] * 3),
    ],
)
async def test_a_function_that_is_seen_to_await_a_task_which_calls_it_is_refused(again):
    @mldev.batch
    async def depth(items):
        return [item and await again(depth, item - 1) for item in items]

    with pytest.raises(mldev.StateError, match="needs concurrent=True"):
        await depth(1)


@virtual
@pytest.mark.parametrize("stopped", ["device", "model"])
async def test_a_stop_that_a_function_starts_as_a_task_does_not_free_its_engine(stopped):
    stops = []

    async def function(rows):
        if not stops:
            stops.append(asyncio.create_task({"device": device, "model": model}[stopped].stop()))
        await asyncio.sleep(0.25)
        return rows

    async with Device() as device:
        model = await device.deploy(graph_of(function, concurrent=True))
        assert await asyncio.gather(call(model), call(model)) == [(None, 0.25), (None, 0.5)]
        await stops[0]
