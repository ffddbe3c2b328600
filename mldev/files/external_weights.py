"""The files beside an ONNX model in which it keeps its weights."""

import hashlib
import mmap
import os
import re
from pathlib import Path
from typing import Any

import attrs

from mldev.errors import ModelError

# In ONNX's protobuf, the key "location" and then the length of a file's name, as a varint.
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")


def weight_files(model: bytes | mmap.mmap) -> set[str]:
    """As the model names them, relative to its folder."""
    names = set()
    for match in _LOCATION.finditer(model):
        size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
        names.add(model[match.end() : match.end() + size])
    return {os.fsdecode(name) for name in names if b"\0" not in name}


def read_weights(model: bytes, path: Path) -> dict[str, bytes]:
    """The files of the model at `path`, but for those that are missing or lie elsewhere."""
    # A download cache links a model and its weights to files in one other folder.
    folders = path.parent.resolve(), path.resolve().parent
    files = {name: path.parent / name for name in sorted(weight_files(model))}
    return {
        name: _read(file)
        for name, file in files.items()
        if os.path.isfile(file) and any(map(file.resolve().is_relative_to, folders))
    }


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        message = f"cannot read the weights in {file}: {error.strerror}"
        raise ModelError(message, errno=error.errno) from error


@attrs.frozen
class WeightFile:
    """What a file held at a load. Only a pickle keeps the content, since it may be very large."""

    path: Path
    digest: bytes
    _content: bytes | None = attrs.field(default=None, repr=False)

    @classmethod
    def holding(cls, content: bytes, path: Path) -> "WeightFile":
        return cls(path.absolute(), hashlib.sha256(content).digest())

    def read(self) -> bytes:
        if self._content is not None:
            return self._content
        if self.holding(content := _read(self.path), self.path) != self:
            raise ModelError(f"the weights in {self.path} have changed since the model was loaded")
        return content

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightFile, (self.path, self.digest, self.read())
