import asyncio
import contextlib
import itertools

import anyio
import pytest

from mldev import Op, StateError, ValidationError
from support.functions import Gate, codes, ops_of, run_all, sample, settle, users


async def as_async(ops):
    for op in ops:
        yield op


both_sources = pytest.mark.parametrize("source", [iter, as_async])


@both_sources
async def test_a_source_may_refill_one_buffer_and_is_read_no_further_than_the_bound(
    qp, model, source
):
    buffer, taken = sample(0), 0

    def refill():
        nonlocal taken
        for taken in range(1, 101):
            buffer[:] = taken
            yield Op(model, buffer, user=taken)

    seen = []
    async for op in qp.map(source(refill())):
        seen.append(op.outputs[0][0, 0])
        assert taken - op.user <= qp.size
    assert seen == list(range(2, 202, 2))


async def test_failed_ops_are_yielded_in_their_place(qp, model):
    ops = [Op(model, sample(0, size)) for size in (1, 9, 1)]
    assert codes([op async for op in qp.map(ops)]) == [None, "BATCH_OUT_OF_RANGE", None]
    assert [op async for op in qp.map([])] == []


async def test_maps_and_bursts_on_one_queue_each_get_their_own_ops(qp, model):
    async def mapped(values):
        return users([op async for op in qp.map(ops_of(model, values))])

    async def bursts():
        return [users(await run_all(qp, ops_of(model, [value] * 5))) for value in range(6)]

    results = await asyncio.gather(mapped(range(50)), mapped(range(50, 100)), bursts())
    assert results == [list(range(50)), list(range(50, 100)), [[n] * 5 for n in range(6)]]


async def test_finished_ops_are_yielded_while_the_source_is_idle(qp, model):
    answered = asyncio.Queue()

    async def one_at_a_time():
        for op in ops_of(model, range(3)):
            yield op
            await answered.get()

    seen = []
    async for op in qp.map(one_at_a_time()):
        seen.append(op.user)
        answered.put_nowait(None)
    assert seen == [0, 1, 2]


async def test_a_suspended_map_blocks_nobody(qp, model):
    results = qp.map(Op(model, sample(n), user=n) for n in itertools.count())
    assert (await anext(results)).user == 0
    assert users(await run_all(qp, ops_of(model, range(8)))) == list(range(8))
    assert (await anext(results)).user == 1
    await results.aclose()


async def test_a_closed_map_withdraws_its_ops(device, qp, model):
    stuck = ops_of(await device.deploy(Gate().graph), range(20))
    async for _ in qp.map(ops_of(model, [0]) + stuck):
        break
    await settle()
    assert qp.in_flight == 0
    assert set(codes(stuck)) <= {"FLUSHED", None}
    assert qp.enqueue_burst_nowait(stuck) == 8
    await device.stop(drain=False)


@both_sources
async def test_accepted_ops_come_before_the_error_of_a_source(qp, model, source):
    def failing():
        yield from ops_of(model, range(5))
        raise OSError("disk")

    for ops, error in [(failing(), OSError), ([*ops_of(model, range(5)), 3], ValidationError)]:
        results = qp.map(source(ops))
        assert [(await anext(results)).user for _ in range(5)] == list(range(5))
        with pytest.raises(error):
            await anext(results)


@both_sources
async def test_a_stop_ends_a_map_after_its_accepted_ops(device, qp, model, source):
    seen = []

    async def consume():
        async for op in qp.map(source(ops_of(model, range(100)))):
            seen.append(op)
            if len(seen) == 1:
                await device.stop()

    with pytest.raises(StateError, match="stop"):
        await consume()
    assert users(seen) == list(range(device.stats().enqueued_count))
    assert not any(codes(seen))


async def test_a_stop_wakes_a_map_whose_source_is_idle(device, qp):
    async def silent():
        yield await asyncio.Future()

    waiting = asyncio.ensure_future(anext(qp.map(silent())))
    await settle()
    await device.stop()
    with pytest.raises(StateError):
        await waiting


async def test_large_ops_are_read_ahead_within_a_byte_budget(device, qp, monkeypatch):
    monkeypatch.setattr("mldev.device.mapping.READ_AHEAD_BYTES", 64)
    gate = Gate()
    results = qp.map(ops_of(await device.deploy(gate.graph), range(20)))
    first = asyncio.ensure_future(anext(results))
    await settle()
    assert qp.in_flight == 4
    gate.open()
    assert users([await first] + [op async for op in results]) == list(range(20))


@pytest.mark.parametrize("swallows_cancellation", [False, True])
async def test_a_closed_map_has_let_go_of_its_source(device, qp, model, swallows_cancellation):
    async def source():
        yield Op(model, sample(0))
        with contextlib.suppress(*[asyncio.CancelledError][:swallows_cancellation]):
            await asyncio.Future()
        yield Op(model, sample(1))

    async with contextlib.aclosing(source()) as ops, contextlib.aclosing(qp.map(ops)) as results:
        await anext(results)
    await settle()
    assert device.stats().enqueued_count == 1


async def test_a_source_may_hold_a_cancel_scope(qp, model):
    async def source():
        with anyio.CancelScope():
            while True:
                yield Op(model, sample(1))

    async with contextlib.aclosing(source()) as ops, contextlib.aclosing(qp.map(ops)) as results:
        assert (await anext(results)).outputs[0][0, 0] == 2
