"""Translators from TFLite operators to descriptors, one family a file."""

from mldev.loaders.tflite.operator import Translator
from mldev.loaders.tflite.operators import (
    activations,
    arithmetic,
    concatenation,
    constants,
    custom,
    indexing,
    layers,
    movement,
    quantization,
    recurrent,
    reductions,
    resize,
    spectra,
)

OPERATORS: dict[str, Translator] = {
    **activations.OPERATORS,
    **arithmetic.OPERATORS,
    **concatenation.OPERATORS,
    **constants.OPERATORS,
    **custom.OPERATORS,
    **indexing.OPERATORS,
    **layers.OPERATORS,
    **movement.OPERATORS,
    **quantization.OPERATORS,
    **recurrent.OPERATORS,
    **reductions.OPERATORS,
    **resize.OPERATORS,
    **spectra.OPERATORS,
}
