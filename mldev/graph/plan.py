"""Runs a network's kernels in order, over merged samples."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from mldev.descriptors.base import Kernel
from mldev.descriptors.rules import BuiltinQueueDescriptor, fits_generated_code
from mldev.graph.assembler import runs_user_code
from mldev.graph.network import Network, Workload
from mldev.kernels.gil import offer_gil
from mldev.kernels.jit.lazy import executable_type
from mldev.kernels.jit.memory import Arena
from mldev.kernels.jit.view import Stretch, View
from mldev.tensor import Array

if TYPE_CHECKING:
    from mldev.kernels.jit.executable import Executable

# Between NumPy kernels, samples go through the network in sub-batches whose largest tensor has
# about this size. More would fall out of the last cache; fewer would make NumPy's loops short.
SUB_BATCH_BYTES = 8 << 20


class _Step(NamedTuple):
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class Plan:
    """A network's prepared kernels. Several threads may run one plan at once.

    Neighbouring workloads that can be generated form a stretch, which is one native call.
    """

    def __init__(self, network: Network) -> None:
        # glibc returns freed blocks to the system until it has seen a larger one freed, and every
        # layer and run would then fault its arrays' pages in anew. This one is never touched.
        np.empty(2 * SUB_BATCH_BYTES, np.uint8)
        self._network, self._arena = network, Arena()
        self._constants = {index: value[np.newaxis] for index, value in network.constants.items()}
        boundary = [network.tensors[index] for index in (*network.inputs, *network.outputs)]
        self._whole: Kernel | None = None
        if all(map(_is_generated, network.workloads)) and all(map(fits_generated_code, boundary)):
            self._whole = self._compile(network.workloads, network.inputs, network.outputs)
            return
        self._steps = list(self._steps_backwards())[::-1]
        computed = [index for workload in network.workloads for index in workload.outputs]
        sizes = [network.tensors[index].size for index in (*network.inputs, *computed)]
        self._sub_batch = max(1, SUB_BATCH_BYTES // max([1, *sizes]))

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        """Compute the outputs. Every array has the private leading axis that counts samples.

        Outputs are C-contiguous, and share no memory with anything else.
        """
        if self._whole is not None:
            return self._whole(*inputs)
        samples = len(inputs[0]) if inputs else 1
        nb_parts = max(1, -(-samples // self._sub_batch))
        outputs: list[Array] = []
        # Infinities and NaN are results, as they are in every other runtime.
        with np.errstate(all="ignore"):
            for part in range(nb_parts):
                rows = slice(samples * part // nb_parts, samples * (part + 1) // nb_parts)
                results = self._run_part([array[rows] for array in inputs])
                if not part:
                    outputs = [np.empty((samples, *one.shape[1:]), one.dtype) for one in results]
                for output, result in zip(outputs, results, strict=True):
                    output[rows] = result
        return outputs

    def _run_part(self, inputs: Sequence[Array]) -> list[Array]:
        values: dict[int, Any] = self._constants.copy()
        values.update(zip(self._network.inputs, inputs, strict=True))
        read = values.__getitem__
        for (kernel, sources, targets), last_used in self._steps:
            values.update(zip(targets, kernel(*map(read, sources)), strict=True))
            for index in last_used:
                del values[index]
        return [values[index] for index in self._network.outputs]

    def _steps_backwards(self) -> Iterator[tuple[_Step, set[int]]]:
        """Each step, and the tensors that no later one needs."""
        needed = {*self._network.outputs, *self._constants}
        for is_generated, group in itertools.groupby(self._network.workloads[::-1], _is_generated):
            workloads = list(group)[::-1]
            joint = self._joint_step(workloads, needed) if is_generated else None
            for step in [joint] if joint else map(_numpy_step, reversed(workloads)):
                yield step, {*step.inputs, *step.outputs} - needed
                needed.update(step.inputs)

    def _joint_step(self, workloads: Sequence[Workload], needed: Collection[int]) -> _Step | None:
        """One step for all the workloads, or None if NumPy would do them without a copy."""
        written = {index: None for workload in workloads for index in workload.outputs}
        read = {index: None for workload in workloads for index in workload.inputs}
        inputs = tuple(i for i in read if i not in written and i not in self._constants)
        outputs = tuple(index for index in written if index in needed)
        kernel = self._compile(workloads, inputs, outputs)
        return None if kernel.only_makes_views else _Step(kernel, inputs, outputs)

    def _compile(
        self, workloads: Sequence[Workload], inputs: Sequence[int], outputs: Sequence[int]
    ) -> "Executable":
        def run_on_views(stretch: Stretch, sources: Sequence[View]) -> list[View]:
            views: dict[int, Any] = dict(zip(inputs, sources, strict=True))

            def read(index: int) -> View:
                if index not in views:
                    views[index] = stretch.view(self._constants[index])
                view: View = views[index]
                return view

            for workload in workloads:
                offer_gil()
                kernel = cast(BuiltinQueueDescriptor, workload.descriptor).generate(workload.info)
                results = kernel(*map(read, workload.inputs))
                views.update(zip(workload.outputs, results, strict=True))
            return list(map(read, outputs))

        infos = [self._network.tensors[index] for index in inputs]
        return executable_type()(run_on_views, infos, self._arena)


def _is_generated(workload: Workload) -> bool:
    descriptor, info = workload.descriptor, workload.info
    return (
        isinstance(descriptor, BuiltinQueueDescriptor)
        and not runs_user_code(descriptor)
        and all(map(fits_generated_code, (*info.input_infos, *info.output_infos)))
        and descriptor.takes_views(info)
    )


def _numpy_step(workload: Workload) -> _Step:
    return _Step(workload.descriptor.prepare(workload.info), workload.inputs, workload.outputs)
