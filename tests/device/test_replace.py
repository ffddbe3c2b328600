import asyncio
import gc
import threading
import time
import weakref
from errno import ENOMEM

import numpy as np
import pytest

import mldev
from mldev import Graph, ModelError, Op, OpError, StateError, TensorInfo, ValidationError
from mldev.device.catalog import Catalog
from mldev.faults import FailCall
from mldev.timing import Linear
from support import tflite
from support.functions import ROW, Gate, codes, doubler, graph_of, ops_of, run_all, sample, settle
from support.stateful import running_total


def times(factor, **options):
    return graph_of(lambda rows: rows * factor, **options)


def adding(*addends):
    """A file with four bytes of weights for each addend."""
    tensors = [tflite.Tensor((1, 2)) for _ in range(len(addends) + 1)]
    steps = zip(tensors, addends, tensors[1:], strict=False)
    return tflite.build(
        *(tflite.Op("ADD", [x, tflite.constant([n], "f")], [y], "AddOptions") for x, n, y in steps)
    )


async def answer(model, value=1):
    return (await model.infer(sample(value)))[0][0, 0]


async def test_later_runs_get_the_new_version_and_the_options_stay(model, qp):
    runs, before = [], model.info
    await answer(model)
    await model.replace(doubler(runs, name="other", version="2"))
    await run_all(qp, ops_of(model, range(6)))
    assert runs == [[0, 1, 2, 3], [4, 5]]
    assert (model.name, model.info.version, model.info.model_id) == ("double", "2", before.model_id)
    assert model.stats().succeeded == 7
    await model.replace(times(3), name="triple", version="b")
    assert (await answer(model), model.name, model.info.version) == (3, "triple", "b")
    await model.replace(times(4, version="c"))
    assert (model.name, model.info.version) == ("triple", "c")


async def test_a_run_ends_on_the_old_version_which_is_then_freed(device, qp):
    gate = Gate()
    model, old = await device.deploy(gate.graph), weakref.ref(gate.graph)
    await qp.enqueue_burst(ops := ops_of(model, [1, 1]))
    await gate.entered.wait()
    await model.replace(times(3))
    del gate.graph
    gate.open()
    await qp.dequeue_burst(2, min_ops=2)
    assert [op.outputs[0][0, 0] for op in ops] == [2, 3]
    gc.collect()
    assert old() is None


async def test_no_op_fails_and_no_version_gets_a_run_that_it_did_not_allow(monkeypatch):
    # A modelled run ends, and the next is filled, at the last moment before the change.
    monkeypatch.setattr(Catalog, "require_room", lambda *_: time.sleep(0.001))
    merged = set()

    def version(number):
        def scale(rows):
            if len(rows) > 1:
                merged.add(number % 2)
            return rows * number

        return graph_of(scale, blocking=False)

    async def call():
        seen = [1]
        while seen[-1] < 30:
            seen.append(await answer(model))
        assert seen == sorted(seen)

    async with mldev.Device(engines=2, timing=mldev.timing.Linear(1e-3)) as device:
        model = await device.deploy(version(1), merge=True, max_batches=4)
        async with asyncio.TaskGroup() as group:
            for _ in range(16):
                group.create_task(call())
            for number in range(2, 31):
                await model.replace(version(number), merge=number % 2 == 1)
                await asyncio.sleep(number * 1e-5)
    assert merged == {1}


async def test_ops_go_on_during_the_warm_up_which_counts_nowhere(device, model):
    gate = Gate()
    replacing = asyncio.create_task(model.replace(gate.graph, sample(7), version="new"))
    await gate.entered.wait()
    assert (await answer(model), gate.runs) == (2, [[7]])
    assert model.info.version != "new"
    gate.open()
    await replacing
    assert (model.stats().succeeded, device.stats().enqueued_count) == (1, 1)
    assert model.info.version == "new"


@pytest.mark.parametrize("form", [tuple, list, lambda pair: dict(zip("ba", pair, strict=True))])
async def test_a_warm_up_is_given_as_an_ops_inputs_are(device, form):
    calls, infos = [], [ROW.replace(name=name) for name in "ba"]
    graph = Graph.from_function(lambda b, a: calls.append(b - a) or a, infos, [ROW])
    await (await device.load(graph)).replace(graph, form([sample(5), sample(2)]))
    assert np.array_equal(calls, [sample(3)])


async def test_a_list_of_items_warms_up_a_model_of_items(device):
    calls, info = [], TensorInfo((1,), object)
    graph = graph_of(lambda items: calls.append(list(items)) or items, info)
    await (await device.load(graph)).replace(graph, ["a", "b"])
    assert calls == [["a", "b"]]


WIDE, QUANTIZED = TensorInfo((1, 3)), TensorInfo((1, 2), "int8", 0.5)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (graph_of(abs, WIDE), {}, ModelError, r"input tensors are .*1, 2.*not .*1, 3"),
        (Graph.from_function(abs, [ROW], [QUANTIZED]), {}, ModelError, "output.*scale 0.5"),
        (Graph.from_function(abs, [ROW], [ROW, ROW]), {}, ModelError, "output tensors"),
        (times(3), {"max_batches": 2}, ModelError, "1 to 4 batches, and the new range is 1 to 2"),
        (times(3), {"min_batches": 2}, ModelError, "new range is 2 to 4"),
        (times(3), {"layout": "packed"}, ModelError, "split layout"),
        (times(3), {"batched": False}, ModelError, "batched=True"),
        (running_total(), {}, ModelError, "not steps of a session"),
        (b"no model", {}, ModelError, "expected a .tflite"),
        (times(3), {"pin": [1]}, ValidationError, "names engine 1"),
        (times(3), {"max_size": 1}, TypeError, r"replace\(\) got unexpected"),
        (times(3), {"warmup": sample(1)[0]}, OpError, "INVALID_INPUT"),
        (graph_of(lambda _: 1 / 0), {"warmup": sample(1)}, OpError, "ZeroDivisionError"),
    ],
)
async def test_a_refusal_changes_nothing(model, source, options, error, message):
    before = model.info, model.graph
    with pytest.raises(error, match=message):
        await model.replace(source, **options)
    assert ((model.info, model.graph), await answer(model)) == (before, 2)


async def test_callers_keep_their_names_and_a_name_may_not_move(device):
    def difference(*names):
        return Graph.from_function(np.subtract, [ROW.replace(name=name) for name in names], [ROW])

    model = await device.deploy(difference("a", "b"))
    with pytest.raises(ModelError, match="input tensors"):
        await model.replace(difference("b", "a"))
    await model.replace(difference("x", "y"))
    assert [each.name for each in model.info.input_info] == ["a", "b"]
    assert (await model.infer({"b": sample(1), "a": sample(5)}))[0][0, 0] == 4


async def test_a_wider_range_takes_ops_that_were_refused(model, qp):
    assert codes(await run_all(qp, [Op(model, sample(1, 8))])) == ["BATCH_OUT_OF_RANGE"]
    await model.replace(times(3), max_batches=8)
    (op,) = await run_all(qp, [Op(model, sample(1, 8))])
    assert np.array_equal(op.outputs[0], sample(3, 8))
    assert model.info.max_batches == 8


async def test_on_chip_bytes_follow_the_version():
    async with mldev.Device(limits={"on_chip_bytes": 12}) as device:
        model, _ = await device.deploy(adding(1)), await device.deploy(adding(1))
        await model.replace(adding(1, 2))
        assert (model.info.wb_size, device.xstat("on_chip_bytes_used")) == (8, 12)
        with pytest.raises(StateError, match="needs 12 on-chip bytes, and 8 of 12") as refusal:
            await model.replace(adding(1, 2, 3))
        assert (refusal.value.errno, await answer(model)) == (ENOMEM, 4)
        await model.stop()
        await model.replace(adding(1, 2, 3))
        assert (len(model.params()), device.xstat("on_chip_bytes_used")) == (12, 4)


async def test_a_files_options_stay_as_far_as_they_can(device):
    model = await device.deploy(adding(1), backend="litert", backend_options={"threads": 1})
    await model.replace(adding(2))
    assert (model.graph.backend, await answer(model)) == ("litert", 3)
    await model.replace(adding(3), backend="native")
    await model.replace(times(5))
    assert await answer(model) == 5


async def test_sessions_forbid_it_until_their_last_step_has_ended(device, qp):
    model = await device.deploy(running_total(), timing=mldev.timing.Linear(3600))
    with model.session() as session:
        with pytest.raises(StateError, match="1 open session"):
            await model.replace(running_total(start=5))
        await qp.enqueue_burst([Op(session, sample(1))])
    with pytest.raises(StateError, match="unfinished steps"):
        await model.replace(running_total(start=5))
    await device.reset()
    await model.replace(running_total(start=5), sample(100), timing=None)
    with model.session() as session:
        assert await answer(session) == 6


@pytest.mark.parametrize("meanwhile", ["session", "unload", "cancel", "fault"])
async def test_what_happens_during_the_load_is_heeded(device, model, meanwhile):
    gate, before = Gate(), model.info
    replacing = asyncio.create_task(model.replace(gate.graph, sample(1), version="new"))
    await gate.entered.wait()
    if meanwhile == "session":
        _session = model.session()
    elif meanwhile == "unload":
        await model.stop()
        await model.unload()
    elif meanwhile == "cancel":
        replacing.cancel()
    else:
        device.inject(FailCall("load"))
    gate.open()
    with pytest.raises(asyncio.CancelledError if meanwhile == "cancel" else mldev.MLDevError):
        await replacing
    assert model.info == before


async def test_replacements_take_effect_in_the_order_of_their_calls(model):
    gate = Gate()
    slow = asyncio.create_task(model.replace(gate.graph, sample(1)))
    quick = asyncio.create_task(model.replace(times(3)))
    await gate.entered.wait()
    await settle()
    gate.open()
    await asyncio.gather(slow, quick)
    assert await answer(model) == 3


@pytest.mark.mldev_virtual
@pytest.mark.parametrize("link", ["transfer_in", "transfer_out"])
async def test_ops_that_wait_for_a_link_go_on_when_the_new_version_has_none(device, link):
    model = await device.deploy(times(2), merge=True, **{link: Linear(1.0)})
    calls = asyncio.gather(*(model.infer(sample(i)) for i in range(5)))
    await asyncio.sleep(1.5)
    await model.replace(times(2), **{link: None})
    assert [y[0, 0] for (y,) in await calls] == [0, 2, 4, 6, 8]
    assert asyncio.get_running_loop().time() == 2


@pytest.mark.parametrize("is_given_up_first", [True, False])
def test_a_stuck_call_does_not_hold_up_the_next_version(is_given_up_first):
    entered, go = threading.Event(), threading.Event()

    def stuck(rows):
        entered.set()
        go.wait()
        return rows

    async def main():
        async with mldev.Device(engines=2) as device:
            model = await device.deploy(graph_of(stuck))
            first = asyncio.create_task(model.infer(sample(1)))
            await asyncio.to_thread(entered.wait)
            if is_given_up_first:
                first.cancel()
            await model.replace(graph_of(stuck))
            same = asyncio.create_task(model.infer(sample(1)))
            await settle()
            assert model.stats().queued == 1  # The function's calls never overlap.
            same.cancel()
            await model.replace(times(3))
            later = asyncio.create_task(model.infer(sample(1), timeout=20))
            if not is_given_up_first:  # A call that is still awaited may share state with it.
                await settle()
                assert model.stats().queued == 1
                first.cancel()
            return (await later)[0][0, 0], model.stats().stuck

    try:
        assert asyncio.run(main()) == (3, 1)
    finally:
        go.set()
