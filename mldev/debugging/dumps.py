"""Reading another runtime's tensors: a .npz file, a folder, or Arm NN's debug lines."""

import contextlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

import attrs
import numpy as np

from mldev.errors import ValidationError
from mldev.files.arrays import (
    MAX_ARRAYS,
    check_size,
    file_size,
    is_array_file,
    is_visible,
    open_arrays,
)
from mldev.tensor import Array

Dump: TypeAlias = str | os.PathLike[str] | Mapping[str, Array]

MAX_TEXT_BYTES = 1 << 30

# Arm NN leaves the name unescaped and prints nan and inf bare, so a JSON parser cannot read it.
_MARKER = '"layerGuid"'
_HEAD = re.compile(
    r'"layerGuid" *: *(\d{1,20}) *, *"layerName" *: *"(.{0,65536}?)" *, *'
    r'"outputSlot" *: *(\d{1,9}) *, *"shape" *: *\[([\d, ]{0,200})\][^\[]{0,200}"data" *: *\[',
    re.ASCII,
)
_NO_BRACKETS = str.maketrans("", "", "[]")


@attrs.frozen(kw_only=True, eq=False)
class Entry:
    """One tensor of a dump. Only a debug line has `guid` and `slot`.

    A raw file says nothing of its type and shape, so it is read as bytes. A folder's other files
    are `is_unread`, and matter only if they are named after a tensor.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    guid: int | None = None
    slot: int | None = None
    is_raw: bool = False
    is_unread: bool = False

    @property
    def is_text(self) -> bool:
        """Text holds six significant digits."""
        return self.slot is not None


@contextlib.contextmanager
def open_dump(dump: Dump) -> Iterator[list[Entry]]:
    """Yield a dump's tensors. Arrays in files are read only when asked for."""
    if isinstance(dump, Mapping):
        yield [
            Entry(name=str(name), shape=np.shape(value), read=partial(np.asarray, value))
            for name, value in dump.items()
        ]
        return
    path = Path(dump)
    with contextlib.ExitStack() as stack:
        entries = _open_folder(path, stack) if path.is_dir() else _open_file(path, stack)
        if all(entry.is_unread for entry in entries):
            raise ValidationError(
                f"{path}: holds no tensors; expected a .npz file, a folder of .npy or .bin files, "
                "or Arm NN's debug lines in UTF-8"
            )
        yield entries


def _open_folder(folder: Path, stack: contextlib.ExitStack) -> list[Entry]:
    entries: list[Entry] = []
    for path in sorted(folder.rglob("*")):
        if path.is_dir() or not is_visible(path.name):
            continue
        # A name with slashes in it may have become folders.
        parents = "".join(f"{part}/" for part in path.parent.relative_to(folder).parts)
        if path.suffix.lower() in (".npy", ".numpy"):  # Arm NN's .numpy files hold debug lines.
            entries += _open_file(path, stack, parents)
        elif path.suffix.lower() in (".bin", ".raw"):
            read = partial(np.fromfile, path, np.uint8)
            entries.append(
                Entry(name=parents + path.stem, shape=(file_size(path),), read=read, is_raw=True)
            )
        else:
            nothing = partial(np.empty, 0)
            entries.append(
                Entry(name=parents + path.stem, shape=(0,), read=nothing, is_unread=True)
            )
        _check_count(folder, len(entries))
    return entries


def _open_file(path: Path, stack: contextlib.ExitStack, prefix: str = "") -> list[Entry]:
    if not is_array_file(path):
        return _read_lines(path)
    return [
        Entry(name=prefix + name, shape=stored.shape, read=stored.read)
        for name, stored in stack.enter_context(open_arrays(path)).items()
    ]


def _read_lines(path: Path) -> list[Entry]:
    """Lines about other things are skipped. Those of one tensor are its samples, in order."""
    check_size(str(path), file_size(path), MAX_TEXT_BYTES)
    samples: defaultdict[tuple[int, str, int, tuple[int, ...]], list[Array]] = defaultdict(list)
    with path.open(encoding="utf-8-sig", errors="replace") as lines:
        for number, line in enumerate(lines, 1):
            if (start := line.find(_MARKER)) < 0:
                continue
            try:
                guid, name, slot, shape, values = _parse_line(line[start:])
            except ValueError as error:
                raise ValidationError(f"{path}, line {number}: {error}") from error
            samples[guid, name, slot, shape].append(values)
            _check_count(path, len(samples))
    return [
        Entry(
            name=name,
            shape=(shape[0] * len(values), *shape[1:]),
            read=partial(np.concatenate, values),
            guid=guid,
            slot=slot,
        )
        for (guid, name, slot, shape), values in samples.items()
    ]


def _parse_line(line: str) -> tuple[int, str, int, tuple[int, ...], Array]:
    if not (head := _HEAD.match(line)):
        raise ValueError("expected layerGuid, layerName, outputSlot, shape and data, in that order")
    data, closed, _ = line[head.end() :].partition("}")
    if not closed:
        raise ValueError("the line is cut short: it has no closing brace")
    shape = tuple(map(int, head[4].replace(",", " ").split())) or (1,)
    numbers = data.translate(_NO_BRACKETS)
    values = np.empty(0)
    if numbers.strip(", \t"):
        values = np.loadtxt([numbers], delimiter=",", comments=None, ndmin=1)
    if values.size != math.prod(shape):
        raise ValueError(f"expected {math.prod(shape)} values for shape {shape}, got {values.size}")
    name = head[2]
    with contextlib.suppress(ValueError):  # mldev escapes names, and Arm NN does not.
        name = json.loads(f'"{name}"')
    return int(head[1]), name, int(head[3]), shape, values


def _check_count(path: Path, count: int) -> None:
    if count > MAX_ARRAYS:
        raise ValidationError(f"{path}: holds more than the limit of {MAX_ARRAYS:,} tensors")
