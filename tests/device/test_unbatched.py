"""Ops whose tensors are not plain rows: no batch axis, optional inputs, and free outputs."""

import numpy as np
import onnx.parser
import pytest

from mldev import Graph, Op, OpError, TensorInfo, ValidationError
from support import tflite
from support.functions import codes, run_all

X = np.arange(6, dtype=np.float32).reshape(3, 2)


def onnx_model(text):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {text}')
    return model.SerializeToString()


def scaled_sums():
    inputs = [TensorInfo((None,), name="wave"), TensorInfo((), name="gain")]
    return Graph.from_function(
        lambda x, k: (x.cumsum() * k, x.sum()), inputs, [TensorInfo((None,)), TensorInfo(())]
    )


async def test_each_op_is_one_batch_and_none_merge(device, qp):
    model = await device.deploy(scaled_sums(), batched=False, merge=True, max_batches=8)
    assert (model.info.max_batches, [io.shape for io in model.info.input_info]) == (
        1,
        [(None,), ()],
    )
    gains = [np.float32(2), np.float32([2]), np.array(2, "f"), np.float32(2)]
    sizes = [100, 100, 3, 0]
    ops = await run_all(
        qp, [Op(model, np.ones(n, "f"), k) for n, k in zip(sizes, gains, strict=True)]
    )
    for op, size in zip(ops, sizes, strict=True):
        assert (op.nb_batches, op.outputs[1].shape) == (1, ())
        assert op.outputs[0].tolist() == list(range(2, 2 * size + 1, 2))


async def test_bad_unbatched_ops(device, qp):
    model = await device.deploy(scaled_sums(), batched=False)
    wave, gain = np.ones(3, "f"), np.float32(1)
    ops = [
        Op(model, X, gain),
        Op(model, wave, wave),
        Op(model, wave, 1),
        Op(model, wave, gain, outputs=[np.empty(4, "f"), np.empty((), "f")]),
        Op(model, wave, gain, outputs=(buffers := [np.empty(3, "f"), np.empty((), "f")])),
    ]
    assert codes(await run_all(qp, ops)) == [*["INVALID_INPUT"] * 3, "INVALID_OUTPUT", None]
    assert "'wave': expected shape (None,), got (3, 2)" in ops[0].error.message
    assert [buffer.tolist() for buffer in buffers] == [[1, 2, 3], 3]
    with pytest.raises(ValidationError, match="min_batches"):
        await device.load(scaled_sums(), batched=False, min_batches=2)


async def test_an_unbatched_op_may_be_packed_or_hold_any_object(device):
    infos = [TensorInfo((3, 2)), TensorInfo(())]
    graph = Graph.from_function(lambda x, k: (x * k, x.sum()), infos, infos)
    model = await device.deploy(graph, batched=False, layout="packed")
    packed = model.pack(X, np.float32(2))
    assert [y.tolist() for y in model.unpack(*await model.infer(packed))] == [(2 * X).tolist(), 15]
    with pytest.raises(OpError, match="INVALID_INPUT"):
        await model.infer(np.tile(packed, 2))
    text = TensorInfo((), object)
    model = await device.deploy(
        Graph.from_function(lambda s: s.item().split(), text, text), batched=False
    )
    assert (await model.infer("a b"))[0].item() == ["a", "b"]


async def test_an_input_of_unknown_rank_takes_any(device):
    model = await device.deploy(onnx_model("(float[] x) => (float[] y) { y = Neg(x) }"))
    for x in X, X[0], X[0, 1, ...], X[np.newaxis]:
        np.testing.assert_array_equal((await model.infer(x))[0], -x, strict=True)


async def test_an_op_that_gives_an_optional_input_runs_alone(device, qp):
    text = """(float[N, 2] x, float[1] gain = {1}, float shift = {0}) => (float[N, 2] y)
        { scaled = Mul(x, gain)  y = Add(scaled, shift) }"""
    model = await device.deploy(onnx_model(text), merge=True)
    extras = [{}, {"gain": np.float32([2])}, {"gain": np.float32([3])}, {"shift": np.float32(1)}]
    extras += [{"gain": np.float32([1, 2])}, {"other": np.float32(1)}]
    ops = await run_all(qp, [Op(model, {"x": X, **extra}) for extra in extras])
    assert [op.outputs[0].tolist() for op in ops[:4]] == [
        y.tolist() for y in (X, 2 * X, 3 * X, X + 1)
    ]
    assert codes(ops[4:]) == ["INVALID_INPUT"] * 2


async def test_outputs_are_trusted_unless_they_must_be_cut_or_packed(device, qp):
    source = onnx_model("(float[N, 2] x) => (float[N, 1] y) { y = Concat<axis=0>(x, x) }")
    model = await device.deploy(source, merge=True)
    ops = await run_all(qp, [Op(model, X[:1]), Op(model, X[1:2])])
    assert [op.outputs[0].tolist() for op in ops] == [[[0, 1]] * 2, [[2, 3]] * 2]
    stale = onnx_model("(float[N, 2] x) => (float[N, 2] y) { y = Concat<axis=0>(x, x) }")
    packed = await device.deploy(stale, layout="packed")
    with pytest.raises(OpError, match="INVALID_OUTPUT"):
        await packed.infer(packed.pack(X))


@pytest.mark.parametrize("backend", ["native", "litert"])
async def test_a_mapping_may_use_a_signatures_names(device, backend):
    a, b, y = (tflite.Tensor((1, 2), name=name) for name in ("a:0", "b:0", "y"))
    described = tflite.describe(tflite.Op("SUB", [a, b], [y], "SubOptions"))
    tflite.add_signature(described, "subtract", 0, ["whole", "part"], ["rest"])
    model = await device.deploy(tflite.pack(described), backend=backend)
    for inputs in {"part": X, "whole": 3 * X}, {"b:0": X, "whole": 3 * X}:
        assert (await model.infer(inputs))[0].tolist() == (2 * X).tolist()
    with pytest.raises(OpError, match="one name for each input"):
        await model.infer({"part": X, "whole": X, "a:0": X})
