"""Small models of every operator, and ways to damage them."""

import numpy as np

from mldev.errors import ModelError
from mldev.loaders import load_graph
from support import layers, stateful, tflite
from support.operators.oracles import MAKERS, Trial
from support.operators.table import documented_types

WORDS = [0, 1, 2, 3, 255, 1 << 12, 1 << 16, 1 << 20, 1 << 24, 1 << 27, (1 << 31) - 1, -1, -2]
# As floats: infinity, NaN, the largest, -0.0 and -1.
WORDS += [0x7F80_0000, 0x7FC0_0000, 0x7F7F_FFFF, -(1 << 31), -0x4080_0000]


def sound_models():
    rng = np.random.default_rng(0)
    ops = [layers.pool(rng, name, "int8") for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")]
    for number_format in ("float32", "int8 per channel", "int16", "hybrid per channel"):
        ops += [
            layers.convolution(rng, number_format),
            layers.convolution(rng, number_format, depthwise=True),
            layers.transpose_convolution(rng, number_format),
            layers.fully_connected(rng, number_format, most=6),
        ]
    # Outputs with no declared shape let a damaged size get past validation, to the kernels.
    for op in ops:
        op.outputs[0].shape = ()
    for form in "float32", "int8":
        ops += [stateful.lstm(rng, form, peephole=True, projection=True), stateful.svdf(rng, form)]
    models = [stateful.running_total(), *(tflite.build(op) for op in ops)]
    for name, types in documented_types().items():
        for seed, dtype in enumerate(types[:3] if name in MAKERS else ()):
            trial = Trial(name, dtype, seed, late=seed == 2)
            models.append(trial.declare_shapes() if seed == 2 else trial.model())
    return models


def damage(rng, model):
    """Sizes, offsets, indices and scales are aligned words, so most damage is done to those."""
    if rng.random() < 0.05:
        return model[: rng.integers(len(model))]
    words = np.frombuffer(model.ljust(len(model) + -len(model) % 4, b"\0"), np.int32).copy()
    for _ in range(rng.integers(1, 4)):
        if rng.random() < 0.25:
            words.view(np.uint8)[rng.integers(words.nbytes)] = rng.integers(256)
        else:
            words[rng.integers(len(words))] = WORDS[rng.integers(len(WORDS))]
    return words.tobytes()


def loads(data):
    """Whether the model loads. Any exception but `ModelError` passes through."""
    try:
        load_graph(data, "native")
    except ModelError:
        return False
    return True
