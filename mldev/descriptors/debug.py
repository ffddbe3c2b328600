"""The Debug workload, which shows a tensor and passes it on."""

import json
import sys
from collections.abc import Callable, Sequence

import attrs
import numpy as np

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import BuiltinQueueDescriptor
from mldev.tensor import Array, TensorInfo


def debug_line(guid: int, layer_name: str, slot_index: int, array: Array) -> str:
    """The line that Arm NN prints for a tensor: its stored values, as `%g` shows a float.

    A complex number is shown as its two parts, on an axis of their own.
    """
    if np.iscomplexobj(array):
        array = np.stack([array.real, array.imag], -1)
    with np.errstate(over="ignore"):
        values = np.atleast_1d(array).astype(np.float32)
    low, high = (values.min(), values.max()) if values.size else (0, 0)
    return (
        f'{{ "layerGuid": {guid}, "layerName": {json.dumps(layer_name)}, '
        f'"outputSlot": {slot_index}, "shape": {list(values.shape)}, '
        f'"min": {low:g}, "max": {high:g}, "data": {_nested(values)} }}'
    )


def _nested(values: Array) -> str:
    items = map("{:g}".format, values.tolist()) if values.ndim == 1 else map(_nested, values)
    return f"[{', '.join(items)}]"


@attrs.frozen(eq=False)
class DebugQueueDescriptor(BuiltinQueueDescriptor):
    """Calls `callback(guid, slot_index, array)` for each batch, or else prints Arm NN's line.

    `guid`, `layer_name` and `slot_index` describe the layer that produced the tensor. The array
    is read-only and in its declared shape, and the callback may keep it.
    """

    guid: int = 0
    layer_name: str = ""
    slot_index: int = 0
    callback: Callable[[int, int, Array], object] | None = None

    @property
    def runs_user_code(self) -> bool:
        return True

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, 1)
        return input_infos

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)
        if self.callback is None and info.input_infos[0].dtype.hasobject:
            self.refuse("a tensor of objects needs a callback, since only numbers are printed")
        if self.callback is not None and not callable(self.callback):
            self.refuse(f"callback: expected a function, got {self.callback!r}")

    def prepare(self, info: WorkloadInfo) -> Kernel:
        show = self._print if self.callback is None else self.callback

        def show_each_sample(array: Array) -> list[Array]:
            kept = array.copy()  # The array may be a buffer that an op only lent.
            kept.flags.writeable = False
            for sample in range(len(kept)):
                show(self.guid, self.slot_index, kept[sample, ...])
            return [array]

        return show_each_sample

    def _print(self, guid: int, slot_index: int, array: Array) -> None:
        # One write, so that the lines of two engines do not mix.
        sys.stdout.write(debug_line(guid, self.layer_name, slot_index, array) + "\n")
