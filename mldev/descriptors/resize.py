"""Resizing of images."""

from collections.abc import Collection, Sequence

import attrs

from mldev.descriptors.base import WorkloadInfo
from mldev.descriptors.typed import Shape, TypedQueueDescriptor, integers
from mldev.kernels import resize
from mldev.kernels.elementwise import FLOAT, QUANTIZED
from mldev.kernels.layout import Function

_LONGEST_SIDE = 1 << 20
_METHODS = {"bilinear": resize.bilinear, "nearest_neighbor": resize.nearest_neighbor}


@attrs.frozen(eq=False)
class ResizeQueueDescriptor(TypedQueueDescriptor):
    """Resizes NHWC images to `size`, a height and a width, by `method`: bilinear or
    nearest_neighbor. It works on stored values.
    """

    size: Shape = attrs.field(default=(), converter=integers)
    method: str = "bilinear"
    align_corners: bool = False
    half_pixel_centers: bool = False

    @property
    def data_types(self) -> Collection[str] | None:
        return (*FLOAT, *QUANTIZED) if self.method == "bilinear" else None

    def output_shape(self, *shapes: Shape) -> Sequence[int]:
        (shape,) = shapes
        self.validate_length("the input's shape", shape, 4)
        self.validate_length("size", self.size, 2)
        if not all(1 <= side <= _LONGEST_SIDE for side in (*self.size, *shape[1:3])):
            self.refuse(f"expected sides of 1 to {_LONGEST_SIDE}, got {shape[1:3]} to {self.size}")
        return (shape[0], *self.size, shape[3])

    def validate_types(self, info: WorkloadInfo) -> None:
        self.validate_choice("method", self.method, _METHODS)
        super().validate_types(info)
        if self.method == "bilinear" and self.align_corners and self.half_pixel_centers:
            self.refuse("align_corners and half_pixel_centers exclude each other")

    def takes_views(self, info: WorkloadInfo) -> bool:
        return True

    def function(self, info: WorkloadInfo) -> Function:
        sampling = resize.Sampling(self.align_corners, self.half_pixel_centers)
        return _METHODS[self.method](info.input_infos[0], self.size, sampling)
