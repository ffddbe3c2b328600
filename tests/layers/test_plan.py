"""Sub-batches, and the scratch memory that layers share."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mldev.descriptors import Convolution2dQueueDescriptor
from mldev.graph import plan
from mldev.loaders import load_graph
from support import layers, tflite


def test_sub_batches_keep_samples_in_order(rng, monkeypatch):
    op = layers.convolution(rng, "int8")
    largest = max(np.prod(tensor.shape) for tensor in (op.inputs[0], *op.outputs))
    monkeypatch.setattr(plan, "SUB_BATCH_BYTES", 3 * largest)
    layers.check(rng, op, count=11)


def test_threads_and_run_sizes_share_nothing(rng):
    """More run sizes than a layer keeps programs for, and results that outlive later runs."""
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


def test_a_long_signal_is_not_written_out_whole(rng):
    """All its windows at once would take 330 MB."""
    x, weights = (rng.normal(size=(1, 1, size, 1)).astype("float32") for size in (160_000, 512))
    tracemalloc.start()
    (result,) = Convolution2dQueueDescriptor().execute(x, weights)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    tflite.assert_same(result.ravel(), np.correlate(x.ravel(), weights.ravel()))
    assert peak < 40e6
