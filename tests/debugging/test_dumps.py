import random
import zipfile

import numpy as np
import pytest

from mldev.debugging import compare, debug_lines, dumps, trace
from mldev.descriptors.debug import debug_line
from mldev.errors import ValidationError
from support.dumps import CLIP, GRAPH, read_damaged, seed_files

RECORDS = trace(GRAPH, CLIP)
TEXT = "\n".join(debug_lines(RECORDS)) + "\n"


def compare_text(folder, text):
    (folder / "dump.log").write_bytes(text.encode())
    return compare(GRAPH, [CLIP], folder / "dump.log")


def assert_all_match(result):
    assert (result.passed, result.paired_layers) == (True, 3), result


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        "Info: ArmNN v33\n\n" + TEXT.replace("{", "[12:00:01] {") + "Info: done",
        TEXT.replace(", ", ",").replace(": ", ":"),
    ],
    ids=["windows", "in a log", "compact"],
)
def test_lines_as_users_save_them(tmp_path, text):
    assert_all_match(compare_text(tmp_path, text))


def test_arm_nns_own_layer_names(tmp_path):
    before_relu = '{ "layerGuid": 40, "layerName": "FullyConnected:0:1", "outputSlot": 0, '
    before_relu += '"shape": [1, 8], "min": 0, "max": 0, "data": [[0, 0, 0, 0, 0, 0, 0, 0]] }\n'
    text = TEXT.replace("filters", "FullyConnected:0:0").replace("scores", "Softmax:0:2")
    result = compare_text(tmp_path, before_relu + text.replace("levels", "FullyConnected:0:1:RELU"))
    assert_all_match(result)
    assert [name for name, _ in result.unpaired] == ["FullyConnected:0:1"]


def test_a_folder(tmp_path):
    np.save(tmp_path / "3.npy", RECORDS[0].value)
    with open(tmp_path / "Levels.NPY", "wb") as stream:
        np.save(stream, RECORDS[1].value.astype(">i2"))
    (tmp_path / "scores.numpy").write_text(TEXT.splitlines()[2])
    (tmp_path / "levels").mkdir()
    np.save(tmp_path / "levels" / "bias.npy", np.zeros(8, np.int32))
    (tmp_path / "notes.txt").write_text("from the card")
    (tmp_path / "._3.npy").write_bytes(b"PK attributes")
    result = compare(GRAPH, [CLIP], tmp_path)
    assert_all_match(result)
    assert (len(result.findings), result.unpaired) == (4, ())


def test_a_folder_of_raw_tensors(tmp_path):
    for name, record in zip(["3.bin", "levels.BIN", "scores.raw"], RECORDS, strict=True):
        record.value.tofile(tmp_path / name)
    assert_all_match(compare(GRAPH, [CLIP], tmp_path))
    (RECORDS[2].value ^ 1).tofile(tmp_path / "scores.raw")
    assert [layer.name for layer in compare(GRAPH, [CLIP], tmp_path).wrong_layers] == ["scores"]


@pytest.mark.parametrize("name", ["scores.dat", "7.txt", "7_scores"])
def test_a_tensor_in_a_file_that_is_not_read_is_not_passed(tmp_path, name):
    RECORDS[0].value.tofile(tmp_path / "3.bin")
    (tmp_path / "3.json").write_text("{}")
    (tmp_path / "notes.txt").write_text("from the card")
    assert compare(GRAPH, [CLIP], tmp_path).passed
    RECORDS[2].value.tofile(tmp_path / name)
    assert compare(GRAPH, [CLIP], tmp_path).unchecked == (name.partition(".")[0],)


def test_a_link_to_a_tensor_that_has_gone_is_not_passed(tmp_path):
    RECORDS[0].value.tofile(tmp_path / "3.bin")
    (tmp_path / "scores.bin").symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=r"scores\.bin"):
        compare(GRAPH, [CLIP], tmp_path)


def test_raw_real_values_need_the_option(tmp_path):
    ((RECORDS[2].value.astype(np.float32) + 128) / 256).tofile(tmp_path / "scores.bin")
    assert compare(GRAPH, [CLIP], tmp_path, dequantized=True).passed
    result = compare(GRAPH, [CLIP], tmp_path)
    assert result.unpaired == (("scores", "expected 8 bytes for int8 (1, 8), got 32"),)
    assert not result.passed


def line(guid, name, values):
    return debug_line(guid, name, 0, values) + "\n"


@pytest.mark.parametrize(
    "name", ["Activation:SIGMOID:0:2", "Resize:NEAREST_NEIGHBOR:0:2", "Broadcast_to:0:2", "LRN:0:2"]
)
def test_each_form_of_arm_nns_names_pairs(tmp_path, name):
    result = compare_text(tmp_path, line(9, name, RECORDS[2].value ^ 1))
    assert [layer.name for layer in result.wrong_layers] == ["scores"]


def test_arm_nns_first_layers_pass_with_its_constants_and_inner_steps(tmp_path):
    bias, filters = GRAPH.network.constants[5], RECORDS[0].value
    one_run = [
        line(20, "Constant:levels/bias", bias),
        line(22, "Reshape_for:FullyConnected:0:0", CLIP),
        line(21, "FullyConnected:0:0", filters ^ 1),
        line(23, "ExpandDims:0:0", filters),
    ]
    (tmp_path / "dump.log").write_text("".join(one_run) * 2)
    result = compare(GRAPH, [np.concatenate([CLIP, CLIP])], tmp_path / "dump.log")
    assert result.passed
    assert [finding.entry for finding in result.findings] == [
        "Constant:levels/bias",
        "ExpandDims:0:0",
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT[:-5], "line 3: the line is cut short"),
        (TEXT.replace("[1, 8]", "[1, 9]"), r"line 2: expected 9 values for shape \(1, 9\), got 8"),
        (TEXT.replace("[[", "[[x"), "line 1: could not convert"),
        (TEXT.replace("outputSlot", "slot"), "line 1: expected layerGuid"),
        ("", "holds no tensors"),
    ],
    ids=["cut", "count", "number", "key", "empty"],
)
def test_bad_lines_are_named(tmp_path, text, cause):
    with pytest.raises(ValidationError, match=cause):
        compare_text(tmp_path, text)


def test_pickles_are_never_loaded(tmp_path):
    pickled = np.array([{"from": "the card"}] * 8)
    np.savez(tmp_path / "d.npz", scores=RECORDS[2].value, notes=pickled)
    assert compare(GRAPH, [CLIP], tmp_path / "d.npz").passed
    np.savez(tmp_path / "d.npz", levels=pickled)
    with pytest.raises(ValidationError, match="got object"):
        compare(GRAPH, [CLIP], tmp_path / "d.npz")


def test_limits(tmp_path, monkeypatch):
    with open(tmp_path / "huge.log", "wb") as sparse:
        sparse.truncate(dumps.MAX_TEXT_BYTES + 1)
    with pytest.raises(ValidationError, match="above the limit"):
        compare(GRAPH, [CLIP], tmp_path / "huge.log")
    monkeypatch.setattr(dumps, "MAX_ARRAYS", 2)
    with pytest.raises(ValidationError, match="limit of 2 tensors"):
        compare_text(tmp_path, TEXT)


def test_a_header_that_promises_terabytes_allocates_nothing(tmp_path):
    with zipfile.ZipFile(tmp_path / "d.npz", "w") as archive, archive.open("6.npy", "w") as entry:
        header = {"descr": "|i1", "fortran_order": False, "shape": (10**6, 10**6)}
        np.lib.format.write_array_header_1_0(entry, header)
    with pytest.raises(ValidationError, match=r"expected 1000000000000 bytes .* found 0"):
        compare(GRAPH, [CLIP], tmp_path / "d.npz")


@pytest.mark.parametrize("seed", seed_files(), ids=["npy", "npz", "compressed", "text"])
def test_mutated_files_are_read_or_refused(tmp_path, seed):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(150):
        data, at = bytearray(seed), rng.randrange(len(seed))
        new = rng.choice([rng.randbytes(1), b"9", b"-", b"\xff" * 4, b"", b"e99"])
        data[at : at + rng.choice([len(new), 1, 8])] = new
        outcomes.add(read_damaged(tmp_path, bytes(data)))
    assert outcomes == {True, False}
