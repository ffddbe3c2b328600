# cython: nonecheck=True
"""Tells whether a call has changed the objects that it was given, so that a retry would be wrong.

Objects cannot be copied as tensors are: one may lead to a whole application. So each gets a look
whose cost is bounded, at the data that is nearest to it.
"""

import contextlib
import io
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import numpy as np

_MOST_VALUES = 256  # Of one item.
_MOST_MEMBERS = 64  # Of one container.
_SAMPLE = 1024  # About so many elements stand for an array that has thirty times as many.

_CONSTANTS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_ndarray, _bytes_of = np.ndarray, np.ndarray.tobytes


class Imprints:
    """The items of a run's ops, as they were before its first try."""

    def __init__(self, owners: Sequence[object], items: Sequence[Iterable[object]]) -> None:
        self._seen: list[Any] = []  # Each value with its owner and its state.
        self._own: defaultdict[object, list[Any]] = defaultdict(list)
        for index in range(len(owners)):
            for item in items[index]:
                self._take(owners[index], item)

    def _take(self, owner: object, item: object) -> None:
        members = self._note(owner, item, True)
        if members is not None:
            values = list(members.values())
            for value in islice(values, _MOST_VALUES):  # It grows, so the nearest come first.
                members = self._note(owner, value, False)
                if members is not None:
                    values.extend(members.values())

    def _note(self, owner: object, value: object, is_item: bool) -> dict[Any, Any] | None:
        """Returns the value's members, if it has any."""
        state = None if type(value) in _CONSTANTS else _state(value)
        if state is not None:
            self._seen.append((owner, value, state, is_item))
        return state if type(state) is dict else None

    def spoilt(self, owners: Iterable[object]) -> set[object]:
        """Those of `owners` whose items have changed. An item that is a file is wound back."""
        if not self._own:
            self._sort_out()
        spoilt = set()
        for owner in owners:
            for value, state, is_item in self._own[owner]:
                if is_item and isinstance(value, io.IOBase):  # One further in may be anybody's.
                    with contextlib.suppress(Exception):
                        value.seek(state)
                if not _is_as_before(value, state):
                    spoilt.add(owner)
        return spoilt

    def _sort_out(self) -> None:
        """What several owners lead to, such as their tenant, is none's own and may change."""
        users = defaultdict(set)
        for owner, value, _, _ in self._seen:
            users[id(value)].add(owner)
        for owner, value, state, is_item in self._seen:
            if is_item or len(users[id(value)]) == 1:
                self._own[owner].append((value, state, is_item))


def _state(value: Any) -> Any:
    """A dict of its members, another value that changes with it, or None if nothing is watched."""
    try:
        if type(value) is _ndarray and value.size < 30 * _SAMPLE:
            return _bytes_of(value)
        return _state_of_any(value)
    except Exception:  # A closed file, say. The user's own code will meet the same.
        return None


def _state_of_any(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, dict):
        return dict(islice(dict.items(value), _MOST_MEMBERS))
    if isinstance(value, list | tuple | set | deque):
        return {-1: len(value), **dict(enumerate(islice(value, _MOST_MEMBERS)))}
    if isinstance(value, _ndarray | bytearray):
        array = np.asarray(value)
        step = array.size // _SAMPLE // 30 * 30 + 1  # It meets each of up to 6 channels.
        return array.flat[::step].tobytes() if step > 1 else array.tobytes()
    if isinstance(value, io.IOBase) and value.seekable():
        return value.tell()
    if hasattr(kind, "__next__"):
        return object()  # Nobody can tell how much of an iterator is used up.
    if kind.__module__ == "torch":
        return value._version  # It counts a tensor's changes in place.
    if callable(value) or hasattr(kind, "__enter__"):
        return None  # Models, clients and lazy images change as they are read.
    return _public_attributes(value)


def _public_attributes(value: object) -> dict[str, Any]:
    state: Any = object.__getstate__(value)
    own, slots = state if type(state) is tuple else (state, None)
    attributes = islice({**(own or {}), **(slots or {})}.items(), _MOST_MEMBERS)
    return {name: member for name, member in attributes if name[0] != "_"}


def _is_as_before(value: Any, before: Any) -> bool:
    """A member that was added or filled in is a cache or a result, and no change of the input."""
    now = _state(value)
    if type(before) is not dict or now is None:
        return bool(now == before)
    return all(member is None or _is_same(member, now.get(key)) for key, member in before.items())


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _CONSTANTS and one == other)
