# cython: nonecheck=True
"""Tells whether a call has left its objects as they were, without which a retry would be wrong.

Objects cannot be copied as tensors are: one may lead to a whole application. So they get a look
before the call, and another if it fails. Whatever a look cannot see counts as changed.
"""

import contextlib
import mmap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mldev.device.contents import contents_of
from mldev.device.marks import Equal, Undo

# What a look may spend on the items of one op, and on what several ops share.
_OWN_BUDGET = 2_000_000
_SHARED_BUDGET = 100_000  # It may be a whole model, which each run would look at again.
_OBJECT_COST = 20  # An element costs 1.
_BYTES_A_COST = 128

_COPIED_BYTES = 64 << 10  # Larger arrays are summed, which takes no memory.
_ROW_WORDS = 509  # A prime, so that no image's lines or channels keep step with the rows.
_CONSTANTS = frozenset({str, bytes, int, float, bool, complex, type(None), Equal})
_DEFERRED = object()  # The mark of a member that the next level describes.
_NOTHING = ()
_END = object()  # It follows the marks of a value, and is followed by their owner.
_ndarray, _bytes_of = np.ndarray, np.ndarray.tobytes


class Look:
    """At the items of several ops, level by level.

    A value's *owner* is the index of its op. One more owner has all that several ops lead to.
    All leave their marks in one flat list, which spares the garbage collector an object for each.
    """

    def __init__(self, items: Sequence[Iterable[object]]) -> None:
        self._items, self._common = items, len(items)
        self._marks: list[Any] = []
        self._spent = [0] * (len(items) + 1)
        self._obstacles: dict[int, str] = {}  # Why an owner's values cannot be checked.
        self._sharers: set[int] = set()
        self._undo: list[tuple[int, int, Undo]] = []  # An owner, the `id` of its value, the steps.
        self._below: list[Any] = []  # The next level: owners and their members, in turn.
        # By `id`: each member's owner and, once it is described, what that had spent by then.
        self._owner_of: dict[int, int] = {}
        self._place_of: dict[int, int] = {}
        for owner in range(len(items)):
            for item in items[owner]:
                if not _is_constant(item):
                    self._describe(owner, item, True)
        levels = []  # Kept, so that no `id` is used twice.
        while self._below:
            levels.append(self._below)
            self._descend()

    def spoilt(self, unfinished: set[int]) -> dict[int, str]:
        """Why each op that cannot be tried again cannot. What only read it is undone first.

        The values of an op that has ended are its caller's again, and shared ones are anybody's.
        """
        hopeless = {*self._obstacles, *(self._sharers if self._common in self._obstacles else ())}
        restored = unfinished - hopeless
        for owner, key, steps in self._undo:
            if owner in restored and self._owner_of.get(key, owner) == owner:
                for step in steps:
                    with contextlib.suppress(Exception):  # The second look shows what is left.
                        step()
        pairs = zip(self.imprints(), Look(self._items).imprints(), strict=True)
        reasons = {
            n: "have been changed or used up" for n, pair in enumerate(pairs) if _differ(*pair)
        }
        reasons |= self._obstacles
        if (reason := reasons.pop(self._common, None)) is not None:
            return dict.fromkeys(self._sharers, f"{reason}, in a part that ops share") | reasons
        return reasons

    def imprints(self) -> list[list[Any]]:
        """The marks of each owner."""
        imprints: list[list[Any]] = [[] for _ in self._spent]
        marks, start = self._marks, 0
        for end in [index for index, mark in enumerate(marks) if mark is _END]:
            imprints[marks[end + 1]] += marks[start:end]
            start = end + 2
        return imprints

    def _descend(self) -> None:
        level, self._below = self._below, []
        for index in range(0, len(level), 2):
            holder, value = level[index], level[index + 1]
            key = id(value)
            owner = self._owner_of[key]
            if holder != owner:
                self._sharers.add(holder)
                self._add_mark(holder, value)
            if key not in self._place_of:
                self._place_of[key] = self._spent[owner]
                self._describe(owner, value, False)
            elif holder == owner:
                self._add_mark(owner, self._place_of[key])

    def _add_mark(self, owner: int, mark: object) -> None:
        self._marks.append(mark)
        self._marks.append(_END)
        self._marks.append(owner)

    def _describe(self, owner: int, value: Any, is_item: bool) -> None:
        if not self._spend(owner, _OBJECT_COST):
            return
        try:
            members = self._members(owner, value, is_item)
        except Exception:  # It cannot be pickled, say.
            members = None
        if members is None:
            self._obstacles.setdefault(
                owner, f"hold what cannot be checked: {type(value).__name__}"
            )
        else:
            for member in members:
                self._marks.append(member if _is_constant(member) else self._defer(owner, member))
        self._add_mark(owner, type(value))

    def _spend(self, owner: int, cost: int) -> bool:
        """Whether the look at this owner's values can go on."""
        spent = self._spent[owner] = self._spent[owner] + cost
        if spent > (_SHARED_BUDGET if owner == self._common else _OWN_BUDGET):
            self._obstacles.setdefault(owner, "are too large to check")
        return not self._obstacles or owner not in self._obstacles

    def _defer(self, holder: int, member: object) -> object:
        """Leave it to the next level, and return its mark for now."""
        if member is _NOTHING or issubclass(type(member), type):  # All may hold these.
            return member
        self._below.append(holder)
        self._below.append(member)
        key = id(member)
        if self._owner_of.setdefault(key, holder) not in (holder, self._common):
            self._owner_of[key] = self._common
            self._place_of.pop(key, None)
        return _DEFERRED

    def _members(self, owner: int, value: Any, is_item: bool) -> list[Any] | None:
        """What it holds, or None if nobody can tell."""
        kind = type(value)
        if kind is _ndarray:
            return self._of_array(owner, value)
        if kind is dict or kind is list or kind is tuple or kind is set:
            if not self._spend(owner, len(value)):
                return None
            members = list(value)
            if kind is dict:
                members += value.values()
            return members
        if kind is np.memmap:  # Its attributes only say what is mapped.
            return [np.asarray(value)]
        if issubclass(kind, _ndarray):
            return [np.asarray(value), getattr(value, "__dict__", None)]
        steps: Undo = []
        found = contents_of(value, is_item, owner == self._common, steps)
        if steps:
            self._undo.append((owner, id(value), steps))
        return found if found is not None and self._spend(owner, len(found)) else None

    def _of_array(self, owner: int, value: Any) -> list[Any] | None:
        dtype, nbytes = value.dtype, value.nbytes
        self._marks.append(dtype)
        self._marks.extend(value.shape)
        if nbytes > _COPIED_BYTES and _is_mapped_read_only(value):  # A sum would read it from disk.
            return [value.ctypes.data, *value.strides]
        if not self._spend(owner, nbytes // _BYTES_A_COST):
            return None
        if dtype.names:  # Its bytes include padding.
            return [value[name] for name in dtype.names]
        if dtype.hasobject:  # Its bytes are addresses.
            return list(value.ravel().tolist()) if self._spend(owner, value.size) else None
        return [_bytes_of(value) if nbytes <= _COPIED_BYTES else _sums(value)]


def _differ(before: list[Any], now: list[Any]) -> bool:
    return len(before) != len(now) or not all(map(_is_same_mark, before, now))


def _is_same_mark(before: Any, now: Any) -> bool:
    if before is now or type(before) is not type(now):
        return before is now
    if type(now) is float:  # NaN is itself, and zero has a sign.
        return repr(before) == repr(now)
    return (_is_constant(now) or isinstance(now, np.dtype)) and bool(before == now)


def _is_constant(value: object) -> bool:
    return type(type(value)) is type and type(value) in _CONSTANTS  # A metaclass may not hash.


def _is_mapped_read_only(value: Any) -> bool:
    while isinstance(value, _ndarray | memoryview):
        value = value.obj if isinstance(value, memoryview) else value.base
    return isinstance(value, mmap.mmap) and memoryview(value).readonly


def _sums(value: Any) -> bytes:
    """Those of its words by row and by column, so that moved values show too."""
    forwards = np.flip(value, tuple(np.flatnonzero(np.less(value.strides, 0))))
    low, high = np.lib.array_utils.byte_bounds(forwards)
    if high - low < value.nbytes:  # Windows that overlap would be copied one by one.
        first = forwards[(slice(1),) * value.ndim].view(np.uint8)
        forwards = np.lib.stride_tricks.as_strided(first, (high - low,), (1,))
    data = np.ascontiguousarray(forwards.ravel("K")).view(np.uint8)  # As a rule, with no copy.
    end = len(data) - len(data) % (8 * _ROW_WORDS)
    words = data[:end].view(np.uint64).reshape(-1, _ROW_WORDS)
    return b"".join(part.tobytes() for part in (words.sum(0), words.sum(1), data[end:]))
