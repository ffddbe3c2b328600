"""Messages between a parent and its child, whose large arrays cross in reused shared memory."""

import mmap
import os
import pickle
import sys
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np

from mldev.engines.program import LARGE_BYTES
from mldev.tensor import Array

Parts = list[Any]
"""A pickle, and the buffers of its large arrays."""


def take_apart(message: object) -> Parts:
    buffers: Parts = []

    def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= LARGE_BYTES:
            buffers.append(raw)
        return raw.nbytes < LARGE_BYTES

    return [cloudpickle.dumps(message, 5, stays_in_pickle), *buffers]


def put_together(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class SharedMemory:
    """Having no name, it needs no room in /dev/shm, and goes with its last holder."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._bytes: Array = np.empty(0, np.uint8)

    def pieces(self, sizes: list[int]) -> list[Array]:
        if (needed := sum(sizes)) > len(self._bytes):
            size = 1 << (needed - 1).bit_length()  # Pages that are never touched cost nothing.
            if size > os.fstat(self._descriptor).st_size:
                os.ftruncate(self._descriptor, size)
            self._bytes = np.frombuffer(mmap.mmap(self._descriptor, size), np.uint8)
        return np.split(self._bytes, np.cumsum(sizes))[:-1]

    def close(self) -> None:
        os.close(self._descriptor)
        del self._bytes

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _inherited, (reduction.DupFd(self._descriptor),)


def _inherited(duplicate: Any) -> SharedMemory:
    return SharedMemory(duplicate.detach())


def new_shared_memory() -> SharedMemory | None:
    """Only Linux has the kind that needs no name. Elsewhere all goes through the pipe."""
    return SharedMemory(os.memfd_create("mldev")) if sys.platform == "linux" else None


class Channel:
    """One end. The two take turns, so each message may overwrite the one before."""

    def __init__(self, pipe: Connection, memory: SharedMemory | None) -> None:
        self.pipe, self._memory = pipe, memory

    def send(self, parts: Parts) -> None:
        sizes = list(map(len, parts))
        if self._memory is None or sum(sizes) < LARGE_BYTES:
            self.pipe.send([parts[0], *map(bytearray, parts[1:])])
            return
        for piece, part in zip(self._memory.pieces(sizes), parts, strict=True):
            piece[:] = np.frombuffer(part, np.uint8)
        self.pipe.send(sizes)

    def receive(self) -> Parts:
        """The parts own their memory."""
        listed: Parts = self.pipe.recv()
        if self._memory is None or isinstance(listed[0], bytes):
            return listed
        return [piece.copy() for piece in self._memory.pieces(listed)]

    def close(self) -> None:
        self.pipe.close()
        if self._memory is not None:
            self._memory.close()
