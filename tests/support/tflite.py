"""Write small .tflite models, run LiteRT's reference kernels on them, and compare mldev.

x = Tensor((1, 8), "int8", scale=0.1, zero_point=3)
y = Tensor((1, 8), "int8", scale=0.2)
bias = constant(np.arange(8), "int8", scale=0.1)
model = build(Op("ADD", [x, bias], [y], "AddOptions", fusedActivationFunction=RELU))
assert_matches(model, random_cases(np.random.default_rng(0), [x]))
"""

import warnings
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

NONE, RELU, RELU_N1_TO_1, RELU6 = range(4)
ACTIVATIONS = (NONE, RELU, RELU_N1_TO_1, RELU6)
SAME, VALID = range(2)


@dataclass(eq=False)
class Tensor:
    """One tensor of a model. With several scales, `axis` is the quantized dimension."""

    shape: tuple
    dtype: str = "float32"
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    data: np.ndarray | None = None
    name: str = ""


def constant(values, dtype=None, scale=None, zero_point=0, axis=0):
    data = np.array(values, dtype)
    return Tensor(data.shape, data.dtype.name, scale, zero_point, axis, data)


class Op:
    """An operator. An input of None is left out (-1). `fields` are those of the options table."""

    def __init__(self, name, inputs, outputs, options=None, *, version=1, **fields):
        self.name, self.inputs, self.outputs = name, list(inputs), list(outputs)
        self.options, self.version, self.fields = options, version, fields


def tensor_type(dtype):
    return getattr(schema.TensorType, np.dtype(dtype).name.upper())


def _write_tensor(tensor, index, buffers):
    written = schema.TensorT()
    written.name = tensor.name or f"t{index}"
    written.shape = [int(size) for size in tensor.shape]
    written.type = tensor_type(tensor.dtype)
    if tensor.scale is not None:
        scales = np.ravel(tensor.scale).tolist()
        written.quantization = schema.QuantizationParametersT()
        written.quantization.scale = scales
        written.quantization.zeroPoint = [int(tensor.zero_point)] * len(scales)
        written.quantization.quantizedDimension = tensor.axis
    if tensor.data is not None:
        written.buffer = len(buffers)
        buffers.append(schema.BufferT())
        buffers[-1].data = np.frombuffer(tensor.data.tobytes(), np.uint8)
    return written


def _write_operator(op, indices, codes):
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, op.name)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = op.version
    written = schema.OperatorT()
    written.opcodeIndex = len(codes)
    codes.append(code)
    written.inputs = [-1 if tensor is None else indices[tensor] for tensor in op.inputs]
    written.outputs = [indices[tensor] for tensor in op.outputs]
    if op.options:
        written.builtinOptionsType = getattr(schema.BuiltinOptions, op.options)
        written.builtinOptions = getattr(schema, f"{op.options}T")()
        for field, value in op.fields.items():
            assert hasattr(written.builtinOptions, field), f"{op.options} has no {field}"
            setattr(written.builtinOptions, field, value)
    return written


def describe(*ops, inputs=None, outputs=None):
    """The model in the schema's object API, for a test to alter before `pack`.

    By default the inputs are the tensors that nothing writes, in order of first use, and the
    outputs are those that nothing reads.
    """
    read = dict.fromkeys(tensor for op in ops for tensor in op.inputs if tensor is not None)
    written = dict.fromkeys(tensor for op in ops for tensor in op.outputs)
    if inputs is None:
        inputs = [tensor for tensor in read if tensor.data is None and tensor not in written]
    if outputs is None:
        outputs = [tensor for tensor in written if tensor not in read]
    indices = {tensor: i for i, tensor in enumerate(dict.fromkeys([*inputs, *read, *written]))}

    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs = 3, [graph]
    model.buffers, model.operatorCodes = [schema.BufferT()], []
    graph.tensors = [_write_tensor(tensor, i, model.buffers) for tensor, i in indices.items()]
    graph.operators = [_write_operator(op, indices, model.operatorCodes) for op in ops]
    graph.inputs = [indices[tensor] for tensor in inputs]
    graph.outputs = [indices[tensor] for tensor in outputs]
    return model


def pack(model, identifier=b"TFL3"):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=identifier)
    return bytes(builder.Output())


def build(*ops, inputs=None, outputs=None):
    """The bytes of a .tflite file."""
    return pack(describe(*ops, inputs=inputs, outputs=outputs))


def random_values(rng, tensor):
    """Values over the whole of a narrow integer type, and moderate ones otherwise."""
    dtype = np.dtype(tensor.dtype)
    if dtype.kind == "f":
        return np.asarray(rng.normal(0, 2, tensor.shape), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(tensor.shape) < 0.5)
    low, high = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.itemsize < 4 else (-999, 999)
    return np.asarray(rng.integers(low, high, tensor.shape, endpoint=True)).astype(dtype)


def random_cases(rng, tensors, count=3):
    """`count` cases, each a list with one array per tensor."""
    return [[random_values(rng, tensor) for tensor in tensors] for _ in range(count)]


def _invoke(model, inputs, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # LiteRT warns that preserving tensors is for debugging.
        interpreter = Interpreter(
            model_content=model,
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
            **settings,
        )
    interpreter.allocate_tensors()
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return interpreter


def reference(model, inputs):
    """LiteRT's outputs for one case."""
    interpreter = _invoke(model, inputs)
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def micro(model, inputs):
    """TFLite Micro's first output for one case. The test is skipped where it has no wheel."""
    import pytest

    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(model, arena_size=1 << 20)
    for index, value in enumerate(inputs):
        interpreter.set_input(value, index)
    interpreter.invoke()
    return [interpreter.get_output(0)]


def reference_tensors(model, inputs):
    """Every tensor that an operator writes in LiteRT for one case, by the file's index."""
    interpreter = _invoke(model, inputs, experimental_preserve_all_tensors=True)
    graph = schema.Model.GetRootAs(model).Subgraphs(0)
    operators = (graph.Operators(i) for i in range(graph.OperatorsLength()))
    written = (int(index) for operator in operators for index in operator.OutputsAsNumpy())
    return {index: interpreter.get_tensor(index) for index in written}


def assert_same(actual, expected, tolerance=1e-5, label=""):
    """Integers bit for bit; floats within `tolerance` of the largest finite magnitude."""
    actual, expected = np.atleast_1d(actual, expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    if expected.dtype.kind == "f":
        largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, 0, tolerance * largest, err_msg=label)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=label)


def run_native(model, cases, **backend_options):
    """mldev's outputs for `cases` in one merged run, joined on axis 0."""
    from mldev.loaders import load_graph

    return _run_merged(load_graph(model, backend_options=backend_options or None), cases)


def _join(cases):
    return [
        np.concatenate([np.atleast_1d(x) for x in column]) for column in zip(*cases, strict=True)
    ]


def _run_merged(graph, cases):
    inputs = _join(cases)
    for array in inputs:
        array.flags.writeable = False
    return graph.run(inputs, len(cases))


def assert_matches(model, cases, *, tolerance=1e-5, oracle=reference, **backend_options):
    """mldev agrees with `oracle` on each case alone, and on all of them merged."""
    from mldev.loaders import load_graph

    graph = load_graph(model, backend_options=backend_options or None)
    expected = [oracle(model, case) for case in cases]
    groups = [slice(i, i + 1) for i in range(len(cases))] + [slice(0, len(cases))]
    for group in groups:
        pairs = zip(_run_merged(graph, cases[group]), _join(expected[group]), strict=True)
        for index, (actual, wanted) in enumerate(pairs):
            assert_same(
                actual, wanted, tolerance, f"output {index}, cases {group.start}:{group.stop}"
            )
