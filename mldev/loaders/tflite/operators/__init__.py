"""Translators from TFLite operators to descriptors, one family a file."""

from mldev.loaders.tflite.operator import Translator
from mldev.loaders.tflite.operators import concatenation

OPERATORS: dict[str, Translator] = {
    **concatenation.OPERATORS,
}
