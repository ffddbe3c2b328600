"""Conversions between types."""

from mldev.descriptors.quantization import (
    CastQueueDescriptor,
    DequantizeQueueDescriptor,
    QuantizeQueueDescriptor,
)
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import binding


def _quantize(operator: Operator) -> QuantizeQueueDescriptor:
    output = operator.outputs[0]
    return QuantizeQueueDescriptor(output.dtype.name, output.scale or 1.0, output.zero_point)


OPERATORS: dict[str, Translator] = {
    "QUANTIZE": binding(_quantize),
    "DEQUANTIZE": binding(lambda _: DequantizeQueueDescriptor()),
    "CAST": binding(lambda operator: CastQueueDescriptor(operator.outputs[0].dtype.name)),
}
