"""The onnxruntime backend."""

import atexit
import contextlib
import hashlib
import os
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np
import onnxruntime
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from mldev.errors import ModelError
from mldev.files.external_weights import weight_files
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
_GRAPH, _INPUT, _NAME, _TYPE, _TENSOR_TYPE, _SHAPE = 7, 11, 1, 2, 1, 2  # Fields in onnx.proto.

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
    settings, weights = parse_options(OnnxOptions, options), _map_weights(source)
    source = _with_same_weights(source, weights)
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
    content = [source.data, *source.weight_digests.values()]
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


def _map_weights(source: Source) -> dict[str, Array]:
    """The files that hold the model's weights. onnxruntime refuses one that is not among them."""
    if source.path is None:
        return {}
    # A download cache links a model and its weights to files in one other folder.
    folders = source.path.parent.resolve(), source.path.resolve().parent
    paths = {name: source.path.parent / name for name in sorted(weight_files(source.data))}
    return {
        name: np.memmap(path, mode="r") if path.stat().st_size else np.empty(0, np.uint8)
        for name, path in paths.items()
        if os.path.isfile(path) and any(map(path.resolve().is_relative_to, folders))
    }


def _with_same_weights(source: Source, weights: Mapping[str, Array]) -> Source:
    """A source that remembers its weight files, so that no later load of it gets other weights."""
    digests = {name: hashlib.sha256(content.data).digest() for name, content in weights.items()}
    for name, digest in digests.items():
        if source.weight_digests.get(name, digest) != digest:
            raise ModelError(f"its weights in {name} have changed since it was loaded")
    return attrs.evolve(source, weight_digests=digests)


def _open_session(source: Source, weights: Mapping[str, Array], options: OnnxOptions) -> Any:
    # onnxruntime would only warn about a provider that it lacks, and use another.
    names = [one[0] if isinstance(one, tuple) else one for one in options.providers]
    available = onnxruntime.get_available_providers()
    if not names or any(name not in available for name in names):
        raise ModelError(f"backend option 'providers': expected some of {available}, got {names}")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    if source.path is not None and not source.on_disk:
        settings.add_session_config_entry(_WEIGHTS_FOLDER, str(source.path.parent))
    if weights:  # It copies these. Files it would map, and a later write would change the model.
        files = [f"./{name}" for name in weights]  # It drops one "./", even if the model has it.
        contents = list(weights.values())
        settings.add_external_initializers_from_files_in_memory(
            files, contents, list(map(len, contents))
        )
    try:
        # Given the path, it finds external weight files beside the model.
        session = onnxruntime.InferenceSession(
            str(source.path) if source.on_disk else source.data,
            settings,
            providers=options.providers,
            enable_fallback=False,
        )
    except Exception as error:  # Its exception types have no common base.
        raise ModelError(f"onnxruntime refused it: {error}") from error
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
