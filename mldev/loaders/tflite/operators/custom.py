"""Operators outside TFLite's schema. Their options are bytes, in a format of their own."""

import struct

from flatbuffers import flexbuffers

from mldev.descriptors.convolution import TransposeConvolution2dQueueDescriptor
from mldev.descriptors.detection import DetectionPostProcessQueueDescriptor
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import Translation
from mldev.loaders.tflite.reader import custom_name

_TRANSPOSE_OPTIONS = struct.Struct("<3i")  # Padding, and the strides across and down.
_SAME, _VALID = 1, 2  # In TFLite's C API, whose numbers are not the schema's.


def _detection_post_process(operator: Operator) -> Translation:
    # Only the known keys are read, since a damaged map can nest without end.
    options = flexbuffers.GetRoot(operator.options).AsMap

    def number(key: str, default: float = 0) -> float:
        try:
            return float(options[key].AsFloat)
        except KeyError:
            return default

    descriptor = DetectionPostProcessQueueDescriptor(
        num_classes=int(number("num_classes")),
        max_detections=int(number("max_detections")),
        max_classes_per_detection=int(number("max_classes_per_detection")),
        detections_per_class=int(number("detections_per_class", 100)),
        use_regular_nms=bool(number("use_regular_nms")),
        nms_score_threshold=number("nms_score_threshold"),
        nms_iou_threshold=number("nms_iou_threshold"),
        scales=(number("y_scale"), number("x_scale"), number("h_scale"), number("w_scale")),
    )
    return descriptor, (0, 1, 2)


def _transpose_convolution_with_bias(operator: Operator) -> Translation:
    """MediaPipe's. Its output is as large as the file declares, as in LiteRT's default kernels."""
    padding, across, down = _TRANSPOSE_OPTIONS.unpack_from(operator.options)
    if padding not in (_SAME, _VALID):
        operator.unsupported(f"unknown padding {padding}")
    size = operator.outputs[0].shape[1:3]
    descriptor = TransposeConvolution2dQueueDescriptor(
        stride=(down, across),
        padding="same" if padding == _SAME else "valid",
        output_size=size if min(size, default=1) > 1 else None,  # A size of 1 is a placeholder.
    )
    return descriptor, (0, 1, 2)


OPERATORS: dict[str, Translator] = {
    custom_name("TFLite_Detection_PostProcess"): _detection_post_process,
    custom_name("Convolution2DTransposeBias"): _transpose_convolution_with_bias,
}
