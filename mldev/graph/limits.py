"""How large a model may be. Each limit is far above what real models need."""

import math

from mldev.errors import ValidationError
from mldev.tensor import TensorInfo

MAX_FILE_BYTES = 1 << 31  # Neither a FlatBuffer nor a protobuf can be larger.
MAX_TENSOR_BYTES = 1 << 30
MAX_WORKLOADS = 20_000
MAX_OPERANDS = 200_000
"""Inputs and outputs, summed over a file's operators."""


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValidationError(f"{what}: {count:,} is above the limit of {limit:,}")


def check_tensor_size(tensor: TensorInfo) -> None:
    # An empty axis counts as 1: kernels still build tables for the other axes.
    size = math.prod(filter(None, tensor.shape)) * tensor.dtype.itemsize
    if size > MAX_TENSOR_BYTES:
        check_limit(f"bytes in tensor {tensor.name!r} ({tensor})", size, MAX_TENSOR_BYTES)
