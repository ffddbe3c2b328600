import asyncio
import subprocess
import sys

import anyio
import numpy as np
import pytest

from mldev import Device, Op, OpError, OpStatus, StateError, ValidationError
from mldev.descriptors.memcopy import InputQueueDescriptor
from support.functions import Gate, codes, doubler, ops_of, run_all, sample, settle, users


async def test_ops_come_back_in_order_with_their_own_results(qp, model):
    loop = asyncio.get_running_loop()
    before = loop.time()
    done = await run_all(qp, ops_of(model, range(8)))
    assert users(done) == list(range(8))
    for op in done:
        assert (op.status, op.error, op.nb_batches) == (OpStatus.SUCCESS, None, 1)
        np.testing.assert_array_equal(op.outputs[0], sample(2 * op.user), strict=True)
        assert before <= op.enqueued_at <= op.started_at <= op.completed_at <= loop.time()


async def test_only_a_dequeue_frees_room(device, qp, model):
    ops = ops_of(model, range(12))
    assert qp.enqueue_burst_nowait(ops) == 8
    while ops[7].status is OpStatus.NOT_PROCESSED:
        await device.poll()
    assert qp.enqueue_burst_nowait(ops[8:]) == 0
    assert users(qp.dequeue_burst_nowait(3)) == [0, 1, 2]
    assert qp.enqueue_burst_nowait(ops[8:]) == 3
    assert (qp.in_flight, device.stats().enqueue_err_count) == (8, 0)


async def test_a_finished_op_waits_behind_an_unfinished_one():
    gate = Gate()
    async with Device(engines=2) as device:
        qp = device.queue_pairs[0]
        slow, quick = await device.deploy(gate.graph), await device.deploy(doubler())
        ops = ops_of(slow, [0]) + ops_of(quick, [1])
        await qp.enqueue_burst(ops)
        while ops[1].status is OpStatus.NOT_PROCESSED:
            await device.poll()
        assert qp.dequeue_burst_nowait(2) == []
        gate.open()
        assert await qp.dequeue_burst(2) == ops


async def test_nobody_overtakes_a_waiting_burst(qp, model):
    await qp.enqueue_burst(ops_of(model, range(6)))
    large = asyncio.create_task(qp.enqueue_burst(ops_of(model, range(6, 10))))
    small = asyncio.create_task(qp.enqueue_burst(ops_of(model, [10])))
    await settle()
    assert (large.done(), small.done(), qp.in_flight) == (False, False, 6)
    assert qp.enqueue_burst_nowait(ops_of(model, [99])) == 0
    done = []
    while len(done) < 11:
        done += await qp.dequeue_burst(2)
    assert (users(done), await large, await small) == (list(range(11)), 4, 1)


@pytest.mark.parametrize("granted", [False, True])
async def test_a_cancelled_enqueue_took_nothing_and_lets_the_next_in(device, qp, model, granted):
    first = ops_of(model, range(6))
    await qp.enqueue_burst(first)
    ops = ops_of(model, range(6, 10))
    cancelled = asyncio.create_task(qp.enqueue_burst(ops))
    behind = asyncio.create_task(qp.enqueue_burst(ops_of(model, [10])))
    await settle()
    if granted:
        await qp.dequeue_burst(2, min_ops=2)
    cancelled.cancel()
    assert await behind == 1
    assert cancelled.cancelled()
    assert device.stats().enqueued_count == 7
    assert users(await run_all(device.queue_pairs[1], ops)) == [6, 7, 8, 9]


async def test_a_cancelled_scope_moves_no_op(qp, model):
    await qp.enqueue_burst(ops_of(model, [0]))
    for call in (lambda: qp.enqueue_burst(ops_of(model, [1])), lambda: qp.dequeue_burst(1)):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await call()
        assert (scope.cancelled_caught, qp.in_flight) == (True, 1)


async def test_a_cancelled_scope_takes_no_op_that_is_just_about_to_end(device, qp):
    qp.enqueue_burst_nowait(ops_of(await device.deploy(doubler(blocking=False)), [0]))
    with anyio.CancelScope() as scope:
        scope.cancel()
        await qp.dequeue_burst(1)
    assert (scope.cancelled_caught, qp.in_flight) == (True, 1)


WITHOUT_ANYIO = """
import asyncio, sys, numpy, mldev

async def main():
    info = [mldev.TensorInfo((1, 2))]
    async with mldev.Device() as device:
        model = await device.deploy(mldev.Graph.from_function(numpy.negative, info, info))
        await device.queue_pairs[0].enqueue_burst([mldev.Op(model, numpy.ones((1, 2), "f"))])
        await device.queue_pairs[0].dequeue_burst(1)

asyncio.run(main())
sys.exit("anyio" in sys.modules)
"""


def test_a_program_without_cancel_scopes_does_not_load_anyio():
    subprocess.run([sys.executable, "-c", WITHOUT_ANYIO], check=True)


def test_an_inline_burst_takes_the_real_loop_one_turn():
    async def main():
        async with Device() as device:
            model, qp = await device.deploy(doubler(blocking=False)), device.queue_pairs[0]
            await run_all(qp, ops_of(model, [0]))
            loop, turns = asyncio.get_running_loop(), []
            loop.call_soon(loop.call_soon, turns.append, "second")
            await qp.enqueue_burst(ops_of(model, [1]))
            assert (users(await qp.dequeue_burst(1)), turns) == ([1], [])

    asyncio.run(main())


@pytest.mark.parametrize("turns", range(4))
async def test_a_dequeue_that_is_cancelled_in_its_first_turns_lost_nothing(device, qp, turns):
    qp.enqueue_burst_nowait(ops_of(await device.deploy(doubler(blocking=False)), [7]))

    def cancel_after(turns):
        loop.call_soon(cancel_after, turns - 1) if turns else task.cancel()

    loop, task, done = asyncio.get_running_loop(), asyncio.current_task(), []
    cancel_after(turns)
    with pytest.raises(asyncio.CancelledError):  # noqa: PT012
        done = await qp.dequeue_burst(4)
        await asyncio.Event().wait()
    task.uncancel()
    assert users(done or await qp.dequeue_burst(4)) == [7]


@pytest.mark.parametrize("turns", range(6))
async def test_a_cancelled_dequeue_lost_nothing(device, qp, turns):
    model = await device.deploy(doubler(blocking=False))
    waiter = asyncio.create_task(qp.dequeue_burst(4))
    await settle()
    qp.enqueue_burst_nowait(ops_of(model, [7]))
    for _ in range(turns):
        await asyncio.sleep(0)
    waiter.cancel()
    await asyncio.wait([waiter])
    assert users(await qp.dequeue_burst(4) if waiter.cancelled() else waiter.result()) == [7]


async def test_a_timeout_returns_what_is_ready(device, qp):
    model = await device.deploy(doubler(blocking=False))
    assert await qp.dequeue_burst(4, timeout=0) == []
    await qp.enqueue_burst(ops_of(model, [0, 1]))
    assert users(await qp.dequeue_burst(4, min_ops=3, timeout=0.02)) == [0, 1]


async def test_a_dequeue_does_not_wait_for_a_burst_that_needs_its_room(qp, model):
    await qp.enqueue_burst(ops_of(model, range(5)))
    waiting = asyncio.create_task(qp.enqueue_burst(ops_of(model, range(5, 10))))
    assert users(await qp.dequeue_burst(8, min_ops=8)) == [0, 1, 2, 3, 4]
    assert await waiting == 5


@pytest.mark.parametrize("waiting", [False, True])
async def test_a_wrong_call_raises_and_changes_nothing(device, qp, model, waiting):
    async def enqueue(ops):
        return await qp.enqueue_burst(ops) if waiting else qp.enqueue_burst_nowait(ops)

    busy, good = ops_of(model, [0, 1])
    await device.queue_pairs[1].enqueue_burst([busy])
    async with Device() as other:
        foreign = Op(await other.deploy(doubler()), sample(0))
        for wrong, error, text in [
            (busy, StateError, "in flight"),
            (good, StateError, "twice"),
            (foreign, ValidationError, "another device"),
            (Op("kws.tflite", sample(0)), ValidationError, "expected a Model"),
            (sample(0), ValidationError, "expected an Op"),
        ]:
            with pytest.raises(error, match=text):
                await enqueue([good, wrong])
    assert (qp.in_flight, device.stats().enqueue_err_count) == (0, 10)
    assert await enqueue([good]) == 1


async def test_a_wrong_op_past_the_prefix_that_fits_is_still_a_wrong_call(qp, model):
    ops = ops_of(model, range(10))
    for repeated in (ops[0], ops[9]):
        with pytest.raises(StateError, match="twice"):
            qp.enqueue_burst_nowait([*ops, repeated])
    assert qp.in_flight == 0


async def test_waits_that_could_never_end_are_refused(qp, model):
    with pytest.raises(ValidationError, match=r"9 ops can never fit a queue of 8"):
        await qp.enqueue_burst(ops_of(model, range(9)))
    for max_ops, min_ops in [(16, 9), (2, 3), (0, 1), (1.5, 1)]:
        with pytest.raises(ValidationError, match="_ops"):
            await qp.dequeue_burst(max_ops, min_ops=min_ops)
    with pytest.raises(ValidationError, match="timeout"):
        await qp.dequeue_burst(1, timeout=float("nan"))


@pytest.mark.parametrize(
    ("inputs", "code", "text"),
    [
        ([sample(0, 5)], "BATCH_OUT_OF_RANGE", "expected 1 to 4 batches, got 5"),
        ([sample(0, 0)], "BATCH_OUT_OF_RANGE", "got 0"),
        ([np.zeros((1, 2))], "INVALID_INPUT", "expected type float32, got float64"),
        ([np.zeros((1, 2), ">f4")], "INVALID_INPUT", ">f4"),
        ([np.zeros(2, "f4")], "INVALID_INPUT", "got (2,)"),
        ([np.zeros((1, 3), "f4")], "INVALID_INPUT", "got (1, 3)"),
        ([[[1.0], [1.0, 2.0]]], "INVALID_INPUT", "inhomogeneous"),
        ([None], "INVALID_INPUT", "NoneType"),
        (["text"], "INVALID_INPUT", "got text"),
        ([], "INVALID_INPUT", "expected 1 input(s), got 0"),
        ([{"x": sample(0)}], "INVALID_INPUT", "['input_0'], got ['x']"),
    ],
)
async def test_a_bad_op_fails_alone(device, qp, model, inputs, code, text):
    ops = [*ops_of(model, [1]), Op(model, *inputs), *ops_of(model, [2])]
    assert qp.enqueue_burst_nowait(ops) == 3
    with pytest.raises(StateError, match="NOT_PROCESSED"):
        _ = ops[1].outputs
    assert codes(await qp.dequeue_burst(3, min_ops=3)) == [None, code, None]
    assert text in ops[1].error.message
    with pytest.raises(OpError, match=code):
        _ = ops[1].outputs
    assert (device.stats().dequeued_count, device.stats().dequeue_err_count) == (2, 1)


async def test_an_op_enqueued_again_starts_afresh(qp, model):
    op = Op(model, sample(1, 9))
    assert op.nb_batches == 9
    await run_all(qp, [op])
    op.inputs = (sample(3),)
    qp.enqueue_burst_nowait([op])
    assert (op.status, op.error, op.completed_at) == (OpStatus.NOT_PROCESSED, None, None)
    (first,) = (await qp.dequeue_burst(1))[0].outputs
    op.inputs = (sample(5),)
    await run_all(qp, [op])
    assert (first[0, 0], op.outputs[0][0, 0]) == (6, 10)


async def test_polling_with_poll_makes_progress(device, qp, model):
    ops, sent, done = ops_of(model, range(50)), 0, []
    while len(done) < len(ops):
        sent += qp.enqueue_burst_nowait(ops[sent:])
        done += qp.dequeue_burst_nowait(8)
        await device.poll()
    assert done == ops


async def test_polling_without_awaiting_names_poll(qp, model, monkeypatch):
    monkeypatch.setattr("mldev.device.polling._SPIN_NS", 1_000_000)
    qp.enqueue_burst_nowait(ops_of(model, [0]))

    def spin():
        while not qp.dequeue_burst_nowait(1):
            pass

    with pytest.raises(StateError, match=r"poll\(\)"):
        spin()
    assert users(await qp.dequeue_burst(1)) == [0]


async def test_a_newcomer_does_not_overtake_a_burst_that_was_just_granted_room(qp, model):
    await qp.enqueue_burst(ops_of(model, range(4)))
    waiting = asyncio.create_task(qp.enqueue_burst(ops_of(model, range(4, 9))))
    await settle()
    await qp.dequeue_burst(4, min_ops=4)
    await qp.enqueue_burst(ops_of(model, [9]))
    assert users(await qp.dequeue_burst(6, min_ops=6)) == [4, 5, 6, 7, 8, 9]
    await waiting


async def test_many_dequeuers_share_the_ops_even_if_a_woken_one_is_cancelled(device, qp):
    model = await device.deploy(doubler(blocking=False))
    first, *others = [asyncio.create_task(qp.dequeue_burst(1)) for _ in range(6)]
    await settle()
    qp.enqueue_burst_nowait(ops_of(model, [0]))
    await asyncio.sleep(0)
    first.cancel()
    assert users(await others[0]) == [0]
    qp.enqueue_burst_nowait(ops_of(model, range(1, 5)))
    assert [op.user for (op,) in await asyncio.gather(*others[1:])] == [1, 2, 3, 4]


async def test_workers_validate_and_remember_each_form(qp, model, monkeypatch):
    tasks, validate = [], InputQueueDescriptor.validate

    def spy(self, info):
        tasks.append(asyncio.current_task().get_name())
        validate(self, info)

    monkeypatch.setattr(InputQueueDescriptor, "validate", spy)
    qp.enqueue_burst_nowait([*ops_of(model, range(3)), Op(model, sample(0, 9))])
    assert tasks == []
    assert codes(await qp.dequeue_burst(4, min_ops=4)) == [None] * 3 + ["BATCH_OUT_OF_RANGE"]
    await model.infer(sample(0, 2))
    assert tasks == ["mldev worker of device 0"] * 3
