"""What the backends that call another runtime have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from mldev.errors import ErrorCode, ModelError, OpError, ValidationError
from mldev.graph import Graph
from mldev.graph.boundary import boundary_infos
from mldev.loaders.source import Source, as_model_error
from mldev.tensor import Array, TensorInfo

Call = Callable[..., Sequence[Any]]
"""Takes one array for each input, and returns one for each output."""


def runtime_graph(
    call: Call,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    *,
    source: Source,
    version: str,
    backend: str,
    independent_rows: bool,
    reload: Callable[[Source], Graph],
) -> Graph:
    """A graph of one PreCompiled workload. Being opaque, its parameters are the whole file."""
    graph = Graph.from_function(
        lambda *arrays: tuple(call(*arrays)),
        inputs,
        outputs,
        concurrent=True,
        name=source.name,
        version=version,
    )

    def rebuild(weights: Sequence[Array]) -> Graph:
        try:
            with as_model_error("the params"):
                new = reload(Source(weights[0].tobytes(), source.path))
        except ModelError as error:
            raise ValidationError(str(error)) from error
        if (new.input_infos, new.output_infos) != (graph.input_infos, graph.output_infos):
            raise ValidationError("params: the new model has other inputs or outputs")
        return attrs.evolve(new, name=graph.name, version=version)

    return attrs.evolve(
        graph,
        backend=backend,
        independent_rows=independent_rows,
        weights=(np.frombuffer(source.data, np.uint8),),
        rebuild=rebuild,
        recipe=lambda batched: reload(source),
    )


def group_by_group(call: Call, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> Call:
    """Extend a call that takes only the declared shapes to any number of them."""
    shown_inputs, shown_outputs = boundary_infos(inputs, "input"), boundary_infos(outputs, "output")
    rows = shown_inputs[0].shape[0]

    def call_each(*arrays: Array) -> list[Array]:
        groups = len(arrays[0]) // rows
        split = [
            array.reshape(groups, len(array) // groups, *array.shape[1:])
            if info.rank
            else [array[group, ...] for group in range(groups)]
            for array, info in zip(arrays, inputs, strict=True)
        ]
        return list(map(_joined, zip(*map(call, *split), strict=True), shown_outputs))

    return call_each


def _joined(parts: Sequence[Any], output: TensorInfo) -> Array:
    if np.ndim(parts[0]) == 0:
        return np.stack(parts)
    # Each is checked, as two wrong counts could add up to the right one.
    if wrong := set(map(len, parts)) - {output.shape[0]}:
        raise OpError(
            ErrorCode.INVALID_OUTPUT,
            f"output {output.name!r}: expected {output.shape[0]} row(s), got {wrong.pop()}",
        )
    return np.concatenate(parts)


def blank_inputs(inputs: Sequence[TensorInfo]) -> list[Array]:
    """Data for a trial run, which shows output shapes that the file leaves open."""
    return [
        np.full([size or 1 for size in info.shape], "" if info.dtype.hasobject else 0, info.dtype)
        for info in inputs
    ]
