"""Inputs for a model under test: the user's samples, or random ones."""

from collections.abc import Sequence

import numpy as np

from mldev.descriptors.memcopy import matches_after_axis_0
from mldev.errors import ValidationError
from mldev.graph import Graph
from mldev.graph.boundary import joined_shape
from mldev.samples import split_samples
from mldev.tensor import Array, TensorInfo

MAX_BYTES = 2**31


def sample_inputs(graph: Graph, inputs: Sequence[Array] | None, groups: int) -> list[Array]:
    """For each input, `groups` times its declared axis 0. Given samples repeat as needed.

    An unbatched model's are stacked on an axis of their own, which `as_op` takes off.
    """
    infos = graph.input_infos
    if groups * sum(info.size for info in infos) > MAX_BYTES:
        raise ValidationError(
            f"the inputs of {groups * graph.batch_step} batches are above the limit of "
            f"{MAX_BYTES >> 30} GiB"
        )
    if inputs is None:
        rng = np.random.default_rng(0)
        return [_random(info, _shape(graph, info, groups), rng) for info in infos]
    if not isinstance(inputs, list | tuple) or len(inputs) != len(infos):
        raise ValidationError(f"inputs: expected a list of {len(infos)} arrays, one for each input")
    arrays = [
        np.asarray(given, object if info.dtype == object else None)
        for given, info in zip(inputs, infos, strict=True)
    ]
    if graph.batched:
        return [_repeated(array, info, groups) for array, info in zip(arrays, infos, strict=True)]
    columns = zip(*split_samples(graph, arrays), strict=True)
    return [np.stack(column).take(range(groups), axis=0, mode="wrap") for column in columns]


def as_op(graph: Graph, samples: Sequence[Array]) -> tuple[Array, ...]:
    """An op's inputs, from its share of `sample_inputs`."""
    return tuple(samples if graph.batched else (array[0, ...] for array in samples))


def _shape(graph: Graph, info: TensorInfo, groups: int) -> tuple[int, ...]:
    return joined_shape(info.shape, groups) if graph.batched else (groups, *info.shape)


def _repeated(array: Array, info: TensorInfo, groups: int) -> Array:
    if not (
        matches_after_axis_0(array.shape, info.shape) and len(array) and array.dtype == info.dtype
    ):
        raise ValidationError(
            f"inputs: expected samples of {info} joined on axis 0, got {array.dtype} {array.shape}"
        )
    return array.take(range(groups * info.shape[0]), axis=0, mode="wrap")


def _random(info: TensorInfo, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if not info.is_static or info.dtype == object:
        raise ValidationError(
            f"inputs: {info.name} is {info}, so its time depends on the data; give typical samples"
        )
    if info.is_quantized:
        bounds = np.iinfo(info.dtype)
        return rng.integers(bounds.min, bounds.max, shape, info.dtype, endpoint=True)
    # Plain integers may be indices, and these become 0.
    return rng.random(shape, np.float32).astype(info.dtype)
