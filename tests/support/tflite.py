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
    """One tensor of a model. With several scales, `axis` is the quantized dimension.

    A size of None is free. The dtype "resource" is a variable's handle.
    """

    shape: tuple
    dtype: str = "float32"
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    data: np.ndarray | None = None
    name: str = ""
    variable: bool = False


def constant(values, dtype=None, scale=None, zero_point=0, axis=0):
    data = np.array(values, dtype)
    return Tensor(data.shape, data.dtype.name, scale, zero_point, axis, data)


class Op:
    """An operator. An input of None is left out (-1). `fields` are those of the options table.

    With bytes for `options`, it is the custom operator `name`.
    """

    def __init__(self, name, inputs, outputs, options=None, *, version=1, inner=(), **fields):
        self.intermediates = list(inner)
        self.name, self.inputs, self.outputs = name, list(inputs), list(outputs)
        self.options, self.version, self.fields = options, version, fields


def tensor_type(dtype):
    return getattr(
        schema.TensorType, ("resource" if dtype == "resource" else np.dtype(dtype).name).upper()
    )


def _write_tensor(tensor, index, buffers):
    written = schema.TensorT()
    written.name = tensor.name or f"t{index}"
    written.shape = [1 if size is None else int(size) for size in tensor.shape]
    if None in tuple(tensor.shape):
        written.shapeSignature = [-1 if size is None else size for size in tensor.shape]
    written.isVariable = tensor.variable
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
    is_custom = isinstance(op.options, bytes)
    code.builtinCode = getattr(schema.BuiltinOperator, "CUSTOM" if is_custom else op.name)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = op.version
    written = schema.OperatorT()
    written.opcodeIndex = len(codes)
    codes.append(code)
    written.inputs = [-1 if tensor is None else indices[tensor] for tensor in op.inputs]
    written.outputs = [indices[tensor] for tensor in op.outputs]
    written.intermediates = [indices[tensor] for tensor in op.intermediates] or None
    if is_custom:
        code.customCode, written.customOptions = op.name, list(op.options)
    elif op.options:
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
    model = schema.ModelT()
    model.version, model.subgraphs, model.signatureDefs = 3, [], None
    model.buffers, model.operatorCodes = [schema.BufferT()], []
    add_subgraph(model, *ops, inputs=inputs, outputs=outputs)
    return model


def add_subgraph(model, *ops, inputs=None, outputs=None):
    read = dict.fromkeys(tensor for op in ops for tensor in op.inputs if tensor is not None)
    written = dict.fromkeys(tensor for op in ops for tensor in op.outputs)
    if inputs is None:
        inputs = [t for t in read if t.data is None and t not in written and not t.variable]
    if outputs is None:
        outputs = [tensor for tensor in written if tensor not in read]
    inner = [tensor for op in ops for tensor in op.intermediates]
    indices = {t: i for i, t in enumerate(dict.fromkeys([*inputs, *read, *written, *inner]))}

    graph = schema.SubGraphT()
    graph.tensors = [_write_tensor(tensor, i, model.buffers) for tensor, i in indices.items()]
    graph.operators = [_write_operator(op, indices, model.operatorCodes) for op in ops]
    graph.inputs = [indices[tensor] for tensor in inputs]
    graph.outputs = [indices[tensor] for tensor in outputs]
    model.subgraphs.append(graph)


def add_signature(model, key, subgraph, inputs, outputs):
    """Name a subgraph's inputs and outputs. Converters list them by name, as this does."""
    graph, signature = model.subgraphs[subgraph], schema.SignatureDefT()
    signature.signatureKey, signature.subgraphIndex = key, subgraph
    signature.inputs, signature.outputs = (
        [schema.TensorMapT(*entry) for entry in sorted(zip(names, indices, strict=True))]
        for names, indices in [(inputs, graph.inputs), (outputs, graph.outputs)]
    )
    model.signatureDefs = [*(model.signatureDefs or ()), signature]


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


def _interpreter(model, kernels=OpResolverType.BUILTIN_REF, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # LiteRT warns that preserving tensors is for debugging.
        return Interpreter(model_content=model, experimental_op_resolver_type=kernels, **settings)


def _invoke(interpreter, inputs):
    details = interpreter.get_input_details()
    for detail, value in zip(details, inputs, strict=True):
        if -1 in detail["shape_signature"] and tuple(detail["shape"]) != value.shape:
            interpreter.resize_tensor_input(detail["index"], value.shape)
    interpreter.allocate_tensors()  # It does nothing the second time, unless a shape has changed.
    for detail, value in zip(details, inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def reference(model, inputs, kernels=OpResolverType.BUILTIN_REF):
    """LiteRT's outputs for one case."""
    return _invoke(_interpreter(model, kernels), inputs)


def reference_stream(model, frames):
    """The outputs of one LiteRT interpreter for each frame in turn. A frame is a list of inputs."""
    interpreter = _interpreter(model)
    return [_invoke(interpreter, frame) for frame in frames]


def micro(model, inputs):
    """TFLite Micro's first output for one case. The test is skipped where it has no wheel."""
    return micro_stream(model, [inputs])[0]


def micro_stream(model, frames):
    import pytest

    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(model, arena_size=1 << 20)
    results = []
    for frame in frames:
        for index, value in enumerate(frame):
            interpreter.set_input(value, index)
        interpreter.invoke()
        results.append([interpreter.get_output(0)])
    return results


def reference_tensors(model, inputs):
    """Every tensor that an operator writes in LiteRT for one case, by the file's index."""
    return reference_stream_tensors(model, [inputs])[0]


def reference_stream_tensors(model, frames):
    """The same for each step of a stream, with the variable tensors as the step leaves them."""
    interpreter = _interpreter(model, experimental_preserve_all_tensors=True)
    graph = schema.Model.GetRootAs(model).Subgraphs(0)
    operators = (graph.Operators(i) for i in range(graph.OperatorsLength()))
    written = [one.Outputs(at) for one in operators for at in range(one.OutputsLength())]
    tensors = map(graph.Tensors, range(graph.TensorsLength()))
    indices = [
        index
        for index, tensor in enumerate(tensors)
        if tensor.IsVariable() or (index in written and tensor.Type() != tensor_type("resource"))
    ]
    steps = []
    for frame in frames:
        _invoke(interpreter, frame)
        steps.append({index: interpreter.get_tensor(index) for index in indices})
    return steps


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


def assert_streams_match(graph, model, streams, *, tolerance=1e-5, oracle=reference_stream):
    """Streams that share each run give what an interpreter of their own gives, and what they give
    alone, bit for bit."""
    expected = [oracle(model, frames) for frames in streams]
    states, alone = [None] * len(streams), [None]
    for step, frames in enumerate(zip(*streams, strict=True)):
        outputs, states = graph.state.step(_join(frames), len(streams), states)
        wanted = _join([results[step] for results in expected])
        for actual, right in zip(outputs, wanted, strict=True):
            assert_same(actual, right, tolerance, f"step {step}")
        lone_outputs, alone = graph.state.step(_join(frames[:1]), 1, alone)
        for lone, merged in zip(lone_outputs, outputs, strict=True):
            assert_same(lone, merged[: len(lone)], 0, f"step {step} alone")
