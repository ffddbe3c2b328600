# cython: nonecheck=True
"""Tells whether a call has left its objects as they were, without which a retry would be wrong.

Objects cannot be copied as tensors are: one may lead to a whole application. So they get a look
before the call, and another if it fails. Whatever a look cannot see counts as changed.
"""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mldev.device.contents import Undo, contents_of

# Of an op's items, and of all that they lead to.
_MOST_MEMBERS = 100_000
_MOST_ARRAY_BYTES = 256 << 20

_COPIED_BYTES = 64 << 10  # Larger arrays are summed, which takes no memory.
_ROW_WORDS = 509  # A prime, so that no image's lines or channels keep step with the rows.
_CONSTANTS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_FURTHER_ON = object()  # The mark of a member that the next level describes.
_ndarray, _bytes_of = np.ndarray, np.ndarray.tobytes


class Imprint:
    """One op's items, as a flat list of marks: an item may hold thousands of containers."""

    def __init__(self) -> None:
        self.marks: list[Any] = []
        self.undo: Undo = []
        self.kept: list[object] = []
        self.nb_members = self.array_bytes = 0
        self.is_whole = True


class Look:
    """At the items of several ops, level by level.

    What more than one op leads to, such as their tenant, is none's own and may change. It is added
    to `shared`, by its `id`, so that a look at fewer ops still knows.
    """

    def __init__(self, items: Sequence[Iterable[object]], shared: dict[int, object]) -> None:
        self._items, self._shared = items, shared
        self._owner_of: dict[int, Imprint] = {}
        self._described: dict[int, object] = {}
        self._below: list[Any] = []  # Imprints and their members, in turn.
        self._imprints = [self._start(own) for own in items]
        while self._below:
            self._descend()
        self._owner_of.clear()
        self._described.clear()  # A view of a `bytearray` would keep that from growing.

    def changed(self) -> list[bool]:
        """For each op, whether its items differ now. What only read them is undone first."""
        for imprint in filter(None, self._imprints):
            for step in imprint.undo:
                with contextlib.suppress(Exception):  # The second look shows what is left.
                    step()
        again = Look(self._items, self._shared)
        return list(map(_differ, self._imprints, again._imprints))

    def _start(self, items: Iterable[object]) -> Imprint | None:
        imprint = None
        for item in items:
            if not _is_constant(item):
                imprint = imprint or Imprint()
                self._describe(imprint, item, True)
        return imprint

    def _descend(self) -> None:
        level, self._below = self._below, []
        for index in range(0, len(level), 2):
            imprint, value = level[index], level[index + 1]
            key = id(value)
            if key in self._shared or key in self._described:
                imprint.marks.append(value)
            else:
                self._described[key] = value
                self._describe(imprint, value, False)

    def _describe(self, imprint: Imprint, value: Any, is_item: bool) -> None:
        if not imprint.is_whole:
            return
        imprint.marks.append(type(value))
        try:
            members = _members(imprint, value, is_item)
        except Exception:  # It cannot be pickled, say.
            members = None
        if members is None or imprint.nb_members + len(members) > _MOST_MEMBERS:
            imprint.is_whole = False
            return
        imprint.nb_members += len(members)
        imprint.marks.append(len(members))
        for member in members:
            if _is_constant(member):
                imprint.marks.append(member)
            else:
                self._put_below(imprint, member)

    def _put_below(self, imprint: Imprint, member: object) -> None:
        imprint.marks.append(_FURTHER_ON)
        self._below.append(imprint)
        self._below.append(member)
        key = id(member)
        if self._owner_of.setdefault(key, imprint) is not imprint and key not in self._described:
            self._shared[key] = member


def _differ(before: Imprint | None, now: Imprint | None) -> bool:
    if before is None or now is None:
        return before is not now
    is_comparable = before.is_whole and now.is_whole and len(before.marks) == len(now.marks)
    return not (is_comparable and all(map(_is_same_mark, before.marks, now.marks)))


def _is_same_mark(before: Any, now: Any) -> bool:
    if before is now or type(before) is not type(now):
        return before is now
    if type(now) is float:  # NaN is itself, and zero has a sign.
        return repr(before) == repr(now)
    return (_is_constant(now) or isinstance(now, np.dtype)) and before == now


def _is_constant(value: object) -> bool:
    return type(type(value)) is type and type(value) in _CONSTANTS  # A metaclass may not hash.


def _members(imprint: Imprint, value: Any, is_item: bool) -> list[Any] | None:
    """What it holds, or None if nobody can tell."""
    kind = type(value)
    if kind is dict or kind is list or kind is tuple or kind is set:
        if len(value) > _MOST_MEMBERS:
            return None
        members = list(value)
        if kind is dict:
            members += value.values()
        return members
    if kind is _ndarray:
        return _of_array(imprint, value)
    if issubclass(kind, _ndarray):
        return [np.asarray(value), getattr(value, "__dict__", None)]
    return contents_of(value, is_item, imprint.undo)


def _of_array(imprint: Imprint, value: Any) -> list[Any] | None:
    dtype, nbytes = value.dtype, value.nbytes
    imprint.marks.append(dtype)
    members = list(value.shape)
    if dtype.names:  # Its bytes include padding.
        members += [value[name] for name in dtype.names]
    elif dtype.hasobject:  # Its bytes are addresses.
        return members + value.ravel().tolist() if value.size <= _MOST_MEMBERS else None
    elif nbytes > _COPIED_BYTES and not value.flags.writeable:
        imprint.kept.append(value)  # So that no other array gets its address.
        members += value.ctypes.data, *value.strides
    else:
        imprint.array_bytes += nbytes
        if imprint.array_bytes > _MOST_ARRAY_BYTES:
            return None
        members.append(_bytes_of(value) if nbytes <= _COPIED_BYTES else _sums(value))
    return members


def _sums(value: Any) -> bytes:
    """Those of its words by row and by column, so that moved values show too."""
    forwards = np.flip(value, tuple(np.flatnonzero(np.less(value.strides, 0))))
    data = np.ascontiguousarray(forwards.ravel("K")).view(np.uint8)  # As a rule, with no copy.
    end = len(data) - len(data) % (8 * _ROW_WORDS)
    words = data[:end].view(np.uint64).reshape(-1, _ROW_WORDS)
    return b"".join(part.tobytes() for part in (words.sum(0), words.sum(1), data[end:]))
