"""The onnxruntime backend."""

import atexit
import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnxruntime
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from mldev.errors import ModelError
from mldev.files.external_weights import WeightFile, read_weights, weight_files
from mldev.graph import Graph
from mldev.graph.boundary import boundary_infos
from mldev.graph.graph import content_hash
from mldev.loaders.axes import has_free_rows, is_batched
from mldev.loaders.options import OnnxOptions, parse_options
from mldev.loaders.runtime import (
    Call,
    blank_inputs,
    finishing_before_exit,
    runtime_graph,
    wait_for_calls,
)
from mldev.loaders.source import Source
from mldev.tensor import Array, TensorInfo

_DTYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(string)": "object",
    **{f"tensor({name})": name for name in ("bool", "float16")},
    **{f"tensor({u}int{n})": f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)},
}
_UNSET_VERSIONS = (0, np.iinfo(np.int64).max)
_LOG_FATAL_ONLY = 4
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
# Fields in onnx.proto.
_GRAPH, _FUNCTIONS, _NODE, _INPUT, _SPARSE_INITIALIZER = 7, 25, 1, 11, 15
_NAME, _TYPE, _TENSOR_TYPE, _SHAPE = 1, 2, 1, 2

_RUN_OPTIONS = onnxruntime.RunOptions()
_RUN_OPTIONS.log_severity_level = _LOG_FATAL_ONLY  # A failure reaches its op, and needs no log.


@atexit.register
def _end_abandoned_calls() -> None:
    _RUN_OPTIONS.terminate = True
    wait_for_calls()
    _RUN_OPTIONS.terminate = False


@finishing_before_exit
def load(
    source: Source, options: Mapping[str, Any] | None, signature: str | None, batched: bool | None
) -> Graph:
    if signature is not None:
        raise ModelError(f"signature: an ONNX model has none, got {signature!r}")
    settings = parse_options(OnnxOptions, options)
    source, weights = _with_weights(source)
    session = _open_session(source, weights, settings)
    inputs = [_tensor_info(node) for node in session.get_inputs()]
    outputs = [_tensor_info(node) for node in session.get_outputs()]
    optional = [
        _tensor_info(n) for n in session.get_overridable_initializers() if n.type in _DTYPES
    ]
    input_names = [info.name for info in inputs + optional]
    output_names = [info.name for info in outputs]

    def call(*arrays: Array | None) -> list[Any]:
        feed = {name: x for name, x in zip(input_names, arrays, strict=False) if x is not None}
        return session.run(output_names, feed, _RUN_OPTIONS)  # type: ignore[no-any-return]

    shapes, unranked = [info.shape for info in inputs], _unranked(source, inputs)
    if batched is None:
        batched = not unranked and is_batched(shapes)
    if not batched:
        inputs = [one.replace(shape=[None]) if one.name in unranked else one for one in inputs]
    content = [source.data, *(file.digest for file in (source.weight_files or {}).values())]
    version = session.get_modelmeta().version
    return runtime_graph(
        call,
        inputs,
        _with_known_ranks(call, inputs, outputs, batched),
        source=source,
        load=lambda changed, batched: load(changed, options, None, batched),
        batched=batched,
        whole=has_free_rows(shapes),
        version=content_hash(content) if version in _UNSET_VERSIONS else str(version),
        backend="onnxruntime",
        optional_infos=tuple(optional),
        unranked_inputs=frozenset() if batched else unranked,
    )


def _with_weights(source: Source) -> tuple[Source, dict[str, bytes]]:
    """A source that remembers its weight files, and their contents."""
    if source.weight_files is not None or source.path is None:
        return source, {name: file.read() for name, file in (source.weight_files or {}).items()}
    weights, folder = read_weights(source.data, source.path), source.path.parent
    files = {name: WeightFile.holding(content, folder / name) for name, content in weights.items()}
    return attrs.evolve(source, weight_files=files), weights


@contextlib.contextmanager
def _weights_folder(source: Source, weights: Mapping[str, bytes]) -> Iterator[str]:
    """onnxruntime takes only the main graph's weights from memory, and maps the others' files.

    A write to such a file would change the model or crash it. So it gets copies, which nobody can
    reach once they are mapped.
    """
    places = [(_GRAPH, _NODE), (_GRAPH, _SPARSE_INITIALIZER), (_FUNCTIONS,)] if weights else []
    parts = [part for place in places for part in _fields(source.data, *place)]
    if not (nested := weights.keys() & set().union(*map(weight_files, parts))):
        # With no folder, it would take any file of the right name from the working directory.
        yield os.devnull if source.path is None else str(source.path.parent)
        return
    if strays := [name for name in nested if Path(name).anchor or os.pardir in Path(name).parts]:
        raise ModelError(f"expected a path within its folder for its weights, got {strays[0]}")
    try:
        with tempfile.TemporaryDirectory(prefix="mldev-", ignore_cleanup_errors=True) as folder:
            for name in nested:
                (copy := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(weights[name])
            yield folder
    except OSError as error:
        raise ModelError(f"cannot copy its weights to a temporary file: {error}") from error


def _open_session(source: Source, weights: Mapping[str, bytes], options: OnnxOptions) -> Any:
    # onnxruntime would only warn about a provider that it lacks, and use another.
    names = [one[0] if isinstance(one, tuple) else one for one in options.providers]
    available = onnxruntime.get_available_providers()
    if not names or any(name not in available for name in names):
        raise ModelError(f"backend option 'providers': expected some of {available}, got {names}")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    if weights:
        files = [f"./{name}" for name in weights]  # It drops one "./", even if the model has it.
        contents = list(weights.values())
        settings.add_external_initializers_from_files_in_memory(
            files, contents, list(map(len, contents))
        )
    # Given the path, a provider finds the files that it has compiled the model to.
    by_path = source.on_disk and not weights
    with _weights_folder(source, weights) as folder:
        if not by_path:
            settings.add_session_config_entry(_WEIGHTS_FOLDER, folder)
        try:
            session = onnxruntime.InferenceSession(
                str(source.path) if by_path else source.data,
                settings,
                providers=options.providers,
                enable_fallback=False,
            )
        except Exception as error:  # Its exception types have no common base.
            cause = str(error).strip()
            if source.path is None and weight_files(source.data):
                cause += "; load a model with external weights by its path"
            raise ModelError(f"onnxruntime refused it: {cause}") from error
    session.disable_fallback()  # Older releases ignore the keyword.
    if failed := [name for name in names if name not in session.get_providers()]:
        raise ModelError(f"onnxruntime could not start {', '.join(failed)}")
    return session


def _tensor_info(node: Any) -> TensorInfo:
    if node.type.startswith("seq(map("):  # A classifier's ZipMap gives one dict for each row.
        return TensorInfo([None], object, name=node.name)
    if node.type not in _DTYPES:
        raise ModelError(f"{node.name!r} has the unsupported type {node.type}")
    shape = [size if isinstance(size, int) and size >= 0 else None for size in node.shape]
    return TensorInfo(shape, _DTYPES[node.type], name=node.name)


def _unranked(source: Source, inputs: list[TensorInfo]) -> frozenset[str]:
    """onnxruntime shows an unknown rank as it shows a scalar, so the file must tell."""
    if all(info.rank for info in inputs):
        return frozenset()
    shapeless = {
        _fields(entry, _NAME)[-1].decode(errors="replace")
        for entry in _fields(source.data, _GRAPH, _INPUT)
        if not _fields(entry, _TYPE, _TENSOR_TYPE, _SHAPE)
    }
    return frozenset(info.name for info in inputs if not info.rank and info.name in shapeless)


def _fields(message: bytes, number: int, *deeper: int) -> list[Any]:
    """The values at a path of field numbers. It needs no schema, and so no `onnx` package."""
    fields = UnknownFieldSet(Empty.FromString(message))
    values = [field.data for field in fields if field.field_number == number]
    return [one for value in values for one in _fields(value, *deeper)] if deeper else values


def _with_known_ranks(
    call: Call, inputs: list[TensorInfo], outputs: list[TensorInfo], batched: bool
) -> list[TensorInfo]:
    """A trial run tells the rank of an output that declares none."""
    if all(info.rank for info in outputs):
        return outputs
    boundary_infos(inputs, "input")  # Refuses oversized inputs before any is allocated.
    with contextlib.suppress(Exception):  # A model may reject blank data and still be sound.
        return [
            info.replace(
                shape=[None if axis or not batched else n for axis, n in enumerate(result.shape)]
            )
            if not info.rank
            else info
            for info, result in zip(outputs, call(*blank_inputs(inputs)), strict=True)
        ]
    return outputs
