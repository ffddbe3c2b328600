from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from mldev.demo import tones_model
from support.commands import mldev
from support.tflite import pack, reference_tensors

pytestmark = pytest.mark.usefixtures("clips")


def with_one_weight_changed(model, operator):
    described = schema.ModelT.InitFromPackedBuf(model)
    (graph,) = described.subgraphs
    buffer = described.buffers[graph.tensors[graph.operators[operator].inputs[1]].buffer]
    buffer.data = buffer.data.copy()
    buffer.data[3] ^= 0x80
    return pack(described)


def test_trace_holds_literts_tensors(clips):
    listed = mldev("trace tones.tflite clips.npy -o t.npz --json").json["tensors"]
    assert [tensor["key"] for tensor in listed] == ["3_filters", "6_levels", "7_scores"]
    cases = [reference_tensors(tones_model(), [clip[None]]) for clip in clips]
    with np.load("t.npz") as trace:
        for tensor in listed:
            expected = np.concatenate([case[tensor["tensor_index"]] for case in cases])
            np.testing.assert_array_equal(trace[tensor["key"]], expected, strict=True)


def test_trace_prints_one_line_for_each_sample_and_tensor():
    lines = mldev("trace tones.tflite clips.npy").out.splitlines()
    assert len(lines) == 5 * 3
    assert lines[4].startswith(
        '{ "layerGuid": 1, "layerName": "levels", "outputSlot": 0, "shape": [1, 8], "min": '
    )
    mldev("trace tones.tflite clips.npy -o t.txt")
    assert Path("t.txt").read_text().splitlines() == lines


@pytest.mark.parametrize("dump", ["t.npz", "t.txt"])
def test_compare_passes_a_trace_and_blames_a_changed_weight(dump):
    mldev(f"trace tones.tflite clips.npy -o {dump}")
    outcome = mldev(f"compare tones.tflite clips.npy {dump}")
    assert outcome.status == 0
    assert "All 3 paired tensors match" in outcome.out

    Path("bad.tflite").write_bytes(with_one_weight_changed(tones_model(), 0))
    mldev(f"trace bad.tflite clips.npy -o {dump}")
    outcome = mldev(f"compare tones.tflite clips.npy {dump}")
    assert outcome.status == 1
    assert "First difference: layer 0 (FullyConnected) filters" in outcome.out
    assert outcome.out.count("Wrong:") == 1
    assert "inherited" in outcome.out


def test_one_weight_in_the_middle_of_kws(model_dir):
    path = model_dir / "core" / "kws_ref_model.tflite"
    sample = np.load(path.with_suffix(".npz"))["input_0"][0]
    np.save("in.npy", sample)
    tensors = reference_tensors(with_one_weight_changed(path.read_bytes(), 4), [sample])
    np.savez("dump.npz", **{str(index): value for index, value in tensors.items()})
    outcome = mldev("compare --json", path, "in.npy", "dump.npz")
    verdicts = {finding["guid"]: finding["verdict"] for finding in outcome.json["findings"]}
    assert outcome.status == 1
    assert [guid for guid, verdict in verdicts.items() if verdict == "wrong"] == [4]
    assert (verdicts[3], verdicts[5]) == ("equal", "inherited")
    assert outcome.json["first_difference"]["guid"] == 4


def test_rounding_reaches_both_commands():
    mldev("demo --save-samples many.npy --samples 3000")
    mldev("trace tones.tflite many.npy -o t.npz --rounding tflm")
    assert mldev("compare tones.tflite many.npy t.npz --rounding tflm").status == 0
    assert mldev("compare tones.tflite many.npy t.npz").status == 1


def test_compare_fails_for_a_layer_that_it_could_not_read():
    mldev("trace tones.tflite clips.npy -o t.npz")
    with np.load("t.npz") as trace:
        np.savez("card.npz", **dict(trace) | {"7_scores": np.zeros((5, 16), np.int8)})
    outcome = mldev("compare tones.tflite clips.npy card.npz")
    assert outcome.status == 1
    assert outcome.out.endswith("Not checked, so a fault may hide there: 7_scores\n")


def test_compare_fails_if_it_paired_nothing(clips):
    np.savez("dump.npz", mystery=np.zeros(3), levels=np.zeros(3), audio=clips)
    outcome = mldev("compare tones.tflite clips.npy dump.npz")
    assert outcome.status == 1
    assert "mystery: no tensor" in outcome.out
    assert "levels: expected shape (5, 8), got (3,)" in outcome.out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("trace tones.tflite clips.npy -o nowhere/t.npz", ["nowhere/t.npz"]),
        ("trace tones.tflite clips.npy -o t.npy", [".npz"]),
        ("trace tones.tflite clips.npy --json", ["-o"]),
        ("compare tones.tflite clips.npy missing.npz", ["missing.npz"]),
        ("compare tones.tflite clips.npy tones.tflite", ["holds no tensors"]),
        ("compare tones.tflite clips.npy . --steps -1", ["--steps"]),
        ("compare tones.tflite clips.npy . --float-tolerance nan", ["tolerance"]),
    ],
)
def test_bad_input_gets_one_line(line, words):
    mldev(line).assert_refused(*words)


def test_a_trace_too_large_for_memory_is_refused_before_it_is_read():
    np.lib.format.open_memmap("huge.npy", "w+", np.int8, (12_000_000, 128))  # A sparse file.
    mldev("trace tones.tflite huge.npy -o t.npz").assert_refused("12,000,000 samples", "limit")
