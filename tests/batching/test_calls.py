"""What the callers of a decorated function get."""

import asyncio
import collections
import functools
import inspect
import random
import traceback

import numpy as np
import pytest

import mldev
from mldev import ErrorCode
from mldev.faults import Crash, Fail
from mldev.timing import Linear

virtual = pytest.mark.mldev_virtual


def double(items):
    return [2 * item for item in items]


async def double_later(items):
    await asyncio.sleep(0)
    return double(items)


class Doubler:
    def __call__(self, items):
        return tuple(double(items))


def recording(runs, **options):
    return mldev.batch(lambda items: runs.append(list(items)) or double(items), **options)


def outcomes(calls):
    return asyncio.gather(*calls, return_exceptions=True)


def now():
    return asyncio.get_running_loop().time()


@pytest.mark.parametrize("function", [double, double_later, Doubler(), functools.partial(double)])
@pytest.mark.parametrize("decorate", [mldev.batch, mldev.batch(), mldev.batch(max_size=32)])
async def test_callers_share_runs_and_get_their_own_results(decorate, function):
    batched = decorate(function)
    assert await asyncio.gather(*map(batched, range(100))) == list(range(0, 200, 2))
    stats = batched.stats()
    assert (stats.succeeded, stats.batch_size.count) == (100, 4)


async def test_items_and_results_are_passed_as_they_are():
    items = [None, "text", b"", [1, 2], (), {"items": 1}, np.ones((2, 3)), np.array(1), KeyError()]
    seen = []
    same = mldev.batch(lambda batch: seen.append(type(batch)) or batch)
    alone = [await same(item) for item in items]
    for results in (alone, await same.many(items)):
        assert list(map(id, results)) == list(map(id, items))
    assert set(seen) == {list}


Row = collections.namedtuple("Row", "scores")
PACKINGS = {
    "array": (lambda rows: rows, lambda row: row),
    "list": (list, lambda row: row),
    "tuples": (lambda rows: list(enumerate(rows)), lambda pair: pair[1]),
    "named tuples": (lambda rows: list(map(Row, rows)), lambda row: row.scores),
    "dicts": (lambda rows: [{"scores": row} for row in rows], lambda row: row["scores"]),
    "nested": (
        lambda rows: [(1, collections.OrderedDict(all=[*range(100), row])) for row in rows],
        lambda row: row[1]["all"][-1],
    ),
    "records": (lambda rows: rows.view("f8,f8")[:, 0], list),
}


@pytest.mark.parametrize("packing", PACKINGS)
async def test_the_rows_of_an_array_outlive_its_reuse(packing):
    pack, unpack = PACKINGS[packing]
    buffer = np.zeros((4, 2))

    @mldev.batch(max_size=4)
    def fill(items):
        buffer[: len(items)] = np.array(items)[:, None]
        return pack(buffer[: len(items)])

    assert [list(unpack(row)) for row in await fill.many(range(10))] == [[n, n] for n in range(10)]


async def test_a_flat_array_gives_each_caller_a_number():
    assert await mldev.batch(np.negative).many([1, 2]) == [-1, -2]


def test_it_looks_like_the_function():
    batched = mldev.batch(double)
    assert (batched.__name__, batched.name, batched.__wrapped__) == ("double", "double", double)
    assert mldev.batch(double, name="twice").name == "twice"


async def test_only_the_guilty_caller_gets_the_functions_own_exception():
    @mldev.batch
    def invert(items):
        return [1 / item for item in items]

    *results, error = await outcomes(map(invert, [1, 2, 4, 0]))
    assert results == [1, 0.5, 0.25]
    assert type(error) is ZeroDivisionError
    assert (error.__context__, error.__cause__) == (None, None)
    assert "1 / item" in "".join(traceback.format_exception(error))
    assert invert.stats().failed == {ErrorCode.KERNEL_FAILED: 1}


async def test_a_cancellation_inside_the_function_does_not_cancel_its_caller():
    @mldev.batch
    async def give_up(items):
        raise asyncio.CancelledError

    with pytest.raises(mldev.OpError, match="KERNEL_FAILED"):
        await give_up(1)


@pytest.mark.parametrize(
    ("function", "came"),
    [
        (lambda items: items[1:], "0"),
        (lambda items: [*items, 0], "2"),
        (lambda items: np.zeros((len(items) + 1, 3)), "2"),
        (lambda items: None, "None"),
        (lambda items: "x" * len(items), "a str"),
        (dict.fromkeys, "a dict"),
        (set, "a set"),
        (lambda items: (item for item in items), "a generator"),
        (lambda items: np.array(1), "a ndarray"),
        (lambda items: double_later(items), "a coroutine"),
    ],
)
async def test_a_wrong_return_fails_its_callers_with_what_was_expected(function, came):
    for error in await outcomes(map(mldev.batch(function), range(3))):
        assert error.code is ErrorCode.INVALID_OUTPUT
        assert f"expected a list of 1 result(s), one for each item, got {came}" in str(error)


@pytest.mark.parametrize(
    "option",
    [
        {"max_size": 0},
        {"max_size": 2.5},
        {"length": 3},
        {"length": double_later},
        {"engines": 0},
        {"queue_size": -1},
        {"concurrent": "yes"},
        {"max_wait": -1},
        {"buckets": [2, 1]},
        {"timing": "fast"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_wrong_option_is_refused_by_name_where_the_function_is_defined(option):
    with pytest.raises(mldev.ValidationError, match=next(iter(option))):
        mldev.batch(**option)


def test_other_wrong_uses():
    with pytest.raises(TypeError, match="batch_size"):
        mldev.batch(batch_size=4)
    with pytest.raises(mldev.ValidationError, match="expected a function"):
        mldev.batch(32)
    with pytest.raises(mldev.ValidationError, match="below @staticmethod"):
        mldev.batch(staticmethod(double))


@pytest.mark.parametrize(
    "option",
    [{"timeout": 0}, {"timeout": "1"}, {"priority": 101}],
    ids=lambda options: next(iter(options)),
)
async def test_a_wrong_call_is_refused_before_and_after_the_start(option):
    batched = mldev.batch(double)
    for _ in range(2):
        for call in (functools.partial(batched, 1), functools.partial(batched.many, [1])):
            with pytest.raises(mldev.ValidationError, match=next(iter(option))):
                await call(**option)
        assert await batched(1) == 2


@virtual
async def test_lengths_share_runs_by_powers_of_two_or_by_the_given_buckets():
    texts = ["a" * size for size in (3, 100, 4, 5, 128, 8)]
    for buckets, expected in [
        (None, [[3, 4], [5, 8], [100, 128]]),
        ([8], [[3, 4, 5, 8], [100, 128]]),
    ]:
        runs = []
        assert await recording(runs, length=len, buckets=buckets).many(texts) == double(texts)
        assert sorted([len(text) for text in run] for run in runs) == expected


@virtual
async def test_priority_timeout_and_a_full_queue():
    runs = []
    batched = recording(runs, max_size=1, queue_size=3, timing=Linear(1.0))
    calls = [batched(1), batched(2), batched(3, timeout=0.5), batched(4, wait=False)]
    *results, late, refused, urgent = await outcomes([*calls, batched(5, priority=1)])
    assert (results, urgent, runs) == ([2, 4], 10, [[5], [1], [2]])
    assert (late.code, type(refused)) == (ErrorCode.TIMEOUT, mldev.QueueFull)


@virtual
@pytest.mark.parametrize(("concurrent", "seconds"), [(False, 4), (True, 2)])
async def test_calls_overlap_only_if_concurrent(concurrent, seconds):
    @mldev.batch(max_size=1, engines=2, concurrent=concurrent)
    async def slow(items):
        return await asyncio.sleep(1, items)

    await slow.many(range(4))
    assert now() == seconds


@virtual
async def test_cancelled_callers_shift_no_results(mldev_seed):
    rng = random.Random(mldev_seed)
    batched = mldev.batch(double, max_size=8, queue_size=16, timing=Linear(0.01))
    tasks = [asyncio.create_task(batched(n)) for n in range(300)]
    await asyncio.sleep(0)
    tasks[0].cancel()  # It is the one that has just started the device.
    for task in rng.sample(tasks, 100):
        asyncio.get_running_loop().call_later(rng.uniform(0, 0.2), task.cancel)
    await asyncio.wait(tasks)
    kept = {n: task.result() for n, task in enumerate(tasks) if not task.cancelled()}
    assert 199 <= len(kept) < 300
    assert kept == {n: 2 * n for n in kept}


async def test_one_batched_function_may_call_another():
    inner = mldev.batch(double)

    @mldev.batch
    async def outer(items):
        return await inner.many(items)

    async with mldev.Device() as device, inner.on(device), outer.on(device):
        assert await outer.many(range(50)) == double(range(50))


@virtual
async def test_many_takes_any_number_and_leaves_room_for_others():
    batched = mldev.batch(double, max_size=10, timing=Linear(1.0))
    assert await batched.many([]) == []
    bulk = asyncio.create_task(batched.many(n for n in range(3000)))
    await asyncio.sleep(0.5)
    assert await batched(1, wait=False) == 2
    assert now() < 10
    assert await bulk == double(range(3000))
    assert now() == 301  # Every run but one was full.
    with pytest.raises(mldev.ValidationError, match="got a str"):
        await batched.many("text")


@virtual
async def test_the_timeout_of_many_is_for_all_its_items():
    batched = mldev.batch(double, max_size=1, timing=Linear(1.0))
    with pytest.raises(mldev.OpError, match="TIMEOUT"):
        await batched.many(range(100), timeout=10.5)
    assert now() <= 10.5


@virtual
@pytest.mark.parametrize("cancel", [False, True])
async def test_many_that_fails_or_is_cancelled_withdraws_the_rest(cancel):
    runs = []
    batched = recording(runs, max_size=2, timing=Linear(1.0))
    await batched(0)
    await batched.many(range(8))
    with pytest.raises(TimeoutError if cancel else TypeError):
        async with asyncio.timeout(0.5 if cancel else None):
            await batched.many([None, *range(100)])
    runs.clear()
    await asyncio.sleep(100)
    assert len(runs) <= 1
    assert (batched.stats().queued, asyncio.current_task().cancelling()) == (0, 0)


@virtual
async def test_on_moves_the_calls_of_every_task_and_moves_them_back():
    batched, go = mldev.batch(double, max_size=8), asyncio.Event()

    async def older_task():
        await go.wait()
        return await batched(1)

    older = asyncio.create_task(older_task())
    assert await batched(1) == 2
    async with mldev.Device(faults=[Fail(times=1)], timing=Linear(2.0)) as device:
        async with batched.on(device) as model:
            assert (device.models, model.info.max_batches) == ((model,), 8)
            go.set()
            with pytest.raises(mldev.OpError, match="DEVICE_FAULT"):
                await older
            async with batched.on(device, max_size=2, timing=Linear(1.0)):
                assert await batched.many(range(4)) == [0, 2, 4, 6]
            unfinished = asyncio.create_task(batched(5))
            await asyncio.sleep(0)
        assert (await unfinished, device.models, now()) == (10, (), 6)
    assert (await batched(1), now()) == (2, 6)
    assert (batched.stats().succeeded, batched.stats().failed) == (7, {ErrorCode.DEVICE_FAULT: 1})


async def test_on_may_be_left_in_any_order_and_after_its_device():
    batched = mldev.batch(double)
    async with mldev.Device() as device:
        first, second = batched.on(device), batched.on(device)
        await first.__aenter__()
        model = await second.__aenter__()
        await first.__aexit__(None, None, None)
        assert (await batched(1), model.stats().succeeded) == (2, 1)
    await second.__aexit__(None, None, None)
    assert await batched(2) == 4


async def test_a_crash_of_the_users_device_is_left_to_the_user():
    batched = mldev.batch(double)
    async with mldev.Device(faults=[Crash(times=1)]) as device:
        async with batched.on(device):
            with pytest.raises(mldev.OpError, match="DEVICE_FAULT"):
                await batched(1)
            with pytest.raises(mldev.StateError, match="faulted"):
                await batched(1)
        assert device.models == ()
        await device.reset()


def test_the_signature_is_that_of_a_call():
    parameters = inspect.signature(mldev.batch(lambda items: items)).parameters
    assert list(parameters) == ["item", "wait", "priority", "timeout"]
