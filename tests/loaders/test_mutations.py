"""A damaged model loads or gives ModelError, and never takes much memory."""

import tracemalloc

import numpy as np
import pytest

from support.damage import damage, loads, sound_models
from support.tflite import Op, Tensor, build, constant

MEMORY_LIMIT = 64 << 20


@pytest.fixture
def bounded_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < MEMORY_LIMIT


@pytest.fixture(scope="module")
def models():
    return sound_models()


def test_seeded_damage(models, bounded_memory):
    rng = np.random.default_rng(0)
    outcomes = [loads(damage(rng, model)) for model in models for _ in range(10)]
    assert 0.05 < np.mean(outcomes) < 0.95


def test_a_small_file_cannot_fold_into_a_huge_constant(bounded_memory):
    size, x = 1 << 27, Tensor((1,))
    tile = Op("TILE", [constant([1], "float32"), constant([size], "int32")], [Tensor((size,))])
    assert loads(build(tile, Op("NEG", [x], [Tensor((1,))])))
