"""Layers that keep their state in variable tensors."""

from mldev.descriptors.recurrent import (
    SvdfQueueDescriptor,
    UnidirectionalSequenceLstmQueueDescriptor,
)
from mldev.kernels.lstm import GATES
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import Translation, option

_LSTM_STATES = (18, 19)
_LSTM_PARTS = {
    **{1 + at: f"input_to_{gate}_weights" for at, gate in enumerate(GATES)},
    **{5 + at: f"recurrent_to_{gate}_weights" for at, gate in enumerate(GATES)},
    9: "cell_to_input_weights",
    10: "cell_to_forget_weights",
    11: "cell_to_output_weights",
    **{12 + at: f"{gate}_gate_bias" for at, gate in enumerate(GATES)},
    16: "projection_weights",
    17: "projection_bias",
    **{20 + at: f"{gate}_layer_norm_weights" for at, gate in enumerate(GATES)},
}
_SVDF_BIAS, _SVDF_STATE = 3, 4

UPDATED_INPUTS = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _LSTM_STATES, "SVDF": (_SVDF_STATE,)}
"""The inputs that TFLite changes in place. Their descriptors give them as further outputs."""


def _given(operator: Operator, position: int) -> bool:
    return any(operator.inputs[position : position + 1])


def _lstm(operator: Operator) -> Translation:
    if option(operator, "diagonalRecurrentTensors"):
        operator.unsupported("diagonal recurrent weights")
    parts = {at: name for at, name in _LSTM_PARTS.items() if _given(operator, at)}
    descriptor = UnidirectionalSequenceLstmQueueDescriptor(
        parts=tuple(parts.values()),
        activation=operator.activation,
        cell_clip=option(operator, "cellClip"),
        projection_clip=option(operator, "projClip"),
        time_major=option(operator, "timeMajor", False),
        asymmetric_quantize_inputs=option(operator, "asymmetricQuantizeInputs", False),
        intermediates=operator.intermediates,
    )
    return descriptor, (0, *_LSTM_STATES, *parts)


def _svdf(operator: Operator) -> Translation:
    descriptor = SvdfQueueDescriptor(
        rank=option(operator, "rank"),
        activation=operator.activation,
        asymmetric_quantize_inputs=option(operator, "asymmetricQuantizeInputs", False),
    )
    return descriptor, (0, _SVDF_STATE, 1, 2, *[_SVDF_BIAS] * _given(operator, _SVDF_BIAS))


OPERATORS: dict[str, Translator] = {"UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm, "SVDF": _svdf}
