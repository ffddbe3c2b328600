"""Pooling over (batch, height, width, channels) images."""

from collections.abc import Sequence
from typing import Literal

import attrs

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.rules import ViewKernel
from mldev.descriptors.window import Pair, WindowQueueDescriptor, as_pair
from mldev.kernels.pooling import average_pool, max_pool
from mldev.tensor import TensorInfo

_POOLS = {"max": max_pool, "average": average_pool}


@attrs.frozen(kw_only=True, eq=False, slots=False)
class Pooling2dQueueDescriptor(WindowQueueDescriptor):
    """Padding takes no part in a window (Arm NN's Exclude). Codes are never rescaled."""

    pool_type: Literal["max", "average"] = "max"
    pool_size: Pair = attrs.field(default=(1, 1), converter=as_pair)

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, 1)
        (data,) = input_infos
        down, across = self.slides(data, self.pool_size)
        for slide in (down, across):
            last_start = (slide.windows - 1) * slide.stride - slide.before
            if slide.before >= slide.taps or last_start >= slide.size:
                self.refuse(f"padding {self.padding} leaves a {self.pool_size} window empty")
        batch, _, _, channels = data.shape
        return [data.replace(shape=(batch, down.windows, across.windows, channels), name="")]

    def validate(self, info: WorkloadInfo) -> None:
        if self.pool_type not in _POOLS:
            self.refuse(f"pool_type: expected 'max' or 'average', got {self.pool_type!r}")
        self.validate_inferred_outputs(info)
        self.validate_layer(info)

    def generate(self, info: WorkloadInfo) -> ViewKernel:
        down, across = self.slides(info.input_infos[0], self.pool_size)
        pool, (output,) = _POOLS[self.pool_type], info.output_infos
        return lambda x: [pool(output, self.activation, x, down, across)]
