"""Runs a network on arrays joined along axis 0, with or without a trace of its tensors."""

import contextlib
import functools
from collections.abc import Sequence

import attrs

from mldev.graph.assembler import runs_user_code
from mldev.graph.locks import ProcessLock
from mldev.graph.network import Network
from mldev.graph.plan import Plan
from mldev.tensor import Array


@attrs.frozen(kw_only=True, eq=False)
class TraceRecord:
    """One computed tensor: output `slot_index` of the workload `guid`.

    In a file's model, `guid` is the operator's index and `tensor_index` is the tensor's.
    """

    guid: int
    layer_name: str
    slot_index: int
    tensor_index: int
    value: Array


class NativeRunner:
    """Prepares a network's kernels, and converts between joined arrays and the plan's."""

    def __init__(self, network: Network) -> None:
        self.has_user_code = any(runs_user_code(step.descriptor) for step in network.workloads)
        self._network = network
        self._plan = Plan(network)
        self._input_shapes = [network.tensors[index].shape for index in network.inputs]
        self._lock = ProcessLock()

    def run(self, inputs: Sequence[Array], groups: int) -> list[Array]:
        with self._guard():
            return [_join(output) for output in self._plan.run(self._split(inputs, groups))]

    def trace(self, inputs: Sequence[Array], groups: int) -> list[TraceRecord]:
        with self._guard():
            values = iter(self._traced_plan.run(self._split(inputs, groups)))
        return [
            TraceRecord(
                guid=workload.guid,
                layer_name=workload.name,
                slot_index=slot,
                tensor_index=index,
                value=next(values)[0, ...] if groups == 1 else _join(next(values)),
            )
            for workload in self._network.workloads
            for slot, index in enumerate(workload.outputs)
        ]

    def _guard(self) -> contextlib.AbstractContextManager[object]:
        """A user's code may keep state or a buffer, so only one thread at a time enters it."""
        return self._lock.current if self.has_user_code else contextlib.nullcontext()

    def _split(self, inputs: Sequence[Array], groups: int) -> list[Array]:
        shapes = self._input_shapes
        return [array.reshape(groups, *shape) for array, shape in zip(inputs, shapes, strict=True)]

    @functools.cached_property
    def _traced_plan(self) -> Plan:
        """The plan whose outputs are those of every workload."""
        outputs = tuple(index for one in self._network.workloads for index in one.outputs)
        return Plan(attrs.evolve(self._network, outputs=outputs))


def _join(samples: Array) -> Array:
    shape = samples.shape
    return samples.reshape(shape[0] * shape[1], *shape[2:]) if len(shape) > 1 else samples
