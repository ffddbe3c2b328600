"""The file format, refusals, limits and parameters. Operators have tests of their own."""

import errno

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from mldev.errors import ModelError
from mldev.graph import limits
from mldev.loaders import load_graph
from support.layers import any_size_convolution
from support.tflite import Op, Tensor, assert_same, build, constant, describe, pack, reference

X = np.float32([[1, 2]])


def joining(weights=((3, 4),), shape=(1, 4)):
    """Tensors 0, 1 and 2 are the input, the weights and the output."""
    inputs = [Tensor((1, 2), name="x"), constant(weights, "float32")]
    return describe(Op("CONCATENATION", inputs, [Tensor(shape)], "ConcatenationOptions", axis=1))


def result(model):
    return load_graph(model).run([X], 1)[0].tolist()


@pytest.mark.parametrize("identifier", [b"TFL3", b"CIR0"])
def test_paths_and_bytes_of_both_formats(tmp_path, identifier):
    data, path = pack(joining(), identifier), tmp_path / "net.v2.bin"
    path.write_bytes(data)
    for source in (path, str(path), data, bytearray(data), memoryview(data)):
        assert result(source) == [[1, 2, 3, 4]]
    graph = load_graph(path)
    assert (graph.name, graph.input_infos[0].name, graph.wb_size) == ("net.v2", "x", 8)
    assert graph.version == load_graph(data).version != load_graph(pack(joining([[0, 0]]))).version
    assert load_graph(graph) is graph


def test_version_comes_from_the_metadata():
    builder = flatbuffers.Builder()
    version = builder.CreateString("v7")
    builder.StartObject(3)
    builder.PrependUOffsetTRelativeSlot(2, version, 0)
    builder.Finish(builder.EndObject(), b"M001")
    model, entry, buffer = joining(), schema.MetadataT(), schema.BufferT()
    entry.name, entry.buffer, buffer.data = "TFLITE_METADATA", 2, list(builder.Output())
    model.metadata, model.buffers = [entry], [*model.buffers, buffer]
    assert load_graph(pack(model)).version == "v7"


def test_weights_after_the_flatbuffer_at_an_odd_offset():
    model = joining()
    model.buffers[1].data, model.buffers[1].offset, model.buffers[1].size = None, 4097, 8
    data = pack(model).ljust(4097, b"\0") + np.float32([7, 8]).tobytes()
    assert result(data) == [[1, 2, 7, 8]]
    with pytest.raises(ModelError, match="truncated"):
        load_graph(data[:-1])


def test_only_the_deprecated_operator_code_is_set():
    model = joining()
    model.operatorCodes[0].builtinCode = 0
    assert result(pack(model)) == [[1, 2, 3, 4]]


def test_a_placeholder_shape_is_recomputed_and_a_fixed_one_is_checked():
    assert result(pack(joining(shape=()))) == [[1, 2, 3, 4]]
    model = joining(shape=(1, 1))
    with pytest.raises(ModelError, match=r"expected shape \(1, 4\), got \(1, 1\)"):
        load_graph(pack(model))
    model.subgraphs[0].tensors[2].shapeSignature = [1, -1]
    assert result(pack(model)) == [[1, 2, 3, 4]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"PK\x03\x04 a zip file", r"starts b'PK"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (pack(joining())[:100], "truncated"),
    ],
    ids=["empty", "foreign", "pointer", "truncated"],
)
def test_bad_files_name_the_cause(tmp_path, data, cause):
    (tmp_path / "bad.tflite").write_bytes(data)
    with pytest.raises(ModelError, match=rf"bad\.tflite: .*{cause}"):
        load_graph(tmp_path / "bad.tflite")


def test_sources_that_are_no_file(tmp_path):
    with pytest.raises(ModelError, match="No such file") as caught:
        load_graph(tmp_path / "missing.tflite")
    assert caught.value.errno == errno.ENOENT
    with pytest.raises(ModelError, match="a directory"):
        load_graph(tmp_path)
    with pytest.raises(ModelError, match=r"Graph\.from_function"):
        load_graph(abs)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("type", schema.TensorType.INT4, "type INT4"),
        ("sparsity", schema.SparsityParametersT(), "sparse"),
        ("isVariable", True, "variable"),
        ("externalBuffer", 1, "external weights"),
        ("shape", [1, 3], "needs 12 bytes, but has 8"),
        ("shape", [1] * 17, "above the limit of 16"),
        ("shape", [1 << 15, 1 << 15], "above the limit"),
        ("shape", [-1, 2], "negative"),
        ("buffer", 9, "item 9 of 2 Buffers"),
        ("buffer", 0, "read before it is written"),
    ],
)
def test_bad_tensors_are_named(field, value, message):
    model = joining()
    setattr(model.subgraphs[0].tensors[1], field, value)
    with pytest.raises(ModelError, match=message):
        load_graph(pack(model))


def test_limits_on_the_file_and_its_workloads(tmp_path):
    with (tmp_path / "huge.tflite").open("wb") as stream:
        stream.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(ModelError, match=r"bytes in the file: .* above the limit"):
        load_graph(tmp_path / "huge.tflite")
    model = joining()
    model.subgraphs[0].operators = [schema.OperatorT()] * (limits.MAX_WORKLOADS + 1)
    with pytest.raises(ModelError, match=r"workloads: .* above the limit"):
        load_graph(pack(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"threads": 2}, "option 'threads'"), ({"rounding": "up"}, "got 'up'"), ("tflm", "a dict")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ModelError, match=message):
        load_graph(pack(joining()), backend_options=options)


def test_dynamic_axes_take_the_sizes_given():
    with pytest.raises(ModelError, match=r"does not fit.*set input_shapes"):
        load_graph(any_size_convolution())
    graph = load_graph(any_size_convolution(), None, {"input_shapes": [(1, 5, 6, 1)]})
    assert_same(graph.run([np.ones((2, 5, 6, 1), "f")], 2)[0], np.full((2, 3, 4, 1), 9, "f"))


@pytest.mark.parametrize(
    "shapes", [[], [(1, 5, 6)], [(1, 5, 6, 2)], (1, 5, 6, 1), [(1, 0, 6, 1)], [(1, 5.0, 6, 1)]]
)
def test_input_shapes_that_the_file_does_not_allow(shapes):
    with pytest.raises(ModelError, match=r"input_shapes'?: expected"):
        load_graph(any_size_convolution(), None, {"input_shapes": shapes})


def half_precision_layer(seed):
    """Its weights reach the layer only through a folded DEQUANTIZE."""
    halves = constant(np.random.default_rng(seed).normal(size=(4, 2)), "float16")
    weights, flat = Tensor((4, 2)), Tensor((1, 4))
    return build(
        Op("DEQUANTIZE", [halves], [weights]),
        Op("FULLY_CONNECTED", [Tensor((1, 2)), weights, None], [flat], "FullyConnectedOptions"),
        Op("RESHAPE", [flat, constant([1, 2, 2], "int32")], [Tensor((1, 2, 2))]),
    )


def test_new_params_rebuild_what_was_folded_and_leave_shapes_alone():
    graph, other = load_graph(half_precision_layer(0)), half_precision_layer(1)
    assert (len(graph.workloads), graph.wb_size) == (2, 16)
    updated = graph.with_params(load_graph(other).params())
    assert_same(updated.run([X], 1)[0], reference(other, [X])[0])
    assert not graph.with_params(bytes(16)).run([X], 1)[0].any()


def test_new_params_equal_a_real_file_with_those_weights(model_dir):
    data = (model_dir / "core" / "kws_ref_model.tflite").read_bytes()
    model, rng = schema.ModelT.InitFromPackedBuf(data), np.random.default_rng(0)
    for buffer in model.buffers:
        if buffer.data is not None and len(buffer.data) > 256:
            buffer.data = rng.permutation(buffer.data)
    x = rng.integers(-128, 128, (1, 49, 10, 1), np.int8)
    graph, changed = load_graph(data), pack(model)
    (actual,) = graph.with_params(load_graph(changed).params()).run([x], 1)
    assert_same(actual, reference(changed, [x])[0])
    assert (actual != graph.run([x], 1)[0]).any()
