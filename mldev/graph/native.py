"""Runs a network on arrays joined along axis 0, with or without a trace of its tensors."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import attrs
import numpy as np

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.debug import DebugQueueDescriptor
from mldev.graph.assembler import runs_user_code
from mldev.graph.locks import ProcessLock
from mldev.graph.network import Network, Workload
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
        # A user's code may keep state or a buffer, so only one thread at a time enters it.
        self._guard = ProcessLock() if self.has_user_code else contextlib.nullcontext()
        self._trace_lock = ProcessLock()
        self._seen: defaultdict[tuple[int, int], list[Array]] = defaultdict(list)

    def run(self, inputs: Sequence[Array], groups: int) -> list[Array]:
        with self._guard:
            return [_join(output) for output in self._plan.run(self._split(inputs, groups))]

    def trace(self, inputs: Sequence[Array], groups: int) -> list[TraceRecord]:
        with self._trace_lock, self._guard:
            seen = self._seen = defaultdict(list)
            try:
                self._traced_plan.run(self._split(inputs, groups))
            finally:
                self._seen = defaultdict(list)
        return [
            TraceRecord(
                guid=workload.guid,
                layer_name=workload.name,
                slot_index=slot,
                tensor_index=index,
                value=_join_samples(seen[workload.guid, slot]),
            )
            for workload in self._network.workloads
            for slot, index in enumerate(workload.outputs)
        ]

    def _split(self, inputs: Sequence[Array], groups: int) -> list[Array]:
        shapes = self._input_shapes
        return [array.reshape(groups, *shape) for array, shape in zip(inputs, shapes, strict=True)]

    @functools.cached_property
    def _traced_plan(self) -> Plan:
        """The plan with a Debug workload on every output slot."""
        tensors, workloads = dict(self._network.tensors), []
        spare_indices = itertools.count(max(tensors) + 1)
        for workload in self._network.workloads:
            workloads.append(workload)
            for slot, index in enumerate(workload.outputs):
                copy = next(spare_indices)
                tensors[copy] = tensors[index]
                debug = Workload(
                    descriptor=DebugQueueDescriptor(workload.guid, workload.name, slot, self._keep),
                    info=WorkloadInfo([tensors[index]], [tensors[copy]]),
                    inputs=(index,),
                    outputs=(copy,),
                    name=f"DebugLayerAfter{workload.name}_{slot}",
                    guid=workload.guid,
                )
                workloads.append(debug)
        return Plan(attrs.evolve(self._network, tensors=tensors, workloads=tuple(workloads)))

    def _keep(self, guid: int, slot_index: int, array: Array) -> None:
        self._seen[guid, slot_index].append(array)


def _join(samples: Array) -> Array:
    shape = samples.shape
    return samples.reshape(shape[0] * shape[1], *shape[2:]) if len(shape) > 1 else samples


def _join_samples(samples: Sequence[Array]) -> Array:
    return samples[0].copy() if len(samples) == 1 else _join(np.stack(samples))
