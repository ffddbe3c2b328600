import asyncio
import contextlib
import contextvars
import threading
import time

import anyio
import numpy as np
import pytest

from mldev import Device, Op, OpError, QueueFull, SpinError, TensorInfo
from mldev.timing import Linear
from support.functions import Gate, codes, doubler, graph_of, ops_of, run_all, sample, settle, users


async def test_functions_merge_only_when_promised(device, qp):
    apart, merged = [], []
    await run_all(qp, ops_of(await device.deploy(doubler(apart)), range(3)))
    await run_all(qp, ops_of(await device.deploy(doubler(merged), merge=True), range(3)))
    assert (apart, merged) == ([[0], [1], [2]], [[0, 1, 2]])


async def test_ops_merge_across_queues_and_past_other_models(device, qp):
    runs = []
    first = await device.deploy(doubler(runs), merge=True, max_batches=4)
    second = await device.deploy(doubler(runs), merge=True)
    qp.enqueue_burst_nowait(ops_of(first, [0]) + ops_of(second, [10]) + ops_of(first, [1]))
    device.queue_pairs[1].enqueue_burst_nowait(ops_of(first, [2]))
    await first.infer(sample(3))
    assert users(await qp.dequeue_burst(3, min_ops=3)) == [0, 10, 1]
    assert runs == [[0, 1, 2, 3], [10]]


async def test_ops_are_never_split_and_keep_their_own_rows(device, qp):
    runs = []
    model = await device.deploy(doubler(runs), merge=True, max_batches=6)
    ops = await run_all(qp, [Op(model, sample(size, size)) for size in (2, 1, 3, 4, 3)])
    assert [len(run) for run in runs] == [6, 4, 3]
    for op in ops:
        np.testing.assert_array_equal(op.outputs[0], sample(2 * op.nb_batches, op.nb_batches))


async def test_each_op_keeps_to_the_range_and_the_step(device, qp):
    graph = doubler(info=TensorInfo((2, 2)))
    model = await device.deploy(graph, min_batches=4, max_batches=8, merge=True)
    ops = await run_all(qp, [Op(model, sample(0, size)) for size in (2, 2, 4, 5, 8, 10)])
    out = "BATCH_OUT_OF_RANGE"
    assert codes(ops) == [out, out, None, out, None, out]
    assert [op.nb_batches for op in ops] == [2, 2, 4, 5, 8, 10]
    assert (model.info.batch_step, model.info.input_info[0].shape) == (2, (4, 2))


async def test_only_equal_shapes_merge(device, qp):
    runs = []
    model = await device.deploy(doubler(runs, info=TensorInfo((1, None))), merge=True)
    ops = await run_all(qp, [Op(model, np.full((1, n), n, "f4")) for n in (2, 3, 2, 3)])
    assert runs == [[2, 2], [3, 3]]
    assert [op.outputs[0].shape[1] for op in ops] == [2, 3, 2, 3]


@pytest.mark.parametrize("error", [ValueError, StopIteration, asyncio.CancelledError, None])
@pytest.mark.parametrize("kind", ["thread", "inline", "async"])
async def test_only_the_guilty_op_of_a_run_fails(device, qp, kind, error):
    def picky(rows):
        if 2 in rows and error:
            raise error("no twos")
        return rows[:0] if 2 in rows else rows * 2

    async def awaited(rows):
        return picky(rows)

    graph = graph_of(awaited if kind == "async" else picky, blocking=kind == "thread")
    ops = await run_all(qp, ops_of(await device.deploy(graph, merge=True), range(4)))
    assert codes(ops) == [None, None, "KERNEL_FAILED" if error else "INVALID_OUTPUT", None]
    assert ops[3].outputs[0][0, 0] == 6


async def test_queue_pairs_are_served_by_weight():
    runs, device = [], Device(queue_pairs=2)
    device.setup_queue_pair(0, size=16, weight=3)
    async with device:
        model = await device.deploy(doubler(runs))
        for qp in device.queue_pairs:
            qp.enqueue_burst_nowait(ops_of(model, [qp.index] * 6))
    assert [run[0] for run in runs] == [0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 1, 1]


async def test_max_wait_holds_a_run_for_company_but_not_when_full_or_stopping(device, qp):
    runs = []
    model = await device.deploy(doubler(runs), merge=True, max_batches=2, max_wait=3600)
    await qp.enqueue_burst(ops_of(model, [0]))
    await asyncio.sleep(0.01)
    await qp.enqueue_burst(ops_of(model, [1, 2]))
    await qp.dequeue_burst(2, min_ops=2)
    await model.stop()
    await model.start()
    await qp.enqueue_burst(ops_of(model, [3]))
    await device.stop()
    assert runs == [[0, 1], [2], [3]]
    assert all(op.started_at - op.enqueued_at < 3600 for op in qp.dequeue_burst_nowait(2))


async def test_an_op_held_for_company_delays_no_other_model(device, qp, model):
    patient = await device.deploy(doubler(), merge=True, max_wait=0.25)
    held, other = await run_all(qp, ops_of(patient, [0]) + ops_of(model, [1]))
    assert other.started_at <= held.started_at
    assert held.started_at - held.enqueued_at > 0.249


@pytest.mark.parametrize("concurrent", [False, True])
async def test_calls_overlap_only_if_concurrent(concurrent):
    gate = Gate(concurrent=concurrent)
    async with Device(engines=3) as device:
        model, other = await device.deploy(gate.graph), await device.deploy(doubler())
        await device.queue_pairs[0].enqueue_burst(ops_of(model, [0, 1]))
        await other.infer(sample(0))
        await settle()
        assert len(gate.runs) == 1 + concurrent
        gate.open()


def test_blocking_functions_run_off_the_loop_and_never_overlap():
    threads, inside = set(), threading.Lock()

    def exclusive(rows):
        assert inside.acquire(blocking=False)
        threads.add(threading.current_thread())
        time.sleep(0.001)
        inside.release()
        return rows

    async def main():
        async with Device(engines=2, timing=lambda _: 1e-4) as device:
            model = await device.deploy(graph_of(exclusive))
            return await run_all(device.queue_pairs[0], ops_of(model, range(20)))

    assert codes(asyncio.run(main())) == [None] * 20
    assert all(thread.daemon and not thread.is_alive() for thread in threads)


async def test_infer_serves_more_callers_than_its_queue_holds(device, model):
    results = await asyncio.gather(*(model.infer(sample(value)) for value in range(100)))
    assert [outputs[0][0, 0] for outputs in results] == list(range(0, 200, 2))
    with pytest.raises(OpError, match="BATCH_OUT_OF_RANGE"):
        await model.infer(sample(0, 5))
    stats = device.stats()
    assert (stats.enqueued_count, stats.dequeued_count, stats.dequeue_err_count) == (101, 100, 1)


async def test_a_cancelled_infer_touches_no_other_op(device):
    gate = Gate()
    model = await device.deploy(gate.graph, merge=True, max_batches=2)
    callers = [asyncio.create_task(model.infer(sample(value))) for value in range(10)]
    await gate.entered.wait()
    with pytest.raises(QueueFull):
        await model.infer(sample(0), wait=False)
    cancelled = (0, 4, 8)  # Running, queued, and waiting for room.
    for value in cancelled:
        callers[value].cancel()
    await settle()
    gate.open()
    for value in set(range(10)) - set(cancelled):
        assert (await callers[value])[0][0, 0] == 2 * value
    assert [value for run in gate.runs for value in run] == [0, 1, 2, 3, 5, 6, 7, 9]


async def test_op_timeout_fires_queued_or_running_and_drops_a_late_result():
    gate = Gate()
    async with Device(op_timeout=0.2) as device:
        qp, model, target = device.queue_pairs[0], await device.deploy(gate.graph), sample(-1)
        ops = [Op(model, sample(1), outputs=[target]), Op(model, sample(2))]
        assert codes(await run_all(qp, ops)) == ["TIMEOUT", "TIMEOUT"]
        assert [op.started_at is None for op in ops] == [False, True]
        gate.open()
        assert (await model.infer(sample(3)))[0][0, 0] == 6
        assert (target[0, 0], codes(ops), gate.runs) == (-1, ["TIMEOUT"] * 2, [[1], [3]])


@pytest.mark.parametrize("op_timeout", [0.3, None])
async def test_an_async_call_that_nobody_waits_for_is_cancelled_once(op_timeout):
    cleaned_up = []

    async def loses_a_reply(rows):
        try:
            return await asyncio.Future() if 0 in rows else rows
        finally:
            await asyncio.sleep(0.001)
            cleaned_up.append(rows[0, 0])

    async with Device(op_timeout=op_timeout) as device:
        model = await device.deploy(graph_of(loses_a_reply))
        with pytest.raises(OpError if op_timeout else TimeoutError):
            await asyncio.wait_for(model.infer(sample(0)), None if op_timeout else 0.1)
        await model.infer(sample(1))
    assert cleaned_up == [0, 1]


async def test_an_exception_that_cannot_be_printed_fails_only_its_op(device, qp):
    class Unprintable(Exception):
        __str__ = None

    def fail(_):
        raise Unprintable

    ops = await run_all(qp, ops_of(await device.deploy(graph_of(fail)), [0]))
    assert codes(ops) == ["KERNEL_FAILED"]


async def test_retrying_a_full_queue_without_awaiting_is_an_error(device, model, monkeypatch):
    monkeypatch.setattr("mldev.device.polling._SPIN_NS", 0)

    async def retry():
        while True:
            with contextlib.suppress(QueueFull):
                return await model.infer(sample(0), wait=False)

    once = [model.infer(sample(0), wait=False) for _ in range(500)]
    *results, spun = await asyncio.gather(*once, retry(), return_exceptions=True)
    assert {type(result) for result in results} == {tuple, QueueFull}
    assert isinstance(spun, SpinError)


@pytest.mark.parametrize("turns", range(8))
@pytest.mark.parametrize("how", ["task", "scope"])
async def test_a_cancellation_at_any_turn_reaches_only_its_own_caller(device, how, turns):
    model = await device.deploy(doubler(blocking=False), merge=True)
    scope, tag = anyio.CancelScope(), contextvars.ContextVar("tag")

    async def caller(value):
        tag.set(value)
        with scope if value == 1 else contextlib.nullcontext():
            (doubled,) = await model.infer(sample(value))
            assert (doubled[0, 0], tag.get()) == (2 * value, value)
            if value == 1:
                await asyncio.Future()

    callers = [asyncio.create_task(caller(value)) for value in range(3)]
    for _ in range(turns):
        await asyncio.sleep(0)
    callers[1].cancel("why") if how == "task" else scope.cancel()
    first, second, third = await asyncio.gather(*callers, return_exceptions=True)
    assert (first, third) == (None, None)
    assert isinstance(second, asyncio.CancelledError) if how == "task" else scope.cancelled_caught


@pytest.mark.mldev_virtual
async def test_a_halved_run_ends_no_earlier_than_its_failed_try():
    async def only_alone(rows):
        if len(rows) > 1:
            await asyncio.sleep(1.02)
            raise MemoryError
        return rows * 2

    async with Device(timing=Linear(1.0)) as device:
        model = await device.deploy(graph_of(only_alone), merge=True)
        ops = await run_all(device.queue_pairs[0], ops_of(model, [1, 2]))
    assert [(op.error, op.completed_at) for op in ops] == [(None, 1.02)] * 2
