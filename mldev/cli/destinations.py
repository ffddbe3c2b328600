"""The check that every command makes of its output files, before it starts to work."""

import mmap
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from mldev.errors import ValidationError
from mldev.files.external_weights import weight_files
from mldev.files.outputs import check_outputs, descriptor_of, is_stream


def claim(outputs: Iterable[Path | None], inputs: Iterable[Path] = ()) -> None:
    """Refuse outputs that would replace an input or each other.

    If one of them is standard output, what the command prints moves to standard error.
    """
    if not (wanted := [path for path in outputs if path is not None]):
        return
    check_outputs(wanted, [file for path in inputs for file in (path, *_weight_files(path))])
    if 1 in map(descriptor_of, wanted):
        sys.stdout = sys.stderr


def check_writable(option: str, path: Path | None) -> None:
    """Refuse now what would otherwise fail after a long run."""
    if path is None:
        return
    if path.is_dir() or not (is_stream(path) or os.access(path.parent, os.W_OK)):
        raise ValidationError(f"{option}: expected a file in a folder that is writable, got {path}")


def _weight_files(model: Path) -> Iterator[Path]:
    """The files beside an ONNX model in which it keeps its weights."""
    if model.suffix.lower() != ".onnx" or not model.is_file() or not model.stat().st_size:
        return
    with model.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        names = weight_files(data)
    yield from (model.parent / name for name in names)
