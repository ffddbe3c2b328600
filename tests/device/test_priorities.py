import asyncio
import random
import re

import numpy as np
import pytest

from mldev import Device, QueueFull, ValidationError
from mldev.timing import Linear
from support.functions import call, doubler, graph_of, now, ops_of, sample, starts

pytestmark = pytest.mark.mldev_virtual

BAD = [101, -101, 2**70, 1.0, 0.5, True, "1", None, [1], np.array([1])]


def device_with(*queues, **options):
    """Its runs take a second. Each of `queues` is a queue pair's priority and weight."""
    device = Device(queue_pairs=len(queues), timing=Linear(1.0), **options)
    for index, (priority, weight) in enumerate(queues):
        device.setup_queue_pair(index, size=64, priority=priority, weight=weight)
    return device


async def test_a_free_engine_serves_the_highest_priority():
    runs, priorities = [], [-100, 0, 100, -1, 1, 0, np.int8(100)]
    async with Device(timing=Linear(1.0)) as device:
        model = await device.deploy(doubler(runs))
        await asyncio.gather(*(call(model, i, priority=p) for i, p in enumerate(priorities)))
    assert runs == [[2], [6], [4], [1], [5], [3], [0]]


async def test_priorities_hold_across_models_queue_pairs_and_infer():
    runs = []
    async with device_with((1, 1), (3, 1)) as device:
        first, second = await device.deploy(doubler(runs)), await device.deploy(doubler(runs))
        device.queue_pairs[0].enqueue_burst_nowait(ops_of(first, [1]))
        device.queue_pairs[1].enqueue_burst_nowait(ops_of(second, [3]))
        await asyncio.gather(call(second, 0, after=0.5), call(first, 2, after=0.5, priority=2))
    assert runs == [[3], [2], [1], [0]]


async def test_weights_share_turns_within_a_priority_only():
    runs = []
    async with device_with((0, 50), (1, 2), (1, 1)) as device:
        model = await device.deploy(doubler(runs))
        for qp in device.queue_pairs:
            qp.enqueue_burst_nowait(ops_of(model, [qp.index] * 4))
    assert [queue for (queue,) in runs] == [1, 1, 2, 1, 1, 2, 2, 2, 0, 0, 0, 0]


async def test_urgent_ops_do_not_upset_the_turns_of_the_others():
    runs = []
    async with device_with((0, 3), (0, 1)) as device:
        model = await device.deploy(doubler(runs))
        for qp in device.queue_pairs:
            qp.enqueue_burst_nowait(ops_of(model, [qp.index] * 9))
        await asyncio.gather(*(call(model, 9, after=2 * k + 0.5, priority=1) for k in range(8)))
    assert [queue for (queue,) in runs if queue != 9][:12] == [0, 0, 0, 1] * 3


async def test_a_run_holds_one_priority_from_any_of_its_queues():
    runs = []
    async with device_with((0, 1), (1, 1), (1, 1)) as device:
        model = await device.deploy(doubler(runs), merge=True)
        for qp in device.queue_pairs:
            qp.enqueue_burst_nowait(ops_of(model, [qp.index] * 2))
    assert runs == [[1, 1, 2, 2], [0, 0]]


async def test_a_run_is_never_interrupted():
    async with Device(timing=Linear(1.0)) as device:
        model = await device.deploy(doubler())
        calls = call(model), call(model), call(model, after=0.25, priority=100)
        assert await asyncio.gather(*calls) == [(None, 1), (None, 3), (None, 2)]


async def test_an_urgent_op_that_cannot_run_keeps_no_engine_from_the_others():
    async with Device(engines=2, timing=Linear(1.0)) as device:
        pinned = await device.deploy(doubler(), pin=[0])
        held = await device.deploy(doubler(), merge=True, max_wait=5.0)
        bulk = await device.deploy(doubler())
        urgent = [call(model, priority=1) for model in (pinned, pinned, held)]
        outcomes = await asyncio.gather(*urgent, call(bulk))
    assert [time for _, time in outcomes] == [1, 2, 6, 1]


async def test_the_priority_of_a_waiting_op_decides_who_gets_a_function_next():
    async def slow(rows):
        await asyncio.sleep(1)
        return rows * 2

    async with Device(engines=3) as device:
        model = await device.deploy(graph_of(slow))
        calls = [call(model, after=k / 4, priority=p) for k, p in enumerate([0, -1, 0, 1])]
        assert [time for _, time in await asyncio.gather(*calls)] == [1, 4, 3, 2]


async def test_bulk_callers_cannot_take_the_room_of_urgent_ones():
    async with Device(queue_size=2, timing=Linear(1.0)) as device:
        model = await device.deploy(doubler())
        bulk = asyncio.gather(*(call(model) for _ in range(10)))
        urgent = asyncio.gather(*(call(model, after=0.25, priority=1, wait=False) for _ in "ab"))
        await asyncio.sleep(0.5)
        for priority in 0, 1:
            with pytest.raises(QueueFull):
                await model.infer(sample(0), priority=priority, wait=False)
        dump = device.dump()
        assert "infer at priority 0: 2 of 2 in flight, 8 callers waiting" in dump
        assert "infer at priority 1: 2 of 2 in flight, 0 callers waiting" in dump
        assert await urgent == [(None, 2), (None, 3)]
        await bulk


async def test_configure_gives_every_priority_the_new_size_and_resets_queue_pairs():
    async with device_with((7, 1)) as device:
        model, (qp,) = await device.deploy(doubler()), device.queue_pairs
        await call(model, priority=1)
        assert (qp.priority, "priority 7" in device.dump()) == (7, True)
        await device.stop()
        device.configure(queue_size=1)
        await device.start()
        qp.enqueue_burst_nowait(ops := ops_of(model, [0, 0]))
        await asyncio.sleep(0.5)
        first = asyncio.create_task(call(model, priority=1))
        with pytest.raises(QueueFull):
            await call(model, after=0.25, priority=1, wait=False)
        await first
        assert (qp.priority, starts(ops)) == (0, [1, None])


async def test_the_timeline_shows_each_ops_priority():
    async with Device(timeline=True) as device:
        model = await device.deploy(doubler())
        for priority in 3, 0, -2:
            await call(model, priority=priority)
    events = device.timeline.chrome_trace()["traceEvents"]
    begun = [event for event in events if (event["ph"], event["name"]) == ("b", "op")]
    assert [event["args"]["priority"] for event in begun] == [3, 0, -2]


@pytest.mark.parametrize("priority", BAD, ids=repr)
async def test_a_bad_priority_is_a_wrong_call(priority):
    named = f"priority: .*{re.escape(repr(priority))}"
    device = device_with((5, 2))
    with pytest.raises(ValidationError, match=named):
        device.setup_queue_pair(0, size=1, priority=priority)
    (qp,) = device.queue_pairs
    assert (qp.size, qp.priority, qp.weight) == (64, 5, 2)
    async with device:
        model = await device.deploy(doubler())
        await call(model, priority=1)  # True and 1.0 must not pass for it.
        with pytest.raises(ValidationError, match=named):
            await model.infer(sample(0), priority=priority)
        assert device.stats().enqueued_count == 1


async def test_urgent_calls_stay_quick_beside_thousands_of_bulk_callers():
    seconds, rng, served = 20, random.Random(1), []

    async def bulk_caller():
        while True:
            served.append(await call(model))

    async def urgent_call(after):
        return (await call(model, after=after, priority=1))[1] - after

    async with Device(timing=Linear(5e-3, 2e-3)) as device:
        model = await device.deploy(doubler(), merge=True, max_batches=32)
        bulk = asyncio.gather(*(bulk_caller() for _ in range(2000)), return_exceptions=True)
        times = [rng.uniform(0, seconds) for _ in range(20 * seconds)]
        latencies = await asyncio.gather(*map(urgent_call, times))
        bulk_rate = len(served) / now()
        bulk.cancel()
        await asyncio.wait([bulk])
    assert np.quantile(latencies, 0.99) <= 0.090
    assert bulk_rate >= 400
