"""What the device keeps alive, and for how long."""

import asyncio
import contextlib
import contextvars
import gc
import weakref

import numpy as np
import pytest

from mldev import Device, Graph, MLDevError, Op, TensorInfo
from mldev.device import mapping
from mldev.faults import Crash, Fail, Hang
from mldev.timing import Linear
from support.functions import graph_of, run_all, settle

pytestmark = pytest.mark.mldev_virtual

ITEM = TensorInfo((1,), object)
FREE = TensorInfo((1, None), "uint8")
BYTE = TensorInfo((1,), "uint8")
LARGE = 1 << 16


class Item:
    """An input whose end can be watched."""


def raises(items):
    raise ValueError("bad item")


async def raises_later(items):
    await asyncio.sleep(1)
    try:
        raises(items)
    except ValueError as error:
        raise RuntimeError("wrapped") from error


async def sleeps(items):
    await asyncio.sleep(5)
    return [0] * len(items)


FAILURES = {
    "raises": (raises, {}, {}),
    "raises later": (raises_later, {}, {}),
    "wrong output": (lambda items: None, {}, {}),
    "timing raises": (sleeps, {"timing": raises}, {}),
    "transfer raises": (sleeps, {"transfer_out": raises}, {}),
    "times out": (sleeps, {}, {"timeout": 2}),
    "dropped": (sleeps, {"timing": Linear(5.0)}, {"timeout": 2}),
    "on a link": (sleeps, {"transfer_in": Linear(5.0)}, {"timeout": 2}),
    "Fail": (sleeps, {"fault": Fail()}, {}),
    "Hang": (sleeps, {"fault": Hang()}, {"timeout": 2}),
    "Crash": (sleeps, {"fault": Crash()}, {}),
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("way", ["infer", "burst", "map"])
@pytest.mark.parametrize("failure", FAILURES)
async def test_failed_ops_are_freed_without_the_cycle_collector(failure, way):
    function, options, request = FAILURES[failure]
    options, alive = dict(options), weakref.WeakSet()

    def inputs():
        alive.add(item := Item())
        return [item]

    async def infer():
        with contextlib.suppress(MLDevError):
            await model.infer(inputs(), **request)
            pytest.fail("it succeeded")

    async def send():
        if way == "infer":
            await asyncio.gather(*(infer() for _ in range(6)))  # Two wait for room.
            return
        ops, (qp,) = [Op(model, inputs(), **request) for _ in range(4)], device.queue_pairs
        for op in await run_all(qp, ops) if way == "burst" else [op async for op in qp.map(ops)]:
            with contextlib.suppress(MLDevError):
                pytest.fail(f"it gave {op.outputs}")

    faults = [options.pop("fault")] if "fault" in options else []
    async with Device(queue_size=4, faults=faults) as device:
        model = await device.deploy(graph_of(function, ITEM), merge=True, **options)
        await send()
        await settle()
        left = len(alive)
        await device.reset()
    assert left == 0


@pytest.mark.usefixtures("no_collector")
async def test_cancelled_calls_are_freed_too():
    async with Device(queue_size=2) as device:
        model, items = await device.deploy(graph_of(sleeps, ITEM)), [Item() for _ in range(5)]
        alive = weakref.WeakSet(items)

        async def give_up():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await model.infer([items.pop()])

        await asyncio.gather(*(give_up() for _ in range(5)))
        await settle()
        assert not alive


def owner_of(array):
    return array if array.base is None else owner_of(array.base)


@pytest.mark.parametrize("batches", [[1, 1, 1], [1, 3, 2]])
@pytest.mark.parametrize("layout", ["split", "packed"])
async def test_an_output_of_a_kibibyte_does_not_keep_its_company(device, qp, batches, layout):
    wide = TensorInfo((1, 1024), "uint8")
    graph = Graph.from_function(lambda x: (x[:, None].repeat(1024, 1),) * 2, [BYTE], [wide, wide])
    model = await device.deploy(graph, merge=True, layout=layout)
    ops = await run_all(qp, [Op(model, np.ones(count, "uint8")) for count in batches])
    assert model.stats().batch_size.count == 1
    assert all(owner_of(y).nbytes == y.nbytes for op in ops for y in op.outputs)


async def test_a_kept_item_does_not_keep_those_of_its_company(device):
    model = await device.deploy(graph_of(lambda items: [Item() for _ in items], ITEM), merge=True)
    outputs = await asyncio.gather(*(model.infer([k]) for k in range(4)))
    alive, kept = weakref.WeakSet(items[0] for (items,) in outputs), outputs[0]
    del outputs
    await settle()
    assert list(alive) == list(kept[0])


SHAPES = {
    "free input": (FREE, BYTE, lambda: np.ones((1, LARGE), "uint8"), lambda: np.uint8([0])),
    "free output": (BYTE, FREE, lambda: np.uint8([0]), lambda: np.ones((1, LARGE), "uint8")),
    "text in": (ITEM, BYTE, lambda: ["x" * LARGE], lambda: np.uint8([0])),
    "bytes in": (ITEM, BYTE, lambda: np.array([bytes(LARGE)], object), lambda: np.uint8([0])),
    "by name": (ITEM.replace(name="x"), BYTE, lambda: {"x": ["x" * LARGE]}, lambda: np.uint8([0])),
    "arrays in": (ITEM, BYTE, lambda: [{"pixels": np.ones(LARGE, "u1")}], lambda: np.uint8([0])),
    "text out": (BYTE, ITEM, lambda: np.uint8([0]), lambda: ["x" * LARGE]),
    "bytes out": (BYTE, ITEM, lambda: np.uint8([0]), lambda: [bytearray(LARGE)]),
}


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_map_reads_ahead_by_bytes_whatever_holds_them(shape, monkeypatch):
    monkeypatch.setattr(mapping, "READ_AHEAD_BYTES", 16 * LARGE)
    takes, gives, make_input, make_output = SHAPES[shape]
    taken, ahead = [], []
    async with Device() as device:
        model = await device.deploy(Graph.from_function(lambda _: make_output(), [takes], [gives]))
        source = (taken.append(k) or Op(model, make_input(), user=k) for k in range(200))
        async for op in device.queue_pairs[0].map(source):
            assert op.error is None
            ahead.append(len(taken) - op.user)
            await asyncio.sleep(1)
    assert 8 <= max(ahead) <= 18


@pytest.mark.usefixtures("no_collector")
async def test_a_call_that_has_succeeded_keeps_nothing_of_its_callers():
    variable, alive = contextvars.ContextVar("variable"), weakref.WeakSet()

    def watched():
        alive.add(item := Item())
        return item

    async def caller():
        variable.set(watched())
        await model.infer([watched()])

    async with Device() as device:
        graph = Graph.from_function(lambda items: [watched() for _ in items], [ITEM], [ITEM])
        model = await device.deploy(graph, merge=True)
        await asyncio.gather(*(caller() for _ in range(5)))
        await settle()
        assert len(alive) == 0
