"""A software inference accelerator for asyncio.

Names are imported at first use, so that the pytest plugin and `--help` load no NumPy.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mldev import descriptors, faults, harness, kernels, timing
    from mldev import metrics as metrics  # Not in __all__, since it needs an extra.
    from mldev.batching import Batched, batch
    from mldev.clock.virtual import DeadlockError, SpinError, new_virtual_loop, simulate
    from mldev.conversions import IOType
    from mldev.core.injector import Injection
    from mldev.core.lifecycle import DeviceState, ModelState
    from mldev.core.op import Op, OpStatus
    from mldev.descriptors import QueueDescriptor, WorkloadInfo
    from mldev.device.device import Device
    from mldev.device.info import DeviceInfo, IOInfo, IOLayout, Limits, ModelInfo
    from mldev.device.model import Model
    from mldev.device.queue_pair import QueuePair
    from mldev.device.session import Session
    from mldev.device.statistics import Histogram, ModelStats, Stats
    from mldev.errors import (
        ErrorCode,
        MLDevError,
        ModelError,
        OpError,
        QueueFull,
        StateError,
        ValidationError,
    )
    from mldev.graph import Graph, GraphBuilder, GraphTensor, TraceRecord
    from mldev.tensor import TensorInfo
    from mldev.timeline import Timeline

    __version__: str

_HOMES = {
    "batching": "Batched batch",
    "conversions": "IOType",
    "core.injector": "Injection",
    "core.lifecycle": "DeviceState ModelState",
    "core.op": "Op OpStatus",
    "device.session": "Session",
    "device.statistics": "Histogram ModelStats Stats",
    "timeline": "Timeline",
    "descriptors": "QueueDescriptor WorkloadInfo",
    "device.device": "Device",
    "device.info": "DeviceInfo IOInfo IOLayout Limits ModelInfo",
    "device.model": "Model",
    "device.queue_pair": "QueuePair",
    "clock.virtual": "DeadlockError SpinError new_virtual_loop simulate",
    "errors": "ErrorCode MLDevError ModelError OpError QueueFull StateError ValidationError",
    "graph": "Graph GraphBuilder GraphTensor TraceRecord",
    "tensor": "TensorInfo",
}
_MODULES = ("descriptors", "faults", "harness", "kernels", "metrics", "timing")

__all__ = [
    "Batched",
    "DeadlockError",
    "Device",
    "DeviceInfo",
    "DeviceState",
    "ErrorCode",
    "Graph",
    "GraphBuilder",
    "GraphTensor",
    "Histogram",
    "IOInfo",
    "IOLayout",
    "IOType",
    "Injection",
    "Limits",
    "MLDevError",
    "Model",
    "ModelError",
    "ModelInfo",
    "ModelState",
    "ModelStats",
    "Op",
    "OpError",
    "OpStatus",
    "QueueDescriptor",
    "QueueFull",
    "QueuePair",
    "Session",
    "SpinError",
    "StateError",
    "Stats",
    "TensorInfo",
    "Timeline",
    "TraceRecord",
    "ValidationError",
    "WorkloadInfo",
    "batch",
    "descriptors",
    "faults",
    "harness",
    "kernels",
    "new_virtual_loop",
    "simulate",
    "timing",
]

if not TYPE_CHECKING:  # A type checker would take it to mean that every name exists.

    def __getattr__(name):
        if name in _MODULES:
            return importlib.import_module(f"mldev.{name}")
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("mldev-sim")
        for home, names in _HOMES.items():
            if name in names.split():
                value = globals()[name] = getattr(importlib.import_module(f"mldev.{home}"), name)
                return value
        raise AttributeError(f"module 'mldev' has no attribute {name!r}")

    def __dir__():
        return __all__
