"""Builds a graph by hand, one workload at a time."""

import copy
import itertools
from collections.abc import Sequence

import attrs
import numpy as np
from numpy.typing import ArrayLike

from mldev.descriptors.base import QueueDescriptor
from mldev.errors import ValidationError
from mldev.graph.assembler import Assembler
from mldev.graph.boundary import require_infos
from mldev.graph.graph import Graph, content_hash
from mldev.tensor import TensorInfo


@attrs.frozen(eq=False)
class GraphTensor:
    """A tensor of the graph that a `GraphBuilder` is building."""

    index: int
    info: TensorInfo
    builder: "GraphBuilder" = attrs.field(repr=False)


class GraphBuilder:
    """Validates each workload as it is added. A refused call leaves the builder as it was."""

    def __init__(self, name: str = "graph", *, version: str | None = None) -> None:
        self.name = name
        self.version = version
        self._assembler = Assembler()
        self._nb_workloads = 0

    def input(self, info: TensorInfo, name: str | None = None) -> GraphTensor:
        """Declare the graph's next input."""
        (info,) = require_infos([info], "info")
        index = len(self._assembler.tensors)
        self._assembler.add_input(index, info if name is None else info.replace(name=name))
        return self._tensor(index)

    def constant(self, value: ArrayLike, info: TensorInfo | None = None) -> GraphTensor:
        """Add weights, which are copied. `info` gives their quantization, and must match them."""
        try:
            array = np.array(value, order="C")
        except ValueError as error:
            raise ValidationError(f"constant: expected an array ({error})") from error
        actual = TensorInfo(array.shape, array.dtype)
        (info,) = require_infos([actual if info is None else info], "info")
        if (info.shape, info.dtype) != (actual.shape, actual.dtype):
            raise ValidationError(f"constant: expected {info}, got {actual}")
        index = len(self._assembler.tensors)
        self._assembler.add_constant(index, info, array)
        return self._tensor(index)

    def add(
        self,
        descriptor: QueueDescriptor,
        *inputs: GraphTensor,
        outputs: Sequence[TensorInfo] | None = None,
        name: str | None = None,
    ) -> tuple[GraphTensor, ...]:
        """Add a workload and return its outputs, which are inferred unless they are given.

        Raises `ValidationError` at the first of the descriptor's rules that is broken.
        """
        if not isinstance(descriptor, QueueDescriptor):
            raise ValidationError(f"expected a QueueDescriptor instance, got {descriptor!r}")
        indices, kind = self._indices(inputs), type(descriptor).__name__
        if outputs is None:
            inferred = descriptor.infer_outputs([tensor.info for tensor in inputs])
            # An inferred output is often an input's own info, and must not take its name.
            taken = {tensor.info.name for tensor in inputs}
            outputs = [
                info.replace(name="") if info.name in taken else info
                for info in require_infos(inferred, f"{kind}.infer_outputs")
            ]
        declared = dict(enumerate(require_infos(outputs, "outputs"), len(self._assembler.tensors)))
        guid = self._nb_workloads
        default_name = f"{kind.removesuffix('QueueDescriptor')}:{guid}"
        name = name or getattr(descriptor, "layer_name", "") or default_name
        self._assembler.add_workload(_without_handles(descriptor), indices, declared, name, guid)
        self._nb_workloads += 1
        return tuple(map(self._tensor, declared))

    def build(self, *outputs: GraphTensor) -> Graph:
        """The graph that computes `outputs`. The builder can go on, and build others."""
        assembly = self._assembler.finish(self._indices(outputs))
        steps = [(type(step.descriptor).__name__, step.inputs) for step in assembly.steps]
        structure = repr((steps, assembly.network.tensors, assembly.network.outputs)).encode()
        weights = (one.tobytes() for one in assembly.weights.values() if not one.dtype.hasobject)
        version = self.version or content_hash(itertools.chain([structure], weights))
        return Graph.from_assembly(assembly, self.name, version)

    def _tensor(self, index: int) -> GraphTensor:
        return GraphTensor(index, self._assembler.tensors[index], self)

    def _indices(self, tensors: Sequence[GraphTensor]) -> list[int]:
        for tensor in tensors:
            if not isinstance(tensor, GraphTensor):
                raise ValidationError(
                    f"expected a tensor from input(), constant() or add(), got a "
                    f"{type(tensor).__name__}; add() returns a tuple, so unpack it"
                )
            if tensor.builder is not self:
                raise ValidationError(f"tensor {tensor.index} belongs to another GraphBuilder")
        return [tensor.index for tensor in tensors]


def _without_handles(descriptor: QueueDescriptor) -> QueueDescriptor:
    """Engines must share no buffer through a descriptor."""
    if not (descriptor.inputs or descriptor.outputs):
        return descriptor
    bare = copy.copy(descriptor)
    for handles in ("inputs", "outputs"):
        object.__setattr__(bare, handles, ())
    return bare
