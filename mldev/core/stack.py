# cython: boundscheck=False, wraparound=False
"""A stack that keeps its memory. A list gives it back, and asks again for the next item."""

from typing import Any


class Stack:
    def __init__(self) -> None:
        self.size = 0
        self._items: list[Any] = []

    def push(self, item: Any) -> None:
        if self.size < len(self._items):
            self._items[self.size] = item
        else:
            self._items.append(item)
        self.size += 1

    def pop(self) -> Any:
        self.size -= 1
        item = self._items[self.size]
        self._items[self.size] = False
        return item

    def replace(self, index: int, item: Any) -> None:
        self._items[index] = item

    def items(self) -> list[Any]:
        return self._items[: self.size]
