import asyncio
import contextlib
import errno
import threading

import anyio
import pytest

import mldev
from mldev import Device, DeviceState, ModelState, OpError, StateError
from mldev.faults import Crash, InjectedCrash
from mldev.timing import Linear
from support.functions import Gate, codes, doubler, graph_of, ops_of, run_all, sample, settle, users

OK, BUSY, GONE = None, errno.EBUSY, errno.EINVAL


async def errno_of(call):
    try:
        result = call()
        if asyncio.iscoroutine(result):
            task = asyncio.create_task(result)
            await settle()
            if task.done():
                task.result()
            else:
                task.cancel()
                await asyncio.wait([task])
    except StateError as error:
        return error.errno, str(error)
    return None, ""


DEVICE_STATES = ["stopped", "started", "stopping", "faulted", "closed"]
DEVICE_OUTCOMES = {
    "configure": [OK, BUSY, BUSY, BUSY, GONE],
    "setup_queue_pair": [OK, BUSY, BUSY, BUSY, GONE],
    "start": [OK, BUSY, BUSY, BUSY, GONE],
    "stop": [BUSY, OK, OK, OK, GONE],
    "reset": [OK, OK, OK, OK, GONE],
    "close": [OK, BUSY, BUSY, OK, OK],
    "enqueue": [BUSY, OK, BUSY, BUSY, GONE],
    "wait for ops": [BUSY, OK, OK, BUSY, GONE],
    "load": [OK, OK, OK, OK, GONE],
    "inject": [OK, OK, OK, OK, GONE],
    "selftest": [OK, OK, BUSY, BUSY, GONE],
}


@pytest.mark.parametrize("call", DEVICE_OUTCOMES)
@pytest.mark.parametrize("state", DEVICE_STATES)
async def test_every_device_state_and_call(state, call):
    device = Device(faults=[Crash()] if state == "faulted" else [])
    qp, model = device.queue_pairs[0], await device.deploy(Gate().graph)
    background = []
    if state == "closed":
        await device.close()
    elif state != "stopped":
        await device.start()
    if state in ("stopping", "faulted"):
        background.append(asyncio.create_task(model.infer(sample(0))))
        await settle()
        background.append(asyncio.create_task(device.stop()))
        await settle()
    assert device.state.value == state

    calls = {
        "setup_queue_pair": lambda: device.setup_queue_pair(0, size=4),
        "enqueue": lambda: qp.enqueue_burst_nowait(ops_of(model, [0])),
        "wait for ops": lambda: qp.dequeue_burst(1),
        "load": lambda: device.load(doubler()),
        "inject": lambda: device.inject(Crash()),
    }
    number, message = await errno_of(calls.get(call) or getattr(device, call))
    assert number == DEVICE_OUTCOMES[call][DEVICE_STATES.index(state)]
    assert number is None or (call in message and state in message)

    if device.state in (DeviceState.STARTED, DeviceState.STOPPING):
        await device.stop(drain=False)
    await device.close()
    await asyncio.gather(*background, return_exceptions=True)


MODEL_STATES = ["loaded", "started", "stopping", "updating", "unloaded"]
MODEL_OUTCOMES = {
    "start": [OK, OK, BUSY, BUSY, GONE],
    "stop": [OK, OK, OK, BUSY, GONE],
    "unload": [OK, BUSY, BUSY, BUSY, GONE],
    "update_params": [OK, BUSY, BUSY, BUSY, GONE],
    "params": [OK, OK, OK, OK, GONE],
}


@pytest.mark.parametrize("call", MODEL_OUTCOMES)
@pytest.mark.parametrize("state", MODEL_STATES)
async def test_every_model_state_and_call(device, qp, state, call):
    gate = Gate()
    model, background = await device.load(gate.graph), []
    if state in ("started", "stopping"):
        await model.start()
    if state == "stopping":
        await qp.enqueue_burst(ops_of(model, [0]))
        background.append(asyncio.create_task(model.stop()))
        await settle()
    elif state == "unloaded":
        await model.unload()
    elif state == "updating":
        # Its task runs just before that of the call under test.
        background.append(asyncio.create_task(model.update_params(b"")))

    async def attempt():
        assert model.state.value == state
        result = getattr(model, call)(*[b""][: call == "update_params"])
        if call != "params":
            await result

    number, message = await errno_of(attempt)
    assert number == MODEL_OUTCOMES[call][MODEL_STATES.index(state)]
    assert number is None or state in message
    gate.open()
    await asyncio.gather(*background)


async def test_leaving_drains_and_the_ops_can_still_be_dequeued():
    async with Device() as device:
        qp = device.queue_pairs[0]
        await qp.enqueue_burst(ops_of(await device.deploy(doubler()), range(5)))
    assert codes(await qp.dequeue_burst(3, min_ops=3)) == [None] * 3
    assert users(await qp.dequeue_burst(3, min_ops=3)) == [3, 4]
    assert qp.dequeue_burst_nowait(1) == []
    with pytest.raises(StateError, match="closed"):
        await qp.dequeue_burst(1)


@pytest.mark.parametrize("how", ["no drain", "cancelled stop", "exception", "cancelled scope"])
async def test_an_abrupt_end_flushes_and_tells_on_flush(how):
    gate, flushed, device = Gate(), [], Device()
    qp = device.setup_queue_pair(0, size=4, on_flush=flushed.append)
    ops, problem = ops_of(await device.deploy(gate.graph), range(3)), KeyError("mine")

    async def use(scope):
        async with device:
            await qp.enqueue_burst(ops)
            await gate.entered.wait()
            if how == "exception":
                raise problem
            if how == "cancelled scope":
                scope.cancel()
                return
            with anyio.move_on_after(0.01):
                await device.stop(drain=how == "cancelled stop")

    tasks = asyncio.all_tasks()
    try:
        with anyio.CancelScope() as scope:
            await use(scope)
    except KeyError as error:
        problem = error is problem
    assert (problem is True) == (how == "exception")
    assert flushed == ops == qp.dequeue_burst_nowait(4)
    assert codes(ops) == ["FLUSHED"] * 3
    assert asyncio.all_tasks() == tasks


async def test_a_raising_on_flush_is_reported_and_every_op_is_still_told():
    told, reports, device = [], [], Device()
    asyncio.get_running_loop().set_exception_handler(lambda _, report: reports.append(report))
    qp = device.setup_queue_pair(0, size=4, on_flush=lambda op: told.append(op) or 1 / 0)
    async with device:
        qp.enqueue_burst_nowait(ops_of(await device.deploy(doubler()), range(2)))
        await device.stop(drain=False)
    assert users(told) == [0, 1]
    assert [type(report["exception"]) for report in reports] == [ZeroDivisionError] * 2


async def test_stopping_turns_waiters_away_and_start_resumes(device, qp):
    gate = Gate()
    model = await device.deploy(gate.graph)
    await qp.enqueue_burst(ops_of(model, range(8)))
    late = ops_of(model, [8])
    enqueuer = asyncio.create_task(qp.enqueue_burst(late))
    dequeuer = asyncio.create_task(device.queue_pairs[1].dequeue_burst(1))
    await settle()
    stopping = asyncio.create_task(device.stop())
    with pytest.raises(StateError, match="stopping"):
        await enqueuer
    gate.open()
    await stopping
    with pytest.raises(StateError, match="stopped"):
        await dequeuer
    await device.start()
    assert codes(qp.dequeue_burst_nowait(8) + await run_all(qp, late)) == [None] * 9


async def test_a_model_stop_finishes_earlier_ops_and_fails_later_ones(device, qp):
    gate = Gate()
    model = await device.deploy(gate.graph)
    await qp.enqueue_burst(ops_of(model, [0, 1]))
    stopping = asyncio.create_task(model.stop())
    await settle()
    await qp.enqueue_burst(ops_of(model, [2]))
    stopping.cancel()
    gate.open()
    assert codes(await qp.dequeue_burst(3, min_ops=3)) == [None, None, "MODEL_NOT_STARTED"]
    assert model.state is ModelState.LOADED


async def test_an_op_for_an_unloaded_model_never_reaches_its_successor(device, qp, model):
    await model.stop()
    await model.unload()
    runs = []
    successor = await device.deploy(doubler(runs))
    assert successor.info.model_id == model.info.model_id
    assert (codes(await run_all(qp, ops_of(model, [0]))), runs) == (["MODEL_NOT_STARTED"], [])


async def test_a_crash_fails_ops_wakes_waiters_and_comes_out_of_the_block():
    def leave(_):
        raise SystemExit(3)

    device = Device()
    qp, model = device.queue_pairs[0], await device.deploy(graph_of(leave))
    await device.start()
    qp.enqueue_burst_nowait(ops_of(model, range(2)))
    with pytest.raises(OpError, match="DEVICE_FAULT"):
        await model.infer(sample(0))
    assert codes(await qp.dequeue_burst(4, min_ops=4)) == ["DEVICE_FAULT"] * 2
    with pytest.raises(SystemExit):
        await device.__aexit__(None, None, None)


@pytest.mark.parametrize("reset", [False, True])
async def test_a_reset_recovers_from_a_crash(reset):
    async def use():
        async with Device(faults=[Crash(times=1)]) as device:
            qp, model = device.queue_pairs[0], await device.deploy(doubler())
            assert codes(await run_all(qp, ops_of(model, [0]))) == ["DEVICE_FAULT"]
            if reset:
                await device.reset()
                await model.infer(sample(1))
        return device.stats().enqueued_count

    if reset:
        assert await use() == 2
    else:
        with pytest.raises(InjectedCrash):
            await use()


async def test_another_thread_or_loop_is_refused(device, qp, model):
    for call in (
        lambda: qp.enqueue_burst_nowait(ops_of(model, [0])),
        lambda: qp.dequeue_burst_nowait(1),
        lambda: asyncio.run(model.infer(sample(0))),
        lambda: asyncio.run(device.stop()),
    ):
        with pytest.raises(StateError, match="another event loop or thread"):
            await asyncio.to_thread(call)
    assert (device.state, device.stats().enqueued_count) == (DeviceState.STARTED, 0)


def test_a_stuck_call_is_abandoned():
    entered, release = threading.Event(), threading.Event()

    def stuck(rows):
        entered.set()
        release.wait()
        return rows

    async def main():
        async with Device() as device:
            ops = ops_of(await device.deploy(graph_of(stuck)), [0])
            await device.queue_pairs[0].enqueue_burst(ops)
            await asyncio.to_thread(entered.wait)
            await device.stop(drain=False)
        return device

    device = anyio.run(main)
    release.set()
    assert codes(device.queue_pairs[0].dequeue_burst_nowait(1)) == ["FLUSHED"]


def test_a_device_that_is_never_closed_lets_its_loop_end():
    async def main():
        device = Device()
        await device.start()
        ops = ops_of(await device.deploy(Gate().graph), [0])
        await device.queue_pairs[0].enqueue_burst(ops)
        return ops

    assert codes(asyncio.run(main())) == codes(mldev.simulate(main)) == ["DEVICE_FAULT"]


async def test_callers_that_wait_for_room_hear_of_an_unload_and_a_stop(device, model):
    callers = [asyncio.create_task(model.infer(sample(0))) for _ in range(40)]
    await asyncio.sleep(0)
    await model.stop()
    await model.unload()
    await device.stop()
    results = await asyncio.gather(*callers, return_exceptions=True)
    assert {type(result) for result in results[:8]} == {tuple}
    assert all(isinstance(result, OpError | StateError) for result in results[8:])


async def test_a_stop_does_not_wait_for_an_async_function_that_resists(device, qp):
    entered, release = asyncio.Event(), asyncio.Event()

    async def resists(rows):
        entered.set()
        with contextlib.suppress(asyncio.CancelledError):
            await release.wait()
        await release.wait()
        return rows

    model = await device.deploy(graph_of(resists))
    await qp.enqueue_burst(ops_of(model, [0]))
    await entered.wait()
    await device.reset()
    await qp.enqueue_burst(ops_of(model, [1]))
    release.set()
    assert codes(await qp.dequeue_burst(2, min_ops=2)) == ["FLUSHED", None]


def test_a_stuck_function_takes_one_engine_and_one_thread_however_often_it_is_reset():
    calls, entered, release = [], threading.Event(), threading.Event()

    def stuck(rows):
        calls.append(rows[0, 0])
        entered.set()
        release.wait()
        return rows

    async def main():
        async with Device(engines=2, timing=lambda _: 1e-4) as device:
            model, healthy = await device.deploy(graph_of(stuck)), await device.deploy(doubler())
            for value in range(5):
                await device.queue_pairs[0].enqueue_burst(ops_of(model, [value] * 3))
                await asyncio.to_thread(entered.wait)
                await healthy.infer(sample(0))
                await device.reset()
            release.set()
            await model.infer(sample(9))

    asyncio.run(main())
    assert calls == [0, 9]


def test_a_reset_recovers_from_a_thread_that_could_not_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async def main():
        async with Device() as device:
            model = await device.deploy(doubler())
            with monkeypatch.context() as patch, pytest.raises(OpError, match="DEVICE_FAULT"):  # noqa: PT012
                patch.setattr(threading.Thread, "start", refuse)
                await model.infer(sample(0))
            await device.reset()
            return await model.infer(sample(1))

    assert asyncio.run(main())[0][0, 0] == 2


@pytest.mark.mldev_virtual
@pytest.mark.parametrize("cleaning_up", [1, 9.03125])
async def test_the_run_after_a_reset_starts_when_the_abandoned_call_returns(cleaning_up):
    async def double(rows):
        try:
            await asyncio.sleep(100 * float(rows[0, 0]))
        except asyncio.CancelledError:
            await asyncio.sleep(cleaning_up)
        return rows * 2

    async with Device(timing=Linear(10.0)) as device:
        model, qp = await device.deploy(graph_of(double)), device.queue_pairs[0]
        await qp.enqueue_burst(ops_of(model, [1]))
        await asyncio.sleep(1)
        await device.reset()
        await qp.dequeue_burst(1)
        (op,) = await run_all(qp, ops_of(model, [0]))
    assert (op.started_at, op.completed_at) == (1 + cleaning_up, 11 + cleaning_up)
