"""What the backends that call another runtime have in common."""

import atexit
import functools
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs
import numpy as np

from mldev.errors import ErrorCode, ModelError, OpError, ValidationError
from mldev.graph import Graph
from mldev.graph.boundary import boundary_infos
from mldev.graph.function import Function, Run
from mldev.loaders.source import Source, as_model_error
from mldev.tensor import Array, TensorInfo

Call = Callable[..., Sequence[Any]]
"""Takes one array for each input, and returns one for each output."""

Load = Callable[[Source, bool], Graph]
"""Loads a file in the same way, batched or not. It can be pickled."""

_Result = TypeVar("_Result")
_EXIT_PATIENCE = 10.0
_EXIT_POLL = 0.002
_running: set[object] = set()


def finishing_before_exit(call: Callable[..., _Result]) -> Callable[..., _Result]:
    """Python stops a thread that leaves C++ code during shutdown, and that aborts the process.

    So an exit waits for these calls, also for those that their ops have given up on.
    """

    @functools.wraps(call)
    def tracked(*arguments: Any) -> _Result:
        _running.add(token := object())
        try:
            return call(*arguments)
        finally:
            _running.discard(token)

    return tracked


@atexit.register
def wait_for_calls() -> None:
    deadline = time.monotonic() + _EXIT_PATIENCE
    while _running and time.monotonic() < deadline:
        time.sleep(_EXIT_POLL)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_running.clear)


def runtime_graph(
    call: Call,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    *,
    source: Source,
    load: Load,
    batched: bool,
    whole: bool,
    **fields: Any,
) -> Graph:
    """A graph of one PreCompiled workload. Being opaque, its parameters are the whole file.

    With `whole`, `call` takes any number of rows. `fields` are those of the `Graph`.
    """
    graph = Graph.from_function(call, inputs, outputs, concurrent=True, name=source.name)

    def rebuild(weights: Sequence[Array]) -> Graph:
        try:
            with as_model_error("the params"):
                new = load(Source(weights[0].tobytes(), source.path), batched)
        except ModelError as error:
            raise ValidationError(str(error)) from error
        if (new.input_infos, new.output_infos) != (graph.input_infos, graph.output_infos):
            raise ValidationError("params: the new model has other inputs or outputs")
        return attrs.evolve(new, name=graph.name, version=graph.version)

    # Another process may have no such file.
    portable = attrs.evolve(source, on_disk=False)
    graph = attrs.evolve(
        graph.with_options(batched=batched),
        run=runtime_run(call, inputs, outputs, batched=batched, whole=whole),
        weights=(np.frombuffer(source.data, np.uint8),),
        rebuild=rebuild,
        recipe=lambda batched: load(portable, batched),
        **fields,
    )
    return graph


def runtime_run(
    call: Call,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    *,
    batched: bool,
    whole: bool,
) -> Run:
    """The outputs' shapes are the runtime's to choose, whatever the file declares."""
    if batched:
        call = _with_rows(call) if whole else _group_by_group(call, inputs, outputs)
    run = Function(lambda *arrays: tuple(call(*arrays)), True).runner(outputs, batched=False)
    return finishing_before_exit(run)


def _with_rows(call: Call) -> Call:
    return lambda *arrays: [np.atleast_1d(y) if type(y) is np.ndarray else y for y in call(*arrays)]


def _group_by_group(
    call: Call, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> Call:
    """Extend a call that takes only the declared shapes to any number of them."""
    rows = boundary_infos(inputs[:1], "input")[0].shape[0]

    def call_each(*arrays: Array) -> list[Array]:
        groups = len(arrays[0]) // rows
        split = [
            array.reshape(groups, len(array) // groups, *array.shape[1:])
            if info.rank
            else [array[group, ...] for group in range(groups)]
            for array, info in zip(arrays, inputs, strict=False)
        ]
        optional = map(itertools.repeat, arrays[len(inputs) :])
        return list(map(_joined, zip(*map(call, *split, *optional), strict=True), outputs))

    return call_each


def _joined(parts: Sequence[Any], output: TensorInfo) -> Array:
    # Each is checked, as two wrong counts could add up to the right one.
    if len(shapes := set(map(np.shape, parts))) > 1:
        raise OpError(
            ErrorCode.INVALID_OUTPUT,
            f"output {output.name!r}: batches of shapes {sorted(shapes)} cannot be joined",
        )
    return np.concatenate(parts) if shapes.pop() else np.stack(parts)


def blank_inputs(inputs: Sequence[TensorInfo]) -> list[Array]:
    """Data for a trial run, which shows output shapes that the file leaves open."""
    return [
        np.full([size or 1 for size in info.shape], "" if info.dtype.hasobject else 0, info.dtype)
        for info in inputs
    ]
