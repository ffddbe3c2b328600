import contextlib
import shutil
import subprocess
import sys
import tempfile

import cloudpickle
import numpy as np
import onnx
import onnx.parser
import pytest

from mldev.errors import ErrorCode, ModelError, OpError, ValidationError
from mldev.loaders import load_graph
from support import external_weights

SAMPLES = np.arange(6, dtype=np.float32).reshape(3, 2)


def parse(text, header=""):
    imports = '["" : 17, "ai.onnx.ml" : 1]'
    return onnx.parser.parse_model(f"<ir_version: 8, opset_import: {imports} {header}> {text}")


def load(text, **options):
    return load_graph(parse(text).SerializeToString(), backend_options=options)


def scaling(factors, header=""):
    model = parse("g (float[N, 2] x) => (float[N, 2] y) { y = Mul(x, w) }", header)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(factors), "w"))
    return model


def test_info_comes_from_the_file(tmp_path):
    text = """g (int64[N, T] ids, float[N, 2] x) => (int64[N, T] a, float[N, 2] b)
        { a = Neg(ids)  b = Neg(x) }"""
    onnx.save(parse(text, ", model_version: 12"), tmp_path / "two.onnx")
    graph = load_graph(tmp_path / "two.onnx", backend_options={"threads": 1})
    assert (graph.name, graph.version, graph.backend) == ("two", "12", "onnxruntime")
    assert [(i.name, i.shape) for i in graph.input_infos] == [("ids", (1, None)), ("x", (1, 2))]
    assert (graph.independent_rows, graph.concurrent) == (False, True)
    ids, negated = graph.run([np.ones((3, 5), np.int64), SAMPLES], 3)
    assert ids.tolist() == [[-1] * 5] * 3
    np.testing.assert_array_equal(negated, -SAMPLES)


@pytest.mark.parametrize(
    ("text", "inputs", "expected"),
    [
        ("g (float[1, 2] x) => (float[1, 2] y) { y = Neg(x) }", [SAMPLES], -SAMPLES),
        ("g (float x) => (float y) { y = Neg(x) }", [SAMPLES[:, 0]], -SAMPLES[:, 0]),
        (
            "g (float[1, 2] x, float k) => (float[1, 2] y) { y = Mul(x, k) }",
            [SAMPLES, np.float32([1, 2, 3])],
            SAMPLES * np.float32([[1], [2], [3]]),
        ),
        (
            "g (string[N] x) => (string[N] y) { y = Identity(x) }",
            [np.array(["a", "é", ""], object)],
            np.array(["a", "é", ""], object),
        ),
    ],
)
def test_fixed_axes_scalars_and_text_take_several_batches(text, inputs, expected):
    (output,) = load(text).run([np.ascontiguousarray(one) for one in inputs], 3)
    np.testing.assert_array_equal(output, expected, strict=True)
    assert not np.shares_memory(output, inputs[0])


def test_a_model_that_reduces_over_axis_0_is_not_run_row_by_row():
    graph = load("g (float[T, 2] x) => (float y) { y = ReduceSum<keepdims=0>(x) }")
    assert graph.run([SAMPLES[1:2]], 1)[0].tolist() == [5]
    outputs = graph.run([SAMPLES], 3)
    assert outputs[0].tolist() == [15]
    with pytest.raises(OpError, match=r"INVALID_OUTPUT: output 'y': expected 3 row"):
        graph.check_rows(outputs, 3)


@pytest.mark.parametrize(
    ("inputs", "batched"),
    [
        ("float[N, 2] x, float[N] k", True),
        ("float[1, 2] x, float k", True),
        ("float[N, 2] x, float k", False),
        ("float[N, 2] x, float[1, 2] k", False),
        ("float[T] x, float[T] k", False),
        ("float[] x, float[1] k", False),
    ],
)
def test_which_files_are_batched(inputs, batched):
    data = parse(f"g ({inputs}) => (float[] y) {{ y = Mul(x, k) }}").SerializeToString()
    assert load_graph(data).batched is batched
    assert load_graph(data, batched=not batched).batched is not batched


def test_an_unknown_rank_is_told_from_a_scalar():
    graph = load("g (float[] x, float k) => (float[] y) { y = Mul(x, k) }")
    assert graph.unranked_inputs == {"x"}
    np.testing.assert_array_equal(graph.run([SAMPLES, np.array(2, "f")], 1)[0], 2 * SAMPLES)


@pytest.mark.parametrize("rows", ["N", "1"])
def test_an_input_with_a_default_may_be_given(rows):
    graph = load(f"g (float[{rows}, 2] x, float[1] k = {{2}}) => (float[] y) {{ y = Mul(x, k) }}")
    assert [[one.name for one in s] for s in (graph.input_infos, graph.optional_infos)] == [
        ["x"],
        ["k"],
    ]
    for extra, gain in ([], 2), ([None], 2), ([np.float32([3])], 3):
        np.testing.assert_array_equal(graph.run([SAMPLES, *extra], 3)[0], gain * SAMPLES)


def test_state_that_grows(tmp_path):
    text = """g (float[N, T] past, float[N, 2] x) => (float[N, U] present, float[N] y)
        { present = Concat<axis=1>(past, x)  y = ReduceMean<axes=[1], keepdims=0>(present) }"""
    onnx.save(parse(text), tmp_path / "m.onnx")
    stored = cloudpickle.dumps(load_graph(tmp_path / "m.onnx", state={"past": "present"}))
    (tmp_path / "m.onnx").unlink()
    graph = cloudpickle.loads(stored)
    _, states = graph.state.step([SAMPLES], 3, [None] * 3)
    (means,), _ = graph.state.step([SAMPLES], 3, states)
    np.testing.assert_allclose(means, 2 * SAMPLES.sum(1) / 5)


ABANDON = """
import sys, threading, time, numpy as np
from mldev.loaders import load_graph
graph = load_graph(sys.argv[1], backend_options={"threads": 1})
def work():
    while True:
        graph.run([np.eye(64, dtype="f")], 64)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.05)
"""


def test_a_call_that_is_still_running_does_not_abort_the_exit(tmp_path):
    products = " ".join(f"x{at + 1} = MatMul(x{at}, x0)" for at in range(200))
    onnx.save(parse(f"g (float[N, 64] x0) => (float[N, 64] x200) {{ {products} }}"), tmp_path / "m")
    assert subprocess.run([sys.executable, "-c", ABANDON, tmp_path / "m"]).returncode == 0


def test_an_unknown_rank_is_found_by_a_trial_run():
    graph = load(
        """g (float[N, 2] x) => (float[] y) {
            s = Shape(x)  keep = Cast<to=9>(s)  t = Compress(s, keep)  y = Reshape(x, t) }"""
    )
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], SAMPLES, strict=True)


def test_zipmap_gives_a_dict_for_each_row():
    graph = load(
        """g (float[N, 2] x) => (seq(map(int64, float)) y)
            { y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 5]>(x) }"""
    )
    assert graph.run([SAMPLES], 3)[0][2] == {4: 4.0, 5: 5.0}


def test_rows_that_depend_on_the_data_are_never_given_to_another_batch():
    graph = load(
        """g (float[1, 2] x) => (float[M] y) { keep = Cast<to=9>(x)
            flat = Constant<value_ints=[2]>()  k = Reshape(keep, flat)  y = Compress(x, k) }"""
    )
    with pytest.raises(OpError) as caught:
        graph.run([np.float32([[0, 0], [1, 1]])], 2)
    assert caught.value.code is ErrorCode.INVALID_OUTPUT


def test_external_weights(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(scaling([2, 3]), path, save_as_external_data=True, size_threshold=0, location="w.bin")
    with contextlib.chdir(tmp_path):
        graph = load_graph(path.name)
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], SAMPLES * [2, 3])
    same = graph.with_params(graph.params())
    np.testing.assert_array_equal(same.run([SAMPLES], 3)[0], SAMPLES * [2, 3])
    (tmp_path / "w.bin").unlink()
    with pytest.raises(ModelError, match=r"w\.bin"):
        load_graph(path)


def factors(*graphs):
    return [np.unique(graph.run([external_weights.ONES], 1)[0]).item() for graph in graphs]


@pytest.mark.parametrize("holder", external_weights.HOLDERS)
@pytest.mark.parametrize("place", ["w.bin", "./w.bin", "deep/w.bin", "linked"])
def test_writing_over_external_weights_changes_only_later_loads(
    tmp_path, monkeypatch, holder, place
):
    """Linked is how a download cache keeps them."""
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    location = "w.bin" if place == "linked" else place
    path = external_weights.save(tmp_path, 2, holder, location)
    if place == "linked":
        (tmp_path / "linked").mkdir()
        for name in "m.onnx", "w.bin":
            (tmp_path / "linked" / name).symlink_to(tmp_path / name)
        path = tmp_path / "linked" / "m.onnx"
    old = load_graph(path)
    (tmp_path / location).write_bytes(external_weights.weights(3))
    new = load_graph(path)
    assert factors(old, new) == [2, 3]
    assert old.version != new.version
    assert not any(scratch.iterdir())


@pytest.mark.parametrize("holder", external_weights.HOLDERS)
def test_a_pickle_holds_the_external_weights(tmp_path, holder):
    graph = load_graph(external_weights.save(tmp_path / "model", 2, holder))
    stored = cloudpickle.dumps(graph)
    external_weights.save(tmp_path / "model", 3, holder)
    with pytest.raises(ModelError, match=r"w\.bin have changed"):
        cloudpickle.dumps(graph)
    beside_others = cloudpickle.loads(stored)
    shutil.rmtree(tmp_path / "model")
    passed_on = cloudpickle.loads(cloudpickle.dumps(beside_others))
    assert factors(beside_others, passed_on) == [2, 2]


@pytest.mark.parametrize("holder", external_weights.HOLDERS)
def test_bytes_take_no_weights_from_the_working_directory(tmp_path, monkeypatch, holder):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ModelError, match="by its path"):
        load_graph(external_weights.save(tmp_path, 2, holder).read_bytes())


@pytest.mark.parametrize("holder", ["graph", "if"])
@pytest.mark.parametrize("location", ["../w.bin", "{}/w.bin", "link.bin"])
def test_weights_outside_the_models_folder_are_refused(tmp_path, holder, location):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "link.bin").symlink_to(tmp_path / "w.bin")
    path = external_weights.save(tmp_path / "model", 2, holder, location.format(tmp_path))
    with pytest.raises(ModelError, match="onnxruntime refused"):
        load_graph(path)


@pytest.mark.parametrize("location", ["../model/w.bin", "{}/w.bin"])
def test_a_copy_of_weights_is_never_written_outside_its_own_folder(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    with pytest.raises(ModelError, match="a path within its folder"):
        load_graph(external_weights.save(folder, 2, "if", location.format(folder)))


def test_only_nested_weights_need_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert factors(load_graph(external_weights.save(tmp_path, 2))) == [2]
    with pytest.raises(ModelError, match=r"cannot copy its weights .*missing"):
        load_graph(external_weights.save(tmp_path, 2, "if"))


def test_params_are_the_file():
    first, second = (load_graph(scaling(w).SerializeToString()) for w in ([2, 3], [4, 5]))
    assert first.version != second.version
    updated = first.with_params(second.params())
    np.testing.assert_array_equal(updated.run([SAMPLES], 3)[0], SAMPLES * [4, 5])
    with pytest.raises(ValidationError, match="params"):
        first.with_params(bytes(first.wb_size))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"backend": "native"}, 'use backend="onnxruntime"'),
        ({"signature": "main"}, "an ONNX model has none"),
        ({"backend": "onnx"}, "got 'onnx'"),
        ({"backend_options": {"rounding": "tflm"}}, "unknown backend option 'rounding'"),
        ({"backend_options": {"threads": 0}}, "'threads'"),
        ({"backend_options": {"providers": ["NoSuchProvider"]}}, "NoSuchProvider"),
    ],
)
def test_bad_choices_are_refused_by_name(keywords, message):
    with pytest.raises(ModelError, match=message):
        load_graph(scaling([2, 3]).SerializeToString(), **keywords)


def test_a_truncated_file_and_an_unsupported_type():
    with pytest.raises(ModelError, match="onnxruntime refused"):
        load_graph(scaling([2, 3]).SerializeToString()[:40])
    with pytest.raises(ModelError, match=r"'y' has the unsupported type seq"):
        load("g (float[N] x) => (seq(float[N]) y) { y = SequenceConstruct(x) }")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.delitem(sys.modules, "mldev.loaders.onnx", raising=False)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModelError, match=r'pip install "\.\[onnx\]"'):
        load_graph(scaling([2, 3]).SerializeToString())
