from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

import mldev
from mldev.errors import ModelError
from mldev.loaders import load_graph
from support.layers import any_size_convolution
from support.tflite import Op, Tensor, build, constant, describe, pack, random_values

SAMPLES = np.arange(6, dtype=np.float32).reshape(3, 2)


def load(model, **options):
    return load_graph(model, "litert", options)


def fresh_result(model, x):
    interpreter = Interpreter(model_content=model)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


async def assert_stateless(source):
    """Within a merged run, between runs, and between engines."""
    async with mldev.Device(engines=2) as device:
        model = await device.deploy(source, backend="litert", max_batches=4)
        rng = np.random.default_rng(0)
        cases = [random_values(rng, model.info.input_info[0]) for _ in range(16)]
        ops = device.queue_pairs[0].map(mldev.Op(model, x) for x in cases)
        actual = [op.outputs[0] async for op in ops]
    np.testing.assert_array_equal(actual, [fresh_result(source, x) for x in cases])


@pytest.mark.parametrize("kernels", ["xnnpack", "optimized", "reference"])
def test_rows_never_mix(kernels):
    axis = constant(0, "int32")
    model = build(Op("CUMSUM", [Tensor((1, 2)), axis], [Tensor((1, 2))], "CumsumOptions"))
    graph = load(model, kernels=kernels, threads=1)
    assert (graph.backend, graph.independent_rows, graph.concurrent) == ("litert", True, True)
    np.testing.assert_array_equal(graph.run([SAMPLES], 3)[0], SAMPLES)


async def test_a_variable_tensor_is_reset():
    x, state, y = Tensor((1, 2)), Tensor((1, 2), name="state"), Tensor((1, 2))
    weights, bias = constant(np.eye(2), "float32"), constant([9, 9], "float32")
    model = describe(Op("RNN", [x, weights, weights, bias, state], [y], "RNNOptions"), inputs=[x])
    next(t for t in model.subgraphs[0].tensors if t.name == "state").isVariable = True
    await assert_stateless(pack(model))


def test_a_resource_variable_starts_afresh():
    x, old, new = Tensor((1, 2)), Tensor((1, 2)), Tensor((1, 2))
    handle, first_handle = (Tensor((), name="handle") for _ in range(2))
    main = [
        Op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1),
        Op("VAR_HANDLE", [], [handle], "VarHandleOptions", sharedName="sum"),
        Op("READ_VARIABLE", [handle], [old]),
        Op("ADD", [old, x], [new], "AddOptions"),
        Op("ASSIGN_VARIABLE", [handle, new], []),
    ]
    initializer = [
        Op("VAR_HANDLE", [], [first_handle], "VarHandleOptions", sharedName="sum"),
        Op("ASSIGN_VARIABLE", [first_handle, constant([[1, 1]], "float32")], []),
    ]
    model = describe(*main, *initializer, outputs=[new])
    graph, second = model.subgraphs[0], schema.SubGraphT()
    for tensor in graph.tensors:
        tensor.type = schema.TensorType.RESOURCE if tensor.name == "handle" else tensor.type
    second.tensors, second.inputs, second.outputs = graph.tensors, [], []
    graph.operators, second.operators = graph.operators[: len(main)], graph.operators[len(main) :]
    model.subgraphs.append(second)
    np.testing.assert_array_equal(load(pack(model)).run([SAMPLES], 3)[0], SAMPLES + 1)


@pytest.mark.parametrize("name", ["trained_lstm", "vad_streaming"])
async def test_real_stateful_models(model_dir, name):
    await assert_stateless((model_dir / "beyond" / f"{name}.tflite").read_bytes())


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
