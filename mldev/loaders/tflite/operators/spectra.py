"""The Fourier transform, and the parts of complex numbers."""

from mldev.descriptors.spectra import ComplexPartQueueDescriptor, Rfft2dQueueDescriptor
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import binding


def _part(operator: Operator) -> ComplexPartQueueDescriptor:
    return ComplexPartQueueDescriptor(operator.name.removeprefix("COMPLEX_").lower())


OPERATORS: dict[str, Translator] = {
    "RFFT2D": binding(lambda _: Rfft2dQueueDescriptor(), fft_length=1),
    **dict.fromkeys(("COMPLEX_ABS", "REAL", "IMAG"), binding(_part)),
}
