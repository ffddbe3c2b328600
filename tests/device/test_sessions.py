"""A session's state follows its successful steps, in order, and nothing else."""

import asyncio
import gc
import inspect
import weakref

import numpy as np
import pytest

import mldev
from mldev import Graph, Op, OpError, StateError, TensorInfo, ValidationError
from support import stateful
from support.functions import ROW, codes, run_all, sample, settle

STATE = {"total": "next"}


def adder(before=lambda x: None, **options):
    """Gives the sum of its stream so far. It calls `before` first, and raises for a negative x."""

    def add(x, total):
        if (x < 0).any():
            raise ValueError("negative")
        return total + x, total + x

    async def add_later(x, total):
        await before(x)
        return add(x, total)

    function = (
        add_later if inspect.iscoroutinefunction(before) else lambda x, t: (before(x), add(x, t))[1]
    )
    inputs, outputs = (
        [ROW.replace(name=name) for name in side] for side in [("x", "total"), ("y", "next")]
    )
    return Graph.from_function(function, inputs, outputs, **options)


def sums(ops):
    return [None if op.error else op.outputs[0][0, 0] for op in ops]


async def total_after(session, value):
    return (await session.infer(sample(value)))[0][0, 0]


@pytest.fixture
async def model(device):
    return await device.deploy(adder(), state=STATE, merge=True)


async def test_state_is_left_out_of_the_info(model):
    info = model.info
    assert (info.stateful, info.nb_inputs, info.nb_outputs) == (True, 1, 1)


async def test_an_op_with_no_session_is_shown_both_ways_out(model):
    with pytest.raises(OpError, match=r'INVALID_INPUT.*model\.session\(\).*state="reset"'):
        await model.infer(sample(1))


async def test_steps_of_different_sessions_merge_and_those_of_one_never_do(device, qp):
    runs = []
    model = await device.deploy(
        adder(lambda x: runs.append(x[:, 0].tolist())), state=STATE, merge=True
    )
    a, b, c = (model.session() for _ in range(3))
    steps = [(a, 1), (a, 2), (b, 10), (c, 100), (b, 20), (a, 3)]
    assert sums(await run_all(qp, [Op(s, sample(x)) for s, x in steps])) == [1, 3, 10, 100, 30, 6]
    assert list(map(sorted, runs)) == [[1, 10, 100], [2, 20], [3]]


async def test_order_holds_across_queues_and_engines():
    async with mldev.Device(engines=3, queue_pairs=2) as device:
        model = await device.deploy(adder(concurrent=True), state=STATE)
        with model.session() as session:
            ops = [Op(session, sample(value)) for value in range(20)]
            for op in ops:
                await device.queue_pairs[int(op.inputs[0][0, 0]) % 2].enqueue_burst([op])
            assert await total_after(session, 0) == 190
        assert sums(ops) == np.arange(20).cumsum().tolist()


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        (np.ones((1, 3), "f"), "INVALID_INPUT"),
        (np.ones((1, 2), int), "INVALID_INPUT"),
        (sample(1, batches=2), "BATCH_OUT_OF_RANGE"),
        (sample(-1), "KERNEL_FAILED"),
    ],
)
async def test_a_bad_frame_fails_alone_and_changes_no_state(model, qp, frame, code):
    a, b = model.session(), model.session()
    steps = [(a, sample(1)), (b, sample(10)), (a, frame), (b, sample(20)), (a, sample(2))]
    ops = await run_all(qp, [Op(*step) for step in steps])
    assert (sums(ops), codes(ops)[2]) == ([1, 10, None, 30, 3], code)


async def test_a_step_whose_buffer_is_wrong_changes_no_state(model, qp):
    with model.session() as session:
        (op,) = await run_all(qp, [Op(session, sample(1), outputs=[np.empty((1, 3), "f")])])
        assert (codes([op]), await total_after(session, 2)) == (["INVALID_OUTPUT"], 2)


@pytest.mark.parametrize("how", ["cancel", "timeout"])
async def test_a_step_that_is_given_up_as_it_runs_changes_no_state(device, how):
    entered, release = asyncio.Event(), asyncio.Event()

    async def hold(x):
        if x[0, 0] == 100:
            entered.set()
            await release.wait()

    model = await device.deploy(adder(hold), state=STATE)
    with model.session() as session:
        await session.infer(sample(1))
        call = asyncio.create_task(
            session.infer(sample(100), timeout=0.05 if how == "timeout" else None)
        )
        await entered.wait()
        if how == "cancel":
            call.cancel()
        with pytest.raises(asyncio.CancelledError if how == "cancel" else OpError):
            await call
        release.set()
        assert await total_after(session, 2) == 3


@pytest.mark.parametrize("backend", ["native", "litert"])
def test_a_cancelled_call_never_counts_however_late(backend):
    async def cancel_after(model, turns):
        """Whether the op had succeeded already, and the next step's result."""
        with model.session() as session:
            await session.infer(sample(1))
            succeeded = model.stats().succeeded
            call = asyncio.create_task(session.infer(sample(100)))
            for _ in range(turns):
                await asyncio.sleep(0)
            was_late = model.stats().succeeded > succeeded
            if not call.cancel():
                return None
            try:
                return was_late, await total_after(session, 2)
            except OpError as error:
                return was_late, "lost" if "session.reset()" in error.message else error

    async def main():
        async with mldev.Device() as device:
            model = await device.deploy(stateful.running_total(), backend=backend)
            return {await cancel_after(model, turns) for turns in range(20)}

    outcomes, once_started = mldev.simulate(main), 4 if backend == "native" else "lost"
    assert outcomes | {(False, once_started)} == {
        *((False, 4), (False, once_started), (True, once_started), None)
    }


@pytest.mark.parametrize("limit", [0.009, 0.01, 0.011])
def test_a_frame_that_timed_out_may_be_sent_again(limit):
    async def main():
        async with mldev.Device() as device:
            model = await device.deploy(adder(), state=STATE, timing=mldev.timing.Linear(0.01))
            with model.session() as session:
                try:
                    async with asyncio.timeout(limit):
                        return await total_after(session, 1)
                except TimeoutError:
                    return await total_after(session, 1)

    assert mldev.simulate(main) == 1


async def test_a_step_may_hold_several_batches(device):
    model = await device.deploy(stateful.running_total(), min_batches=2)
    x = np.float32([[1, 2], [3, 4]])
    with model.session() as session:
        await session.infer(x)
        assert (await session.infer(x))[0].tolist() == (1 + 2 * x).tolist()


@pytest.mark.parametrize("backend", ["native", "litert"])
async def test_a_step_that_fails_inside_the_runtime(device, qp, backend):
    model = await device.deploy(stateful.running_total(gather=True), backend=backend, merge=True)
    a, b = model.session(), model.session()
    steps = [(a, 1), (b, 2), (a, 99), (b, 3), (a, 4)]
    ops = await run_all(qp, [Op(session, np.full((1, 2), x, np.int32)) for session, x in steps])
    assert sums(ops) == [2, 3, None, 6, 6 if backend == "native" else None]
    if backend == "litert":
        assert "session.reset()" in ops[-1].error.message
    a.reset()
    assert (await a.infer(np.ones((1, 2), np.int32)))[0][0, 0] == 2


async def test_a_frame_that_never_reached_litert_spoils_nothing(device):
    model = await device.deploy(stateful.running_total(), backend="litert")
    with model.session() as session:
        await session.infer(sample(1))
        with pytest.raises(OpError, match="INVALID_INPUT"):
            await session.infer(np.ones(3, "f"))
        assert await total_after(session, 2) == 4


async def test_reset_waits_for_no_op_and_closing_lets_accepted_ones_finish(model, qp):
    with model.session() as session:
        ops = [Op(session, sample(value)) for value in (1, 2)]
        qp.enqueue_burst_nowait(ops)
        with pytest.raises(StateError, match="unfinished"):
            session.reset()
    assert sums(await qp.dequeue_burst(2, min_ops=2)) == [1, 3]
    with pytest.raises(StateError, match="closed"):
        await session.infer(sample(1))
    with pytest.raises(StateError, match="closed"):
        await qp.enqueue_burst([Op(session, sample(1))])
    with pytest.raises(StateError, match="closed"):
        session.reset()


async def test_the_state_goes_when_the_session_closes(device):
    class Memory:
        pass

    def remember(x, memory):
        made.append(weakref.ref(new := Memory()))
        return x, [new]

    made, thing = [], TensorInfo((1,), object, name="memory")
    graph = Graph.from_function(remember, [ROW, thing], [ROW, thing], blocking=False)
    with (await device.deploy(graph, state={"memory": "memory"})).session() as session:
        await session.infer(sample(1))
        assert made[0]() is not None
    await settle()
    gc.collect()
    assert made[0]() is None


async def test_a_session_of_another_device(model):
    async with mldev.Device() as other:
        with pytest.raises(ValidationError, match="another device"):
            await other.queue_pairs[0].enqueue_burst([Op(model.session(), sample(1))])


async def test_one_session_too_many():
    async with mldev.Device(limits={"max_sessions": 2}) as device:
        first, second = [await device.deploy(adder(), state=STATE) for _ in range(2)]
        sessions = [first.session(), second.session()]
        with pytest.raises(StateError, match="max_sessions"):
            first.session()
        sessions[1].close()
        assert await total_after(first.session(), 1) == 1


async def test_packed_steps(device):
    model = await device.deploy(adder(), state=STATE, layout="packed")
    with model.session() as session:
        results = [await session.infer(model.pack(sample(2))) for _ in range(2)]
    assert model.unpack(*results[1])[0].tolist() == [[4, 4]]


async def test_async_with_closes_a_session_too():
    async with mldev.Device() as device:
        model = await device.deploy(adder(), state=STATE)
        async with model.session() as session:
            assert not session.closed
        assert session.closed


@pytest.mark.mldev_virtual
async def test_a_step_that_is_cancelled_at_any_turn_never_counts_in_a_later_one_unnoticed():
    seen = set()
    async with mldev.Device() as device:
        model = await device.deploy(adder(), state=STATE)
        for turns in range(20):
            with model.session() as session:
                first, second = (asyncio.create_task(session.infer(sample(n))) for n in (100, 1))
                for _ in range(turns):
                    await asyncio.sleep(0)
                first.cancel()
                await asyncio.gather(first, second, return_exceptions=True)
                try:
                    seen.add((first.cancelled(), (await session.infer(sample(0)))[0].flat[0]))
                except OpError as error:
                    seen.add((first.cancelled(), str(error).rpartition("; ")[2]))
    assert seen == {(True, 1), (True, "session.reset() starts afresh"), (False, 101)}


async def test_no_priority_takes_a_step_past_those_that_wait_for_room():
    async with mldev.Device(queue_size=4) as device:
        model = await device.deploy(adder(), state=STATE)
        with model.session() as session:
            steps = [session.infer(sample(1), priority=step % 3) for step in range(40)]
            totals = [outputs[0][0, 0] for outputs in await asyncio.gather(*steps)]
    assert totals == list(range(1, 41))
