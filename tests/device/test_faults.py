import asyncio
import errno
import json
from collections import Counter

import pytest

from mldev import Device, MLDevError, Op, TensorInfo, ValidationError
from mldev.faults import Corrupt, Delay, Fail, FailCall, Hang
from mldev.timing import Linear
from support.functions import codes, doubler, graph_of, ops_of, run_all, sample

pytestmark = pytest.mark.mldev_virtual


async def outcomes(count, *, max_batches=1, **settings):
    async with Device(**settings) as device:
        model = await device.deploy(doubler(), merge=True, max_batches=max_batches)
        return await run_all(device.queue_pairs[0], ops_of(model, range(count)))


def failed(ops):
    return [op.user for op in ops if op.error]


async def test_runs_hold_their_engines_for_the_modelled_time():
    ops = await outcomes(10, max_batches=4, engines=2, timing=Linear(1.0, 0.25))
    times = Counter((op.started_at, op.completed_at) for op in ops)
    assert times == {(0, 2): 8, (2, 3.5): 2}


async def test_a_timing_model_that_raises_fails_only_that_run():
    ops = await outcomes(5, max_batches=2, timing=lambda batches: 1 / (batches - 1))
    assert codes(ops) == [None] * 4 + ["KERNEL_FAILED"]


async def test_fail_ends_only_the_drawn_ops():
    ops = await outcomes(8, max_batches=8, faults=[Fail(after=2, times=3)])
    assert (failed(ops), ops[2].error.code.name) == ([2, 3, 4], "DEVICE_FAULT")


async def test_a_rule_keeps_its_draws_when_another_is_added():
    rule = Fail(probability=0.3)
    alone = failed(await outcomes(200, faults=[rule]))
    assert 40 < len(alone) < 80
    assert failed(await outcomes(200, faults=[Delay(1, probability=0.3), rule])) == alone
    assert failed(await outcomes(200, faults=[rule], seed=1)) != alone


@pytest.mark.parametrize("dtype", ["float32", "int8", "bool", object])
async def test_corrupt_changes_one_element_and_reports_success(dtype):
    rows = sample(0).astype(dtype)
    async with Device(faults=[Corrupt(after=1, times=1)] * 2) as device:
        model = await device.deploy(graph_of(lambda x: x, TensorInfo((1, 2), dtype)), merge=True)
        ops = await run_all(device.queue_pairs[0], [Op(model, rows) for _ in range(3)])
    assert [(op.outputs[0] != rows).sum() for op in ops] == [0, 1, 0]


async def test_a_rule_that_is_injected_again_draws_anew():
    async with Device() as device:
        model = await device.deploy(doubler())
        for _ in range(100):
            with device.inject(Fail(probability=0.5)):
                await run_all(device.queue_pairs[0], ops_of(model, [0]))
    assert 30 < len(device.fired_faults) < 70


async def test_delay_holds_the_whole_run():
    ops = await outcomes(4, max_batches=2, timing=Linear(1, 0), faults=[Delay(5, after=1, times=1)])
    assert [op.completed_at for op in ops] == [6, 6, 7, 7]


async def test_a_rule_can_name_its_model_and_be_removed():
    async with Device() as device:
        first, second = [await device.deploy(doubler(), name=name) for name in "ab"]

        async def failures():
            return failed(
                await run_all(device.queue_pairs[0], ops_of(first, [0]) + ops_of(second, [1]))
            )

        with device.inject(Fail(model=second)):
            assert await failures() == [1]
        device.inject(Fail(model="a"))
        assert await failures() == [0]
        device.remove_fault(Fail(model="a"))
        assert await failures() == []
        assert [(each.model, each.user) for each in device.fired_faults] == [("b", 1), ("a", 0)]


@pytest.mark.parametrize("engines", [1, 2])
async def test_a_hung_engine_stays_held_until_reset_and_no_stop_waits_for_it(engines):
    async with Device(engines=engines, faults=[Hang(times=1)], timing=Linear(1, 0)) as device:
        qp, model = device.queue_pairs[0], await device.deploy(doubler())
        await qp.enqueue_burst(ops_of(model, range(3)))
        await model.stop()
        others = "FLUSHED" if engines == 1 else None
        assert codes(qp.dequeue_burst_nowait(3)) == ["FLUSHED", others, others]
        await model.start()
        await device.stop()
        await device.start()
        assert "engine 0: hung" in device.dump()
        await device.reset()
        assert (
            len({op.completed_at for op in await run_all(qp, ops_of(model, range(engines)))}) == 1
        )


async def test_stops_wait_beside_an_idle_engine_without_spinning():
    async with Device(engines=2, timing=Linear(1, 0)) as device:
        qp, model = device.queue_pairs[0], await device.deploy(doubler())
        await qp.enqueue_burst(ops_of(model, [0]))
        await model.stop()
        await model.start()
        await qp.enqueue_burst(ops_of(model, [1]))
    assert [op.completed_at for op in qp.dequeue_burst_nowait(2)] == [1, 2]


async def test_selftest_times_out_on_a_hang():
    async with Device(faults=[Hang()]) as device:
        with pytest.raises(MLDevError) as caught:
            await device.selftest()
    assert (caught.value.errno, asyncio.get_running_loop().time()) == (errno.ETIME, 5)


async def test_time_between_polls_does_not_lengthen_them():
    async with Device() as device:
        for _ in range(60):
            await device.poll()
            await asyncio.sleep(60)
    assert asyncio.get_running_loop().time() < 3600.1


@pytest.mark.parametrize(
    ("field", "make"),
    [
        ("probability", lambda: Fail(probability=1.5)),
        ("probability", lambda: Hang(probability=float("nan"))),
        ("probability", lambda: Fail(probability=10**400)),
        ("seconds", lambda: Delay(10**400)),
        ("seconds", lambda: Delay(float("nan"))),
        ("after", lambda: Corrupt(after=-1)),
        ("times", lambda: Fail(times=0.5)),
        ("model", lambda: Fail(model=3)),
        ("seconds", lambda: Delay(-1)),
        ("call", lambda: FailCall("infer")),
    ],
)
async def test_bad_rules_are_refused_by_field(field, make):
    with pytest.raises(ValidationError, match=field):
        make()


async def test_the_timeline_is_a_chrome_trace(tmp_path):
    name = '"</script>\n'
    async with Device(timeline=True, timing=Linear(1, 0), faults=[Fail(after=1)]) as device:
        qp = device.queue_pairs[0]
        await qp.enqueue_burst(ops_of(await device.deploy(doubler(), name=name), range(2)))
        await asyncio.sleep(5)
        qp.dequeue_burst_nowait(2)
    device.timeline.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    def of(phases, *fields):
        return [tuple(event[f] for f in fields) for event in events if event["ph"] in phases]

    assert of("X", "name", "ts", "dur") == [(name, 0, 1e6), (name, 1e6, 1e6)]
    assert of("i", "name", "ts") == [("Fail", 1e6)]
    assert of("C", "ts", "args") == [(0, {"ops": 2}), (5e6, {"ops": 0})]
    assert of("b", "name", "ts")[4:] == [
        ("op", 0),
        ("waiting", 0),
        ("running", 1e6),
        ("uncollected", 2e6),
    ]
    assert {"engine 0", "queue pair 0"} <= {args["name"] for (args,) in of("M", "args")}


async def test_the_timeline_keeps_its_newest_events():
    async with Device(timeline=10) as device:
        await run_all(device.queue_pairs[0], ops_of(await device.deploy(doubler()), range(20)))
    assert (len(device.timeline.events), device.timeline.dropped) == (10, 32)


@pytest.mark.parametrize("turns", range(4))
async def test_a_function_that_returns_as_its_op_times_out_strands_no_later_op(turns):
    async def on_the_dot(rows):
        await asyncio.sleep(1 if 0 in rows else 0)
        for _ in range(turns):
            await asyncio.sleep(0)
        return rows

    async with Device(op_timeout=1) as device:
        qp, model = device.queue_pairs[0], await device.deploy(graph_of(on_the_dot))
        await qp.enqueue_burst(ops_of(model, [0]))
        await asyncio.sleep(0.5)
        await qp.enqueue_burst(ops_of(model, [1]))
        assert codes(await qp.dequeue_burst(2, min_ops=2)) == ["TIMEOUT", None]
