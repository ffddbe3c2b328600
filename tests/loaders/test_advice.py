"""A refusal points only to a way that works."""

import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from mldev.errors import ModelError
from mldev.loaders import load_graph
from mldev.loaders.tflite.advice import litert_has
from support.tflite import Op, Tensor, build, describe, pack


def model(*names):
    return describe(
        *(Op(n, [Tensor((1, 2))], [Tensor((1, 2))], None if n.isupper() else b"") for n in names)
    )


def refusal(data, backend=None):
    with pytest.raises(ModelError) as caught:
        load_graph(data, backend)
    return str(caught.value)


def test_the_table_of_builtin_operators_agrees_with_litert():
    def is_registered(name):
        for version in 1, 2:
            described = describe(Op(name, [Tensor((1,))], [Tensor((1,))], version=version))
            described.subgraphs[0].operators = []
            try:
                return bool(Interpreter(model_content=pack(described)))
            except ValueError:
                continue
        return False

    names = [name for name in vars(schema.BuiltinOperator) if name.isupper() and name != "CUSTOM"]
    assert [name for name in names if litert_has(name) and not is_registered(name)] == []


def test_every_unsupported_operator_is_named_with_the_way_out():
    assert """CUSTOM 'Mfcc', LSTM, RNN. backend="litert\"""" in refusal(
        pack(model("LSTM", "Mfcc", "RNN"))
    )
    circle = model("LSTM", "RNN")
    circle.operatorCodes[0].builtinCode, circle.operatorCodes[0].deprecatedBuiltinCode = 0, -2
    assert refusal(pack(circle, b"CIR0")).endswith("INSTANCE_NORM, RNN")


@pytest.mark.parametrize("name", ["FlexErf", "my-op", "STABLEHLO_SORT"])
def test_litert_is_not_suggested_for_an_operator_that_it_lacks(name):
    data = pack(model("RNN", name))
    assert "litert" not in refusal(data)
    assert name in refusal(data).split("No other backend has")[1]


@pytest.mark.parametrize("backend", ["native", "litert"])
@pytest.mark.parametrize(
    ("name", "target"), [("ethos-u", "Ethos-U"), ("edgetpu-custom-op", "Edge TPU")]
)
def test_a_compiled_file_is_sent_to_its_source(backend, name, target):
    message = refusal(pack(model("NEG", name)), backend)
    assert target in message
    assert message.endswith("Load the model that it was compiled from")


def test_shapes_are_not_suggested_for_a_missing_operator():
    assert "input_shapes" not in refusal(build(Op("RNN", [Tensor((1, None))], [Tensor((1, 2))])))
