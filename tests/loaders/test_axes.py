"""Free axes, unbatched files and signatures, on both TFLite backends."""

import cloudpickle
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from mldev.errors import ModelError, OpError
from mldev.loaders import load_graph
from support.layers import any_size_convolution
from support.tflite import (
    Op,
    Tensor,
    add_signature,
    add_subgraph,
    assert_same,
    build,
    constant,
    describe,
    pack,
    reference,
)

pytestmark = pytest.mark.parametrize("backend", ["native", "litert"])

ROWS = np.random.default_rng(0).normal(size=(7, 2)).astype(np.float32)


def free(rank=2):
    return Tensor((None,) * rank)


def chain(*steps):
    """Each step is an operator's name, its further inputs, and its options. It takes (None, 2)."""
    source, ops = Tensor((None, 2)), []
    for name, operands, *options in steps:
        fields = options.pop() if len(options) > 1 else {}
        inputs = [source, *(constant(one, np.asarray(one).dtype.kind + "4") for one in operands)]
        source = Tensor(())
        ops.append(Op(name, inputs, [source], *options, **fields))
    return build(*ops)


def sliced(begin, end, stride, **masks):
    return "STRIDED_SLICE", [begin, end, stride], "StridedSliceOptions", masks


def using_the_row_count(*, counted):
    """Adds a tensor as large as the input, filled with 1 or with the number of rows."""
    x, shape, count = Tensor((None, 2)), Tensor((2,), "int32"), Tensor((), "int32")
    value, filled = Tensor(()), free()
    return build(
        Op("SHAPE", [x], [shape], "ShapeOptions", outType=2),
        Op("GATHER", [shape, constant(0 if counted else 1, "int32")], [count], "GatherOptions"),
        Op("CAST", [count], [value]),
        Op("FILL", [shape, value], [filled]),
        Op("ADD", [x, filled], [free()], "AddOptions"),
    )


FLIP, SOFTMAX = ("TRANSPOSE", [[1, 0]]), ("SOFTMAX", [], "SoftmaxOptions", {"beta": 1.0})
INDEPENDENT = {
    "softmax": chain(SOFTMAX),
    "sums within a row": chain(("CUMSUM", [1], "CumsumOptions")),
    "there and back": chain(FLIP, ("CUMSUM", [0], "CumsumOptions"), FLIP),
    "flattened": chain(("RESHAPE", [[-1]]), ("NEG", []), ("RESHAPE", [[-1, 2]])),
    "a column": chain(sliced([0, 1], [0, 2], [1, 1], beginMask=1, endMask=1)),
    "a grown constant": using_the_row_count(counted=False),
}
MIXED = {
    "sums over time": chain(("CUMSUM", [0], "CumsumOptions")),
    "softmax over time": chain(FLIP, SOFTMAX, FLIP),
    "a mean": chain(("MEAN", [[0]], "ReducerOptions", {"keepDims": True})),
    "reversed": chain(("REVERSE_V2", [[0]])),
    "sliced backwards": chain(sliced([0, 0], [0, 2], [-1, 1], beginMask=1, endMask=1)),
    "the first five": chain(sliced([0, 0], [5, 2], [1, 1])),
    "tiled": chain(("TILE", [[2, 1]])),
    "padded": chain(("PAD", [[[1, 0], [0, 0]]])),
    "interleaved": chain(FLIP, ("RESHAPE", [[-1, 2]])),
    "time last": chain(FLIP),
    "pooled over time": chain(
        ("RESHAPE", [[1, -1, 1, 2]]),
        (
            "MAX_POOL_2D",
            [],
            "Pool2DOptions",
            {"strideH": 1, "strideW": 1, "filterHeight": 3, "filterWidth": 1},
        ),
        ("RESHAPE", [[-1, 2]]),
    ),
    "counted": using_the_row_count(counted=True),
}


@pytest.mark.parametrize("name", [*INDEPENDENT, *MIXED])
def test_rows_are_cut_only_if_they_are_independent(backend, name):
    model = (INDEPENDENT | MIXED)[name]
    graph = load_graph(model, backend)
    assert (graph.batched, graph.independent_rows) == (True, name in INDEPENDENT)
    for rows in ROWS, ROWS[:1], ROWS[:3]:
        assert_same(graph.run([rows], len(rows))[0], reference(model, [rows])[0])


def test_a_file_that_cannot_take_the_rows_that_it_offers_is_cut(backend):
    graph = load_graph(chain(("RESHAPE", [[1, 2]])), backend)
    assert graph.independent_rows
    assert_same(graph.run([ROWS], 7)[0], ROWS)


def test_a_waveform_goes_in_whole(backend):
    model = build(Op("CUMSUM", [free(1), constant(0, "int32")], [free(1)], "CumsumOptions"))
    graph = cloudpickle.loads(cloudpickle.dumps(load_graph(model, backend)))
    assert (graph.batched, graph.independent_rows) == (False, False)
    assert graph.input_infos[0].shape == graph.output_infos[0].shape == (None,)
    assert graph.run([np.ones(4, "f")], 1)[0].tolist() == [1, 2, 3, 4]
    assert load_graph(graph, batched=True).run([np.ones(3, "f")], 3)[0].tolist() == [1, 2, 3]


def test_a_scalar_beside_a_batch(backend):
    model = build(Op("MUL", [Tensor((None, 2)), Tensor(())], [free()], "MulOptions"))
    graph = load_graph(model, backend)
    assert [info.shape for info in graph.input_infos] == [(None, 2), ()]
    assert_same(graph.run([ROWS, np.array(2, "f")], 1)[0], 2 * ROWS)
    by_row = load_graph(model, backend, batched=True)
    assert_same(by_row.run([ROWS, ROWS[:, 0].copy()], 7)[0], ROWS * ROWS[:, :1])


def test_shapes_that_do_not_fit_fail_only_their_run(backend):
    graph = load_graph(build(Op("ADD", [free(1), free(1)], [free(1)], "AddOptions")), backend)
    with pytest.raises(OpError if backend == "native" else RuntimeError):
        graph.run([np.ones(2, "f"), np.ones(3, "f")], 1)
    assert graph.run([np.ones(2, "f")] * 2, 1)[0].tolist() == [2, 2]


def test_new_params_reach_every_shape(backend):
    first, second = (
        load_graph(build(Op("MUL", [free(1), constant(n, "f")], [free(1)], "MulOptions")), backend)
        for n in (2, 3)
    )
    assert first.with_params(second.params()).run([np.ones(2, "f")], 1)[0].tolist() == [3, 3]


def test_input_shapes_fix_the_free_axes(backend):
    graph = load_graph(any_size_convolution(), backend, {"input_shapes": [(1, 5, 6, 1)]})
    assert [one.shape for one in graph.input_infos + graph.output_infos] == [
        (1, 5, 6, 1),
        (1, 3, 4, 1),
    ]
    assert_same(graph.run([np.ones((2, 5, 6, 1), "f")], 2)[0], np.full((2, 3, 4, 1), 9, "f"))
    with pytest.raises(ModelError, match="input_shapes: expected"):
        load_graph(any_size_convolution(), backend, {"input_shapes": [(1, 5, 6, 2)]})


def two_signatures():
    a, b, c, d = (Tensor((1, 2), name=f"serving_{name}:0") for name in "abcd")
    model = describe(Op("SUB", [a, b], [Tensor((1, 2))], "SubOptions"))
    add_subgraph(
        model, Op("DIV", [c, d], [Tensor((1, 2))], "DivOptions"), Op("NEG", [c], [Tensor((1, 2))])
    )
    add_signature(model, "subtract", 0, ["whole", "part"], ["rest"])
    add_signature(model, "divide", 1, ["top", "bottom"], ["quotient", "minus"])
    return pack(model)


def names(graph):
    return [info.name for info in graph.input_infos + graph.output_infos]


def test_signatures(backend):
    x, y = ROWS[:3], ROWS[3:6]
    main = load_graph(two_signatures(), backend)
    assert (names(main)[:2], main.signatures) == (
        ["serving_a:0", "serving_b:0"],
        ("subtract", "divide"),
    )
    assert main.input_aliases == {"whole": "serving_a:0", "part": "serving_b:0"}
    subtract = load_graph(two_signatures(), backend, signature="subtract")
    assert names(subtract) == ["whole", "part", "rest"]
    assert_same(subtract.run([x, y], 3)[0], x - y)
    divide = load_graph(two_signatures(), backend, signature="divide")
    for graph in divide, cloudpickle.loads(cloudpickle.dumps(divide.with_params(divide.params()))):
        assert names(graph) == ["top", "bottom", "quotient", "minus"]
        assert_same(np.stack(graph.run([x, y], 3)), np.stack([x / y, -x]))
    with pytest.raises(ModelError, match=r"signature: expected one of \['subtract', 'divide'\]"):
        load_graph(two_signatures(), backend, signature="add")


def test_a_real_encoder_beside_its_decoder(model_dir, backend):
    path = model_dir / "special" / "lyra_quantizer.tflite"
    frames = np.random.default_rng(0).normal(size=(1, 1, 64)).astype(np.float32)
    feed = {"num_quantizers": np.array(46, np.int32), "input_frames": frames}
    expected = Interpreter(str(path)).get_signature_runner("encode")(**feed)
    graph = load_graph(path, backend, signature="encode", batched=False)
    outputs = graph.run([feed[info.name] for info in graph.input_infos], 1)
    for info, output in zip(graph.output_infos, outputs, strict=True):
        np.testing.assert_array_equal(output, expected[info.name], strict=True)
