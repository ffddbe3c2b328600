"""Conversions between types."""

from mldev.descriptors.quantization import (
    CastQueueDescriptor,
    DequantizeQueueDescriptor,
    QuantizeQueueDescriptor,
)
from mldev.descriptors.spectra import ComplexPartQueueDescriptor
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import binding


def _quantize(operator: Operator) -> QuantizeQueueDescriptor:
    output = operator.outputs[0]
    return QuantizeQueueDescriptor(output.dtype.name, output.scale or 1.0, output.zero_point)


def _cast(operator: Operator) -> CastQueueDescriptor | ComplexPartQueueDescriptor:
    if any(tensor and tensor.dtype.kind == "c" for tensor in operator.inputs):
        return ComplexPartQueueDescriptor("real")
    return CastQueueDescriptor(operator.outputs[0].dtype.name)


OPERATORS: dict[str, Translator] = {
    "QUANTIZE": binding(_quantize),
    "DEQUANTIZE": binding(lambda _: DequantizeQueueDescriptor()),
    "CAST": binding(_cast),
}
