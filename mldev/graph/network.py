"""The static structure of a graph: tensors by index, and the workloads between them."""

from collections.abc import Mapping

import attrs

from mldev.descriptors.base import QueueDescriptor, WorkloadInfo
from mldev.tensor import Array, TensorInfo


@attrs.frozen(kw_only=True, eq=False)
class Workload:
    """A validated descriptor, and the indices of the tensors that it reads and writes."""

    descriptor: QueueDescriptor
    info: WorkloadInfo
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    name: str
    guid: int


@attrs.frozen(kw_only=True, eq=False)
class Network:
    """Workloads in the order of execution. A file's tensors keep the file's indices."""

    tensors: Mapping[int, TensorInfo]
    constants: Mapping[int, Array]
    workloads: tuple[Workload, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
