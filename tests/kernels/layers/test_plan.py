"""Stretches of generated code: their groups of samples, their memory, and their neighbours."""

import gc
import itertools
import multiprocessing
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import mldev
from mldev import TensorInfo, descriptors
from mldev.graph import plan
from mldev.kernels import gil
from mldev.kernels.jit import compiler, executable, multipliers
from mldev.kernels.jit.builder import StretchBuilder
from mldev.kernels.jit.calls import KernelCall
from mldev.kernels.jit.fusion import fused
from mldev.loaders import load_graph
from support import layers, tflite
from support.layers import pick


def test_groups_keep_samples_in_order(rng, monkeypatch):
    monkeypatch.setattr(executable, "LARGEST_GROUP", 3)
    layers.check(rng, layers.convolution(rng, "int8"), count=11)


@pytest.mark.parametrize(("nb_readers", "nb_calls"), [(1, 1), (2, 3)])
def test_a_layer_converts_its_result_for_its_only_reader(nb_readers, nb_calls):
    stretch, weights = StretchBuilder(), np.ones((1, 32, 4), np.float32)
    sums = multipliers.Sums(multipliers.FLOATS, np.zeros((1, 32), np.float32), lambda y: y)
    y = stretch.sum_products(sums, stretch.empty((1, 5, 4), np.float32), weights, 0)
    results = [stretch.map(lambda y: y.astype(np.int16), [y]).buffer for _ in range(nb_readers)]
    assert len(fused(stretch.calls, results)) == nb_calls


def random_workload(rng, tensors):
    """A descriptor, and which of the (batch, height, width, channels) tensors it takes."""
    x = tensors[-1 - min(rng.geometric(0.6) - 1, len(tensors) - 1)]
    shape, axis = x.info.shape, int(rng.integers(4))
    alike = pick(rng, *[other for other in tensors if other.info.shape == shape])
    steps = [pick(rng, 1, 1, 2, -1) for _ in shape]
    return pick(
        rng,
        (descriptors.TransposeQueueDescriptor(rng.permutation(4)), [x]),
        (descriptors.ReshapeQueueDescriptor(rng.permutation(shape)), [x]),
        (descriptors.StridedSliceQueueDescriptor([0] * 4, [0] * 4, steps, 15, 15), [x]),
        (descriptors.PadQueueDescriptor(rng.integers(2, size=(4, 2))), [x]),
        (descriptors.ConcatQueueDescriptor(axis), [x, alike]),
        (descriptors.SubtractionQueueDescriptor(), [x, alike]),
        (descriptors.ReduceQueueDescriptor("sum", [axis], keep_dims=True), [x]),
        (descriptors.Pooling2dQueueDescriptor(pool_size=2, padding="same"), [x]),
        (descriptors.BatchMatMulQueueDescriptor(transpose_y=True), [x, alike]),
        (descriptors.CumulativeSumQueueDescriptor(axis), [x]),  # This one stays with NumPy.
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_network_equals_its_layers_run_one_by_one(monkeypatch, seed):
    monkeypatch.setattr(plan, "SUB_BATCH_BYTES", 1 << 12)
    rng, builder = np.random.default_rng(seed), mldev.GraphBuilder("random")
    samples = rng.integers(-2, 3, (5, *layers.sizes(rng, 4, 5))).astype("float32")
    values = {builder.input(TensorInfo(samples.shape[1:])): samples}
    for _ in range(10):
        descriptor, inputs = random_workload(rng, list(values))
        (output,) = builder.add(descriptor, *inputs)
        by_sample = zip(*map(values.get, inputs), strict=True)
        values[output] = np.stack([descriptor.execute(*arrays)[0] for arrays in by_sample])
    outputs = [tensor for tensor in list(values)[1:-1] if rng.random() < 0.2] + [output]
    results = builder.build(*outputs).run([np.concatenate(samples)], len(samples))
    for result, tensor in zip(results, outputs, strict=True):
        np.testing.assert_array_equal(result, np.concatenate(values[tensor]))


@pytest.mark.parametrize("number_format", ["float32", *layers.HYBRID_FORMATS])
@pytest.mark.parametrize("layer", [layers.convolution, layers.fully_connected])
def test_floats_have_the_same_bits_in_any_company(rng, layer, number_format):
    for _ in range(5):
        op = layer(rng, number_format)
        model, cases = tflite.build(op), tflite.random_cases(rng, op.inputs[:1], 40)
        graph = load_graph(model)
        alone = np.concatenate([graph.run(case, 1)[0] for case in cases])
        np.testing.assert_array_equal(tflite.run_native(model, cases)[0], alone)


@pytest.mark.parametrize("exponent", [2, 0.5, -1, 3])
def test_a_power_has_the_same_bits_in_any_company(rng, exponent):
    x, power, y = tflite.Tensor((1, 9)), tflite.Tensor((1, 1)), tflite.Tensor((1, 9))
    model = tflite.build(tflite.Op("POW", [x, power], [y]))
    cases = [[np.abs(tflite.random_values(rng, x)), np.float32([[exponent]])] for _ in range(40)]
    graph = load_graph(model)
    alone = np.concatenate([graph.run(case, 1)[0] for case in cases])
    np.testing.assert_array_equal(tflite.run_native(model, cases)[0], alone)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x if x > 0 else -x, TypeError, "cannot branch on its data"),
        (np.cbrt, NotImplementedError, "np.cbrt has no generated form"),
    ],
    ids=["branch", "ufunc"],
)
def test_what_cannot_be_generated_is_named(function, error, message):
    with pytest.raises(error, match=message):
        executable.Executable(lambda stretch, xs: [stretch.map(function, xs)], [TensorInfo([8])])


WITHOUT_LLVM = """
import asyncio, sys, numpy, mldev, mldev.descriptors, mldev.kernels, mldev.loaders.onnx

async def main():
    info = [mldev.TensorInfo((1, 2))]
    async with mldev.Device() as device:
        model = await device.deploy(mldev.Graph.from_function(numpy.negative, info, info))
        await model.infer(numpy.ones((1, 2), "float32"))

asyncio.run(main())
sys.exit("llvmlite" in sys.modules)
"""


def test_a_function_needs_no_compiler():
    subprocess.run([sys.executable, "-c", WITHOUT_LLVM], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_child_forked_during_a_compilation_can_compile(rng, monkeypatch):
    compiling, op, compile_ = threading.Event(), layers.convolution(rng, "int8"), compiler._compile

    def announce(*arguments):
        compiling.set()
        return compile_(*arguments)

    monkeypatch.setattr(compiler, "_compile", announce)
    monkeypatch.setattr(compiler, "_addresses", {})
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load_graph, tflite.build(op))
        compiling.wait()
        child = multiprocessing.get_context("fork").Process(target=layers.check, args=(rng, op))
        child.start()
        loading.result()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


FORK_DURING_AN_IMPORT = """
import os, signal, sys, threading, time
from mldev.loaders import load_graph

path, module = sys.argv[1:]
importing = threading.Event()

class SlowFinder:
    def find_spec(name, *_):
        if name == module and not importing.is_set():
            importing.set()
            time.sleep(0.2)

sys.meta_path.insert(0, SlowFinder)
threading.Thread(target=load_graph, args=[path]).start()
assert importing.wait(60)
if not os.fork():
    signal.alarm(60)
    load_graph(path)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("module", ["circle_schema", "llvmlite"])
def test_a_child_forked_during_the_first_load_can_load(rng, tmp_path, module):
    """It would wait for ever for the lock of a module that another thread was importing."""
    (path := tmp_path / "layer.tflite").write_bytes(tflite.build(layers.convolution(rng, "int8")))
    subprocess.run([sys.executable, "-c", FORK_DURING_AN_IMPORT, path, module], check=True)


def test_a_load_sleeps_once_in_each_turn(monkeypatch):
    """On this clock, each look at the time takes a tenth of a turn."""
    builder, looks, sleeps = mldev.GraphBuilder("deep"), itertools.count(), []
    clock = SimpleNamespace(
        perf_counter=lambda: next(looks) * gil._TURN_SECONDS / 10, sleep=sleeps.append
    )
    monkeypatch.setattr(gil, "time", clock)
    monkeypatch.setattr(gil, "_last_offer", 0.0)
    x = builder.input(TensorInfo((1, 8)))
    for _ in range(100):
        (x,) = builder.add(descriptors.AdditionQueueDescriptor(), x, x)
    while_adding = len(sleeps)
    builder.build(x)
    assert 8 <= while_adding <= 10
    assert 8 <= len(sleeps) - while_adding <= 21


def test_a_load_leaves_no_weights_to_the_garbage_collector(rng):
    def count_calls():
        return sum(type(one) is KernelCall for one in gc.get_objects())

    model = tflite.build(layers.convolution(rng, "int8"))
    gc.disable()
    try:
        before = count_calls()
        load_graph(model)
        assert count_calls() == before
    finally:
        gc.enable()


def test_threads_and_run_sizes_share_nothing(rng):
    """Results also outlive later runs."""
    op = layers.convolution(rng, "int8 per channel", depthwise=True, most=30)
    model, cases = tflite.build(op), tflite.random_cases(rng, op.inputs[:1], 80)
    expected = [tflite.reference(model, case)[0] for case in cases]
    graph = load_graph(model)

    def run_from(start):
        return graph.run([np.concatenate([x for (x,) in cases[start:]])], len(cases) - start)[0]

    def run_all(seed):
        starts = np.random.default_rng(seed).permutation(len(cases))
        return {start: run_from(start) for start in starts.tolist()}

    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(run_all, range(3)):
            for start, result in results.items():
                np.testing.assert_array_equal(result, np.concatenate(expected[start:]))


def test_a_wide_stride_does_not_multiply_the_weights(rng):
    """A copy of them for each of its phases would take 260 MB."""
    x, weights = (rng.normal(size=(1, size, size, 256)).astype("float32") for size in (1, 2))
    layer = descriptors.TransposeConvolution2dQueueDescriptor(stride=500, padding="same")
    tracemalloc.start()
    (result,) = layer.execute(x, weights)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    expected = np.zeros((1, 500, 500, 1), np.float32)
    expected[0, :2, :2, 0] = weights[0] @ x.ravel()
    tflite.assert_same(result, expected)
    assert peak < 40e6


def test_a_long_signal_is_not_written_out_whole(rng):
    """All its windows at once would take 330 MB."""
    x, weights = (rng.normal(size=(1, 1, size, 1)).astype("float32") for size in (160_000, 512))
    tracemalloc.start()
    (result,) = descriptors.Convolution2dQueueDescriptor().execute(x, weights)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tflite.assert_same(result.ravel(), np.correlate(x.ravel(), weights.ravel()))
    assert peak < 40e6
