"""Writing files so that none is lost, and an interruption never leaves half of one."""

import contextlib
import errno
import os
import shutil
import stat
import sys
import uuid
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from mldev.errors import ValidationError

AnyPath: TypeAlias = str | os.PathLike[str]

_partial_files: set[Path] = set()


def check_outputs(outputs: Iterable[AnyPath], inputs: Iterable[AnyPath]) -> None:
    """Refuse an output that is an input or another output, under any name or link."""
    read = {_identity(path): path for path in inputs}
    written: dict[Hashable, AnyPath] = {}
    for path in outputs:
        if (identity := _identity(path)) is None:
            continue
        if identity in read:
            raise ValidationError(
                f"{path}: this output would overwrite {read[identity]}, which is an input; "
                "choose another name"
            )
        other = written.get(identity)
        # An open descriptor is appended to, so outputs can share one.
        if other is not None and None in (descriptor_of(path), descriptor_of(other)):
            raise ValidationError(
                f"{path}: this output would overwrite {other}, which is an output too; "
                "choose another name"
            )
        written[identity] = path


def _identity(path: AnyPath) -> Hashable:
    """Equal for all the names of one file. None for a pipe or a device, which keeps nothing."""
    # Resolved first, as `atomic_write` does: "missing/../file" is a name of "file" to it.
    for name in path, os.path.realpath(path):
        try:
            status = os.stat(name)
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise
        else:
            return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return os.path.normcase(name)


def descriptor_of(path: AnyPath) -> int | None:
    """The open file descriptor that a name such as /dev/stdout or /dev/fd/3 stands for."""
    link, seen = Path(path), set()
    while (link := Path(os.path.realpath(link.parent), link.name)) not in seen:
        if link.name.isdecimal() and str(link.parent) == os.path.realpath("/dev/fd"):
            return int(link.name)
        seen.add(link)
        if link.is_symlink():
            link = link.parent / link.readlink()
    return None


def is_stream(path: AnyPath) -> bool:
    """Whether `path` is written through and never replaced, as a pipe or /dev/stdout is."""
    return descriptor_of(path) is not None or (os.path.exists(path) and not os.path.isfile(path))


@contextlib.contextmanager
def atomic_write(path: AnyPath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only if the block ends well."""
    if is_stream(path):
        sys.stdout.flush()
        # Opening a descriptor's file anew would empty it, or write over what it gets later.
        descriptor = descriptor_of(path)
        with open(path if descriptor is None else os.dup(descriptor), "wb") as stream:
            yield stream
        return
    exists = isinstance(_identity(path), tuple)
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    _partial_files.add(partial)
    try:
        with partial.open("wb") as stream:
            yield stream
        if exists:
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.filename == str(partial):
            error.filename = os.fspath(path)
        raise
    finally:
        _discard(partial)


def discard_partial_files() -> None:
    """Remove what is being written, for a process that must exit without unwinding."""
    for partial in list(_partial_files):
        _discard(partial)


def _discard(partial: Path) -> None:
    with contextlib.suppress(OSError):
        partial.unlink()
    _partial_files.discard(partial)
