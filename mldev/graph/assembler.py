"""Puts a network together: validates each workload, and folds those of constants only."""

from collections.abc import Mapping, Sequence

import attrs
import numpy as np

from mldev.descriptors.base import QueueDescriptor, WorkloadInfo
from mldev.descriptors.rules import BuiltinQueueDescriptor
from mldev.errors import ValidationError
from mldev.graph.limits import MAX_WORKLOADS, check_limit, check_tensor_size
from mldev.graph.network import Network, Workload
from mldev.kernels.gil import offer_gil
from mldev.tensor import Array, TensorInfo

# Folding may add this many bytes, and four for each byte of weights (int8 becomes float32).
# Past that, workloads are left to run time, so that a small file cannot fill memory at load.
_FOLDING_ALLOWANCE = 1 << 24
_FOLDING_GROWTH = 4


def runs_user_code(descriptor: QueueDescriptor) -> bool:
    """True for a user's subclass of any descriptor, and for a built-in one with a callback."""
    return (
        not isinstance(descriptor, BuiltinQueueDescriptor)
        or not type(descriptor).__module__.startswith("mldev.")
        or descriptor.runs_user_code
    )


@attrs.frozen(eq=False)
class Assembly:
    """A network, with the weights and the unfolded workloads that it was derived from."""

    network: Network
    weights: Mapping[int, Array]
    steps: tuple[Workload, ...]
    variables: tuple[Array, ...] = ()
    """The initial values of the network's last inputs, whose next values are its last outputs."""

    def with_weights(self, weights: Mapping[int, Array]) -> "Assembly":
        """Assemble again, with some of the weights replaced."""
        tensors, assembler = self.network.tensors, Assembler()
        for index in self.network.inputs:
            assembler.add_input(index, tensors[index])
        for index, value in {**self.weights, **weights}.items():
            assembler.add_constant(index, tensors[index], value)
        for step in self.steps:
            outputs = {index: tensors[index] for index in step.outputs}
            assembler.add_workload(step.descriptor, step.inputs, outputs, step.name, step.guid)
        return assembler.finish(self.network.outputs, self.variables)


class Assembler:
    """Takes tensors and workloads in the order of execution. A refused call changes nothing."""

    def __init__(self) -> None:
        self.tensors: dict[int, TensorInfo] = {}
        self.constants: dict[int, Array] = {}
        self._inputs: list[int] = []
        self._weights: dict[int, Array] = {}
        self._steps: list[Workload] = []
        self._folded: set[Workload] = set()
        self._folding_budget = _FOLDING_ALLOWANCE

    def add_input(self, index: int, info: TensorInfo) -> None:
        self._check_new(index, info)
        self.tensors[index] = info
        self._inputs.append(index)

    def add_constant(self, index: int, info: TensorInfo, value: Array) -> None:
        """`value` must never change afterwards."""
        self._check_new(index, info)
        self.tensors[index] = info
        self._weights[index] = self.constants[index] = _read_only(value)
        self._folding_budget += _FOLDING_GROWTH * info.size

    def add_workload(
        self,
        descriptor: QueueDescriptor,
        inputs: Sequence[int],
        outputs: Mapping[int, TensorInfo],
        name: str,
        guid: int,
    ) -> None:
        offer_gil()
        check_limit("workloads", len(self._steps) + 1, MAX_WORKLOADS)
        for index, tensor in outputs.items():
            self._check_new(index, tensor)
        info = WorkloadInfo(
            [self.tensors[index] for index in inputs],
            outputs.values(),
            [self.constants.get(index) for index in inputs],
        )
        descriptor.validate(info)
        workload = Workload(
            descriptor=descriptor,
            info=info,
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            name=name,
            guid=guid,
        )
        self._fold(workload)
        self.tensors.update(outputs)
        self._steps.append(workload)

    def finish(self, outputs: Sequence[int], variables: Sequence[Array] = ()) -> Assembly:
        """Constants that nothing reads, such as the shapes that became parameters, are dropped."""
        workloads = tuple(step for step in self._steps if step not in self._folded)
        read = {*outputs, *(index for workload in workloads for index in workload.inputs)}
        needed, steps = set(read), []
        for step in reversed(self._steps):
            if step not in self._folded or needed.intersection(step.outputs):
                needed.update(step.inputs)
                steps.append(step)
        network = Network(
            tensors=dict(self.tensors),
            constants={index: value for index, value in self.constants.items() if index in read},
            workloads=workloads,
            inputs=tuple(self._inputs),
            outputs=tuple(outputs),
        )
        weights = {index: self._weights[index] for index in sorted(needed & self._weights.keys())}
        return Assembly(network, weights, tuple(reversed(steps)), tuple(variables))

    def _check_new(self, index: int, info: TensorInfo) -> None:
        if index in self.tensors:
            raise ValidationError(f"tensor {index} ({info.name!r}) is written twice")
        if not info.is_static:
            raise ValidationError(
                f"shape {info.shape} has a free axis, which only function and runtime models allow"
            )
        check_tensor_size(info)

    def _fold(self, workload: Workload) -> None:
        info = workload.info
        values = [value[np.newaxis] for value in info.constants if value is not None]
        size = sum(tensor.size for tensor in info.output_infos)
        if (
            len(values) < len(workload.inputs)
            or size > self._folding_budget
            or runs_user_code(workload.descriptor)
        ):
            return
        with np.errstate(all="ignore"):
            results = workload.descriptor.prepare(info)(*values)
        for index, result in zip(workload.outputs, results, strict=True):
            self.constants[index] = _read_only(np.array(result[0, ...], order="C"))
        self._folding_budget -= size
        self._folded.add(workload)


def _read_only(value: Array) -> Array:
    view = value.view()
    view.flags.writeable = False
    return view
