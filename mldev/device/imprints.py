# cython: nonecheck=True
"""Tells whether a call has changed the objects that it was given, so that a retry would be wrong.

Objects cannot be copied as tensors are: one may lead to a whole application. So each gets a look
whose cost is bounded, at the data that is nearest to it. The look runs none of the user's code.
"""

import array
import contextlib
import functools
import io
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from types import MemberDescriptorType
from typing import Any

import numpy as np

_MOST_MEMBERS = 200  # Of an item and of all that it leads to.
_END = 32  # So many members at each end stand for a container.
_SAMPLE_BYTES = 4096  # About so many stand for an array that has thirty times as many.

_CONSTANTS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_UPLOADS = io.BytesIO, tempfile.SpooledTemporaryFile  # Another file in an item may be anybody's.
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
            for value in values:  # It grows, so the nearest come first.
                members = self._note(owner, value, False)
                if members is not None:
                    values.extend(members.values())
                    if len(values) > _MOST_MEMBERS:
                        return

    def _note(self, owner: object, value: object, is_item: bool) -> dict[Any, Any] | None:
        """Returns the value's members, if it has any."""
        state = _state(value)
        if state is not None:
            self._seen.append((owner, value, state, is_item))
        return state if type(state) is dict else None

    def spoilt(self, owners: Iterable[object]) -> set[object]:
        """Those of `owners` whose items have changed. Their own files are wound back."""
        if not self._own:
            self._sort_out()
        spoilt = set()
        for owner in owners:
            for value, state, is_item in self._own[owner]:
                if issubclass(type(value), io.IOBase if is_item else _UPLOADS):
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


def _is_as_before(value: Any, before: Any) -> bool:
    """A member that was added or filled in is a cache or a result, and no change of the input."""
    now = _state(value)
    if type(before) is not dict or type(now) is not dict:
        return bool(now == before)
    if issubclass(type(value), dict):  # Added keys may have moved its end.
        now = dict(dict.items(value))
    return all(key in now and _is_kept(member, now[key]) for key, member in before.items())


def _is_kept(before: Any, now: Any) -> bool:
    if before is now or before is None:
        return True
    return type(before) is type(now) and _is_constant(before) and before == now


def _is_constant(value: object) -> bool:
    return type(type(value)) is type and type(value) in _CONSTANTS  # A metaclass may not hash.


def _state(value: Any) -> Any:
    """A dict of its members, another value that changes with it, or None if nothing is watched."""
    if _is_constant(value):
        return None
    kind: Any = type(value)
    try:
        return _of_array(value) if kind is _ndarray else _reader(kind)(value)
    except Exception:  # A closed file, say. The user's own code will meet the same.
        return None


@functools.lru_cache(256)
def _reader(kind: Any) -> Callable[[Any], Any]:
    if issubclass(kind, dict):
        return _of_dict
    if issubclass(kind, list | tuple | deque):
        return _of_sequence
    if issubclass(kind, set):
        return len
    if issubclass(kind, _ndarray | bytearray | memoryview | array.array):
        return lambda value: _of_array(np.asarray(value))
    if any(base.__module__ == "torch" and base.__name__ == "Tensor" for base in kind.__mro__):
        return _of_tensor
    if issubclass(kind, io.IOBase):
        return lambda file: file.tell() if file.seekable() else object()
    has = {name for base in kind.__mro__ for name in vars(base)}
    if "__call__" in has or "__enter__" in has or kind is weakref.ProxyType:
        return lambda _: None  # Models, clients and lazy images change as they are read.
    if "__next__" in has:
        return lambda _: object()  # Nobody can tell how much of an iterator is used up.
    fields = [field for base in kind.__mro__ for field in vars(base).values()]
    slots = [field for field in fields if type(field) is MemberDescriptorType]
    slots = [slot for slot in slots if slot.__name__[0] != "_"]
    return functools.partial(_of_instance, kind.__dictoffset__ != 0, slots)


def _ends(members: Any) -> Any:
    if len(members) <= 2 * _END:
        return members
    return [*islice(members, _END), *islice(reversed(members), _END)]


def _of_dict(value: dict[Any, Any]) -> dict[Any, Any]:
    return dict(_ends(dict.items(value)))


def _of_sequence(value: Any) -> dict[Any, Any]:
    return dict(enumerate([len(value), *_ends(value)]))


def _of_array(value: Any) -> Any:
    dtype, nbytes = value.dtype, value.nbytes
    if dtype.hasobject or dtype.names:  # Their bytes are addresses and padding.
        return _of_sequence(value.flat[:_END].tolist()) if dtype.kind == "O" else None
    step = nbytes // _SAMPLE_BYTES // 30 * 30 + 1  # It meets each of up to 6 channels.
    return _bytes_of(value if step == 1 else value.flat[::step])


def _of_tensor(tensor: Any) -> Any:
    try:
        return _of_array(tensor.detach().numpy())
    except TypeError:  # It is on a GPU, or of a type that NumPy lacks.
        return tensor._version  # This counts its changes in place.


def _of_instance(has_dict: bool, slots: list[Any], value: object) -> dict[str, Any]:
    attributes = _of_dict(object.__getattribute__(value, "__dict__")) if has_dict else {}
    attributes = {name: member for name, member in attributes.items() if name[0] != "_"}
    for slot in slots:
        with contextlib.suppress(AttributeError):
            attributes[slot.__name__] = slot.__get__(value)
    return attributes
