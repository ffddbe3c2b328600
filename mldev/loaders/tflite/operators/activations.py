"""Activation functions, softmax and normalization."""

from mldev.descriptors.activations import (
    ActivationQueueDescriptor,
    L2NormalizationQueueDescriptor,
    LogSoftmaxQueueDescriptor,
    PreluQueueDescriptor,
    SoftmaxQueueDescriptor,
)
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import binding, option

_ACTIVATIONS = (
    *("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU"),
    *("ELU", "GELU", "HARD_SWISH", "LOGISTIC", "TANH"),
)


def _activation(operator: Operator) -> ActivationQueueDescriptor:
    operation = "gelu_tanh" if option(operator, "approximate") else operator.name.lower()
    alpha = option(operator, "alpha", 0.0)
    return ActivationQueueDescriptor(operation, alpha, rounding=operator.rounding)


def _l2_normalization(operator: Operator) -> L2NormalizationQueueDescriptor:
    if operator.activation:
        operator.unsupported(f"the fused activation {operator.activation}")
    return L2NormalizationQueueDescriptor()


OPERATORS: dict[str, Translator] = {
    **dict.fromkeys(_ACTIVATIONS, binding(_activation)),
    "PRELU": binding(lambda operator: PreluQueueDescriptor(rounding=operator.rounding)),
    "SOFTMAX": binding(lambda operator: SoftmaxQueueDescriptor(option(operator, "beta", 0.0))),
    "LOG_SOFTMAX": binding(lambda _: LogSoftmaxQueueDescriptor()),
    "L2_NORMALIZATION": binding(_l2_normalization),
}
