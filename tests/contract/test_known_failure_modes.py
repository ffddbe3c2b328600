"""Ways in which other batchers, servers and runtimes have failed their users.

Each test names the project whose users reported it. Most run on the real and the virtual clock.
"""

import asyncio
import functools
import threading
import time

import numpy as np
import pytest

import mldev
from mldev import ErrorCode, Op, OpError
from mldev.faults import Crash, Fail, Hang
from mldev.timing import Linear, Table

ROW = mldev.TensorInfo((1, 2), "int64")


def on_both_clocks(test):
    """Run an async test under asyncio.run and under simulate. A hang fails it."""

    async def bounded():
        async with asyncio.timeout(60):
            await test()

    def run(clock):
        asyncio.run(bounded()) if clock == "real" else mldev.simulate(bounded)

    run.__doc__ = test.__doc__
    return pytest.mark.parametrize("clock", ["real", "virtual"])(run)


def on_the_virtual_clock(test):
    @functools.wraps(test)
    def run():
        mldev.simulate(test)

    return run


def rows(*numbers):
    return np.array([[number, number + 1] for number in numbers], np.int64)


def deploy(device, function=lambda x: 10 * x, *, info=ROW, **options):
    graph = mldev.Graph.from_function(function, inputs=[info], outputs=[info])
    return device.deploy(graph, **{"merge": True} | options)


async def answers(model, numbers):
    """What concurrent callers get: whether their own result came, or their error's code."""

    async def answer(number):
        try:
            return np.array_equal((await model.infer(rows(number)))[0], 10 * rows(number))
        except OpError as error:
            return error.code

    return await asyncio.gather(*map(answer, numbers))


def now():
    return asyncio.get_running_loop().time()


@on_both_clocks
async def test_a_wave_of_client_timeouts_leaves_the_device_serving():
    """Ray Serve: answering a caller who had gone killed the batcher."""
    async with mldev.Device(timing=Linear(0.02)) as device:
        model = await deploy(device, max_batches=4)
        wave = [asyncio.wait_for(model.infer(rows(n)), 0.001) for n in range(50)]
        ends = await asyncio.gather(*wave, return_exceptions=True)
        assert any(isinstance(end, TimeoutError) for end in ends)
        assert await answers(model, range(8)) == [True] * 8


@on_both_clocks
async def test_a_cancelled_caller_neither_stalls_nor_shifts_its_batch():
    """Ray Serve: the batch waited for it. `batched`, as its code reads: results move up a place."""
    async with mldev.Device(timing=Linear(0.004)) as device:
        model = await deploy(device, max_batches=8, max_wait=0.004)
        for moment in 0, 0.002, 0.006:  # As it is sent, as it waits, and as it runs.
            callers = [asyncio.create_task(answers(model, [n])) for n in range(5)]
            await asyncio.sleep(moment)
            callers.pop(1).cancel()
            assert await asyncio.gather(*callers) == [[True]] * 4


@on_both_clocks
async def test_a_users_hook_that_raises_fails_one_run_and_nobody_hangs():
    """Ray Serve: an exception in a hook ended the background task in silence."""
    async with mldev.Device(timing=lambda nb_batches: 0.001 / (nb_batches - 1)) as device:
        model = await deploy(device)
        with pytest.raises(OpError, match="ZeroDivisionError"):
            await model.infer(rows(1))
        assert np.array_equal((await model.infer(rows(1, 2)))[0], 10 * rows(1, 2))


@on_both_clocks
async def test_even_a_base_exception_in_a_kernel_is_not_silent():
    """The same kind: what `except Exception` misses must not strand the callers."""
    for kind in StopIteration, asyncio.CancelledError, GeneratorExit:

        def kernel(x, kind=kind):
            raise kind

        async with mldev.Device() as device:
            (end,) = await answers(await deploy(device, kernel), [1])
            assert end in (ErrorCode.KERNEL_FAILED, ErrorCode.DEVICE_FAULT)
            await device.reset()


@on_both_clocks
async def test_what_is_left_of_a_burst_runs_with_no_further_arrival():
    """Ray Serve: a lost wake-up left requests waiting for the next one."""
    async with mldev.Device() as device:
        model = await deploy(device, max_batches=4, max_wait=0.001)
        for count in 1, 4, 5, 9:
            assert await answers(model, range(count)) == [True] * count


@on_both_clocks
async def test_one_bad_input_fails_alone():
    """LitServe: one request's error went to its whole batch."""

    def kernel(x):
        if 13 in x[:, 0]:
            raise ValueError("unlucky")
        return 10 * x

    async with mldev.Device() as device:
        model = await deploy(device, kernel, max_wait=0.002)
        assert await answers(model, [1, 13, 2]) == [True, ErrorCode.KERNEL_FAILED, True]
        ops = [Op(model, rows(1)), Op(model, rows(1).astype("int8")), Op(model, rows(2))]
        codes = [op.error and op.error.code async for op in device.queue_pairs[0].map(ops)]
        assert codes == [None, ErrorCode.INVALID_INPUT, None]


def test_a_device_made_outside_a_loop_works_in_one_and_refuses_a_second():
    """Ray Serve: an event made in a constructor belonged to another loop."""
    device = mldev.Device()

    async def main():
        async with device:
            model = await deploy(device)
            with pytest.raises(mldev.StateError, match="loop"):
                await asyncio.to_thread(asyncio.run, model.infer(rows(1)))
            return await answers(model, [1])

    assert asyncio.run(main()) == [True]


@on_both_clocks
async def test_a_reused_buffer_never_changes_an_earlier_result():
    """OpenVINO: a later result replaced an earlier one. Triton: a small batch spoiled the next."""
    buffer = np.empty((10, 2), np.int64)
    async with mldev.Device(engines=2) as device:
        model = await deploy(
            device, lambda x: np.multiply(x, 10, out=buffer[: len(x)]), max_batches=10
        )
        inputs = [rows(*range(n * 100, n * 100 + size)) for n, size in enumerate([10, 2, 10] * 20)]
        results = await asyncio.gather(*map(model.infer, inputs))
    for x, (y,) in zip(inputs, results, strict=True):
        assert np.array_equal(y, 10 * x)


@on_the_virtual_clock
async def test_mixed_shapes_merge_with_their_like():
    """Triton: ragged requests were not batched."""
    shapes = []

    def kernel(x):
        shapes.append(x.shape)
        return x

    async with mldev.Device() as device:
        model = await deploy(device, kernel, info=ROW.replace(shape=(1, None)), max_wait=1)
        inputs = [np.full((1, 2 + n % 2), n, np.int64) for n in range(6)]
        for x, (y,) in zip(inputs, await asyncio.gather(*map(model.infer, inputs)), strict=True):
            assert np.array_equal(x, y)
    assert shapes == [(3, 2), (3, 3)]


@on_both_clocks
async def test_a_model_that_drops_the_batch_axis_still_answers_under_load():
    """Triton: fine with one caller, and too few rows to share out with many."""
    async with mldev.Device() as device:
        model = await deploy(device, lambda x: 10 * x[:1], max_wait=0.002)
        assert await answers(model, range(6)) == [True] * 6
        with pytest.raises(OpError, match=r"INVALID_OUTPUT.*\(2, 2\).*\(1, 2\)"):
            await model.infer(rows(1, 2))


@on_the_virtual_clock
async def test_a_burst_cannot_pile_up():
    """Triton: an unbounded queue grew until memory ran out."""
    async with mldev.Device(queue_size=8, timing=Linear(1.0)) as device:
        model = await deploy(device, max_batches=1)
        calls = [model.infer(rows(n), wait=False) for n in range(100)]
        ends = await asyncio.gather(*calls, return_exceptions=True)
        assert sum(isinstance(end, mldev.QueueFull) for end in ends) == 92
        taken = []
        source = (taken.append(n) or Op(model, rows(n)) for n in range(10**9))
        async for _ in device.queue_pairs[0].map(source):
            break
        assert len(taken) <= 2 * 8 + 1


@on_the_virtual_clock
async def test_work_that_nobody_wants_any_more_is_not_run():
    """Ray Serve: timeouts and retries filled the queue with dead requests."""
    ran = []
    async with mldev.Device(timing=Linear(1.0)) as device:
        model = await deploy(device, lambda x: ran.append(x[0, 0]) or 10 * x, max_batches=1)
        storm = [asyncio.wait_for(model.infer(rows(n)), 0.5) for n in range(200)]
        await asyncio.gather(*storm, return_exceptions=True)
        assert await answers(model, [777]) == [True]
    assert (ran, now()) == ([0, 777], 2)


@on_the_virtual_clock
async def test_the_queue_size_and_the_timeout_are_exact():
    """Triton: neither limit acted as it was set."""
    async with mldev.Device(queue_size=5, op_timeout=2.5, timing=Linear(1.0)) as device:
        model, pair = await deploy(device, max_batches=1), device.queue_pairs[0]
        assert pair.enqueue_burst_nowait([Op(model, rows(n)) for n in range(9)]) == 5
        ops = await pair.dequeue_burst(5, min_ops=5)
    ends = [(op.completed_at, op.error and op.error.code) for op in ops]
    assert ends == [(1, None), (2, None), *[(2.5, ErrorCode.TIMEOUT)] * 3]


@on_the_virtual_clock
async def test_timeouts_do_not_wear_down_capacity():
    """Triton: with timeouts on, a counter drifted and throughput decayed."""
    async with mldev.Device(queue_size=12, engines=2, op_timeout=1.5, timing=Linear(1.0)) as device:
        model, pair = await deploy(device, max_batches=2, max_wait=0.25), device.queue_pairs[0]
        for _ in range(200):
            assert pair.enqueue_burst_nowait([Op(model, rows(n)) for n in range(13)]) == 12
            ops = await pair.dequeue_burst(12, min_ops=12)
            assert [op.error is None for op in ops] == [True] * 4 + [False] * 8
            await asyncio.sleep(1)


@on_the_virtual_clock
async def test_work_that_can_run_does_not_wait_behind_work_that_cannot():
    """Triton: only the first waiter was ever looked at."""
    async with mldev.Device(queue_pairs=2, timing=Linear(1.0)) as device:
        patient, eager = (
            await deploy(device, name="a", max_wait=1000),
            await deploy(device, name="b"),
        )
        blocked, behind = Op(patient, rows(1)), Op(eager, rows(2))
        await device.queue_pairs[0].enqueue_burst([blocked, behind])
        await device.queue_pairs[1].enqueue_burst([Op(eager, rows(*range(32))) for _ in range(500)])
        assert await answers(eager, [3]) == [True]
        assert now() <= 3
        await device.queue_pairs[0].dequeue_burst(2, min_ops=2)
        assert behind.started_at <= 2


@on_both_clocks
async def test_leaving_needs_no_dequeuer_and_waits_for_no_hang():
    """OpenVINO: waiting for all requests, and teardown, hung."""
    async with mldev.Device(engines=2, faults=[Hang(times=1)]) as device:
        model = await deploy(device, max_batches=2, max_wait=3600)
        await device.queue_pairs[0].enqueue_burst([Op(model, rows(n)) for n in range(5)])
    codes = [op.error and op.error.code for op in device.queue_pairs[0].dequeue_burst_nowait(9)]
    assert codes == [ErrorCode.FLUSHED] * 2 + [None] * 3


async def test_an_error_leaves_the_block_while_a_kernel_is_stuck():
    """The same kind, with a real thread that does not come back."""
    entered, release = threading.Event(), threading.Event()

    def stuck(x):
        entered.set()
        release.wait(60)
        return x

    async def main():
        async with mldev.Device() as device:
            ops.append(Op(await deploy(device, stuck), rows(1)))
            await device.queue_pairs[0].enqueue_burst(ops)
            await asyncio.to_thread(entered.wait, 60)
            raise KeyError("mine")

    ops = []
    try:
        with pytest.raises(KeyError, match="mine"):
            await asyncio.wait_for(main(), 30)
        assert ops[0].error.code is ErrorCode.FLUSHED
    finally:
        release.set()


@on_both_clocks
async def test_a_model_is_not_unloaded_under_its_ops():
    """Triton: a graceful stop unloaded a model that a request still needed."""
    async with mldev.Device(timing=Linear(0.002)) as device:
        model, pair = await deploy(device, max_batches=1), device.queue_pairs[0]
        await pair.enqueue_burst([Op(model, rows(n)) for n in range(5)])
        with pytest.raises(mldev.StateError):
            await model.unload()
        await model.stop()
        await model.unload()
        assert [op.outputs[0][0, 0] for op in pair.dequeue_burst_nowait(5)] == [0, 10, 20, 30, 40]


@on_both_clocks
async def test_a_rare_device_fault_is_an_error_that_a_reset_mends():
    """Coral: a transfer timeout after hours aborted the whole process."""
    async with mldev.Device(faults=[Fail(after=1, times=1), Crash(after=2, times=1)]) as device:
        model = await deploy(device)
        ends = [(await answers(model, [n]))[0] for n in range(3)]
        assert ends == [True, ErrorCode.DEVICE_FAULT, ErrorCode.DEVICE_FAULT]
        await device.reset()
        assert await answers(model, range(3)) == [True] * 3


@on_the_virtual_clock
async def test_a_full_queue_is_never_fatal():
    """Hailo: an empty buffer pool timed out, and the pipeline never recovered."""
    async with mldev.Device(queue_size=3) as device:
        model, pair = await deploy(device), device.queue_pairs[0]
        await pair.enqueue_burst([Op(model, rows(n)) for n in range(3)])
        late = Op(model, rows(3))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pair.enqueue_burst([late]), 10)
        assert len(await pair.dequeue_burst(9)) == 3
        await pair.enqueue_burst([late])
        assert await pair.dequeue_burst(9) == [late]
        assert device.stats().enqueued_count == 4


@on_the_virtual_clock
async def test_a_measured_table_is_not_used_past_its_range():
    """Vidur: a model fitted elsewhere was 700% off."""
    async with mldev.Device(timing=Table({1: 0.001, 8: 0.004})) as device:
        with pytest.raises(mldev.ValidationError, match="covers 1 to 8"):
            await deploy(device, max_batches=64)


@on_the_virtual_clock
async def test_real_work_fires_no_false_timeout():
    """Trio: a jumping clock passed real work by."""
    async with mldev.Device(op_timeout=0.001) as device, asyncio.timeout(0.001):
        model = await deploy(device, lambda x: time.sleep(0.02) or 10 * x)
        await asyncio.to_thread(time.sleep, 0.02)
        assert await answers(model, [1]) == [True]
