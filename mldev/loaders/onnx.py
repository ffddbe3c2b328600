"""The onnxruntime backend."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from mldev.errors import ModelError
from mldev.graph import Graph
from mldev.graph.boundary import boundary_infos
from mldev.graph.graph import content_hash
from mldev.loaders.options import OnnxOptions, parse_options
from mldev.loaders.runtime import Call, blank_inputs, group_by_group, runtime_graph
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


def load(source: Source, options: Mapping[str, Any] | None) -> Graph:
    session = _open_session(source, parse_options(OnnxOptions, options))
    inputs = [_tensor_info(node) for node in session.get_inputs()]
    outputs = [_tensor_info(node) for node in session.get_outputs()]
    input_names, output_names = [info.name for info in inputs], [info.name for info in outputs]
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = _LOG_FATAL_ONLY  # A failure reaches its op, and need not be logged.

    def call(*arrays: Array) -> list[Any]:
        feed = dict(zip(input_names, arrays, strict=True))
        return session.run(output_names, feed, quiet)  # type: ignore[no-any-return]

    outputs = _with_known_ranks(call, inputs, outputs)
    # Should axis 0 be time and not batches, one call fails the check of its outputs' rows, where
    # a call for each row would give wrong results.
    takes_batches = all(None in info.shape[:1] for info in inputs)

    def call_with_scalars(*arrays: Array) -> list[Any]:
        return [np.atleast_1d(one) for one in call(*arrays)]

    whole = call if all(info.rank for info in outputs) else call_with_scalars
    version = session.get_modelmeta().version
    return runtime_graph(
        whole if takes_batches else group_by_group(call, inputs, outputs),
        inputs,
        outputs,
        source=source,
        version=content_hash([source.data]) if version in _UNSET_VERSIONS else str(version),
        backend="onnxruntime",
        independent_rows=False,
        reload=lambda changed: load(changed, options),
    )


def _open_session(source: Source, options: OnnxOptions) -> Any:
    # onnxruntime would only warn about a provider that it lacks, and use another.
    names = [one[0] if isinstance(one, tuple) else one for one in options.providers]
    available = onnxruntime.get_available_providers()
    if not names or any(name not in available for name in names):
        raise ModelError(f"backend option 'providers': expected some of {available}, got {names}")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads or 0
    if source.path is not None and not source.on_disk:
        settings.add_session_config_entry(_WEIGHTS_FOLDER, str(source.path.parent))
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


def _with_known_ranks(
    call: Call, inputs: list[TensorInfo], outputs: list[TensorInfo]
) -> list[TensorInfo]:
    """onnxruntime shows an unknown rank as it shows a scalar, so a trial run must tell."""
    if all(info.rank for info in outputs):
        return outputs
    boundary_infos(inputs, "input")  # Refuses oversized inputs before any is allocated.
    with contextlib.suppress(Exception):  # A model may reject blank data and still be sound.
        return [
            info.replace(shape=[*result.shape[:1], *[None] * (result.ndim - 1)])
            if not info.rank
            else info
            for info, result in zip(outputs, call(*blank_inputs(inputs)), strict=True)
        ]
    return outputs
