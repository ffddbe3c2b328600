"""Operators that take indices as data."""

from mldev.descriptors.indexing import (
    EmbeddingLookupQueueDescriptor,
    GatherNdQueueDescriptor,
    GatherQueueDescriptor,
    OneHotQueueDescriptor,
)
from mldev.loaders.tflite.operator import Translator
from mldev.loaders.tflite.operators.binding import binding, option

OPERATORS: dict[str, Translator] = {
    "GATHER": binding(
        lambda op: GatherQueueDescriptor(option(op, "axis"), option(op, "batchDims"))
    ),
    "GATHER_ND": binding(lambda _: GatherNdQueueDescriptor()),
    "EMBEDDING_LOOKUP": binding(lambda _: EmbeddingLookupQueueDescriptor(), data=(1, 0)),
    "ONE_HOT": binding(lambda op: OneHotQueueDescriptor(axis=option(op, "axis")), depth=1),
}
