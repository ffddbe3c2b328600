import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from mldev.demo import tone_samples, tones_model
from support.commands import litert_outputs, mldev, two_way_model
from support.layers import any_size_convolution

A, B = np.arange(24, dtype=np.float32).reshape(2, 4, 3)


@pytest.fixture(autouse=True)
def scores(clips):
    return litert_outputs(tones_model(), clips)[0]


def run_tones(options=""):
    outcome = mldev(f"run tones.tflite clips.npy -o out.npy {options}")
    assert outcome.status == 0, outcome.err
    return np.load("out.npy")


@pytest.mark.parametrize("options", ["", "--engines 2"])
def test_more_samples_than_an_op_holds_stay_in_order(clips, scores, options):
    picks = np.random.default_rng(0).integers(len(clips), size=5000)
    np.save("clips.npy", clips[picks])
    np.testing.assert_array_equal(run_tones(options), scores[picks], strict=True)


def test_another_backend(scores):
    assert np.abs(run_tones("--backend litert").astype(int) - scores).max() < 20


def test_sizes_for_dynamic_axes():
    Path("any.tflite").write_bytes(any_size_convolution())
    np.save("images.npy", np.ones((2, 5, 6, 1), np.float32))
    command = "run any.tflite images.npy -o out.npy --input-shape"
    assert "whole numbers between commas" in mldev(f"{command} 5x6").err
    assert mldev(f"{command} 1,5,6,1").status == 0
    assert np.load("out.npy").shape == (2, 3, 4, 1)


def test_fortran_order(clips, scores):
    np.save("clips.npy", np.asfortranarray(clips))
    np.testing.assert_array_equal(run_tones(), scores)


def test_one_bare_sample_and_samples_on_an_axis_of_their_own(clips, scores):
    np.save("clips.npy", clips[0])
    np.testing.assert_array_equal(run_tones(), scores[:1], strict=True)
    np.save("clips.npy", clips[:, None])
    np.testing.assert_array_equal(run_tones(), scores[:, None], strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", ">f4"])
def test_floats_need_quantize(clips, scores, dtype):
    np.save("clips.npy", (clips / 128).astype(dtype))
    mldev("run tones.tflite clips.npy -o out.npy").assert_refused("int8", "float", "--quantize")
    expected = (scores.astype(np.float32) + 128) / 256
    np.testing.assert_array_equal(run_tones("--quantize --dequantize"), expected, strict=True)


@pytest.mark.parametrize(
    "save",
    [
        lambda: np.savez("in.npz", b=B, a=A, labels=[1]),
        lambda: np.savez_compressed("in.npz", input_0=A, input_1=B),
        lambda: np.savez("in.npz", A, B),
        lambda: (np.save("in0.npy", A), np.save("in1.npy", B.astype(">f4"))),
    ],
)
def test_several_inputs_and_outputs(save):
    save()
    outcome = mldev("run two.tflite -o out.npz --json", *sorted(Path().glob("in*")))
    assert outcome.json["samples"] == 4
    with np.load("out.npz") as results:
        assert list(results) == ["sum", "more"]
        np.testing.assert_array_equal(results["more"], A + B + np.float32([1, 2, 3]), strict=True)


def test_a_model_with_a_batch_step():
    Path("pairs.tflite").write_bytes(two_way_model(rows=2))
    np.savez("in.npz", A, B)
    assert mldev("run pairs.tflite in.npz -o out.npz --json").json["samples"] == 4
    with np.load("out.npz") as results:
        np.testing.assert_array_equal(results["sum"], A + B)
    np.savez("in.npz", A[:3], B[:3])
    mldev("run pairs.tflite in.npz -o out.npz").assert_refused("(2N, 3)", "(3, 3)")


def test_onnx_samples_never_share_a_run():
    from onnx import TensorProto, helper

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", "m"]) for name in "xy")
    over_batch = helper.make_node("Softmax", ["x"], ["y"], axis=0)
    graph = helper.make_graph([over_batch], "g", [x], [y])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    Path("m.onnx").write_bytes(model.SerializeToString())
    np.save("a.npy", A)
    assert mldev("run m.onnx a.npy -o out.npy --batched").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), np.ones_like(A), strict=True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("tones.tflite missing.npy -o out.npy", ["missing.npy"]),
        ("tones.tflite tones.tflite -o out.npy", ["expected a .npy or .npz"]),
        ("tones.tflite . -o out.npy", ["regular file"]),
        ("tones.tflite cut.npy -o out.npy", ["expected 640 bytes", "found 639"]),
        ("tones.tflite wide.npy -o out.npy", ["(N, 128)", "(2, 129)"]),
        ("tones.tflite none.npy -o out.npy", ["no samples"]),
        ("tones.tflite ints.npy -o out.npy --quantize", ["int8", "int64"]),
        ("tones.tflite pickled.npy -o out.npy", ["object"]),
        ("tones.tflite clips.npy clips.npy -o out.npy", ["1 inputs", "2 files"]),
        ("tones.tflite clips.npy -o nowhere/out.npy", ["nowhere/out.npy"]),
        ("tones.tflite clips.npy -o out.npy --rounding up", ["tflm", "up"]),
        ("two.tflite a.npy -o out.npz", ["a, b"]),
        ("two.tflite a.npy b.npy -o out.npz", ["4 in a.npy", "2 in b.npy"]),
        ("two.tflite a.npy a.npy -o out.npy", [".npz"]),
    ],
)
def test_bad_input_gets_one_line_and_no_file(line, words):
    Path("cut.npy").write_bytes(Path("clips.npy").read_bytes()[:-1])
    np.save("wide.npy", np.zeros((2, 129), np.int8))
    np.save("none.npy", np.zeros((0, 128), np.int8))
    np.save("ints.npy", np.zeros((2, 128), np.int64))
    np.save("pickled.npy", np.array([{}]))
    np.save("a.npy", A)
    np.save("b.npy", B[:2])
    before = set(os.listdir())
    mldev(f"run {line}").assert_refused(*words)
    assert set(os.listdir()) == before


def test_damage_late_in_a_file_leaves_the_old_output():
    np.savez("in.npz", tone_samples(4000)[0])
    data = bytearray(Path("in.npz").read_bytes())
    data[-1000] ^= 1
    Path("in.npz").write_bytes(data)
    Path("out.npy").write_text("old")
    mldev("run tones.tflite in.npz -o out.npy").assert_refused("in.npz", "CRC")
    assert Path("out.npy").read_text() == "old"


def test_memory_does_not_grow_with_the_file():
    def peak(count):
        np.savez_compressed("in.npz", np.zeros((count, 128), np.int8))
        tracemalloc.start()
        try:
            assert mldev("run tones.tflite in.npz -o out.npz").status == 0
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    run_tones()  # Imports are not the command's memory.
    assert peak(100_000) - peak(10_000) < 1_000_000  # The samples differ by 11 MB.


@pytest.mark.parametrize("name", ["kws_ref_model", "split_concat"])
def test_corpus(model_dir, name):
    stem = model_dir / "core" / name
    assert mldev("run -o out.npz", f"{stem}.tflite", f"{stem}.npz").status == 0
    with np.load("out.npz") as results, np.load(f"{stem}.npz") as expected:
        for index, result in enumerate(results.values()):
            np.testing.assert_array_equal(result, expected[f"output_{index}"], strict=True)
