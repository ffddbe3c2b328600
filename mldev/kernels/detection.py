"""The last stage of an SSD detector: decode the boxes, and suppress those that overlap."""

import numpy as np

from mldev.tensor import Array


def decode_boxes(encodings: Array, anchors: Array, scales: Array) -> Array:
    """From (y, x, height, width) relative to the anchors, to (top, left, bottom, right)."""
    relative, anchors = encodings[:, :4] / scales.astype(np.float64), anchors.astype(np.float64)
    centres = (relative[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (0.5 * np.exp(relative[:, 2:]) * anchors[:, 2:]).astype(np.float32)
    return np.hstack([centres - halves, centres + halves])


def _areas(sides: Array) -> Array:
    areas: Array = sides[..., 0] * sides[..., 1]
    return areas


def suppress(boxes: Array, scores: Array, lowest: float, overlap: float, most: int) -> list[int]:
    """The best boxes that score `lowest` or more, of which no two share more than `overlap`."""
    left = np.flatnonzero(scores >= np.float32(lowest))
    left = left[np.argsort(-scores[left], kind="stable")]
    chosen: list[int] = []
    while len(left) and len(chosen) < most:
        chosen.append(left[0])
        best, left = boxes[left[0]], left[1:]
        others = boxes[left]
        sides = np.minimum(best[2:], others[:, 2:]) - np.maximum(best[:2], others[:, :2])
        shared = _areas(np.maximum(sides, 0))
        union = _areas(best[2:] - best[:2]) + _areas(others[:, 2:] - others[:, :2]) - shared
        left = left[~(shared / union > np.float32(overlap))]  # Empty boxes give NaN, and stay.
    return chosen
