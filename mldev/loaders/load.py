"""Chooses the backend for a source, and turns every failure into a `ModelError`."""

import importlib
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from mldev.errors import ModelError
from mldev.graph import Graph
from mldev.graph.state import StateOption
from mldev.kernels.forks import no_fork
from mldev.loaders.source import FileSource, Format, Source, as_model_error, read_source

ModelSource: TypeAlias = FileSource | Graph


@attrs.frozen
class _Backend:
    module: str
    """Imported on first use. It has `load(source, options, signature, batched) -> Graph`."""
    formats: tuple[Format, ...]
    extra: str | None = None


# The first backend that reads a format is its default.
_BACKENDS = {
    "native": _Backend("mldev.loaders.tflite.native", ("tflite", "circle")),
    "litert": _Backend("mldev.loaders.litert", ("tflite",), extra="litert"),
    "onnxruntime": _Backend("mldev.loaders.onnx", ("onnx",), extra="onnx"),
}


def load_graph(
    source: ModelSource,
    backend: str | None = None,
    backend_options: Mapping[str, Any] | None = None,
    *,
    state: StateOption = None,
    batched: bool | None = None,
    signature: str | None = None,
) -> Graph:
    """Load the path or the bytes of a model. A `Graph` passes through, under `state` and `batched`.

    `state` is "reset", which starts each sample afresh, or maps the names of inputs to the outputs
    that feed them in the next step. `batched=False` makes each op one batch, of tensors that go to
    the model as they are. `signature` chooses one of a TFLite file's.

    It blocks, and raises `ModelError` with the cause.
    """
    if not isinstance(batched, bool | None):
        raise ModelError(f"batched: expected True, False or None, got {batched!r}")
    if isinstance(source, Graph):
        if backend not in (None, source.backend) or backend_options or signature is not None:
            raise ModelError(
                f"{source.name!r} is already a {source.backend} graph, "
                "so backend, backend_options and signature do not apply to it"
            )
        with as_model_error(repr(source.name)):
            return source.with_options(state=state, batched=batched)
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise ModelError(
            f"expected a path, bytes or a Graph, got {type(source).__name__}"
            + ("; wrap a function with Graph.from_function" if callable(source) else "")
        )
    label = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model's bytes"
    with as_model_error(label):
        file = read_source(source)
        graph: Graph = _backend_module(backend, file).load(
            file, backend_options, signature, batched
        )
        return graph.with_options(state=state)


def _backend_module(name: str | None, source: Source) -> Any:
    readers = [key for key, backend in _BACKENDS.items() if source.format in backend.formats]
    name = readers[0] if name is None else name
    if name not in tuple(_BACKENDS):
        raise ModelError(f"backend: expected {' or '.join(map(repr, _BACKENDS))}, got {name!r}")
    if name not in readers:
        raise ModelError(
            f'the {name} backend cannot read .{source.format} files; use backend="{readers[0]}"'
        )
    backend = _BACKENDS[name]
    try:
        with no_fork:
            return importlib.import_module(backend.module)
    except ImportError as error:
        if backend.extra is None:
            raise
        raise ModelError(
            f"the {name} backend is not installed ({error}); "
            f'run `pip install ".[{backend.extra}]"` in a clone of mldev'
        ) from error
