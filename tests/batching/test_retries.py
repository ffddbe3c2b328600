"""A retry gives no wrong result, whatever the first try did to its items."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import io
import tempfile
import types
import weakref
from unittest import mock

import numpy as np
import pytest

import mldev

pytestmark = pytest.mark.mldev_virtual


@dataclasses.dataclass(slots=True)
class Request:
    value: object
    result: object = None


class Tagged(dict):
    def __init__(self):
        self.value = 4


class Document:
    text = "8"

    @functools.cached_property
    def number(self):
        return int(self.text)


class LazyImage:
    def __init__(self):
        self.is_loaded = False

    def __enter__(self):
        return self


class Unhashable(type):
    __hash__ = None


def halve(array):
    array /= 2
    return array.flat[1]


def double_value(request):
    request.value *= 2
    return request.value


def fill_and_double(request):
    request.result = 2 * (request.result or request.value)
    return request.result


def add_one(values, place):
    values[place] += 1
    return values[place]


def swap_neighbours(array):
    array[[7, 8]] = array[[8, 7]]
    return array[7]


# How to make an item, and a use of it that gives 8 the first time.
CHANGING = {
    "array": (lambda: np.full(2, 16.0), halve),
    "one channel of a large array": (
        lambda: np.full((600, 600, 3), 16.0),
        lambda image: halve(image[..., 1]),
    ),
    "key": (lambda: {"factor": 8}, lambda request: request.pop("factor", 1)),
    "list": (lambda: {"ids": [0] * 7}, lambda text: text["ids"].append(1) or len(text["ids"])),
    "slot": (lambda: Request(4), double_value),
    "attribute": (lambda: (types.SimpleNamespace(value=4),), lambda one: double_value(one[0])),
    "array in a record": (lambda: Request(np.full(2, 16.0)), lambda one: halve(one.value)),
    "end of a long list": (lambda: [0] * 99 + [8], list.pop),
    "last of many keys": (lambda: dict.fromkeys(range(100), 8), lambda keys: keys.pop(99, None)),
    "file in a record": (
        lambda: Request(io.BufferedReader(io.BytesIO(bytes(8)))),
        lambda one: len(one.value.read()),
    ),
    "bytes": (lambda: bytearray(7), lambda data: data.append(0) or len(data)),
    "added key": (
        dict,
        lambda chat: chat.setdefault("turns", []).append(1) or 8 * len(chat["turns"]),
    ),
    "filled field": (lambda: Request(4), fill_and_double),
    "middle of a long list": (lambda: [7] * 1000, lambda values: add_one(values, 500)),
    "one pixel": (
        lambda: np.full((480, 640, 3), 7, "u1"),
        lambda image: add_one(image, (17, 5, 1)),
    ),
    "two neighbours that swap": (lambda: np.arange(50_000.0), swap_neighbours),
    "field of records": (lambda: np.full(3, 7, "i1,f8"), lambda rows: add_one(rows["f1"], 1)),
    "attribute of a dict": (Tagged, double_value),
    "order of keys": (
        lambda: collections.OrderedDict.fromkeys([7, 8]),
        lambda keys: keys.move_to_end(next(iter(keys))) or next(iter(keys)),
    ),
    "shape": (lambda: np.zeros(1), lambda array: array.resize(1, *array.shape) or 4 * array.ndim),
    "record": (lambda: np.full(1, 7, "i1,f8")[0], lambda record: add_one(record, "f1")),
    "mirrored image": (
        lambda: np.full((300, 300, 3), 7)[..., ::-1],
        lambda x: add_one(x, (9, 9, 0)),
    ),
    "beside an odd name": (lambda: types.SimpleNamespace(value=4, **{"": 0}), double_value),
    "member of a set": (lambda: {7}, lambda values: values.add(values.pop() + 1) or max(values)),
    "last of many records": (
        lambda: [{"n": 7} for _ in range(1000)],
        lambda records: add_one(records[-1], "n"),
    ),
}
HARMLESS = {
    "array": (lambda: np.full(2, 4.0), np.sum),
    "file": (lambda: io.BytesIO(bytes(8)), lambda file: len(file.read())),
    "upload": (lambda: Request(io.BytesIO(bytes(8))), lambda one: len(one.value.read())),
    "mock": (mock.MagicMock, lambda _: 8),
    "dead proxy": (lambda: [weakref.proxy(Document())], lambda _: 8),
    "odd class": (Unhashable("Odd", (), {}), lambda _: 8),
    "texts": (lambda: np.full(40_000, "a" * 20, "T"), lambda _: 8),
    "padded records": (lambda: np.zeros(9, np.dtype("i1,f8", align=True))[::2], lambda _: 8),
    "cache": (Document, lambda document: document.number),
    "large strided array": (lambda: np.ones((999, 999), "f4")[::2, ::3], lambda _: 8),
    "dates": (lambda: np.zeros(20_000, "M8[s]"), lambda _: 8),
    "list that is swapped for its copy": (
        lambda: {"headers": [(1, 2)]},
        lambda scope: scope.update(headers=list(scope["headers"])) or 8,
    ),
    "lazy resource": (LazyImage, lambda image: setattr(image, "is_loaded", True) or 8),
    "not a number": (lambda: [float("nan")] * 800, lambda values: len(values) // 100),
}


async def outcomes_beside_a_bad_item(make, use, guilty):
    @mldev.batch
    def function(items):
        return [1 / 0 if item is None else use(item) for item in items]

    await function(make())
    calls = [function(None if index == guilty else make()) for index in range(8)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(outcomes.pop(guilty), ZeroDivisionError)
    return outcomes


def is_spoilt(outcome):
    return isinstance(outcome, mldev.OpError) and "changed or used up" in str(outcome)


@pytest.mark.parametrize("guilty", [0, 3, 7])
@pytest.mark.parametrize("kind", CHANGING)
async def test_only_the_items_that_were_changed_are_not_tried_again(kind, guilty):
    outcomes = await outcomes_beside_a_bad_item(*CHANGING[kind], guilty)
    assert all(map(is_spoilt, outcomes[:guilty]))
    assert outcomes[guilty:] == [8] * (7 - guilty)


@pytest.mark.parametrize(
    "make",
    [lambda: iter([8]), lambda: [0] * 100_001, lambda: [[0] * 60_000, [0] * 60_000]],
    ids=["iterator", "long list", "lists that add up"],
)
async def test_an_item_that_cannot_be_checked_is_not_tried_again(make):
    assert all(map(is_spoilt, await outcomes_beside_a_bad_item(make, lambda _: 8, 3)))


@pytest.mark.parametrize("guilty", [0, 3, 7])
@pytest.mark.parametrize("kind", HARMLESS)
async def test_what_a_retry_can_repeat_costs_nobody_a_result(kind, guilty):
    assert await outcomes_beside_a_bad_item(*HARMLESS[kind], guilty) == [8] * 7


async def test_a_named_temporary_file_is_wound_back():
    def make():
        file = files.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        file.write(bytes(8))
        file.seek(0)
        return file

    with contextlib.ExitStack() as files:
        assert await outcomes_beside_a_bad_item(make, lambda file: len(file.read()), 3) == [8] * 7


async def test_an_item_may_lead_to_itself_and_to_any_amount_of_data():
    vocabulary = {str(n): [n] for n in range(200_000)}

    def make():
        item = {"vocabulary": vocabulary}
        item["self"] = item
        return item

    assert await outcomes_beside_a_bad_item(make, lambda item: 8, 3) == [8] * 7


async def test_what_the_items_share_may_change():
    tenant = types.SimpleNamespace(requests=0)

    def count(item):
        item["tenant"].requests += 1
        return 8

    assert await outcomes_beside_a_bad_item(lambda: {"tenant": tenant}, count, 3) == [8] * 7


async def test_no_item_is_kept_after_its_run():
    function, items = mldev.batch(lambda items: [0] * len(items)), [Document(), Document()]
    await function.many(items)
    references = list(map(weakref.ref, items))
    items.clear()
    await asyncio.sleep(1)
    assert [reference() for reference in references] == [None, None]
