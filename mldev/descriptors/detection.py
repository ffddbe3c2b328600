"""The post-processing of an SSD detector."""

from collections.abc import Sequence

import attrs
import numpy as np

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import BuiltinQueueDescriptor
from mldev.kernels.detection import decode_boxes, suppress
from mldev.tensor import Array, TensorInfo


def _real(codes: Array, info: TensorInfo) -> Array:
    if info.dtype.kind == "f":
        return codes
    reals: Array = np.subtract(codes, info.zero_point, dtype=np.float32) * np.float32(info.scale)
    return reals


@attrs.frozen(kw_only=True, eq=False)
class DetectionPostProcessQueueDescriptor(BuiltinQueueDescriptor):
    """Inputs: box encodings (1, anchors, 4 or more), scores (1, anchors, classes), and anchors.

    The scores may start with one more class, the background. The outputs are the boxes as (top,
    left, bottom, right), their classes, their scores and their count. Unused rows are zeros.

    `scales` divides an encoding's y, x, height and width. With `use_regular_nms`, boxes compete
    within each class. Without it they compete by their best class, and give their best few.
    """

    num_classes: int
    max_detections: int
    max_classes_per_detection: int = 1
    detections_per_class: int = 100
    use_regular_nms: bool = False
    nms_score_threshold: float
    nms_iou_threshold: float
    scales: tuple[float, float, float, float]

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, 3)
        for name in "num_classes", "max_detections", "max_classes_per_detection":
            if getattr(self, name) < 1:
                self.refuse(f"{name}: expected 1 or more, got {getattr(self, name)}")
        rows = self.max_detections * self.max_classes_per_detection
        return [TensorInfo(shape) for shape in [(1, rows, 4), (1, rows), (1, rows), (1,)]]

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)
        encodings, scores, anchors = info.input_infos
        for tensor, rank, role in (
            (encodings, 3, "boxes"),
            (scores, 3, "scores"),
            (anchors, 2, "anchors"),
        ):
            self.validate_data_types(tensor, ("float32", "uint8"), role)
            self.validate_num_dimensions(tensor, rank, role)
        count = anchors.shape[0]
        if (
            {encodings.shape[:2], scores.shape[:2]} != {(1, count)}
            or not anchors.shape[1] == 4 <= encodings.shape[2]
            or scores.shape[2] - self.num_classes not in (0, 1)
        ):
            self.refuse(
                f"boxes {encodings.shape}, scores {scores.shape} and anchors {anchors.shape} "
                f"do not describe one image with {self.num_classes} classes"
            )
        if not 0 < self.nms_iou_threshold <= 1:
            self.refuse(f"nms_iou_threshold: expected above 0 to 1, got {self.nms_iou_threshold}")

    def prepare(self, info: WorkloadInfo) -> Kernel:
        scales = np.array(self.scales, np.float32)
        choose = self._within_classes if self.use_regular_nms else self._across_classes

        def run(*arrays: Array) -> Sequence[Array]:
            samples = max(map(len, arrays))
            results = [np.zeros((samples, *one.shape), np.float32) for one in info.output_infos]
            for sample in range(samples):
                given = (array[sample % len(array)] for array in arrays)
                encodings, scores, anchors = map(_real, given, info.input_infos)
                boxes = decode_boxes(encodings[0], anchors, scales)
                scores = scores[0, :, -self.num_classes :]
                chosen, classes = choose(boxes, scores)
                # A detection has a row for each of its classes.
                step = 1 if self.use_regular_nms else self.max_classes_per_detection
                rows = step * np.arange(len(chosen))[:, np.newaxis] + np.arange(classes.shape[1])
                found = boxes[chosen], classes, scores[chosen, classes]
                for result, values in zip(results, found, strict=False):
                    result[sample, 0, rows] = values
                results[3][sample] = len(chosen)
            return results

        return run

    def _suppress(self, boxes: Array, scores: Array, most: int) -> Array:
        chosen = suppress(boxes, scores, self.nms_score_threshold, self.nms_iou_threshold, most)
        return np.array(chosen, np.intp)

    def _across_classes(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        """A column of anchors, and a row of classes for each."""
        chosen = self._suppress(boxes, scores.max(1), self.max_detections)
        ranked = np.argsort(-scores[chosen], kind="stable")
        return chosen[:, np.newaxis], ranked[:, : self.max_classes_per_detection]

    def _within_classes(self, boxes: Array, scores: Array) -> tuple[Array, Array]:
        most = min(self.detections_per_class, self.max_detections)
        each = [self._suppress(boxes, column, most) for column in scores.T]
        chosen, classes = np.concatenate(each), np.arange(len(each)).repeat(list(map(len, each)))
        best = np.argsort(-scores[chosen, classes], kind="stable")[: self.max_detections]
        return chosen[best, np.newaxis], classes[best, np.newaxis]
