"""Real models through queue pairs, against their expected results and LiteRT's every tensor."""

import numpy as np
import pytest

import mldev
from mldev.loaders import load_graph
from support import tflite
from support.corpus import Expected, acceptable_to_litert, model_paths

SUPPORTED = pytest.mark.parametrize("path", model_paths("core", "wide"), ids=lambda path: path.stem)

# A rounding error before a hybrid layer can move one of its 8-bit inputs by a whole step.
TOLERANCES = {"kws_ref_model_float32": 2e-2}


@SUPPORTED
async def test_expected_results_alone_and_merged(path):
    expected = Expected(path)
    cases = [*range(len(expected.inputs))]
    async with mldev.Device() as device:
        model = await device.deploy(path)
        queue_pair = device.queue_pairs[0]
        for burst in [*([case] for case in cases), (cases * 2)[: model.info.max_batches]]:
            ops = [mldev.Op(model, *expected.inputs[case], user=case) for case in burst]
            await queue_pair.enqueue_burst(ops)
            for op in await queue_pair.dequeue_burst(len(ops), min_ops=len(ops)):
                expected.check(op.user, op.outputs)
            assert len({op.started_at for op in ops}) == 1, "the burst was not one run"


def fresh_inputs(rng, path):
    """Stored cases with their values shuffled, so that indices and ranges stay valid."""
    first = Expected(path).inputs[0]
    return [rng.permutation(array.ravel()).reshape(array.shape) for array in first]


def cancellation_noise(tensors, source, result):
    """One float32 step of the input, relative to the result. A centred mean is all noise."""
    if source not in tensors or tensors[source].dtype.kind != "f":
        return 0
    largest_in, largest_out = (np.abs(tensors[index]).max() for index in (source, result))
    return np.finfo(np.float32).eps * largest_in / largest_out if largest_out else 0


@SUPPORTED
def test_every_tensor_equals_litert(path):
    inputs = fresh_inputs(np.random.default_rng(0), path)
    expected = tflite.reference_tensors(acceptable_to_litert(path), inputs)
    graph = load_graph(path)
    traced = {record.tensor_index: record.value for record in graph.trace(inputs, 1)}
    for workload in graph.workloads:
        for index in workload.outputs:
            tolerance = TOLERANCES.get(path.stem, 1e-4)
            if traced[index].dtype.kind == "f":
                tolerance += cancellation_noise(expected, workload.inputs[0], index)
            tflite.assert_same(traced[index], expected[index], tolerance, workload.name)


@SUPPORTED
def test_every_integer_tensor_equals_tflite_micro(path):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    inputs = fresh_inputs(np.random.default_rng(0), path)
    try:
        keep_all = runtime.InterpreterConfig.kPreserveAllTensors
        micro = runtime.Interpreter.from_file(str(path), [], 64 << 20, keep_all)
        for index, value in enumerate(inputs):
            micro.set_input(value, index)
        micro.invoke()
    except RuntimeError:
        pytest.skip("TFLite Micro lacks one of its operators or types")
    records = load_graph(path, backend_options={"rounding": "tflm"}).trace(inputs, 1)
    if not (integers := [record for record in records if record.value.dtype.kind != "f"]):
        pytest.skip("it has only floats")
    for record in integers:
        expected = micro.GetTensor(record.tensor_index, 0)["tensor_data"]
        np.testing.assert_array_equal(record.value.ravel(), expected.ravel(), record.layer_name)
