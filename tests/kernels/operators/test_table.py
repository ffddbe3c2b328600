"""docs/operators.md lists exactly the operators and types that load."""

import numpy as np
import pytest

from mldev.errors import ModelError
from mldev.loaders import load_graph
from mldev.loaders.tflite.translation import SUPPORTED, VARIABLE_OPERATORS
from support import layers, stateful
from support.operators.draw import QUANTIZED, TYPES
from support.operators.oracles import MAKERS, Trial
from support.operators.table import documented_types
from support.tflite import Op, Tensor, build, constant

DOCUMENTED = documented_types()


def plain(name, dtype, options, **fields):
    a, b, y = (
        Tensor(shape, dtype, 0.1 if dtype in QUANTIZED else None) for shape in [(2, 2)] * 2 + [()]
    )
    return Op(name, [a, b], [y], options, **fields)


LAYERS = {
    "CONV_2D": layers.convolution,
    "DEPTHWISE_CONV_2D": lambda rng, dtype: layers.convolution(rng, dtype, depthwise=True),
    "TRANSPOSE_CONV": layers.transpose_convolution,
    "FULLY_CONNECTED": layers.fully_connected,
    "AVERAGE_POOL_2D": lambda rng, dtype: layers.pool(rng, "AVERAGE_POOL_2D", dtype),
    "MAX_POOL_2D": lambda rng, dtype: layers.pool(rng, "MAX_POOL_2D", dtype),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": stateful.lstm,
    "SVDF": stateful.svdf,
}
# These have no data type of their own, or options in bytes. tests/loaders tries them.
TRIED_ELSEWHERE = {
    *VARIABLE_OPERATORS,
    "TFLite_Detection_PostProcess",
    "Convolution2DTransposeBias",
}


def model_of(name, dtype):
    if name in MAKERS:
        return Trial(name, dtype, seed=1).model()
    if name == "DENSIFY":
        return build(Op(name, [Tensor((2, 2), dtype)], [Tensor((), dtype)]))
    if name == "RFFT2D":
        inputs = [Tensor((2, 4), dtype), constant([1, 4], "int32")]
        return build(Op(name, inputs, [Tensor((), "complex64")]))
    if name in ("COMPLEX_ABS", "REAL", "IMAG"):
        return build(Op(name, [Tensor((2, 2), dtype)], [Tensor(())]))
    if name not in LAYERS:
        return build(plain(name, dtype, {"BATCH_MATMUL": "BatchMatMulOptions"}.get(name)))
    op = LAYERS[name](np.random.default_rng(0), dtype if dtype in QUANTIZED else "float32")
    for tensor in (*op.inputs, *op.outputs):
        if tensor is not None and tensor.data is None and not tensor.variable:
            tensor.dtype = dtype
    return build(op)


def test_the_table_lists_every_operator():
    assert sorted(DOCUMENTED) == sorted(
        name.removeprefix("CUSTOM ").strip("'") for name in SUPPORTED
    )


@pytest.mark.parametrize("name", [name for name in DOCUMENTED if name not in TRIED_ELSEWHERE])
def test_listed_types_load_and_others_are_refused_by_name(name):
    assert set(DOCUMENTED[name]) <= {*TYPES, "complex64"}
    for dtype in dict.fromkeys((*TYPES, *DOCUMENTED[name])):
        if dtype in DOCUMENTED[name]:
            load_graph(model_of(name, dtype))
        else:
            with pytest.raises(ModelError, match=f"{name} .*(int|float|bool)"):
                load_graph(model_of(name, dtype))
