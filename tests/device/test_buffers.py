import numpy as np
import pytest

from mldev import Graph, Op, TensorInfo, ValidationError
from support.functions import codes, doubler, graph_of, run_all, sample


@pytest.mark.parametrize(("copy", "seen"), [(True, 1), (False, 5)])
async def test_inputs_are_copied_unless_lent(qp, model, copy, seen):
    buffer = sample(1)
    qp.enqueue_burst_nowait([Op(model, buffer, copy=copy), Op(model, sample(0))])
    buffer[:] = 5
    assert (await qp.dequeue_burst(1))[0].outputs[0][0, 0] == 2 * seen


@pytest.mark.parametrize("copy", [True, False])
async def test_strided_and_fortran_inputs_keep_their_values(qp, model, copy):
    whole = np.arange(12, dtype="f4").reshape(3, 4)
    views = [whole[:, ::2], np.asfortranarray(whole[:, :2]), whole[::-1, 2:]]
    for op in await run_all(qp, [Op(model, view, user=view, copy=copy) for view in views]):
        np.testing.assert_array_equal(op.outputs[0], op.user * 2)


@pytest.mark.parametrize("copy", [True, False])
async def test_a_function_cannot_write_to_inputs_or_reach_outputs(device, qp, copy):
    kept = sample(0)

    def reuse(rows):
        assert not rows.flags.writeable
        kept[:] = rows
        return kept

    model = await device.deploy(graph_of(reuse))
    ops = await run_all(qp, [Op(model, sample(value), copy=copy) for value in (1, 2)])
    assert [op.outputs[0][0, 0] for op in ops] == [1, 2]
    assert ops[0].outputs[0].flags.writeable


async def test_large_tensors_are_copied_and_merged_like_small_ones(device, qp):
    def first_and_last(rows):
        assert not rows.flags.writeable
        return rows[:, [0, -1]]

    wide = TensorInfo((1, 1 << 20))
    graph = Graph.from_function(first_and_last, [wide], [TensorInfo((1, 2))])
    model, buffer = await device.deploy(graph, merge=True), np.zeros(wide.shape, "f4")
    for value in range(3):
        buffer[:] = value
        qp.enqueue_burst_nowait([Op(model, buffer)])
    ops = await qp.dequeue_burst(3, min_ops=3)
    assert [op.outputs[0].tolist() for op in ops] == [[[0, 0]], [[1, 1]], [[2, 2]]]


async def test_output_buffers_are_filled_on_success_only(qp, model):
    frozen = sample(-1)
    frozen.flags.writeable = False
    buffers = [sample(-1), sample(-1, 2), np.full((1, 2), -1.0), frozen, sample(-1)]
    ops = [Op(model, sample(3), outputs=[buffer]) for buffer in buffers[:4]]
    ops.append(Op(model, sample(3, 9), outputs=buffers[4]))
    assert codes(await run_all(qp, ops)) == [None, *["INVALID_OUTPUT"] * 3, "BATCH_OUT_OF_RANGE"]
    assert ops[0].outputs[0] is buffers[0]
    assert [buffer[0, 0] for buffer in buffers] == [6, -1, -1, -1, -1]


def two_types():
    infos = [TensorInfo((2, 3), "int8", name="codes"), TensorInfo((2, 1), "float32", name="gain")]
    return Graph.from_function(lambda codes, gain: (-codes, gain + 1), infos, infos)


async def test_a_packed_op_holds_one_group_after_another(device, qp):
    model = await device.deploy(two_types(), layout="packed", merge=True)
    small = np.arange(12, dtype="i1").reshape(4, 3)
    gain = np.arange(4, dtype="f4").reshape(4, 1)

    def by_hand(first, second):
        return b"".join(part[at : at + 2].tobytes() for at in (0, 2) for part in (first, second))

    packed = model.pack(small, gain)
    assert packed.tobytes() == by_hand(small, gain)
    target = bytearray(len(packed))
    ops = [Op(model, packed), Op(model, bytes(packed), outputs=target), Op(model, packed[:-1])]
    assert codes(await run_all(qp, ops)) == [None, None, "INVALID_INPUT"]
    assert "14 bytes or a multiple, got 27" in ops[2].error.message
    assert (model.info.io_layout, ops[0].nb_batches) == ("packed", 4)
    assert ops[0].outputs[0].tobytes() == target == by_hand(-small, gain + 1)
    for actual, expected in zip(model.unpack(target), (-small, gain + 1), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


async def test_inputs_go_by_name_and_must_agree_in_batches(device):
    model = await device.deploy(two_types())
    small, gain = np.ones((2, 3), "i1"), np.ones((2, 1), "f4")
    assert (await model.infer({"gain": gain, "codes": small}))[1].tolist() == [[2], [2]]
    with pytest.raises(ValidationError, match=r"equal batch counts.*\[2, 4\]"):
        model.pack(small, np.ones((4, 1), "f4"))


async def test_text_passes_by_reference_and_cannot_be_packed(device, qp):
    graph = graph_of(lambda items: list(items), TensorInfo((1,), object))
    model = await device.deploy(graph, merge=True)
    nested = ["a", "list"]
    ops = await run_all(qp, [Op(model, ["x", "y"]), Op(model, [nested]), Op(model, "bare")])
    assert ops[0].outputs[0].tolist() == ["x", "y"]
    assert ops[1].outputs[0][0] is nested
    assert codes(ops)[2] == "INVALID_INPUT"
    with pytest.raises(ValidationError, match="fixed size"):
        await device.load(graph, layout="packed")


@pytest.mark.parametrize("dtype", ["bfloat16", "float8", "uint64", "bool"])
@pytest.mark.parametrize("layout", ["split", "packed"])
async def test_rarer_types_pass_unchanged(device, qp, dtype, layout):
    info = TensorInfo((1, 3), dtype)
    model = await device.deploy(graph_of(lambda rows: rows, info), layout=layout, merge=True)
    rows = np.array([[0, 1, 1]]).astype(info.dtype)
    given = model.pack(rows) if layout == "packed" else rows
    for op in await run_all(qp, [Op(model, given), Op(model, given, copy=False)]):
        assert op.outputs[0].tobytes() == rows.tobytes()


async def test_quantize_rounds_ties_away_and_saturates(device):
    info = TensorInfo((1, 5), "int8", scale=0.5, zero_point=10)
    model = await device.load(graph_of(lambda rows: rows, info))
    (stored,) = model.quantize([[-0.25, 0.25, 1e9, -np.inf, np.nan]])
    np.testing.assert_array_equal(stored, np.int8([[9, 11, 127, -128, 10]]), strict=True)
    assert model.dequantize(stored)[0].tolist() == [[-0.5, 0.5, 58.5, -69, 0]]
    with pytest.raises(ValidationError, match="expected int8, got float32"):
        model.dequantize(sample(0))


async def test_forms_are_remembered_within_a_bound(device, monkeypatch):
    monkeypatch.setattr("mldev.device.intake.MAX_FORMS", 8)
    model = await device.deploy(doubler(info=TensorInfo((1, None)), blocking=False), merge=True)
    for width in range(1, 40):
        assert (await model.infer(np.ones((1, width), "f4")))[0].sum() == 2 * width
    assert len(model._intake._forms) <= 8


async def test_an_op_with_several_inputs_is_not_taken_for_the_one_before(device, qp):
    model = await device.deploy(two_types(), merge=True)
    small, gain = np.ones((2, 3), "i1"), np.ones((2, 1), "f4")
    inputs = [(small, gain), (small, 2 * gain), (small, gain.astype("i4")), (small,), (gain, small)]
    ops = await run_all(qp, [Op(model, *each) for each in inputs])
    assert codes(ops) == [None, None, *["INVALID_INPUT"] * 3]
    assert [op.outputs[1].tolist() for op in ops[:2]] == [[[2], [2]], [[3], [3]]]
