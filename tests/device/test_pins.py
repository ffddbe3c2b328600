import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from mldev import Device, ValidationError, harness
from mldev.faults import Hang
from mldev.timing import Linear
from support.functions import call, codes, doubler, ops_of, run_all

pytestmark = pytest.mark.mldev_virtual


def device_with(engines, **options):
    return Device(engines=engines, timeline=True, **{"timing": Linear(1.0), **options})


async def deploy(device, name, **options):
    return await device.deploy(doubler(), name=name, **options)


def runs_of(device):
    """The model and engine of each run, by start and then by engine."""
    events = device.timeline.chrome_trace()["traceEvents"]
    threads = {e["tid"]: e["args"]["name"] for e in events if (e["ph"], e["pid"]) == ("M", 1)}
    runs = sorted((e["ts"], threads[e["tid"]], e["name"]) for e in events if e["ph"] == "X")
    return " ".join(name + engine.removeprefix("engine ") for _, engine, name in runs)


async def test_a_model_runs_only_on_its_engines():
    async with device_with(4) as device:
        model = await deploy(device, "a", pin=[3, 1])
        await run_all(device.queue_pairs[0], ops_of(model, range(5)))
        assert "pinned to engines [1, 3]" in device.dump()
    assert runs_of(device) == "a1 a3 a1 a3 a1"


async def test_an_op_that_waits_for_its_engine_holds_up_no_other():
    async with device_with(2) as device:
        a, b = await deploy(device, "a", pin=[0]), await deploy(device, "b")
        await run_all(device.queue_pairs[0], ops_of(a, range(3)) + ops_of(b, range(2)))
    assert runs_of(device) == "a0 b1 a0 b1 a0"


@pytest.mark.parametrize("busy_beside", [False, True])
async def test_queues_that_share_a_pinned_engine_take_turns_by_weight(busy_beside):
    device = device_with(2, queue_pairs=3)
    device.setup_queue_pair(0, size=16, weight=2)
    async with device:
        models = [await deploy(device, name, pin=[0]) for name in "ab"]
        if busy_beside:
            models.append(await deploy(device, "c", pin=[1], timing=Linear(0.3)))
        for qp, model in zip(device.queue_pairs, models, strict=False):
            qp.enqueue_burst_nowait(ops_of(model, range(16)))
    assert runs_of(device).replace(" c1", "").startswith("a0 a0 b0 " * 7)


async def test_an_unpinned_backlog_does_not_starve_a_pinned_model():
    async with device_with(3) as device:
        a, b = await deploy(device, "a", pin=[2]), await deploy(device, "b")
        flood = [call(b, after=k / 4) for k in range(100)]
        outcomes = await asyncio.gather(*(call(a, after=5.1) for _ in range(3)), *flood)
    assert [time for _, time in outcomes[:3]] == [6.5, 7.5, 8.5]


@pytest.mark.parametrize("pin", [None, [0, 1, 2]])
async def test_an_idle_engine_is_chosen_warm_then_unused_then_lowest(pin):
    async with device_with(3, timing=Linear(1.0, switch=10.0)) as device:
        models = {name: await deploy(device, name, pin=pin) for name in "abcd"}
        outcomes = [await call(models[name]) for name in "abbacdcba"]
    assert runs_of(device) == "a0 b1 b1 a0 c2 d0 c2 b1 a0"
    assert [time for _, time in outcomes] == [1, 2, 3, 4, 5, 16, 17, 18, 29]


async def test_engines_that_come_free_together_each_keep_their_model():
    async with device_with(2, timing=Linear(1.0, switch=10.0)) as device:
        a, b = await deploy(device, "a"), await deploy(device, "b")
        await asyncio.gather(call(a), call(b), call(b, after=0.25), call(a, after=0.5))
    assert runs_of(device) == "a0 b1 a0 b1"


async def test_no_stop_waits_for_a_model_whose_engines_are_all_hung():
    async with device_with(2, faults=[Hang(times=1)]) as device:
        a, b = await deploy(device, "a", pin=[0]), await deploy(device, "b")
        device.queue_pairs[0].enqueue_burst_nowait(ops := ops_of(a, [0, 1]) + ops_of(b, [2, 3]))
    assert codes(ops) == ["FLUSHED", "FLUSHED", None, None]


async def test_a_reset_gives_a_pinned_model_its_engine_back():
    async with device_with(2, faults=[Hang(times=1)]) as device:
        model = await deploy(device, "a", pin=[1])
        calls = call(model, timeout=2), call(model, timeout=2)
        assert await asyncio.gather(*calls) == [("TIMEOUT", 2)] * 2
        await device.reset()
        assert await call(model) == (None, 3)


@pytest.mark.parametrize(
    ("pin", "shown"),
    [([2], "2"), ([0, -1], "-1"), ([2**70], str(2**70)), ([], r"\[\]"), (0, "0"), ([0.0], "0.0"),
     ([True], "True"), ("0", "0")],
)  # fmt: skip
async def test_a_bad_pin_is_refused_by_value(pin, shown):
    async with device_with(2) as device:
        with pytest.raises(ValidationError, match=f"pin: .*{shown}"):
            await deploy(device, "a", pin=pin)
        assert device.models == ()


async def test_configure_refuses_to_remove_a_pinned_engine():
    async with device_with(3) as device:
        model = await deploy(device, "a", pin=[1])
        await device.stop()
        with pytest.raises(ValidationError, match="'a' names engine 1"):
            device.configure(engines=1, queue_pairs=2, queue_size=5)
        assert (device.engines, [qp.size for qp in device.queue_pairs]) == (3, [1024])
        device.configure(engines=2)
        await device.start()
        await call(model)
        await model.stop()
        await model.unload()
        await device.stop()
        device.configure(engines=1)
    assert runs_of(device) == "a1"


async def test_a_removed_engine_is_not_chosen_for_being_warm():
    async with device_with(2) as device:
        a, b = await deploy(device, "a"), await deploy(device, "b")
        await asyncio.gather(call(a), call(b))
        await device.stop()
        device.configure(engines=1)
        await device.start()
        await call(b)
    assert runs_of(device) == "a0 b1 b0"


@pytest.mark.parametrize("pinned", [True, False])
def test_a_plan_finds_engines_for_two_models_that_are_slow_to_switch(pinned):
    models = [
        harness.ModelSpec(
            name=name, timing=Linear(2e-3, switch=0.01), pin=[pin] if pinned else None
        )
        for pin, name in enumerate("ab")
    ]
    streams = [
        harness.Stream(
            model=name, queue_pair=index, arrivals=harness.Poisson(100), slo=harness.Slo(p99=0.01)
        )
        for index, name in enumerate("ab")
    ]
    device = harness.DeviceSpec(queue_pairs=2)
    scenario = harness.Scenario(duration=10, device=device, models=models, streams=streams)
    with ThreadPoolExecutor(1) as executor:
        found = harness.plan(scenario, vary={"engines": range(1, 9)}, executor=executor)
    assert found.pick.settings["engines"] in ([2] if pinned else range(2, 9))
