"""A trace with no device, and the two forms in which it is written."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from mldev.descriptors.debug import debug_line
from mldev.errors import ValidationError
from mldev.files.arrays import check_size, save_npz
from mldev.files.outputs import atomic_write
from mldev.graph import Graph, TraceRecord
from mldev.loaders import ModelSource, load_graph
from mldev.samples import open_samples
from mldev.tensor import Array

_LONGEST_NAME_IN_KEY = 48


def trace(model: ModelSource, *inputs: Array) -> list[TraceRecord]:
    """As `Model.trace`, but blocking, and for any number of samples that fits in memory."""
    graph = load_graph(model)
    groups = count_groups(graph, inputs)
    _check_trace_size(graph, groups)
    return graph.trace(inputs, groups)


def read_inputs(graph: Graph, paths: Sequence[Path], *, convert_floats: bool) -> Sequence[Array]:
    """All the samples of some files, if their trace fits in memory."""
    with open_samples(graph, paths, convert_floats=convert_floats) as samples:
        _check_trace_size(graph, samples.groups)
        (inputs,) = samples.read(samples.groups)
    return inputs


def count_groups(graph: Graph, inputs: Sequence[Array]) -> int:
    """How many times the inputs hold their declared axis 0."""
    declared = graph.input_infos
    arrays = [np.atleast_1d(array) for array in inputs]
    groups = max(1, len(arrays[0]) // max(1, declared[0].shape[0])) if arrays and declared else 1
    expected = [f"{info.dtype} {(groups * info.shape[0], *info.shape[1:])}" for info in declared]
    came = [f"{array.dtype} {array.shape}" for array in arrays]
    if came != expected:
        raise ValidationError(f"inputs: expected {', '.join(expected)}, got {', '.join(came)}")
    return groups


def _check_trace_size(graph: Graph, groups: int) -> None:
    computed = [info for workload in graph.workloads for info in workload.info.output_infos]
    size = sum(info.size for info in (*graph.input_infos, *computed))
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
