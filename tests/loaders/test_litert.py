from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mldev.errors import ModelError
from mldev.loaders import load_graph
from support.layers import any_size_convolution
from support.tflite import Op, Tensor, build, constant, describe, pack

SAMPLES = np.arange(6, dtype=np.float32).reshape(3, 2)


def load(model, **options):
    return load_graph(model, "litert", options)


@pytest.mark.parametrize("kernels", ["xnnpack", "optimized", "reference"])
def test_rows_never_mix(kernels):
    axis = constant(0, "int32")
    model = build(Op("CUMSUM", [Tensor((1, 2)), axis], [Tensor((1, 2))], "CumsumOptions"))
    graph = load(model, kernels=kernels, threads=1)
    assert (graph.backend, graph.independent_rows, graph.concurrent) == ("litert", True, True)
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], SAMPLES)


def test_an_operator_that_only_litert_has_keeps_its_state():
    x, state, y = Tensor((1, 2)), Tensor((1, 2), variable=True), Tensor((1, 2))
    weights, bias = constant(np.eye(2), "float32"), constant([0, 0], "float32")
    graph = load(build(Op("RNN", [x, weights, weights, bias, state], [y], "RNNOptions")))
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], SAMPLES)
    _, states = graph.state.step([SAMPLES], 3, [None])
    np.testing.assert_array_equal(graph.state.step([SAMPLES], 3, states)[0][0], 2 * SAMPLES)


def test_a_free_axis_0_under_unknown_operators_goes_in_whole():
    x, y = Tensor((None, 2)), Tensor((None, 2), "int64")
    graph = load(build(Op("WHERE", [x], [y], "WhereOptions")))
    assert not graph.independent_rows
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], np.argwhere(SAMPLES))


def test_an_output_with_no_declared_shape():
    graph = load(build(Op("TILE", [Tensor((1, 2)), Tensor((2,), "int32")], [Tensor(())])))
    assert graph.run([SAMPLES[:1], np.int32([3, 2])], 1)[0].shape == (3, 4)


def test_threads_do_not_share_an_interpreter():
    graph = load(build(Op("NEG", [Tensor((1, 4096))], [Tensor((1, 4096))])))
    batches = [np.full((20, 4096), value, np.float32) for value in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda batch: graph.run([batch], 20)[0], batches))
    np.testing.assert_array_equal(results, np.negative(batches))


def test_free_axes_are_resized():
    model = describe(Op("NEG", [Tensor((1, 1))], [Tensor((1, 1))]))
    for tensor in model.subgraphs[0].tensors:
        tensor.shapeSignature = [-1, -1]
    graph = load(pack(model))
    assert graph.input_infos[0].shape == graph.output_infos[0].shape == (1, None)
    for batch in (SAMPLES, SAMPLES.reshape(2, 3)):
        np.testing.assert_array_equal(graph.run([batch], len(batch))[0], -batch)


@pytest.mark.parametrize("kernels", ["xnnpack", "optimized", "reference"])
def test_a_placeholder_that_fits_no_window(kernels):
    graph = load(any_size_convolution(), kernels=kernels)
    for height in 5, 4:
        (result,) = graph.run([np.ones((2, height, 6, 1), np.float32)], 2)
        np.testing.assert_array_equal(result, np.full((2, height - 2, 4, 1), 9))


def test_a_failure_leaves_the_model_usable():
    inputs = [constant([5, 6], "float32"), Tensor((1,), "int32")]
    graph = load(build(Op("GATHER", inputs, [Tensor((1,))], "GatherOptions")))
    with pytest.raises(RuntimeError, match="out of bounds"):
        graph.run([np.int32([2])], 1)
    assert graph.run([np.int32([1, 0])], 2)[0].tolist() == [6, 5]


def test_quantization_is_in_the_info():
    graph = load(build(Op("DEQUANTIZE", [Tensor((), "int8", 0.5, 3, name="q")], [Tensor(())])))
    (info,) = graph.input_infos
    assert (info.name, info.shape, info.scale, info.zero_point) == ("q", (1,), 0.5, 3)
    assert graph.run([np.int8([5, 7])], 2)[0].tolist() == [1, 2]


def test_refusals():
    model = describe(Op("CUSTOM", [Tensor((1, 2))], [Tensor((1, 2))]))
    model.operatorCodes[0].customCode = "my-op"
    with pytest.raises(ModelError, match=r"LiteRT refused.*my-op"):
        load(pack(model))
    with pytest.raises(ModelError, match=r"cannot read \.circle"):
        load(pack(model, b"CIR0"))
    with pytest.raises(ModelError, match="'kernels': expected 'xnnpack'"):
        load(pack(model), kernels="gpu")
    with pytest.raises(ModelError, match="above the limit"):
        load(build(Op("NEG", [Tensor((1 << 15, 1 << 15))], [Tensor((1,))])))
