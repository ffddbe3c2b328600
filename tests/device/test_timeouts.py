import asyncio
import math
import random
import re

import pytest

from mldev import Device, ErrorCode, Op, StateError, ValidationError
from mldev.faults import Delay, Hang
from mldev.timing import Linear
from support.functions import (
    call,
    codes,
    doubler,
    ends,
    graph_of,
    now,
    ops_of,
    run_all,
    sample,
    starts,
)

pytestmark = pytest.mark.mldev_virtual

TIMEOUT = "TIMEOUT"


def ops_within(model, timeouts):
    return [Op(model, sample(i), timeout=timeout) for i, timeout in enumerate(timeouts)]


async def run_within(timeouts, **options):
    """One burst with these timeouts, and the runs that it made."""
    runs = []
    async with Device() as device:
        model = await device.deploy(doubler(runs), **options)
        return await run_all(device.queue_pairs[0], ops_within(model, timeouts)), runs


def sleeper(durations):
    """Has no timing model, so only its recent runs tell how long it takes."""

    async def sleep(rows):
        await asyncio.sleep(durations.pop(0) if len(durations) > 1 else durations[0])
        return rows * 2

    return graph_of(sleep)


async def test_an_op_ends_by_its_timeout_queued_running_or_hung():
    async with Device(faults=[Hang()]) as device:
        model = await device.deploy(doubler())
        ops = await run_all(device.queue_pairs[0], ops_within(model, [3, 1, 2]))
    assert (codes(ops), ends(ops), starts(ops)) == ([TIMEOUT] * 3, [3, 1, 2], [0, None, None])


@pytest.mark.parametrize(("timeout", "code"), [(1, TIMEOUT), (1 + 1e-9, None)])
async def test_a_timeout_wins_a_tie_with_the_end_of_a_run(timeout, code):
    ops, _ = await run_within([timeout], timing=Linear(1.0))
    assert (codes(ops), ends(ops)) == ([code], [1])


async def test_infer_counts_its_wait_for_room_and_an_op_counts_from_acceptance():
    async with Device(queue_size=1, timing=Linear(2.0)) as device:
        model, (qp,) = await device.deploy(doubler()), device.queue_pairs
        calls = [call(model, timeout=timeout) for timeout in (None, 1, 3, None)]
        assert await asyncio.gather(*calls) == [(None, 2), (TIMEOUT, 1), (TIMEOUT, 3), (None, 6)]
        assert model.stats().failed == {ErrorCode.TIMEOUT: 2}

        await qp.enqueue_burst(ops_of(model, [0]))
        waiting = asyncio.create_task(qp.enqueue_burst(ops_within(model, [3])))
        await asyncio.sleep(10)
        await qp.dequeue_burst(1)
        await waiting
        ops = await qp.dequeue_burst(1)
        assert (codes(ops), ends(ops)) == ([None], [18])


async def test_callers_that_time_out_as_room_comes_strand_nobody():
    async with Device(queue_size=1, timing=Linear(2.0)) as device:
        model = await device.deploy(doubler())
        calls = [call(model, timeout=timeout) for timeout in (None, 2, 2, None)]
        assert await asyncio.gather(*calls) == [(None, 2), (TIMEOUT, 2), (TIMEOUT, 2), (None, 4)]


@pytest.mark.parametrize(("timeout", "end", "cause"), [(1, 1, "its timeout"), (3, 2, "op_timeout")])
async def test_the_earlier_of_timeout_and_op_timeout_wins(timeout, end, cause):
    async with Device(op_timeout=2.0, timing=Linear(5.0)) as device:
        model = await device.deploy(doubler())
        (op,) = await run_all(device.queue_pairs[0], ops_within(model, [timeout]))
    assert op.completed_at == end
    assert cause in op.error.message


async def test_op_timeout_is_a_plain_watchdog():
    async with Device(op_timeout=3.0, timing=Linear(2.0)) as device:
        model = await device.deploy(doubler())
        ops = await run_all(device.queue_pairs[0], ops_within(model, [None, 100, None]))
        assert (starts(ops), ends(ops), model.stats().dropped) == ([0, 2, None], [2, 3, 3], 0)


async def test_an_op_enqueued_again_has_its_whole_timeout():
    async with Device(timing=Linear(2.0)) as device:
        model, (qp,) = await device.deploy(doubler()), device.queue_pairs
        ops = ops_within(model, [3])
        for _ in range(3):
            assert codes(await run_all(qp, ops)) == [None]
        ops[0].timeout = 1
        await qp.enqueue_burst(ops)
        with pytest.raises(StateError, match="in flight"):
            ops[0].timeout = None
        assert (codes(await qp.dequeue_burst(1)), now()) == ([TIMEOUT], 7)


async def test_no_time_is_spent_on_an_op_that_would_be_late_while_others_wait():
    ops, runs = await run_within([None, 3, 3, 5], timing=Linear(2.0))
    assert (codes(ops), ends(ops)) == ([None, TIMEOUT, TIMEOUT, None], [2, 2, 2, 4])
    assert runs == [[0], [3]]


async def test_an_op_is_dropped_for_another_models_too():
    async with Device(timing=Linear(2.0)) as device:
        first, second = await device.deploy(doubler()), await device.deploy(doubler())
        calls = call(first, timeout=1, priority=1), call(second)
        assert await asyncio.gather(*calls) == [(TIMEOUT, 0), (None, 2)]


async def test_with_nothing_else_to_do_an_engine_runs_a_late_op():
    ops, runs = await run_within([1], timing=Linear(2.0))
    assert (starts(ops), ends(ops), runs) == ([0], [1], [[0]])


async def test_a_run_is_filled_again_and_not_shrunk_to_save_an_op():
    """Op 1 would be in time in a run of two."""
    timeouts = [9, 2.5, 9, 3.5, 9, None]
    ops, runs = await run_within(timeouts, timing=Linear(0, 1.0), merge=True, max_batches=4)
    assert (codes(ops), runs) == ([None, TIMEOUT, None, TIMEOUT, None, None], [[0, 2, 4, 5]])


async def test_dropping_stops_as_soon_as_the_rest_are_in_time():
    ops, runs = await run_within([2.5] * 4, timing=Linear(0, 1.0), merge=True)
    assert (codes(ops), runs) == ([TIMEOUT, TIMEOUT, None, None], [[2, 3]])


@pytest.mark.parametrize(
    "costs",
    [
        {"timing": Linear(3.0)},
        {"timing": Linear(1.0, switch=2.0)},
        {"timing": Linear(1.0, per_unit=0.5)},
        {"timing": Linear(3.0, jitter=5)},
        {"timing": Linear(1.0), "transfer_out": Linear(1.0, per_unit=0.25)},
    ],
    ids=["run", "switch", "length", "mean", "transfer_out"],
)
@pytest.mark.parametrize(("timeout", "dropped"), [(2.999, 1), (3.001, 0)])
async def test_what_the_expected_time_includes(costs, timeout, dropped):
    async with Device() as device:
        await call(await device.deploy(doubler(), timing=Linear(1.0)))
        model = await device.deploy(doubler(), **costs)
        await asyncio.gather(call(model, timeout=timeout, length=4), call(model))
        assert model.stats().dropped == dropped


async def test_a_delay_does_not_change_a_timing_models_mean():
    async with Device(timing=Linear(1.0), faults=[Delay(50, times=1)]) as device:
        model = await device.deploy(doubler())
        await call(model)
        calls = call(model, timeout=1.5), call(model)
        assert await asyncio.gather(*calls) == [(None, 52), (None, 53)]


@pytest.mark.parametrize("modelled", [False, True], ids=["no timing", "a timing function"])
@pytest.mark.parametrize(("pause", "dropped"), [(None, 0), (0, 1), (19.9, 1), (20.1, 0)])
async def test_an_estimate_from_recent_runs_lasts_ten_times_its_length(modelled, pause, dropped):
    async with Device(timing=(lambda _: 2.0) if modelled else None) as device:
        model = await device.deploy(doubler() if modelled else sleeper([2]))
        if pause is not None:
            await call(model)
            await asyncio.sleep(pause)
        await asyncio.gather(call(model, timeout=1), call(model))
        assert model.stats().dropped == dropped


async def test_one_slow_run_cannot_stop_a_model():
    async with Device() as device:
        model = await device.deploy(sleeper([10, 0.125]))
        await call(model)
        calls = [call(model, after=k // 3, timeout=1) for k in range(600)]
        outcomes = await asyncio.gather(*calls)
    assert [code for code, time in outcomes if code and time >= 110] == []


@pytest.mark.parametrize("options", [{}, {"merge": True}, {"transfer_in": Linear(1e-3)}])
async def test_a_cold_start_does_not_fail_the_burst_that_follows(options):
    async with Device() as device:
        model = await device.deploy(sleeper([2, 0.005]), **options)
        await call(model)
        outcomes = await asyncio.gather(*(call(model, timeout=1) for _ in range(100)))
    assert {code for code, _ in outcomes} == {None}


async def test_a_second_slow_run_confirms_the_first():
    async with Device() as device:
        model = await device.deploy(sleeper([2]))
        await call(model)
        await call(model)
        await asyncio.gather(*(call(model, timeout=1) for _ in range(100)))
        assert model.stats().dropped == 99


async def test_runs_that_hung_do_not_fail_the_burst_that_follows():
    async with Device() as device:
        model = await device.deploy(sleeper([1000, 1000, 0.005]))
        hung = [await call(model, timeout=2) for _ in range(2)]
        outcomes = await asyncio.gather(*(call(model, timeout=1) for _ in range(100)))
    assert (hung, {code for code, _ in outcomes}) == ([(TIMEOUT, 2), (TIMEOUT, 4)], {None})


async def test_a_model_that_has_grown_slower_still_answers_under_overload():
    async with Device() as device:
        model = await device.deploy(sleeper([0.01] * 20 + [0.25]))
        outcomes = await asyncio.gather(*(call(model, after=k / 20, timeout=1) for k in range(600)))
    assert sum(code is None and 10 < time <= 30 for code, time in outcomes) >= 78


@pytest.mark.parametrize(
    ("timeout", "max_wait", "start"), [(None, 9, 9), (8, 9, 3), (8, 1, 1), (2, 9, 0), (1, 9, 0)]
)
async def test_max_wait_holds_an_op_for_at_most_half_its_slack(timeout, max_wait, start):
    costs = {"timing": Linear(1.5), "transfer_out": Linear(0.5)}
    ops, _ = await run_within([timeout], merge=True, max_wait=max_wait, **costs)
    assert starts(ops) == [start]


async def test_a_hold_follows_the_most_pressed_op_that_is_still_there():
    async with Device(timing=Linear(2.0)) as device:
        model = await device.deploy(doubler(), merge=True, max_wait=50.0)
        calls = call(model), call(model, after=1, timeout=10)
        assert await asyncio.gather(*calls) == [(None, 7), (None, 7)]

        patient, pressed = (asyncio.create_task(call(model, timeout=t)) for t in (None, 10))
        await asyncio.sleep(1)
        pressed.cancel()
        assert await patient == (None, 59)


async def test_dropped_ops_show_in_the_stats_the_dump_and_the_timeline():
    async with Device(timing=Linear(2.0), timeline=True) as device:
        model = await device.deploy(doubler())
        ops = await run_all(device.queue_pairs[0], ops_within(model, [None, 1, 3, None]))
        assert (model.stats().failed, model.stats().dropped) == ({ErrorCode.TIMEOUT: 2}, 1)
        assert "1 ops dropped as too late" in device.dump()
    assert "dropped" in ops[2].error.message
    events = device.timeline.chrome_trace()["traceEvents"]
    begun = [event for event in events if (event["ph"], event["name"]) == ("b", "op")]
    assert [event["args"]["dropped"] for event in begun] == [False, False, True, False]


@pytest.mark.parametrize("timeout", [0, -1, math.nan, math.inf, 1e10, "1", True, [1]], ids=repr)
async def test_a_bad_timeout_is_a_wrong_call(device, model, timeout):
    named, op = f"timeout: .*{re.escape(repr(timeout))}", Op(model, sample(0), timeout=2)
    with pytest.raises(ValidationError, match=named):
        Op(model, sample(0), timeout=timeout)
    with pytest.raises(ValidationError, match=named):
        op.timeout = timeout
    with pytest.raises(ValidationError, match=named):
        await model.infer(sample(0), timeout=timeout)
    assert (op.timeout, device.stats().enqueued_count) == (2, 0)


async def test_the_longest_times_add_up():
    ops, _ = await run_within([1e9], timing=Linear(4e8), merge=True, max_wait=1e9)
    assert (codes(ops), starts(ops), ends(ops)) == ([None], [3e8], [7e8])


@pytest.mark.parametrize("rate", [400, 500, 800, 1400])
async def test_an_overloaded_model_answers_nearly_all_that_it_can(rate):
    """It can serve 464 calls a second."""
    seconds, rng = 6, random.Random(rate)
    async with Device(timing=Linear(5e-3, 2e-3)) as device:
        model = await device.deploy(doubler(), merge=True, max_batches=32)
        times = [rng.uniform(0, seconds) for _ in range(rate * seconds)]
        outcomes = await asyncio.gather(*(call(model, after=t, timeout=0.2) for t in times))
    answers = [time for code, time in outcomes if code is None]
    assert all(end <= began + 0.2 + 1e-9 for began, (_, end) in zip(times, outcomes, strict=True))
    if rate == 400:
        assert len(answers) == len(times)
    else:
        assert sum(1 < time <= seconds for time in answers) / (seconds - 1) >= 440


async def test_a_call_takes_over_no_timeout_or_length_from_the_one_before():
    async with Device() as device:
        model = await device.deploy(doubler(), timing=Linear(1.0, per_unit=1.0))
        await model.infer(sample(0), timeout=12, length=10)
        await asyncio.sleep(100 - now())
        model_times = []
        for options in {}, {"length": 20}:
            await model.infer(sample(1), **options)
            model_times.append(now())
    assert model_times == pytest.approx([102, 123])
