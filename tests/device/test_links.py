import asyncio
import random

import pytest

from mldev import Device, Op, ValidationError, simulate
from mldev.faults import Corrupt, Crash, Delay, Fail, Hang
from mldev.timing import Linear
from support.functions import (
    accumulator,
    call,
    codes,
    doubler,
    ends,
    now,
    ops_of,
    run_all,
    sample,
    starts,
)

pytestmark = pytest.mark.mldev_virtual

# A lone op is on the link in until 2, on an engine until 3, and on the link out until 7.
CARD = {"transfer_in": Linear(2.0), "timing": Linear(1.0), "transfer_out": Linear(4.0)}
ON_A_LINK = pytest.mark.parametrize(("moment", "next_end"), [(1, 9), (5, 11)], ids=["in", "out"])


@pytest.fixture
async def model(device):
    return await device.deploy(doubler(), **CARD)


async def test_links_carry_one_op_at_a_time_while_the_engines_compute(qp, model):
    ops = await run_all(qp, ops_of(model, range(3)))
    assert (starts(ops), ends(ops)) == ([2, 4, 6], [7, 11, 15])


async def test_all_models_and_engines_share_the_two_links():
    async with Device(engines=4) as device:
        a, b = await device.deploy(doubler(), **CARD), await device.deploy(doubler(), **CARD)
        plain = await device.deploy(doubler(), timing=Linear(1.0))
        assert await asyncio.gather(call(a), call(b), call(plain)) == [
            (None, t) for t in (7, 11, 1)
        ]


@pytest.mark.parametrize("link", ["transfer_in", "transfer_out"])
async def test_a_link_goes_by_priority_and_then_in_order(device, link):
    model = await device.deploy(doubler(), **{link: Linear(1.0)})
    calls = [call(model, after=k / 8, priority=p) for k, p in enumerate([-1, 0, 1, 0, 1, -1])]
    assert [time for _, time in await asyncio.gather(*calls)] == [1, 4, 2, 5, 3, 6]


async def test_ops_that_come_together_cross_by_priority(model):
    assert await asyncio.gather(call(model), call(model, priority=1)) == [(None, 11), (None, 7)]


@pytest.mark.parametrize("link", ["transfer_in", "transfer_out"])
async def test_a_transfer_is_timed_by_the_ops_own_batches_and_length(device, qp, link):
    options = {link: Linear(100.0, 10.0, per_unit=1.0), "buckets": [64], "merge": True}
    model = await device.deploy(doubler(), **options)
    ops = await run_all(qp, [Op(model, sample(0, 2), length=3), Op(model, sample(0), length=0)])
    assert ends(ops) == [126, 126 + 110]


async def test_only_ops_that_have_crossed_join_a_run(device, qp):
    runs = []
    options = {"transfer_in": Linear(1.0), "timing": Linear(3.0), "merge": True}
    await run_all(qp, ops_of(await device.deploy(doubler(runs), **options), range(6)))
    assert runs == [[0], [1, 2, 3], [4, 5]]


async def test_transfers_that_take_no_time_keep_no_ops_apart(device, qp):
    runs = []
    options = {"transfer_in": Linear(per_unit=1.0), "timing": Linear(3.0), "merge": True}
    await run_all(qp, ops_of(await device.deploy(doubler(runs), **options), range(3), length=0))
    assert runs == [[0, 1, 2]]


async def test_a_failed_op_crosses_nothing_more(device, qp, model):
    device.inject(Fail(times=1))
    ops = await run_all(qp, [Op(model, sample(0)[:, :1]), *ops_of(model, [1, 2])])
    assert (codes(ops), ends(ops)) == (["INVALID_INPUT", "DEVICE_FAULT", None], [0, 3, 9])


async def test_an_op_that_times_out_in_line_never_takes_the_link(model):
    calls = call(model), call(model, timeout=1), call(model)
    assert await asyncio.gather(*calls) == [(None, 7), ("TIMEOUT", 1), (None, 11)]


@ON_A_LINK
async def test_a_timeout_ends_an_op_at_once_and_its_transfer_goes_on(model, moment, next_end):
    calls = call(model, timeout=moment), call(model, after=0.5)
    assert await asyncio.gather(*calls) == [("TIMEOUT", moment), (None, next_end)]


@ON_A_LINK
async def test_so_does_a_cancellation(device, model, moment, next_end):
    first, second = asyncio.create_task(call(model)), asyncio.create_task(call(model))
    await asyncio.sleep(moment)
    first.cancel()
    await asyncio.wait([first])
    assert (now(), device.stats().dequeue_err_count) == (moment, 1)
    assert await second == (None, next_end)


@pytest.mark.parametrize(("timeout", "outcome"), [(9, ("TIMEOUT", 0)), (9.001, (None, 9))])
async def test_the_link_in_drops_an_op_that_later_stages_would_make_late(device, timeout, outcome):
    options = {"timing": Linear(1.0, per_unit=0.25), "buckets": [8]}
    model = await device.deploy(doubler(), **CARD | options)
    first, _ = await asyncio.gather(call(model, timeout=timeout), call(model, priority=-1))
    assert (first, model.stats().dropped) == (outcome, first[0] is not None)


@pytest.mark.parametrize(("timeout", "outcome"), [(9, ("TIMEOUT", 1.5)), (12, (None, 11))])
async def test_it_allows_for_the_run_that_is_under_way(device, timeout, outcome):
    model = await device.deploy(doubler(), transfer_in=Linear(1.0), timing=Linear(5.0))
    calls = call(model), call(model, after=1.5, timeout=timeout), call(model, after=1.5)
    assert (await asyncio.gather(*calls))[1] == outcome


@pytest.mark.parametrize(("pin", "outcome"), [(None, (None, 13)), ([0], ("TIMEOUT", 2))])
async def test_it_allows_for_no_run_while_an_engine_is_idle_for_the_op(pin, outcome):
    async with Device(engines=4) as device:
        model = await device.deploy(
            doubler(), transfer_in=Linear(1.0), timing=Linear(10.0), pin=pin
        )
        calls = [call(model, timeout=timeout) for timeout in (None, None, 15, 15)]
        assert (await asyncio.gather(*calls))[2] == outcome


async def test_the_link_out_drops_a_late_op_unless_it_has_nothing_else_to_do(model):
    calls = [call(model, timeout=timeout) for timeout in (None, 10, None, 14)]
    assert await asyncio.gather(*calls) == [(None, 7), ("TIMEOUT", 7), (None, 11), ("TIMEOUT", 14)]


async def test_with_no_estimate_a_link_drops_nothing(device):
    model = await device.deploy(doubler(), transfer_in=lambda _: 2.0)
    calls = call(model, timeout=1), call(model, timeout=3), call(model)
    assert await asyncio.gather(*calls) == [("TIMEOUT", 1), ("TIMEOUT", 2), (None, 4)]


@pytest.mark.parametrize("link", ["transfer_in", "transfer_out"])
@pytest.mark.parametrize("rate", [600, 1400])
async def test_an_overloaded_link_carries_only_ops_that_are_in_time(link, rate):
    """It can carry 500 a second."""
    rng = random.Random(rate)
    async with Device(timing=Linear(1e-4)) as device:
        model = await device.deploy(doubler(), **{link: Linear(2e-3)})
        calls = [call(model, after=rng.uniform(0, 3), timeout=0.2) for _ in range(3 * rate)]
        outcomes = await asyncio.gather(*calls)
    assert sum(code is None and 2 < time <= 3 for code, time in outcomes) >= 495


async def test_buffers_are_filled_only_once_the_op_has_crossed(qp, model):
    buffers = sample(0), sample(0)
    ops = [
        Op(model, sample(1), outputs=[b], timeout=t) for b, t in zip(buffers, (9, 10), strict=True)
    ]
    await qp.enqueue_burst(ops)
    await asyncio.sleep(6)
    assert not buffers[0].any()
    assert codes(await qp.dequeue_burst(2, min_ops=2)) == [None, "TIMEOUT"]
    assert [buffer[0, 0] for buffer in buffers] == [2, 0]


@pytest.mark.parametrize("moment", [1, 5], ids=["in", "out"])
@pytest.mark.parametrize("how", ["reset", "stop"])
async def test_a_flush_ends_the_ops_and_frees_the_links(device, qp, model, how, moment):
    await qp.enqueue_burst(ops := ops_of(model, range(3)))
    await asyncio.sleep(moment)
    if how == "reset":
        await device.reset()
    else:
        await device.stop(drain=False)
        await device.start()
    assert (codes(ops), ends(ops)) == (["FLUSHED"] * 3, [moment] * 3)
    assert await call(model) == (None, moment + 7)


@pytest.mark.parametrize("moment", [1, 5], ids=["in", "out"])
@pytest.mark.parametrize("what", ["device", "model"])
async def test_a_draining_stop_waits_for_the_links(device, qp, model, what, moment):
    await qp.enqueue_burst(ops := ops_of(model, range(2)))
    await asyncio.sleep(moment)
    await (device if what == "device" else model).stop()
    assert (codes(ops), now()) == ([None, None], 11)


async def test_a_crash_ends_the_ops_on_both_links(device, qp, model):
    device.inject(Crash(after=1, times=1))
    ops = await run_all(qp, ops_of(model, range(4)))
    assert (codes(ops), ends(ops)) == (["DEVICE_FAULT"] * 4, [4] * 4)
    await device.reset()
    assert await call(model) == (None, 11)


@pytest.mark.parametrize(
    ("rule", "outcome"),
    [(Fail(), ("DEVICE_FAULT", 3)), (Delay(10), (None, 17)), (Hang(), ("TIMEOUT", 50))],
)
async def test_a_rule_catches_an_op_on_its_way_in_and_not_on_its_way_out(
    device, model, rule, outcome
):
    for moment, (code, took) in (5, (None, 7)), (1, outcome):
        began, calling = now(), asyncio.create_task(call(model, timeout=50))
        await asyncio.sleep(moment)
        with device.inject(rule):
            assert await calling == (code, began + took)


async def test_a_corrupted_op_crosses_as_a_good_one_does(device, qp, model):
    device.inject(Corrupt())
    (op,) = await run_all(qp, ops_of(model, [1]))
    assert (op.completed_at, (op.outputs[0] != 2).sum()) == (7, 1)


async def test_a_hang_holds_no_link_and_a_stop_flushes_only_what_it_holds_up(device, qp, model):
    device.inject(Hang(after=1))
    await qp.enqueue_burst(ops := ops_of(model, range(4)))
    await device.stop()
    assert (codes(ops), ends(ops)) == ([None, *["FLUSHED"] * 3], [7, 4, 4, 4])


@pytest.mark.parametrize("link", ["transfer_in", "transfer_out"])
@pytest.mark.parametrize("bad", [lambda: 1 / 0, lambda: -1.0, lambda: None])
async def test_a_transfer_that_cannot_be_timed_fails_its_own_op(device, qp, link, bad):
    model = await device.deploy(doubler(), **{link: lambda n: bad() if n == 2 else 1.0})
    ops = await run_all(qp, [Op(model, sample(0, n)) for n in (1, 2, 1)])
    assert (codes(ops), ends(ops)) == ([None, "KERNEL_FAILED", None], [1, 1, 2])


@pytest.mark.parametrize("link", ["transfer_in", "transfer_out"])
@pytest.mark.parametrize("value", [0.001, "fast", Linear])
async def test_a_bad_transfer_is_refused_by_name(device, link, value):
    with pytest.raises(ValidationError, match=link):
        await device.load(doubler(), **{link: value})
    assert device.models == ()


async def test_a_step_that_fails_on_its_way_out_leaves_the_state(device, qp):
    graph, state = accumulator()
    with (await device.deploy(graph, state=state, **CARD)).session() as session:
        steps = [Op(session, sample(v), timeout=t) for v, t in ((1, None), (10, 12), (100, None))]
        await run_all(qp, steps)
    assert (starts(steps), ends(steps)) == ([2, 9, 14], [7, 12, 19])
    assert steps[2].outputs[0][0, 0] == 101


async def test_the_dump_shows_the_links(device, qp, model):
    assert "link" not in device.dump()
    await qp.enqueue_burst(ops_of(model, range(5)))
    await asyncio.sleep(5.5)
    assert "link in: busy, 2 ops waiting, 2 carried in 4 s" in device.dump()
    assert "link out: busy, 1 ops waiting, 0 carried in 0 s" in device.dump()
    await qp.dequeue_burst(5, min_ops=5)
    assert "link out: idle, 0 ops waiting, 5 carried in 20 s" in device.dump()


async def traced(*timeouts):
    """The trace's events for one burst."""
    async with Device(timeline=True) as device:
        model = await device.deploy(doubler(), **CARD)
        await run_all(device.queue_pairs[0], [Op(model, sample(0), timeout=t) for t in timeouts])
    return device.timeline.chrome_trace()["traceEvents"]


def stages(events, sequence):
    """The seconds that an op spent in each stage, where there were any."""
    seconds = {}
    for event in events:
        if event.get("id2") == {"local": hex(sequence)} and event["name"] != "op":
            seconds[event["name"]] = event["ts"] / 1e6 - seconds.get(event["name"], 0)
    return {name: took for name, took in seconds.items() if took}


async def test_the_timeline_shows_the_links_and_each_ops_time_on_them():
    events = await traced(None, None)
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [
        (names[e["pid"], e["tid"]], e["args"]["op"], e["ts"] / 1e6, e["dur"] / 1e6)
        for e in events
        if e["ph"] == "X" and "op" in e["args"]
    ]
    assert spans == [("in", 1, 0, 2), ("in", 2, 2, 2), ("out", 1, 3, 4), ("out", 2, 7, 4)]
    assert stages(events, 2) == {"on the way in": 4, "running": 1, "on the way out": 6}


async def test_the_timeline_shows_where_a_failed_op_spent_its_time():
    assert stages(await traced(1), 1) == {"on the way in": 1}
    assert stages(await traced(5), 1) == {"on the way in": 2, "running": 1, "on the way out": 2}


def test_a_transfer_past_the_end_of_virtual_time_leaves_no_op_waiting():
    outcomes = []

    async def main():
        async with Device() as device:
            model = await device.deploy(doubler(), transfer_in=Linear(1e9))
            outcomes.extend(await asyncio.gather(*(call(model) for _ in range(6))))

    with pytest.raises(ValidationError, match="centuries"):
        simulate(main)
    assert [code for code, _ in outcomes] == [None] * 3 + ["DEVICE_FAULT"] * 3
