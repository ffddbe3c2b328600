"""Turns a file's variables into further inputs and outputs of its network."""

import itertools

import attrs
import numpy as np

from mldev.descriptors.memcopy import MemCopyQueueDescriptor
from mldev.errors import ModelError
from mldev.graph.assembler import Assembler
from mldev.loaders.tflite.operator import UnsupportedError
from mldev.tensor import Array, TensorInfo

Name = tuple[bytes, bytes] | int
"""A resource variable's container and shared name, or a variable tensor's index."""


@attrs.define
class _Variable:
    first: int
    """The input that holds its value when a step begins."""
    latest: int
    initial: Array


class Variables:
    """Follows which tensor holds each variable's value. No tensor is ever written twice."""

    def __init__(self, assembler: Assembler, first_spare_index: int) -> None:
        self._assembler = assembler
        self._spare_indices = itertools.count(first_spare_index)
        self._variables: dict[Name, _Variable] = {}
        self._initial: dict[Name, Array] = {}

    def updated_index(self, index: int) -> int:
        """Where a variable tensor's next value goes. As in a runtime's dump, it takes its index."""
        return next(self._spare_indices) if index in self._assembler.tensors else index

    def start_from(self, initializer: "Variables") -> None:
        """Take initial values from what another subgraph has assigned."""
        if self._variables.keys() & initializer._variables.keys():
            raise UnsupportedError("a variable is used before its initializer")
        for name, variable in initializer._variables.items():
            if (value := initializer._assembler.constants.get(variable.latest)) is None:
                raise UnsupportedError("an initial value that is not a constant")
            self._initial[name] = value

    def tensor(self, index: int, info: TensorInfo) -> int:
        """Where a variable tensor's value now is. TFLite starts only int8 at its zero point."""
        if index not in self._variables:
            start = info.zero_point if info.dtype == np.int8 else 0
            initial = np.broadcast_to(info.dtype.type(start), info.shape)
            self._declare(index, next(self._spare_indices), info.replace(name=""), initial)
        return self._variables[index].latest

    def read(self, name: Name, index: int, info: TensorInfo, guid: int) -> None:
        """Give tensor `index` the variable's value. A first reading is the input itself."""
        if variable := self._variables.get(name):
            info = info.replace(shape=self._assembler.tensors[variable.latest].shape)
            copy = MemCopyQueueDescriptor()
            self._assembler.add_workload(copy, [variable.latest], {index: info}, info.name, guid)
        elif (initial := self._initial.get(name)) is not None:
            self._declare(name, index, info.replace(shape=initial.shape), initial)
        else:
            raise ModelError("a variable is read before it has a value")

    def assign(self, name: Name, index: int) -> None:
        info = self._assembler.tensors[index]
        if name not in self._variables:  # Nothing reads its value of the last step.
            zeros = np.broadcast_to(info.dtype.type(0), info.shape)
            self._declare(name, next(self._spare_indices), info.replace(name=""), zeros)
        variable = self._variables[name]
        if (info.shape, info.dtype) != (variable.initial.shape, variable.initial.dtype):
            old = self._assembler.tensors[variable.first]
            raise UnsupportedError(f"a variable that changes from {old} to {info}")
        variable.latest = index

    @property
    def outputs(self) -> list[int]:
        """The tensors that hold the values for the next step, in the order of the inputs."""
        return [variable.latest for variable in self._variables.values()]

    @property
    def initial_values(self) -> list[Array]:
        return [variable.initial for variable in self._variables.values()]

    def _declare(self, name: Name, index: int, info: TensorInfo, initial: Array) -> None:
        if initial.dtype != info.dtype:
            raise ModelError(f"a variable of {initial.dtype} is read as {info.dtype}")
        self._assembler.add_input(index, info)
        self._variables[name] = _Variable(index, index, initial)
