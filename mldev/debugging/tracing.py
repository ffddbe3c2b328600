"""A trace with no device, and the two forms in which it is written."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import attrs
import numpy as np

from mldev.descriptors.debug import debug_line
from mldev.errors import ValidationError
from mldev.files.arrays import check_size, save_npz
from mldev.files.outputs import atomic_write
from mldev.graph import Graph, TraceRecord
from mldev.graph.graph import NativeCall
from mldev.graph.network import Network
from mldev.loaders import ModelSource, load_graph
from mldev.samples import SampleState, for_samples, open_samples, split_samples
from mldev.tensor import Array

_LONGEST_NAME_IN_KEY = 48


@attrs.frozen(eq=False)
class Trace:
    """The samples' tensors, each joined on axis 0. `inputs` include any state; `outputs` do not."""

    network: Network
    groups: int
    inputs: Sequence[Array]
    outputs: Sequence[int]
    records: list[TraceRecord]


def trace(model: ModelSource, *inputs: Array, state: SampleState = None) -> list[TraceRecord]:
    """As `Model.trace`, but blocking, and for any number of samples that fits in memory.

    A model with state needs `state="keep"`, if the samples are one stream, or `state="reset"`.
    """
    return trace_samples(for_samples(load_graph(model), state), inputs).records


def trace_samples(graph: Graph, inputs: Sequence[Array]) -> Trace:
    """For a graph with state, the samples are one stream."""
    inputs = list(map(np.atleast_1d if graph.batched else np.asarray, inputs))
    groups = _count_groups(graph, inputs)
    if graph.state is None and graph.independent_rows:
        calls = iter([graph.native_call(inputs, groups)])
    else:
        calls = _one_by_one(graph, split_samples(graph, inputs))
    first = next(calls)
    _check_trace_size(graph, first.network, groups)
    given, traces = zip(
        *((call.inputs, call.trace()) for call in chain([first], calls)), strict=True
    )
    records = [
        attrs.evolve(steps[0], value=_joined([record.value for record in steps]))
        for steps in zip(*traces, strict=True)
    ]
    inputs = list(map(_joined, zip(*given, strict=True)))
    return Trace(first.network, groups, inputs, first.outputs, records)


def _one_by_one(graph: Graph, samples: Sequence[Sequence[Array]]) -> Iterator[NativeCall]:
    state = None
    for sample in samples:
        yield graph.native_call(sample, 1, state)
        if graph.state is not None:
            _, (state,) = graph.state.step(sample, 1, [state])


def _joined(parts: Sequence[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(list(map(np.atleast_1d, parts)))


def read_inputs(graph: Graph, paths: Sequence[Path], *, convert_floats: bool) -> Sequence[Array]:
    """All the samples of some files, if their trace fits in memory."""
    with open_samples(graph, paths, convert_floats=convert_floats) as samples:
        _check_trace_size(graph, graph.network, samples.groups)
        (inputs,) = samples.read(samples.groups)
    return inputs


def _count_groups(graph: Graph, arrays: Sequence[Array]) -> int:
    """How many times the inputs hold their declared axis 0, or the tensors of an unbatched op."""
    declared = graph.input_infos
    groups, shapes = 1, [info.shape for info in declared]
    if graph.batched and arrays:
        groups = max(1, len(arrays[0]) // shapes[0][0])
        shapes = [(groups * rows, *rest) for rows, *rest in shapes]
    elif len(arrays) == len(declared):
        groups, shapes = len(split_samples(graph, arrays)), [array.shape for array in arrays]
    expected = [f"{info.dtype} {shape}" for info, shape in zip(declared, shapes, strict=True)]
    came = [f"{array.dtype} {array.shape}" for array in arrays]
    if came != expected:
        raise ValidationError(f"inputs: expected {', '.join(expected)}, got {', '.join(came)}")
    return groups


def _check_trace_size(graph: Graph, network: Network, groups: int) -> None:
    computed = [index for workload in network.workloads for index in workload.outputs]
    size = sum(network.tensors[index].size for index in (*network.inputs, *computed))
    check_size(f"a trace of {groups * graph.batch_step:,} samples", groups * size)


def trace_key(tensor_index: int, layer_name: str) -> str:
    """A tensor's key in a .npz trace. It is unique, and serves as a file name too."""
    return f"{tensor_index}_{as_identifier(layer_name)[:_LONGEST_NAME_IN_KEY]}"


def as_identifier(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def debug_lines(records: Sequence[TraceRecord], groups: int = 1) -> Iterator[str]:
    """Arm NN's lines for `groups` runs of the declared shapes, one run after another."""
    runs = [np.split(np.atleast_1d(record.value), groups) for record in records]
    for run in range(groups):
        for record, values in zip(records, runs, strict=True):
            yield debug_line(record.guid, record.layer_name, record.slot_index, values[run])


def save_trace(
    path: str | os.PathLike[str], records: Sequence[TraceRecord], groups: int = 1
) -> None:
    """Write a .npz file, or `debug_lines` if the path has another suffix."""
    suffix = Path(path).suffix.lower()
    if suffix == ".npy":
        raise ValidationError(f"{path}: a trace holds many tensors, so it needs a .npz file")
    if suffix == ".npz":
        save_npz(Path(path), {trace_key(r.tensor_index, r.layer_name): r.value for r in records})
        return
    with atomic_write(path) as stream:
        stream.writelines(f"{line}\n".encode() for line in debug_lines(records, groups))
