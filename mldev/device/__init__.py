"""The async face of the device."""

from mldev.core.op import Op
from mldev.device.device import Device
from mldev.device.info import IOInfo, ModelInfo
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair

__all__ = ["Device", "IOInfo", "Model", "ModelInfo", "Op", "QueuePair"]
