"""A pairing heap, from which any entry can be taken.

`heapq` can neither remove nor move an entry, and a timeout or a cancellation needs both.
"""

from __future__ import annotations

from typing import Any

from mldev.core.limits import NEVER


class Entry:
    """Stands in one heap at a time, ordered by `major` and then by `minor`."""

    def __init__(self) -> None:
        self.heap: Heap | None = None
        self.major = 0
        self.minor = 0
        self._child: Entry | None = None
        self._sibling: Entry | None = None
        self._before: Any = None  # Its elder sibling or, for the eldest, its parent.

    def leave(self) -> None:
        """Leave its heap, if it is in one."""
        if self.heap is not None:
            self.heap.remove(self)


class Proxy(Entry):
    """Stands in a second heap for its `owner`."""

    def __init__(self, owner: Any) -> None:
        Entry.__init__(self)
        self.owner = owner


class Heap:
    """`first` is the entry with the lowest key, or None. `lowest` is its `major`, or NEVER."""

    def __init__(self) -> None:
        self.first: Any = None
        self.lowest = NEVER
        self._newest: Any = None

    def push(self, entry: Entry, major: int, minor: int) -> None:
        """Add an entry, or move it here from wherever it stands."""
        if entry.heap is not None:
            entry.heap.remove(entry)
        entry.heap, entry.major, entry.minor = self, major, minor
        if self.first is None:
            self.first = entry
        elif self._newest.heap is self and _is_lower(self._newest, entry):
            _adopt(self._newest, entry)  # Rising keys make a chain, in which every step is short.
        else:
            self.first = _meld(self.first, entry)
        self._newest, self.lowest = entry, self.first.major

    def remove(self, entry: Entry) -> None:
        entry.heap = None
        if entry is not self.first:
            _cut_out(entry)
        elif entry._child is None:
            self.first, self.lowest = None, NEVER
        else:
            self.first = _meld_children(entry)
            self.lowest = self.first.major


def _cut_out(entry: Entry) -> None:
    if entry._child is not None:  # They are no lower than its parent, so one takes its place.
        heir = _meld_children(entry)
        if entry._sibling is not None:
            heir._sibling, entry._sibling._before = entry._sibling, heir
        entry._sibling = heir
    if entry._before._child is entry:
        entry._before._child = entry._sibling
    else:
        entry._before._sibling = entry._sibling
    if entry._sibling is not None:
        entry._sibling._before, entry._sibling = entry._before, None
    entry._before = None


def _is_lower(one: Entry, other: Entry) -> bool:
    return one.major < other.major or (one.major == other.major and one.minor < other.minor)


def _meld(one: Entry, other: Entry) -> Entry:
    return _adopt(other, one) if _is_lower(other, one) else _adopt(one, other)


def _adopt(parent: Entry, child: Entry) -> Entry:
    if parent._child is not None:
        parent._child._before, child._sibling = child, parent._child
    child._before, parent._child = parent, child
    return parent


def _meld_children(parent: Entry) -> Entry:
    """Meld them in pairs from the left, then the pairs from the right, which keeps it shallow."""
    if parent._child._sibling is None:  # type: ignore[union-attr]
        return _pop_child(parent)
    root = _pop_pair(parent)
    while parent._child is not None:
        pair = _pop_pair(parent)
        pair._sibling, root = root, pair
    if root._sibling is not None:
        parent._child = root
        root = _pop_child(parent)
        while parent._child is not None:
            root = _meld(root, _pop_child(parent))
    return root


def _pop_pair(parent: Entry) -> Entry:
    eldest = _pop_child(parent)
    return eldest if parent._child is None else _meld(eldest, _pop_child(parent))


def _pop_child(parent: Entry) -> Entry:
    child: Entry = parent._child  # type: ignore[assignment]
    parent._child, child._before = child._sibling, None
    if child._sibling is not None:
        child._sibling = None
    return child
