"""Dumps come from LiteRT, and are then damaged in known ways."""

import numpy as np
import pytest

from mldev.debugging import compare, save_trace, trace
from mldev.demo import tone_samples, tones_model
from mldev.errors import ValidationError
from support.tflite import Op, Tensor, build, constant, reference_tensors

MODEL = tones_model()
CLIPS, _ = tone_samples(2)
NAMES = {3: "filters", 6: "levels", 7: "scores"}


def litert_dump(clips=CLIPS):
    cases = [reference_tensors(MODEL, [clip[None]]) for clip in clips]
    return {name: np.concatenate([case[i] for case in cases]) for i, name in NAMES.items()}


def verdicts(result):
    return {finding.name: str(finding.verdict) for finding in result.findings}


def test_count_size_and_place_of_differences():
    dump = litert_dump()
    exact = int(dump["filters"][1, 5])
    dump["filters"] = dump["filters"].astype(np.int32)
    dump["filters"][1, [5, 9]] += [300, -2]  # Hardware that fails to saturate.
    result = compare(MODEL, [CLIPS], dump)
    found = result.first_difference.difference
    assert (found.count, found.total, found.largest, found.first) == (2, 128, 300, (1, 5))
    assert (found.expected, found.actual) == (exact, exact + 300)
    assert verdicts(result) == {"filters": "wrong", "levels": "equal", "scores": "equal"}


def test_another_input_makes_no_layer_wrong():
    other, _ = tone_samples(2, seed=9)
    result = compare(MODEL, [CLIPS], litert_dump(other) | {"audio": other})
    assert verdicts(result) == {"audio": "differs"} | dict.fromkeys(NAMES.values(), "inherited")
    assert not result.passed


def test_two_wrong_layers_with_one_between_that_inherits():
    dump = litert_dump(tone_samples(2, seed=9)[0])
    dump["scores"][0, 0] ^= 1
    result = compare(MODEL, [CLIPS], dump)
    assert verdicts(result) == {"filters": "wrong", "levels": "inherited", "scores": "wrong"}
    assert result.wrong_layers[1].own_difference.count == 1


def test_layers_missing_from_the_dump_are_computed_or_suspected():
    dump = litert_dump(tone_samples(2, seed=9)[0])
    del dump["levels"]
    result = compare(MODEL, [CLIPS], dump)
    assert verdicts(result) == {"filters": "wrong", "scores": "inherited"}
    assert result.missing == ("levels",)
    del dump["filters"]
    (wrong,) = compare(MODEL, [CLIPS], dump).wrong_layers
    assert (wrong.name, wrong.unchecked_layers) == ("scores", ("filters", "levels"))


def test_a_constant_that_differs_fails_without_blaming_a_layer():
    result = compare(MODEL, [CLIPS], litert_dump() | {"levels/bias": np.ones(8, np.int32)})
    assert (result.passed, result.wrong_layers) == (False, [])
    assert verdicts(result)["levels/bias"] == "differs"


@pytest.mark.parametrize(
    ("kept", "added", "unchecked"),
    [
        (["filters"], {}, ()),
        (["filters", "levels", "scores"], {"scratch": np.zeros(3)}, ()),
        (["filters", "levels"], {"output": np.zeros((2, 8), np.int8)}, ("output",)),
        (["filters", "scores"], {"levels": np.zeros((2, 16), np.int8)}, ("levels",)),
        (["filters", "levels", "scores"], {"7": np.zeros((2, 8), np.int8)}, ("7",)),
        (["filters", "levels", "scores"], {"7": litert_dump()["scores"]}, ()),
    ],
    ids=["first layers", "extra", "renamed output", "padded", "two values", "twice"],
)
def test_only_what_was_checked_passes(kept, added, unchecked):
    dump = {name: values for name, values in litert_dump().items() if name in kept}
    result = compare(MODEL, [CLIPS], dump | added)
    assert (result.unchecked, result.passed) == (unchecked, not unchecked)


def test_steps():
    dump = litert_dump()
    dump["scores"][0, 0] ^= 1
    assert not compare(MODEL, [CLIPS], dump).passed
    assert compare(MODEL, [CLIPS], dump, steps=1).passed


def test_real_values_are_never_taken_for_stored_ones():
    dump = {"scores": (litert_dump()["scores"].astype(np.float32) + 128) / 256}
    with pytest.raises(ValidationError, match="--dequantized"):
        compare(MODEL, [CLIPS], dump)
    assert compare(MODEL, [CLIPS], dump, dequantized=True).passed


@pytest.mark.parametrize(
    ("dumped", "passed"),
    [
        ([[200, np.nan, np.inf], [2, 2, 2]], True),
        ([[200.01, np.nan, np.inf], [2, 2, 2]], True),
        ([[200, np.nan, np.inf], [2.01, 2, 2]], False),  # A large sample excuses no small one.
        ([[200, 0, np.inf], [2, 2, 2]], False),
        ([[200, np.nan, 1e30], [2, 2, 2]], False),
        ([[np.nan, np.nan, np.inf], [2, 2, 2]], False),
    ],
)
def test_floats(dumped, passed):
    model = build(Op("CONCATENATION", [Tensor((1, 3))], [Tensor((1, 3))], "ConcatenationOptions"))
    exact = np.float32([[200, np.nan, np.inf], [2, 2, 2]])
    assert compare(model, [exact], {"1": np.float32(dumped)}).passed == passed


@pytest.mark.parametrize(
    "values", [np.float32([1 / 3, np.nan, -np.inf, 1e-30]), np.int32([123456789, -7, 999999, 0])]
)
def test_text_is_held_to_the_digits_that_it_has(tmp_path, values):
    x, y = (Tensor((1, 4), values.dtype.name, name=name) for name in ("x", 'a "y" \\ é'))
    model = build(Op("ADD", [x, x], [y], "AddOptions"))
    save_trace(tmp_path / "t.txt", trace(model, values[None]))
    assert compare(model, [values[None]], tmp_path / "t.txt", float_tolerance=0).passed
    values[0] *= 1.0001
    assert not compare(model, [values[None]], tmp_path / "t.txt", float_tolerance=0).passed


@pytest.mark.parametrize(
    "key", ["levels", "LEVELS", "6", "tensor_6", "t006", "6_levels", "01-levels"]
)
def test_spellings_of_a_name(key):
    (finding,) = compare(MODEL, [CLIPS], {key: litert_dump()["levels"]}).findings
    assert (finding.tensor_index, finding.verdict) == (6, "equal")


def test_flat_and_stacked_shapes_pair_and_swapped_axes_do_not():
    levels = litert_dump()["levels"]
    assert compare(MODEL, [CLIPS], {"levels": levels.ravel()}).passed
    assert compare(MODEL, [CLIPS], {"levels": levels[:, None]}).passed
    ((_, reason),) = compare(MODEL, [CLIPS], {"levels": levels.T}).unpaired
    assert reason == "expected shape (2, 8), got (8, 2)"


@pytest.mark.parametrize("file", ["t.npz", "t.txt"])
def test_layers_of_one_name_pair_by_index_only(tmp_path, file):
    x, y, z = (Tensor((1, 2), name=name) for name in ("x", "twin", "twin"))
    one = constant([1, 1], "float32")
    model = build(Op("ADD", [x, one], [y], "AddOptions"), Op("ADD", [y, one], [z], "AddOptions"))
    inputs = [np.zeros((1, 2), np.float32)]
    save_trace(tmp_path / file, trace(model, *inputs))
    result = compare(model, inputs, tmp_path / file)
    assert (result.passed, result.paired_layers) == (True, 2)
    assert "2 tensors" in compare(model, inputs, {"twin": inputs[0]}).unpaired[0][1]


def test_inputs_are_checked():
    with pytest.raises(ValidationError, match=r"expected int8 \(2, 128\), got float64"):
        trace(MODEL, CLIPS / 128)


def test_a_mean_of_centred_values_is_judged_by_the_size_of_its_terms():
    """Keras's LayerNormalization computes one, and squares it."""
    x, centred = Tensor((8, 300)), Tensor((8, 300))
    mean, residue, square = (Tensor((8, 1), name=name) for name in ("mean", "residue", "square"))
    axis = constant([1], "int32")
    model = build(
        Op("MEAN", [x, axis], [mean], "ReducerOptions", keepDims=True),
        Op("SUB", [x, mean], [centred], "SubOptions"),
        Op("MEAN", [centred, axis], [residue], "ReducerOptions", keepDims=True),
        Op("SQUARE", [residue], [square]),
    )
    inputs = [np.random.default_rng(0).normal(1, 1, x.shape).astype(np.float32)]
    dump = reference_tensors(model, inputs)
    assert compare(model, inputs, dump).passed
    *_, residue_index, square_index = dump
    for name, index in ("square", square_index), ("residue", residue_index):
        result = compare(model, inputs, dump | {index: dump[index] + 1e-3})
        assert result.wrong_layers[0].name == name
