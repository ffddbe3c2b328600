"""The tone classifier. Its weights are designed, not trained.

`filters` correlates a clip with each tone at eight phases and keeps the positive results.
`levels` sums those of each tone, which gives its strength at any phase. `scores` is their softmax.
"""

import importlib
from typing import Any

import numpy as np

from mldev.conversions import quantize
from mldev.tensor import Array, TensorInfo

TONES = (697, 770, 852, 941, 1209, 1336, 1477, 1633)
"""The frequency of each class in Hz: the eight of a telephone's keypad."""

_SAMPLE_RATE = 8000
_CLIP_LENGTH = 128
_PHASES = 8
_AUDIO = TensorInfo((1, _CLIP_LENGTH), "int8", 1 / 128, name="audio")


def tone_samples(count: int, seed: int = 0) -> tuple[Array, Array]:
    """Make `count` noisy clips, each of one tone at a random phase and loudness.

    Returns the model's int8 input, of shape `(count, 128)`, and each clip's index in `TONES`.
    """
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(TONES), size=count)
    tones = _waves(np.take(TONES, labels), rng.uniform(0, 2 * np.pi, count))
    audio = rng.uniform(0.08, 0.4, (count, 1)) * tones + rng.normal(0, 0.2, tones.shape)
    return quantize(audio, _AUDIO.dtype, _AUDIO.scale), labels


def tones_model() -> bytes:
    """The .tflite file: int8 `audio` (1, 128) in, int8 `scores` (1, 8) out."""
    import flatbuffers

    # Circle's tables for these operators are TFLite's.
    circle: Any = importlib.import_module("circle_schema.v0_10.circle")

    classes, width = len(TONES), len(TONES) * _PHASES
    phases = np.tile(np.arange(_PHASES) * 2 * np.pi / _PHASES, classes)
    filters = TensorInfo((1, width), "int8", 0.5 / 255, -128, name="filters")
    levels = TensorInfo((1, classes), "int8", 0.2, -128, name="levels")
    scores = TensorInfo((1, classes), "int8", 1 / 256, -128, name="scores")

    graph = circle.SubGraph.SubGraphT()
    graph.name, graph.tensors, graph.operators = "tones", [], []
    model = circle.Model.ModelT()
    model.version, model.description, model.subgraphs = 3, "mldev tone classifier", [graph]
    model.buffers, model.operatorCodes = [circle.Buffer.BufferT()], []

    def add_tensor(info: TensorInfo, data: Array | None = None) -> int:
        tensor = circle.Tensor.TensorT()
        tensor.name, tensor.shape = info.name, list(info.shape)
        tensor.type = getattr(circle.TensorType.TensorType, info.dtype.name.upper())
        tensor.quantization = circle.QuantizationParameters.QuantizationParametersT()
        tensor.quantization.scale, tensor.quantization.zeroPoint = [info.scale], [info.zero_point]
        if data is not None:
            tensor.buffer = len(model.buffers)
            model.buffers.append(circle.Buffer.BufferT())
            model.buffers[-1].data = np.frombuffer(data.tobytes(), np.uint8)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def add_operator(name: str, options: Any, inputs: list[int], output: TensorInfo) -> int:
        number = getattr(circle.BuiltinOperator.BuiltinOperator, name)
        code = circle.OperatorCode.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = number
        operator = circle.Operator.OperatorT()
        operator.opcodeIndex, operator.builtinOptions = len(model.operatorCodes), options
        operator.builtinOptionsType = getattr(
            circle.BuiltinOptions.BuiltinOptions, type(options).__name__.removesuffix("T")
        )
        result = add_tensor(output)
        operator.inputs, operator.outputs = inputs, [result]
        model.operatorCodes.append(code)
        graph.operators.append(operator)
        return result

    last = add_tensor(_AUDIO)
    graph.inputs = [last]
    for source, weights, output in (
        (_AUDIO, _waves(np.repeat(TONES, _PHASES), phases) * 2 / _CLIP_LENGTH, filters),
        (filters, np.kron(np.eye(classes), np.full(_PHASES, 40.0)), levels),
    ):
        scale = np.abs(weights).max() / 127
        inputs = [last]
        for role, data, step in (
            ("weights", quantize(weights, "int8", scale), scale),
            ("bias", np.zeros(len(weights), "<i4"), scale * source.scale),
        ):
            info = TensorInfo(data.shape, data.dtype, step, name=f"{output.name}/{role}")
            inputs.append(add_tensor(info, data))
        dense = circle.FullyConnectedOptions.FullyConnectedOptionsT()
        dense.fusedActivationFunction = circle.ActivationFunctionType.ActivationFunctionType.RELU
        last = add_operator("FULLY_CONNECTED", dense, inputs, output)
    softmax = circle.SoftmaxOptions.SoftmaxOptionsT()
    softmax.beta = 1.0
    graph.outputs = [add_operator("SOFTMAX", softmax, [last], scores)]

    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _waves(frequencies: Array, phases: Array) -> Array:
    times = np.arange(_CLIP_LENGTH) / _SAMPLE_RATE
    return np.asarray(np.cos(2 * np.pi * np.outer(frequencies, times) + phases[:, None]))
