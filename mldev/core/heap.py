"""A pairing heap, from which any entry can be taken.

`heapq` can neither remove nor move an entry, and a timeout or a cancellation needs both.
"""

from __future__ import annotations

from typing import Any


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
        heap = self.heap
        if heap is None:
            return
        rest = _meld_siblings(self._child)
        self.heap = self._child = None
        if self is heap.first:
            heap.first = rest
            return
        before, after = self._before, self._sibling
        self._before = self._sibling = None
        if before._child is self:
            before._child = after
        else:
            before._sibling = after
        if after is not None:
            after._before = before
        if rest is not None:
            heap.first = _meld(heap.first, rest)


class Proxy(Entry):
    """Stands in a second heap for its `owner`."""

    def __init__(self, owner: Any) -> None:
        Entry.__init__(self)
        self.owner = owner


class Heap:
    """`first` is the entry with the lowest key, or None."""

    def __init__(self) -> None:
        self.first: Any = None

    def push(self, entry: Entry, major: int, minor: int) -> None:
        """Add an entry, or move it here from wherever it stands."""
        entry.leave()
        entry.heap, entry.major, entry.minor = self, major, minor
        self.first = entry if self.first is None else _meld(self.first, entry)


def _meld(parent: Entry, child: Entry) -> Entry:
    if child.major < parent.major or (child.major == parent.major and child.minor < parent.minor):
        parent, child = child, parent
    eldest = parent._child
    if eldest is not None:
        eldest._before = child
    child._sibling, child._before, parent._child = eldest, parent, child
    return parent


def _meld_siblings(entry: Entry | None) -> Entry | None:
    """Meld them in pairs from the left, then the pairs from the right, which keeps it shallow."""
    pairs = None
    while entry is not None:
        pair, second = entry, entry._sibling
        entry = None if second is None else second._sibling
        pair._before = pair._sibling = None
        if second is not None:
            second._before = second._sibling = None
            pair = _meld(pair, second)
        pair._sibling, pairs = pairs, pair
    root = None
    while pairs is not None:
        pair, pairs = pairs, pairs._sibling
        pair._sibling = None
        root = pair if root is None else _meld(root, pair)
    return root
