"""Weights in TFLite's sparse format, against LiteRT's DENSIFY."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from mldev.errors import ModelError
from mldev.loaders import load_graph
from support.tflite import Op, Tensor, assert_matches, constant, describe, pack

SHAPE = (4, 6)


def level(size=0, segments=None, indices=None):
    written = schema.DimensionMetadataT()
    written.denseSize = size
    if segments is not None:
        written.format = schema.DimensionType.SPARSE_CSR
        written.arraySegmentsType = schema.SparseIndexVector.Uint8Vector
        written.arrayIndicesType = schema.SparseIndexVector.Uint16Vector
        written.arraySegments, written.arrayIndices = schema.Uint8VectorT(), schema.Uint16VectorT()
        written.arraySegments.values, written.arrayIndices.values = segments, indices
    return written


def model(count, order, levels, block_map=None, shape=SHAPE):
    stored, dense = constant(np.arange(1, count + 1), "float32"), Tensor(shape)
    stored.shape, stored.name = shape, "stored"
    described = describe(
        Op("DENSIFY", [stored], [dense]),
        Op("ADD", [Tensor(shape), dense], [Tensor(shape)], "AddOptions"),
    )
    sparsity = schema.SparsityParametersT()
    sparsity.traversalOrder, sparsity.dimMetadata, sparsity.blockMap = order, levels, block_map
    next(t for t in described.subgraphs[0].tensors if t.name == "stored").sparsity = sparsity
    return pack(described)


ROWS = [level(4), level(0, [0, 2, 2, 3, 4], [1, 5, 0, 3])]
LAYOUTS = {
    "rows": (4, [0, 1], ROWS),
    "columns": (3, [1, 0], [level(6), level(0, [0, 1, 1, 1, 3, 3, 3], [2, 0, 3])]),
    "both sparse": (3, [0, 1], [level(0, [0, 2], [1, 3]), level(0, [0, 1, 3], [4, 0, 5])]),
    "1x3 blocks": (6, [0, 1, 2], [level(4), level(0, [0, 1, 1, 2, 2], [1, 0]), level(3)], [1]),
    "2x2 blocks": (
        12,
        [0, 1, 2, 3],
        [level(2), level(0, [0, 2, 3], [0, 2, 1]), level(2), level(2)],
        [0, 1],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    assert_matches(model(*LAYOUTS[layout]), [[np.zeros(SHAPE, np.float32)]], tolerance=0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (model(5, [0, 1], ROWS), "needs 4 values, but has 5"),
        (model(4, [0, 1], [level(1 << 30), ROWS[1]]), "lists 1073741824 positions"),
        (model(4, [0, 1], ROWS, shape=(4, 5)), "damaged"),
        (model(4, [0, 1], ROWS, shape=(4, 1 << 24)), "expanded sparse weights: .* above the limit"),
    ],
    ids=["values", "positions", "index", "growth"],
)
def test_damage_is_refused(data, cause):
    with pytest.raises(ModelError, match=cause):
        load_graph(data)
