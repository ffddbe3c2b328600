"""Memory in which generated code crashes the process as soon as it passes a buffer's slack."""

import contextlib
import ctypes
import mmap
from unittest import mock

import numpy as np

from mldev.errors import MLDevError
from mldev.graph.native import NativeRunner
from mldev.kernels.jit import executable, memory
from mldev.kernels.jit.view import SLACK
from mldev.loaders import load_graph
from support import tflite

GROUP = 3
"""A run of this many samples fills each buffer to its end."""

_LARGEST_RUN = 1 << 20


def _allocate(size):
    """Bytes whose slack ends at an unreadable page. Another such page comes before them."""
    length = -(-(size + SLACK) // mmap.PAGESIZE) * mmap.PAGESIZE + 2 * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE), np.uint8)
    for guard in pages[: mmap.PAGESIZE], pages[-mmap.PAGESIZE :]:
        if ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), mmap.PAGESIZE, 0):
            raise OSError("mprotect failed")
    end = length - mmap.PAGESIZE - SLACK
    return pages[end - size : end]


@contextlib.contextmanager
def guarded_memory():
    """Give each constant, table and buffer its own pages. Use a model only within the block."""
    blocks = []

    def lay_out(uses, samples):
        buffers = {buffer for step in uses for buffer in step}
        own = {buffer: _allocate(buffer.size * samples) for buffer in buffers}
        blocks.extend(own.values())
        # In an arena of no size, which starts at 0, an offset is an address.
        return {buffer: block.ctypes.data for buffer, block in own.items()}, 0

    with (
        mock.patch.multiple(memory, allocate=_allocate, lay_out=lay_out),
        mock.patch.object(executable, "LARGEST_GROUP", GROUP),
    ):
        yield


def runs_within_guards(data):
    """Whether a model loads and runs. It may be refused, too large to try, or fail on its data."""
    with guarded_memory(), contextlib.suppress(MLDevError):
        graph = load_graph(data, "native")
        sizes = [tensor.size for tensor in graph.network.tensors.values()]
        if max(sizes + [cost.macs for cost in graph.costs]) <= _LARGEST_RUN:
            infos = [graph.network.tensors[index] for index in graph.network.inputs]
            rng = np.random.default_rng(0)
            columns = zip(*tflite.random_cases(rng, infos, GROUP), strict=True)
            NativeRunner(graph.network).run(list(map(np.stack, columns)), GROUP)
            return True
    return False
