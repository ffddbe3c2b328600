"""Reductions, running sums and the positions of extremes."""

from mldev.descriptors.reductions import (
    ArgMinMaxQueueDescriptor,
    CumulativeSumQueueDescriptor,
    MeanQueueDescriptor,
    ReduceQueueDescriptor,
    TopKQueueDescriptor,
)
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import binding, option

_REDUCTIONS = ("MEAN", "SUM", *(f"REDUCE_{name}" for name in ("PROD", "MAX", "MIN", "ANY", "ALL")))


def _reduce(operator: Operator) -> ReduceQueueDescriptor:
    keep_dims = option(operator, "keepDims", False)
    if operator.name == "MEAN":
        return MeanQueueDescriptor(keep_dims=keep_dims)
    return ReduceQueueDescriptor(operator.name.removeprefix("REDUCE_").lower(), keep_dims=keep_dims)


def _arg_extreme(operator: Operator) -> ArgMinMaxQueueDescriptor:
    operation = operator.name.removeprefix("ARG_").lower()
    return ArgMinMaxQueueDescriptor(operation, output_type=operator.outputs[0].dtype.name)


def _cumulative_sum(operator: Operator) -> CumulativeSumQueueDescriptor:
    return CumulativeSumQueueDescriptor(
        exclusive=option(operator, "exclusive", False), reverse=option(operator, "reverse", False)
    )


OPERATORS: dict[str, Translator] = {
    **dict.fromkeys(_REDUCTIONS, binding(_reduce, axis=1)),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), binding(_arg_extreme, axis=1)),
    "CUMSUM": binding(_cumulative_sum, axis=1),
    "TOPK_V2": binding(lambda _: TopKQueueDescriptor(), k=1),
}
