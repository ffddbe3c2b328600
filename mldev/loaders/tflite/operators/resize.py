"""Resizing of images."""

from mldev.descriptors.resize import ResizeQueueDescriptor
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import binding, option


def _resize(operator: Operator) -> ResizeQueueDescriptor:
    return ResizeQueueDescriptor(
        method=operator.name.removeprefix("RESIZE_").lower(),
        align_corners=option(operator, "alignCorners", False),
        half_pixel_centers=option(operator, "halfPixelCenters", False),
    )


OPERATORS: dict[str, Translator] = dict.fromkeys(
    ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), binding(_resize, size=1)
)
