import errno

import numpy as np
import pytest

import mldev
from mldev import Device, Graph, Limits, MLDevError, ModelError, StateError, ValidationError
from mldev.demo import tone_samples, tones_model
from mldev.faults import Corrupt, Fail, FailCall
from support.functions import ROW, doubler, ops_of, run_all, sample


def test_every_exported_name_resolves():
    assert all(getattr(mldev, name) is not None for name in mldev.__all__)


@pytest.mark.parametrize(
    "setting",
    [
        {"queue_pairs": 0},
        {"queue_pairs": 10**9},
        {"queue_size": 10**12},
        {"queue_size": 1.5},
        {"engines": True},
        {"op_timeout": 0},
        {"op_timeout": float("nan")},
        {"seed": "1"},
        {"timing": 0.5},
        {"faults": [Fail]},
        {"limits": {"max_model": 1}},
        {"timeline": 0},
    ],
)
def test_bad_settings_are_refused_by_name(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))) as caught:
        Device(**setting)
    assert caught.value.errno == errno.EINVAL


@pytest.mark.parametrize(
    "option",
    [
        {"min_batches": 0},
        {"min_batches": 8, "max_batches": 4},
        {"max_batches": 3},
        {"max_batches": 1 << 16},
        {"max_wait": -1},
        {"layout": "planar"},
        {"merge": "yes"},
    ],
)
async def test_bad_load_options_are_refused_by_name(device, option):
    with pytest.raises(ValidationError, match=next(iter(option))):
        await device.load(doubler(info=mldev.TensorInfo((2, 2))), **option)
    assert device.models == ()


@pytest.mark.parametrize(
    ("step", "given", "expected"), [(1, None, (1, 32)), (5, None, (5, 30)), (5, 40, (40, 40))]
)
async def test_the_default_batch_range(device, step, given, expected):
    model = await device.load(doubler(info=mldev.TensorInfo((step, 2))), min_batches=given)
    assert (model.info.min_batches, model.info.max_batches) == expected


async def test_model_info_describes_min_batches(tmp_path):
    (path := tmp_path / "beeps.tflite").write_bytes(tones_model())
    async with Device(device_id=3) as device:
        model = await device.load(path, min_batches=2)
        info, (clips,), declared = model.info, model.info.input_info, model.graph.input_infos[0]
        assert (info.name, info.device_id, info.nb_inputs, info.nb_outputs) == ("beeps", 3, 1, 1)
        assert (clips.shape, clips.nb_elements, clips.size) == ((2, 128), 256, 256)
        assert (clips.type, clips.scale) == (mldev.IOType.INT8, declared.scale)
        assert len(model.params()) == info.wb_size > 0


async def test_a_bad_file_leaves_the_device_as_it_was(device):
    before = device.dump()
    with pytest.raises(ModelError):
        await device.deploy(tones_model()[:200])
    assert device.dump() == before


async def test_configure_keeps_models_and_refuses_queues_that_hold_ops(device, qp, model):
    removed = device.queue_pairs[1]
    await qp.enqueue_burst(ops_of(model, [0]))
    await device.stop()
    for call in (device.configure, lambda: device.setup_queue_pair(0, size=2)):
        with pytest.raises(StateError, match="holds 1 ops") as caught:
            call()
        assert caught.value.errno == errno.EBUSY
    assert device.setup_queue_pair(1, size=2).size == 2
    qp.dequeue_burst_nowait(1)
    with pytest.raises(ValidationError):
        device.configure(queue_size=3, engines=0)
    device.configure(queue_pairs=1, engines=2)
    await device.start()
    assert (device.queue_pairs, qp.size, device.engines) == ((qp,), 8, 2)
    assert (await run_all(qp, ops_of(model, [4])))[0].outputs[0][0, 0] == 8
    with pytest.raises(StateError, match="removed"):
        removed.enqueue_burst_nowait(ops_of(model, [0]))


async def test_limits_mimic_a_card():
    limits = Limits(max_models=2, max_queue_pairs=1, max_desc=16, max_io=1)
    for setting in ({"queue_pairs": 2}, {"queue_size": 17}):
        with pytest.raises(ValidationError, match=next(iter(setting))):
            Device(limits=limits, **setting)
    async with Device(limits=limits) as device:
        assert device.queue_pairs[0].size == device.info.max_desc == 16
        with pytest.raises(ModelError, match="max_io"):
            await device.load(Graph.from_function(np.add, [ROW, ROW], [ROW]))
        assert [(await device.load(doubler())).info.model_id for _ in range(2)] == [0, 1]
        with pytest.raises(StateError, match="slots") as caught:
            await device.load(doubler())
        assert caught.value.errno == errno.ENOMEM


async def test_on_chip_bytes_are_taken_at_start_and_returned_at_stop(device):
    size = (await device.load(tones_model())).info.wb_size
    async with Device(limits={"on_chip_bytes": 2 * size - 1}) as card:
        first, second = await card.deploy(tones_model()), await card.load(tones_model())
        for call in (second.start, lambda: card.deploy(tones_model())):
            with pytest.raises(StateError, match=f"needs {size}") as caught:
                await call()
            assert caught.value.errno == errno.ENOMEM
        await first.stop()
        await second.start()
        assert (card.models, card.xstat("on_chip_bytes_used")) == ((first, second), size)


async def test_update_params_replaces_the_weights_or_nothing(device):
    model, (clips, _) = await device.deploy(tones_model()), tone_samples(8, 0)

    async def scores_after(buffer):
        await model.stop()
        try:
            await model.update_params(buffer)
        finally:
            await model.start()
        return (await model.infer(clips))[0]

    original, (before,) = model.params(), await model.infer(clips)
    with pytest.raises(ValidationError, match=f"expected {len(original)} bytes"):
        await scores_after(original[1:])
    np.testing.assert_array_equal((await model.infer(clips))[0], before)
    assert len(np.unique(await scores_after(bytes(len(original))))) == 1
    np.testing.assert_array_equal(await scores_after(original), before)


async def test_xstats_count_successful_ops_and_reset(device, qp):
    model = await device.deploy(doubler(), name="twice", merge=True, timing=lambda n: n * 1e-3)
    assert set(device.xstats(model).values()) == {0}
    await run_all(qp, [*ops_of(model, range(3)), mldev.Op(model, sample(0, 99))])
    await model.infer(sample(0))
    stats = device.xstats(model.info.model_id)
    assert (stats["twice-Runs"], stats["twice-Ops"]) == (2, 4)
    low, mean, high = (stats[f"twice-{kind}-HW-Latency-ns"] for kind in ("Min", "Avg", "Max"))
    assert 1_000_000 <= low <= mean <= high
    assert high >= 3_000_000
    device.reset_xstats(names=["twice-Avg-HW-Latency-ns"])
    assert (device.xstat("twice-Max-HW-Latency-ns"), device.xstat("twice-Runs")) == (0, 2)
    device.reset_xstats()
    device.reset_stats()
    assert (device.xstat("twice-Runs"), device.xstat("nb_models_started")) == (0, 1)
    assert device.stats().enqueued_count == 0
    for call in (lambda: device.xstat("nothing"), lambda: device.xstats(7)):
        with pytest.raises(ValidationError):
            call()


async def test_dump_keeps_a_name_as_text(device):
    await device.deploy(doubler(), name="a\x1b[2J\nb")
    assert r"model 0 'a\x1b[2J\nb': started" in device.dump()


async def test_selftest_runs_work_leaves_no_trace_and_can_fail(device):
    before = device.dump()
    assert await device.selftest() == 16
    assert device.dump() == before
    await device.stop()
    for rule, text in [(Corrupt(after=5, times=1), "expected"), (Fail(), "DEVICE_FAULT")]:
        with device.inject(rule), pytest.raises(MLDevError, match=text):
            await device.selftest()
    assert await device.selftest() == 16
    assert device.state is mldev.DeviceState.STOPPED


async def test_control_calls_fail_on_demand_and_change_nothing(device):
    device.inject(FailCall("load", times=1, errno=errno.ETIME))
    device.inject(FailCall("start", model="double", times=1))
    with pytest.raises(ModelError) as caught:
        await device.load(doubler())
    assert (caught.value.errno, device.models) == (errno.ETIME, ())
    model = await device.load(doubler())
    with pytest.raises(StateError, match="injected"):
        await model.start()
    assert model.state is mldev.ModelState.LOADED
    await model.start()
    assert [fault.rule.call for fault in device.fired_faults] == ["load", "start"]


async def test_a_scrape_in_the_middle_of_a_load_sees_only_whole_models(device, model, monkeypatch):
    seen, finish = [], mldev.Model.__init__

    def interrupted(*arguments):
        seen.append(device.models)  # As another thread may, at this point.
        finish(*arguments)

    monkeypatch.setattr(mldev.Model, "__init__", interrupted)
    await device.load(doubler())
    assert seen == [(model,)]
