"""Queue descriptors: each kind of workload's rules, output shapes, cost and kernel."""

from mldev.descriptors.base import Cost, QueueDescriptor, WorkloadInfo
from mldev.descriptors.concat import ConcatQueueDescriptor
from mldev.descriptors.debug import DebugQueueDescriptor
from mldev.descriptors.memcopy import (
    InputQueueDescriptor,
    MemCopyQueueDescriptor,
    OutputQueueDescriptor,
)
from mldev.descriptors.precompiled import PreCompiledQueueDescriptor
from mldev.tensor import TensorInfo

__all__ = [
    "ConcatQueueDescriptor",
    "Cost",
    "DebugQueueDescriptor",
    "InputQueueDescriptor",
    "MemCopyQueueDescriptor",
    "OutputQueueDescriptor",
    "PreCompiledQueueDescriptor",
    "QueueDescriptor",
    "TensorInfo",
    "WorkloadInfo",
]
