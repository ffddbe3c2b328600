import struct

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from flatbuffers import flexbuffers

from mldev.errors import ModelError
from mldev.loaders import load_graph
from support import tflite
from support.tflite import Op, Tensor, assert_same, build, constant, random_cases

OPTIONS = {
    "max_detections": 6,
    "max_classes_per_detection": 1,
    "num_classes": 3,
    "nms_score_threshold": 0.1,
    "nms_iou_threshold": 0.3,
    "y_scale": 10.0,
    "x_scale": 9.0,
    "h_scale": 5.0,
    "w_scale": 4.0,
}


def default_kernels(model, inputs):
    return tflite.reference(model, inputs, OpResolverType.AUTO)


def detection(rng, dtype, columns=4, **options):
    anchors = rng.uniform(0.1, 0.6, (40, 4))
    inputs = [Tensor((1, 40, 4)), Tensor((1, 40, columns)), constant(anchors, "float32")]
    if dtype == "uint8":
        inputs = [
            Tensor((1, 40, 4), dtype, 0.03, 120),
            Tensor((1, 40, columns), dtype, 1 / 256),
            constant(anchors * 256, dtype, 1 / 256),
        ]
    settings = bytes(flexbuffers.Dumps(OPTIONS | options))
    return Op("TFLite_Detection_PostProcess", inputs, [Tensor(()) for _ in range(4)], settings)


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("columns", [3, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_regular_nms": True},
        {"use_regular_nms": True, "detections_per_class": 1},
        {"use_regular_nms": True, "max_detections": 100, "nms_score_threshold": 0.8},
    ],
    ids=str,
)
def test_detection_post_process(dtype, columns, options):
    rng = np.random.default_rng(columns)
    op = detection(rng, dtype, columns, **options)
    tflite.assert_matches(build(op), random_cases(rng, op.inputs[:2]), tolerance=1e-6)


@pytest.mark.parametrize("threshold", [3.0, 100.0])
def test_few_detections_with_several_classes_each(threshold):
    rng = np.random.default_rng(0)
    op = detection(
        rng,
        "float32",
        max_detections=30,
        max_classes_per_detection=2,
        nms_score_threshold=threshold,
    )
    (case,) = random_cases(rng, op.inputs[:2], 1)
    *actual, count = load_graph(build(op)).run(case, 1)
    *expected, expected_count = tflite.reference(build(op), case)
    assert count == expected_count < 30
    used = 2 * int(count[0])
    for found, right in zip(actual, expected, strict=True):
        assert_same(found[:, :used], right[:, :used], 1e-6)  # LiteRT leaves the others unset.
        assert not found[:, used:].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_classes": 9}, "with 9 classes"),
        ({"max_detections": 0}, "max_detections: expected"),
        ({"max_detections": 1 << 30}, "above the limit"),
        ({"nms_iou_threshold": 0.0}, "nms_iou_threshold"),
    ],
)
def test_bad_detection_options(options, message):
    with pytest.raises(ModelError, match=message):
        load_graph(build(detection(np.random.default_rng(0), "float32", **options)))


@pytest.mark.parametrize("same", [True, False])
@pytest.mark.parametrize(
    ("window", "stride"), [((2, 2), (2, 2)), ((3, 4), (2, 3)), ((5, 3), (1, 2))]
)
def test_transpose_convolution_with_bias(same, window, stride):
    rng, size = np.random.default_rng(0), np.array([4, 5])
    x = Tensor((1, *size, 3))
    y = Tensor((1, *(size * stride if same else (size - 1) * stride + window), 2))
    weights, bias = (constant(rng.normal(size=s), "float32") for s in [(2, *window, 3), 2])
    options = struct.pack("<3i", 1 if same else 2, *stride[::-1])
    model = build(Op("Convolution2DTransposeBias", [x, weights, bias], [y], options))
    tflite.assert_matches(model, random_cases(rng, [x]), oracle=default_kernels)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [("coco_ssd_mobilenet_v1", tflite.reference), ("selfie_segmentation", default_kernels)],
)
def test_real_models(model_dir, name, oracle):
    model, rng = (model_dir / "special" / f"{name}.tflite").read_bytes(), np.random.default_rng(0)
    (info,) = load_graph(model).input_infos
    rows, columns = np.indices(info.shape[1:3])[..., np.newaxis] / info.shape[1]
    blob = np.exp(-20 * ((rows - 0.6) ** 2 + 3 * (columns - 0.5) ** 2)) * rng.uniform(0.5, 1, 3)
    image = (blob * (255 if info.dtype == np.uint8 else 1)).astype(info.dtype)[np.newaxis]
    tflite.assert_matches(model, [[image]], tolerance=1e-4, oracle=oracle)
