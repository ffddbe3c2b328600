"""A retry gives no wrong result, whatever the first try did to its items."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import pathlib
import re
import socket
import tempfile
import threading
import types
import weakref
from unittest import mock

import numpy as np
import pandas as pd
import pydantic
import pytest
from google.protobuf.duration_pb2 import Duration
from PIL import Image, ImageOps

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

    @functools.cached_property
    def numbers(self):
        return [int(self.text)]


class Tally:
    """A callable and a context manager, with all of its data private."""

    def __init__(self):
        self._count = 7

    def __enter__(self):
        return self

    def __call__(self):
        self._count += 1
        return self._count

    def __getstate__(self):
        """It leaves its data out and changes it, as the hook of a streamed response does."""
        self._count = 0
        return {}


class Query(pydantic.BaseModel):
    value: int = 4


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


def counter():
    count = 7

    def following():
        nonlocal count
        return (count := count + 1)

    return following


def double_column(frame):
    frame.loc[:, "n"] *= 2
    return frame["n"].iloc[0]


def brighten(image):
    image.putpixel((1, 1), image.getpixel((1, 1)) + 1)
    return image.getpixel((1, 1))


def lengthen(duration):
    duration.seconds += 1
    return duration.seconds


def append_to(file):
    file.seek(0, io.SEEK_END)
    file.write(b"x")
    return file.tell()


def photo(kind="PNG", shade=8):
    Image.new("L", (300, 300), shade).save(file := io.BytesIO(), kind, lossless=True)
    return file


def labelled(image):
    image.value = 4
    return image


def noisy_photo_cut_short():
    pixels = np.random.default_rng(0).integers(256, size=(64, 64), dtype="u1")
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
    return io.BytesIO(file.getvalue()[:-500])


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
    "private attribute": (Tally, Tally.__call__),
    "bound method": (lambda: Tally().__call__, lambda method: method()),
    "closure": (counter, lambda following: following()),
    "data frame": (lambda: pd.DataFrame({"n": [4], "word": ["a"]}), double_column),
    "image": (lambda: Image.new("L", (300, 300), 7), brighten),
    "message": (lambda: Duration(seconds=7), lengthen),
    "validated record": (Query, double_value),
    "written file": (lambda: io.BytesIO(bytes(7)), append_to),
    "label of an image": (lambda: labelled(Image.new("L", (3, 3))), double_value),
    "label of an image file": (lambda: labelled(Image.open(photo())), double_value),
    "array that only seems read-only": (
        lambda: np.broadcast_to(np.full(50_000, 16.0), 50_000),
        lambda view: halve(view.base),
    ),
    "windows that overlap": (
        lambda: np.lib.stride_tricks.sliding_window_view(np.full(900, 7), 300, writeable=True),
        lambda windows: add_one(windows, (-1, -1)),
    ),
    "cache of what it holds": (lambda: [Document()], lambda one: one[0].number),
    "mask": (
        lambda: np.ma.array([7, 8, 9], mask=[False] * 3),
        lambda x: x.__setitem__(x.argmin(), np.ma.masked) or x.min(),
    ),
    "attribute of a counter": (
        lambda: (vars(words := collections.Counter()).update(value=4), words)[1],
        double_value,
    ),
    "which of its lists is current": (
        lambda: {"all": (lists := [[7], [8], [9]]), "now": [lists[0]]},
        lambda one: one["now"].append(one["all"][one["now"].pop()[0] - 6]) or one["now"][0][0],
    ),
    "sign of zero": (lambda: [0.0], lambda x: x.append(-x.pop()) or -np.copysign(8, x[0])),
}
HARMLESS = {
    "array": (lambda: np.full(2, 4.0), np.sum),
    "file": (lambda: io.BytesIO(bytes(8)), lambda file: len(file.read())),
    "upload": (lambda: Request(io.BytesIO(bytes(8))), lambda one: len(one.value.read())),
    "mock": (mock.Mock, lambda _: 8),
    "dead proxy": (lambda: [weakref.proxy(Document())], lambda _: 8),
    "texts": (lambda: np.full(40_000, "a" * 20, "T"), lambda _: 8),
    "padded records": (lambda: np.zeros(9, np.dtype("i1,f8", align=True))[::2], lambda _: 8),
    "cache": (Document, lambda document: document.number),
    "large strided array": (lambda: np.ones((999, 999), "f4")[::2, ::3], lambda _: 8),
    "dates": (lambda: np.zeros(20_000, "M8[s]"), lambda _: 8),
    "list that is swapped for its copy": (
        lambda: {"headers": [(1, 2)]},
        lambda scope: scope.update(headers=list(scope["headers"])) or 8,
    ),
    "cache that is changed": (Document, lambda document: document.numbers.pop()),
    "data frame": (
        lambda: pd.DataFrame({"n": [8] * 20_000, "word": "abcde", "day": pd.Timestamp(0)}),
        lambda frame: frame.groupby("word")["n"].max().loc["abcde"],
    ),
    "image": (lambda: Image.new("P", (300, 300), 8), lambda image: image.getpixel((1, 1))),
    "image file": (lambda: Image.open(photo()), lambda image: np.asarray(image).max()),
    "image file of another kind": (
        lambda: {"photo": Image.open(photo("WEBP"))},
        lambda one: np.asarray(one["photo"]).max(),
    ),
    "image file that is changed": (lambda: Image.open(photo(shade=7)), brighten),
    "message": (lambda: Duration(seconds=8), lambda duration: duration.seconds),
    "validated record": (lambda: Query(value=8), lambda query: query.value),
    "series": (lambda: pd.DataFrame({"n": [8.0]}).iloc[0], lambda row: row["n"]),
    "scalars of NumPy": (lambda: [np.str_("a" * 8), np.datetime64(0, "s")], lambda x: len(x[0])),
    "ten seconds of sound": (lambda: [8.0] * 160_000, max),
    "image that is turned upright": (
        lambda: Image.open(photo("JPEG")).convert("L"),
        lambda image: ImageOps.exif_transpose(image).getpixel((0, 0)),
    ),
    "path": (lambda: pathlib.Path("a", "12345678.txt"), lambda path: len(str(path)) - 6),
    "parts of a program": (
        lambda: [threading.Lock(), asyncio.Future(), asyncio.Event(), re.compile("a"), np, len],
        lambda _: 8,
    ),
    "read-only array": (lambda: np.broadcast_to(8, 100_000), lambda x: x[0]),
    "text upload": (lambda: Request(io.StringIO("a" * 8)), lambda one: len(one.value.read())),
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


UNCHECKED = {
    "iterator": (lambda: iter([8]), "cannot be checked: list_iterator"),
    "socket": (lambda: Request(socket.socket.__new__(socket.socket)), ": socket"),
    "odd class": (Unhashable("Odd", (), {}), ": Odd"),
    "long list": (lambda: [0] * 2_000_001, "too large"),
    "lists that add up": (lambda: [[0] * 1_200_000, [0] * 1_200_000], "too large"),
    "vast view": (lambda: np.broadcast_to(8, 1 << 40), "too large"),
    "large array": (lambda: np.empty(300 << 20, "u1"), "too large"),
}


@pytest.mark.parametrize("kind", UNCHECKED)
async def test_an_item_that_cannot_be_checked_is_not_tried_again(kind):
    make, reason = UNCHECKED[kind]
    for outcome in await outcomes_beside_a_bad_item(make, lambda _: 8, 3):
        assert reason in outcome.message


@pytest.mark.parametrize("guilty", [0, 3, 7])
@pytest.mark.parametrize("kind", HARMLESS)
async def test_what_a_retry_can_repeat_costs_nobody_a_result(kind, guilty):
    assert await outcomes_beside_a_bad_item(*HARMLESS[kind], guilty) == [8] * 7


async def test_a_file_that_is_mapped_read_only_is_not_read(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(300 << 20)
    make = functools.partial(np.memmap, tmp_path / "sparse", mode="r")
    assert await outcomes_beside_a_bad_item(make, lambda _: 8, 3) == [8] * 7


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex64"])
async def test_a_torch_tensor_is_tried_again_unless_it_has_changed(dtype):
    torch = pytest.importorskip("torch")

    def make():
        return torch.ones(1, 500, dtype=getattr(torch, dtype)).expand(400, 500).T

    assert await outcomes_beside_a_bad_item(make, lambda _: 8, 7) == [8] * 7
    outcomes = await outcomes_beside_a_bad_item(make, lambda tensor: tensor[3, 0].zero_(), 7)
    assert all(map(is_spoilt, outcomes))


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_file_that_was_written_to_is_not_wound_back(is_shared):
    logs = [io.StringIO()] * 8 if is_shared else [io.StringIO() for _ in range(8)]
    unused = iter(logs[:1] + logs)
    await outcomes_beside_a_bad_item(lambda: [next(unused)], lambda one: one[0].write("a"), 7)
    assert [log.read() for log in logs] == [""] * 8


async def test_what_items_share_is_left_as_it_is():
    stream = io.BytesIO(bytes(range(20)))
    outcomes = await outcomes_beside_a_bad_item(lambda: [stream], lambda one: one[0].read(1), 3)
    assert all(map(is_spoilt, outcomes))
    assert stream.tell() == 4


async def test_the_item_of_a_call_that_has_ended_is_left_as_it_is():
    @mldev.batch
    async def function(items):
        await asyncio.sleep(2)
        return [1 / len(item.read()) for item in items]

    async def give_up_and_read(file):
        with contextlib.suppress(mldev.OpError):
            await function(file, timeout=1)
        first = file.read(1)
        await asyncio.sleep(5)
        return first + file.read()

    calls = function(io.BytesIO()), give_up_and_read(io.BytesIO(b"abc"))
    assert (await asyncio.gather(*calls, return_exceptions=True))[1] == b"abc"


async def test_a_named_temporary_file_is_wound_back():
    def make():
        file = files.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        file.write(bytes(8))
        file.seek(0)
        return file

    with contextlib.ExitStack() as files:
        assert await outcomes_beside_a_bad_item(make, lambda file: len(file.read()), 3) == [8] * 7


@pytest.mark.parametrize("on_disk", [False, True])
async def test_a_broken_image_fails_with_its_own_error_and_alone(on_disk, tmp_path):
    @mldev.batch
    def brightest(images):
        return [np.asarray(image).max() for image in images]

    sources = [photo(), noisy_photo_cut_short(), photo(), photo()]
    if on_disk:
        for index, file in enumerate(sources):
            sources[index] = tmp_path / str(index)
            sources[index].write_bytes(file.getvalue())
    with contextlib.ExitStack() as opened:
        calls = [brightest(opened.enter_context(Image.open(source))) for source in sources]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert "truncated" in str(outcomes.pop(1))
    assert outcomes == [8] * 3


async def test_an_image_whose_path_now_names_another_file_is_not_opened_again(tmp_path):
    shades = iter(range(10, 100, 10))

    def make():
        (tmp_path / "next").write_bytes(photo(shade=next(shades)).getvalue())
        return images.enter_context(Image.open((tmp_path / "next").replace(tmp_path / "frame")))

    with contextlib.ExitStack() as images:
        outcomes = await outcomes_beside_a_bad_item(make, lambda image: image.getpixel((0, 0)), 7)
    assert all(map(is_spoilt, outcomes[:-1]))
    assert outcomes[-1] == 80


async def test_an_item_may_lead_to_itself_and_to_what_others_share():
    vocabulary, depths = {str(n): [n] for n in range(1000)}, itertools.cycle([0, 2])

    def make():
        item = {"vocabulary": [[vocabulary]] if next(depths) else vocabulary}
        item["self"] = item
        return item

    assert await outcomes_beside_a_bad_item(make, lambda item: 8, 3) == [8] * 7


@pytest.mark.parametrize("depth", [0, 1, 3])
@pytest.mark.parametrize("kind", ["list", "array", "slot", "private attribute", "closure"])
async def test_a_change_to_what_items_share_spoils_them_and_no_others(kind, depth):
    make, use = CHANGING[kind]

    @mldev.batch
    def function(items):
        return [1 / 0 if item is None else item[0] and use(shared) for item in items]

    nested = shared = make()
    for _ in range(depth):
        nested = [nested]
    items = [(1, shared), (1, nested), (0, make()), None]
    *sharers, other, guilty = await asyncio.gather(*map(function, items), return_exceptions=True)
    assert all(map(is_spoilt, sharers))
    assert (other, type(guilty)) == (0, ZeroDivisionError)


async def test_no_run_looks_through_a_large_thing_that_its_items_share():
    vocabulary = dict.fromkeys(range(200_000))
    for outcome in await outcomes_beside_a_bad_item(lambda: [vocabulary], lambda _: 8, 3):
        assert "too large to check, in a part that ops share" in outcome.message


async def test_no_item_is_kept_after_its_run():
    function, items = mldev.batch(lambda items: [0] * len(items)), [Document(), Document()]
    await function.many(items)
    references = list(map(weakref.ref, items))
    items.clear()
    await asyncio.sleep(1)
    assert [reference() for reference in references] == [None, None]
