"""Messages between a parent and its child, whose large arrays cross in reused shared memory."""

import ctypes
import mmap
import os
import pickle
import sys
import weakref
from collections.abc import Callable
from itertools import accumulate
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from mldev.engines.pickling import dumps
from mldev.engines.program import LARGE_BYTES
from mldev.tensor import Array

_ALIGNMENT = 64
_MFD_CLOEXEC = 1

Parts = list[Any]
"""A pickle, and the buffers of its large arrays."""


def take_apart(message: object) -> Parts:
    buffers: Parts = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= LARGE_BYTES:
            buffers.append(raw)
        return raw.nbytes < LARGE_BYTES

    return [dumps(message, stays_in_pickle), *buffers]


def put_together(parts: Parts, loads: Callable[..., Any] = pickle.loads) -> Any:
    return loads(parts[0], buffers=parts[1:])


class SharedMemory:
    """Having no name, it needs no room in /dev/shm, and goes with its last holder."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._map: mmap.mmap | None = None

    def view(self, end: int) -> Array:
        """Its first bytes. All views of the result keep it alive."""
        if self._map is None or end > len(self._map):
            size = 1 << (end - 1).bit_length()  # Pages that are never touched cost nothing.
            if size > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, size)
            self._map = mmap.mmap(self._descriptor, size)
        return np.frombuffer(self._map, np.uint8, end)

    def close(self) -> None:
        os.close(self._descriptor)
        self._map = None

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _inherited, (reduction.DupFd(self._descriptor),)


def _inherited(duplicate: Any) -> SharedMemory:
    return SharedMemory(duplicate.detach())


def new_shared_memory() -> SharedMemory | None:
    """Only Linux has the kind that needs no name. Elsewhere all goes through the pipe."""
    # Pythons that were built for old systems, as conda's are, lack `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    descriptor = create(b"mldev", _MFD_CLOEXEC) if create else -1
    return SharedMemory(descriptor) if descriptor >= 0 else None


class Channel:
    """One end. The two take turns, so each message may overwrite the one before.

    An end that `borrows` reads a message in place. For as long as it keeps any of that message,
    later ones go behind it, and are copied out.
    """

    def __init__(self, pipe: Connection, memory: SharedMemory | None, *, borrows: bool) -> None:
        self.pipe, self._memory, self._borrows = pipe, memory, borrows
        self._start = 0  # Where the next message may go.
        self._borrowed: weakref.ref[Array] | None = None

    def send(self, parts: Parts) -> None:
        if self._borrowed is not None and self._borrowed() is None:
            self._start, self._borrowed = 0, None
        sizes = list(map(len, parts))
        if self._memory is None or sum(sizes) < LARGE_BYTES:
            self.pipe.send((self._start, [parts[0], *map(bytearray, parts[1:])]))
            return
        *starts, end = _places(self._start, sizes)
        whole = self._memory.view(end)
        for start, part in zip(starts, parts, strict=True):
            whole[start : start + len(part)] = np.frombuffer(part, np.uint8)
        self.pipe.send((self._start, sizes))

    def receive(self) -> Parts:
        self._start, listed = self.pipe.recv()
        if self._memory is None or isinstance(listed[0], bytes):
            return list(listed)
        *starts, end = _places(self._start, listed)
        whole = self._memory.view(end)
        parts = [whole[start : start + size] for start, size in zip(starts, listed, strict=True)]
        if self._borrows and not self._start:
            self._start, self._borrowed = end, weakref.ref(whole)
            return parts
        return [part.copy() for part in parts]

    def close(self) -> None:
        self.pipe.close()
        if self._memory is not None:
            self._memory.close()


def _places(start: int, sizes: list[int]) -> list[int]:
    """Where each part begins, and where the next could."""
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=start))
