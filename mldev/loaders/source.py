"""Reads a model's bytes, and tells its format from them."""

import contextlib
import os
import stat
from collections.abc import Iterator
from errno import ENOMEM
from pathlib import Path
from typing import Literal, TypeAlias

import attrs

from mldev.errors import MLDevError, ModelError
from mldev.files.external_weights import WeightFile
from mldev.graph.limits import MAX_FILE_BYTES, check_limit

Format: TypeAlias = Literal["tflite", "circle", "onnx"]
FileSource: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

_IDENTIFIERS: dict[bytes, Format] = {b"TFL3": "tflite", b"CIR0": "circle"}
_ONNX_START = b"\x08"  # The protobuf tag of ir_version, a model's first field.
_LFS_START = b"version https://git-lfs"


@attrs.frozen(eq=False)
class Source:
    data: bytes = attrs.field(repr=False)
    path: Path | None = None
    on_disk: bool = False
    """The file at `path` holds `data`, which is untrue once the parameters are replaced."""
    weight_files: dict[str, WeightFile] | None = attrs.field(default=None, repr=False)
    """Its external weights by name, once it has been loaded. Any later load gets the same."""

    @property
    def name(self) -> str:
        return "model" if self.path is None else self.path.stem

    @property
    def format(self) -> Format:
        if self.data[4:8] in _IDENTIFIERS:
            return _IDENTIFIERS[self.data[4:8]]
        if self.data.startswith(_ONNX_START):
            return "onnx"
        if not self.data:
            raise ModelError("the file is empty")
        if self.data.startswith(_LFS_START):
            raise ModelError("this is a Git LFS pointer; fetch the model with `git lfs pull`")
        raise ModelError(
            f"expected a .tflite, .circle or .onnx model, got a file that starts {self.data[:16]!r}"
        )


def read_source(source: FileSource) -> Source:
    if isinstance(source, bytes | bytearray | memoryview):
        check_limit("bytes in the file", memoryview(source).nbytes, MAX_FILE_BYTES)
        return Source(bytes(source))
    path = Path(source)
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            kind = "a directory" if path.is_dir() else "a device or pipe"
            raise ModelError(f"expected a model file, got {kind}")
        check_limit("bytes in the file", status.st_size, MAX_FILE_BYTES)
        return Source(path.read_bytes(), path.absolute(), on_disk=True)
    except OSError as error:
        raise ModelError(error.strerror or str(error), errno=error.errno) from error


@contextlib.contextmanager
def as_model_error(label: str) -> Iterator[None]:
    """Turn any failure to load into a `ModelError` that names the source."""
    try:
        yield
    except MLDevError as error:
        raise ModelError(f"cannot load {label}: {error}", errno=error.errno) from error
    except MemoryError as error:
        raise ModelError(f"cannot load {label}: out of memory ({error})", errno=ENOMEM) from error
    except Exception as error:
        # Nothing verifies a FlatBuffer, so damage can surface as almost any exception.
        cause = f"{type(error).__name__}: {error}"
        raise ModelError(f"cannot load {label}: it is truncated or damaged ({cause})") from error
