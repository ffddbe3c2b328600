# cython: nonecheck=True
"""Tells whether a call has left its objects as they were, without which a retry would be wrong.

Objects cannot be copied as tensors are: one may lead to a whole application. So they get a look
before the call, and another if it fails. Whatever a look cannot see counts as changed.
"""

import contextlib
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Any

import numpy as np

from mldev.device.contents import Undo, contents_of

_MOST_MEMBERS = 100_000  # Of an op's items, and of all that they lead to.
_BYTES_A_MEMBER = (256 << 20) // _MOST_MEMBERS  # So that arrays count too.
_COPIED_BYTES = 64 << 10  # Larger arrays are summed, which takes no memory.
_ROW_WORDS = 509  # A prime, so that no image's lines or channels keep step with the rows.
_CONSTANTS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_DEFERRED = object()  # The mark of a member that the next level describes.
_END = object()  # It follows the marks of a value, and is followed by their owner.
_ndarray, _bytes_of = np.ndarray, np.ndarray.tobytes


class Look:
    """At the items of several ops, level by level. An *owner* is the index of an op.

    It leaves one flat list of marks, which spares the garbage collector an object for each
    container. What more than one op leads to, such as their tenant, is none's own and may change.
    That is added to `shared`, by its `id`, so that a look at fewer ops still knows.
    """

    def __init__(self, items: Sequence[Iterable[object]], shared: dict[int, object]) -> None:
        self._items, self._shared = items, shared
        self._marks: list[Any] = []
        self._nb_members = [0] * len(items)
        self._undo: Undo = []
        self._addressed: list[object] = []  # Kept, so that no other array gets one's address.
        self._owner_of: dict[int, int] = {}
        self._described: dict[int, object] = {}
        self._below: list[Any] = []  # Owners and their members, in turn.
        for owner in range(len(items)):
            for item in items[owner]:
                if not _is_constant(item):
                    self._describe(owner, item, True)
        while self._below:
            self._descend()
        self._owner_of.clear()
        self._described.clear()  # A view of a `bytearray` would keep that from growing.

    def changed(self) -> list[bool]:
        """For each op, whether its items differ now. What only read them is undone first."""
        for step in self._undo:
            with contextlib.suppress(Exception):  # The second look shows what is left.
                step()
        again = Look(self._items, self._shared)
        return list(map(_differ, self.imprints(), again.imprints()))

    def imprints(self) -> list[list[Any] | None]:
        """Each op's marks, or None if they are not the whole of its items."""
        imprints: list[list[Any]] = [[] for _ in self._items]
        marks = iter(self._marks)
        while of_value := list(takewhile(partial(is_not, _END), marks)):
            imprints[next(marks)] += of_value
        return [own if self._is_whole(owner) else None for owner, own in enumerate(imprints)]

    def _is_whole(self, owner: int) -> bool:
        return self._nb_members[owner] <= _MOST_MEMBERS

    def _descend(self) -> None:
        level, self._below = self._below, []
        for index in range(0, len(level), 2):
            owner, value = level[index], level[index + 1]
            key = id(value)
            if key in self._shared or key in self._described:
                self._marks.append(value)
                self._end_value(owner)
            elif self._is_whole(owner):
                self._described[key] = value
                self._describe(owner, value, False)

    def _describe(self, owner: int, value: Any, is_item: bool) -> None:
        self._marks.append(type(value))
        try:
            members = self._members(owner, value, is_item)
        except Exception:  # It cannot be pickled, say.
            members = None
        self._nb_members[owner] += _MOST_MEMBERS + 1 if members is None else len(members)
        if members and self._is_whole(owner):
            for member in members:
                self._marks.append(member if _is_constant(member) else self._defer(owner, member))
        self._end_value(owner)

    def _end_value(self, owner: int) -> None:
        self._marks.append(_END)
        self._marks.append(owner)

    def _defer(self, owner: int, member: object) -> object:
        self._below.append(owner)
        self._below.append(member)
        key = id(member)
        if self._owner_of.setdefault(key, owner) != owner and key not in self._described:
            self._shared[key] = member
        return _DEFERRED

    def _members(self, owner: int, value: Any, is_item: bool) -> list[Any] | None:
        """What it holds, or None if nobody can tell."""
        kind = type(value)
        if kind is _ndarray:
            return self._of_array(owner, value)
        if kind is dict or kind is list or kind is tuple or kind is set:
            if len(value) > _MOST_MEMBERS:
                return None
            members = list(value)
            if kind is dict:
                members += value.values()
            return members
        if issubclass(kind, _ndarray):
            return [np.asarray(value), getattr(value, "__dict__", None)]
        return contents_of(value, is_item, self._undo)

    def _of_array(self, owner: int, value: Any) -> list[Any] | None:
        dtype, nbytes = value.dtype, value.nbytes
        self._marks.append(dtype)
        self._marks.extend(value.shape)
        if dtype.names:  # Its bytes include padding.
            return [value[name] for name in dtype.names]
        if dtype.hasobject:  # Its bytes are addresses.
            return list(value.ravel().tolist()) if value.size <= _MOST_MEMBERS else None
        if nbytes > _COPIED_BYTES and not value.flags.writeable:
            self._addressed.append(value)
            return [value.ctypes.data, *value.strides]
        self._nb_members[owner] += nbytes // _BYTES_A_MEMBER
        if not self._is_whole(owner):
            return None
        return [_bytes_of(value) if nbytes <= _COPIED_BYTES else _sums(value)]


def _differ(before: list[Any] | None, now: list[Any] | None) -> bool:
    if before is None or now is None or len(before) != len(now):
        return True
    return not all(map(_is_same_mark, before, now))


def _is_same_mark(before: Any, now: Any) -> bool:
    if before is now or type(before) is not type(now):
        return before is now
    if type(now) is float:  # NaN is itself, and zero has a sign.
        return repr(before) == repr(now)
    return (_is_constant(now) or isinstance(now, np.dtype)) and before == now


def _is_constant(value: object) -> bool:
    return type(type(value)) is type and type(value) in _CONSTANTS  # A metaclass may not hash.


def _sums(value: Any) -> bytes:
    """Those of its words by row and by column, so that moved values show too."""
    forwards = np.flip(value, tuple(np.flatnonzero(np.less(value.strides, 0))))
    data = np.ascontiguousarray(forwards.ravel("K")).view(np.uint8)  # As a rule, with no copy.
    end = len(data) - len(data) % (8 * _ROW_WORDS)
    words = data[:end].view(np.uint64).reshape(-1, _ROW_WORDS)
    return b"".join(part.tobytes() for part in (words.sum(0), words.sum(1), data[end:]))
