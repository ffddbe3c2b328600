"""Translators from TFLite operators to descriptors, one family a file."""

from mldev.loaders.tflite.operator import Translator
from mldev.loaders.tflite.operators import (
    activations,
    arithmetic,
    concatenation,
    constants,
    indexing,
    layers,
    movement,
    quantization,
    reductions,
    resize,
    spectra,
)

OPERATORS: dict[str, Translator] = {
    **activations.OPERATORS,
    **arithmetic.OPERATORS,
    **concatenation.OPERATORS,
    **constants.OPERATORS,
    **indexing.OPERATORS,
    **layers.OPERATORS,
    **movement.OPERATORS,
    **quantization.OPERATORS,
    **reductions.OPERATORS,
    **resize.OPERATORS,
    **spectra.OPERATORS,
}
