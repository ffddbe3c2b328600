"""Sub-batches, and the scratch memory that layers share."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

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
