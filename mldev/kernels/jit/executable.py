"""A finished stretch: one native call runs all its kernels, for any number of samples."""

import ctypes
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mldev.kernels.jit import memory
from mldev.kernels.jit.address import Address
from mldev.kernels.jit.builder import StretchBuilder
from mldev.kernels.jit.calls import WORD, Fields, offsets
from mldev.kernels.jit.compiler import compiled
from mldev.kernels.jit.flow import loop
from mldev.kernels.jit.fusion import fused
from mldev.kernels.jit.value import Value
from mldev.kernels.jit.view import Axis, Buffer, Stretch, View
from mldev.tensor import Array, TensorInfo

# Samples go through the kernels in groups whose largest buffer has about this size. More would
# fall out of the cache between kernels; fewer would share each load of weights among fewer rows.
GROUP_BYTES = 256 << 10
LARGEST_GROUP = 32
# Tables grow with the tensors. Past this size they wait for the first run, as the arena does.
_TABLES_AT_LOAD_BYTES = 4 << 20

# Where NumPy's C interface finds an array's data. Asking `array.ctypes` takes a microsecond.
_ARRAY_DATA = object.__basicsize__

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)


def _run(script: Value, arguments: Value, samples: Value) -> None:
    """Copy each group of samples into the arena, call the kernels, and copy the results out.

    `script` is `_Script.address`. `arguments` has the arena's address, and then the `id` of each
    input and output array.
    """
    header, arrays = Fields(Address.of(script)), Fields(Address.of(arguments))
    group, nb_inputs, nb_ports, nb_calls, ports, calls = (header.read() for _ in range(6))
    arena, zero = arrays.read(), Value.of(0)

    def port(index: Value, first: Value) -> tuple[Address, Address, Value]:
        fields = Fields(Address.of(ports) + index * (2 * WORD))
        offset, size = fields.read(), fields.read()
        array = Address.of((arrays.next + index * WORD).load(np.int64))
        return (
            Address.of((array + _ARRAY_DATA).load(np.int64) + first * size),
            Address.of(arena + offset),
            size,
        )

    with loop(samples, group, start=zero) as first:
        count = group.at_most(samples - first)
        with loop(nb_inputs, start=zero) as index:
            array, place, size = port(index, first)
            place.copy_from(array, count * size)
        with loop(nb_calls, start=zero) as index:
            fields = Fields(Address.of(calls) + index * (2 * WORD))
            Address.of(fields.read()).call(fields.read(), arena, count)
        with loop(nb_ports, start=nb_inputs) as index:
            array, place, size = port(index, first)
            array.copy_from(place, count * size)


class _Script:
    """The memory that tells `_run` what to do."""

    def __init__(self, stretch: StretchBuilder, ports: Sequence[Buffer], nb_inputs: int) -> None:
        self._kept: list[Array] = []
        self._address = 0
        used = [
            dict.fromkeys([*(operand.view.buffer for operand in call.operands), *call.tables])
            for call in stretch.calls
        ]
        variables = [[one for one in buffers if one.constant is None] for buffers in used]
        uses = [ports[:nb_inputs], *variables, ports[nb_inputs:]]
        largest = max((buffer.size for buffers in uses for buffer in buffers), default=1)
        group = min(max(GROUP_BYTES // largest, 1), LARGEST_GROUP)
        places, self.arena_size = memory.lay_out([dict.fromkeys(one) for one in uses], group)
        for buffers in used:
            for buffer in buffers:
                if buffer.constant is not None and buffer not in places:
                    places[buffer] = self._keep(buffer.move_constant(memory.stored))

        self._header = [group, nb_inputs, len(ports), len(stretch.calls)]
        self._ports = [(places[buffer], buffer.size) for buffer in ports]
        self._records = [call.record(group, places) for call in stretch.calls]
        kernels = [call.kernel for call in stretch.calls]
        self.runner, *self._codes = compiled([_run, *kernels], stretch.cpu)
        self._tables: dict[Any, int] = {}

    @property
    def table_bytes(self) -> int:
        groups = (field for record in self._records for field in record if isinstance(field, list))
        return WORD * sum(math.prod([axis.length for axis in group]) for group in groups)

    def address(self) -> int:
        """That of the header. The first call fills the tables."""
        if not self._address:
            self._address = self._write()
        return self._address

    def _write(self) -> int:
        fields = [
            field if isinstance(field, int) else self._table(field)
            for record in self._records
            for field in record
        ]
        starts = self._store(fields) + WORD * np.cumsum([0, *map(len, self._records)])[:-1]
        calls = list(zip(self._codes, starts, strict=True))
        return self._store([*self._header, self._store(self._ports), self._store(calls)])

    def _table(self, group: Sequence[Axis]) -> int:
        key = tuple([(length, stride, id(picks)) for length, stride, picks in group])
        if key not in self._tables:
            self._tables[key] = self._store(offsets(group))
        return self._tables[key]

    def _store(self, numbers: Any) -> int:
        return self._keep(memory.stored(np.asarray(numbers, np.int64)))

    def _keep(self, stored: Array) -> int:
        self._kept.append(stored)
        return stored.ctypes.data


class Executable:
    """A `Kernel` of generated code. Its results are new arrays in C order.

    `function` takes a view for each of `inputs` and returns views. It runs once, now.
    """

    def __init__(
        self,
        function: Callable[[Stretch, Sequence[View]], Sequence[View]],
        inputs: Sequence[TensorInfo],
        arena: memory.Arena | None = None,
    ) -> None:
        stretch = StretchBuilder()
        sources = [stretch.empty((1, *info.shape), info.dtype) for info in inputs]
        results = function(stretch, sources)
        self.only_makes_views = not stretch.calls
        results = [result if result.is_whole else result.copy() for result in results]

        stretch.calls = fused(stretch.calls, {result.buffer for result in results})
        read = {operand.view.buffer for call in stretch.calls for operand in call.operands}
        read.update(result.buffer for result in results)
        self._inputs = [(i, inputs[i]) for i, view in enumerate(sources) if view.buffer in read]
        self._outputs = [(result.shape[1:], result.dtype) for result in results]
        ports = [view.buffer for view in (*sources, *results) if view.buffer in read]
        self._script = _Script(stretch, ports, len(self._inputs))
        stretch.calls.clear()  # Their views refer back to it, and would keep weights in a cycle.
        if self._script.table_bytes <= _TABLES_AT_LOAD_BYTES:
            self._script.address()
        self._pack = struct.Struct(f"{1 + len(ports)}q").pack
        self._native = _SIGNATURE(self._script.runner)
        self._arena = arena or memory.Arena()

    def __call__(self, *arrays: Array) -> list[Array]:
        samples = max(map(len, arrays), default=1)
        sources = [_whole(arrays[index], info, samples) for index, info in self._inputs]
        results = [np.empty((samples, *shape), dtype) for shape, dtype in self._outputs]
        arena = self._arena.reserve(self._script.arena_size)
        self._native(
            self._script.address(), self._pack(arena, *map(id, sources + results)), samples
        )
        return results


def _whole(array: Array, info: TensorInfo, samples: int) -> Array:
    """Exactly the bytes that the native call will read, whatever `array` is."""
    shape = (samples, *info.shape)
    return np.ascontiguousarray(
        array if array.shape == shape else np.broadcast_to(array, shape), info.dtype
    )
