"""Runs a network's kernels in order, over merged samples."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mldev.descriptors.base import Kernel
from mldev.graph.network import Network
from mldev.tensor import Array

# Samples go through the network in sub-batches whose largest tensor has about this size. More
# would fall out of the last cache between layers; fewer would make NumPy's inner loops short.
SUB_BATCH_BYTES = 8 << 20

# NumPy copies a broadcast operand into a buffer when its runs are shorter than this many elements.
# With the default of 8192, applying per-channel constants takes three times as long.
_UFUNC_BUFFER = 256


class _Step(NamedTuple):
    kernel: Kernel
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    last_used: tuple[int, ...]


class Plan:
    """A network's prepared kernels. Several threads may run one plan at once."""

    def __init__(self, network: Network) -> None:
        self._inputs, self._outputs = network.inputs, network.outputs
        self._constants = {index: value[np.newaxis] for index, value in network.constants.items()}
        self._steps = _prepare_steps(network)
        computed = [index for workload in network.workloads for index in workload.outputs]
        sizes = [network.tensors[index].size for index in (*network.inputs, *computed)]
        self._sub_batch = max(1, SUB_BATCH_BYTES // max([1, *sizes]))
        # glibc returns freed blocks to the system until it has seen a larger one freed, and every
        # run would then fault its tensors' pages in anew. This one is never touched.
        np.empty(2 * SUB_BATCH_BYTES, np.uint8)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Compute the outputs. Every array has the private leading axis that counts samples.

        Outputs are C-contiguous, and share no memory with anything else.
        """
        samples = len(inputs[0]) if inputs else 1
        nb_parts = max(1, -(-samples // self._sub_batch))
        outputs: list[Array] = []
        # Infinities and NaN are results, as they are in every other runtime.
        with np.errstate(all="ignore"):
            np.setbufsize(_UFUNC_BUFFER)  # Leaving the block restores it.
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
        values.update(zip(self._inputs, inputs, strict=True))
        read = values.__getitem__
        for kernel, sources, targets, last_used in self._steps:
            values.update(zip(targets, kernel(*map(read, sources)), strict=True))
            for index in last_used:
                del values[index]
        return [values[index] for index in self._outputs]


def _prepare_steps(network: Network) -> list[_Step]:
    needed_later = {*network.outputs, *network.constants}
    steps = []
    for workload in reversed(network.workloads):
        last_used = {*workload.inputs, *workload.outputs} - needed_later
        needed_later |= last_used
        kernel = workload.descriptor.prepare(workload.info)
        steps.append(_Step(kernel, workload.inputs, workload.outputs, tuple(last_used)))
    return steps[::-1]
