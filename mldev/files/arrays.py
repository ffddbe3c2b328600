"""Reading and writing .npy and .npz files a piece at a time. Nothing is ever unpickled."""

import contextlib
import io
import math
import shutil
import stat
import tempfile
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import attrs
import numpy as np
from numpy.lib import format as npy

from mldev.errors import ValidationError
from mldev.files.outputs import atomic_write, is_stream
from mldev.tensor import MAX_RANK, Array

MAX_BYTES_IN_MEMORY = 2 << 30
"""The most that is read in one piece."""
MAX_ARRAYS = 100_000

_FORMAT = b"mldev arrays 1"
_ZIP_MAGIC = b"PK"
_LONGEST_HEADER = 4096
_DAMAGE: tuple[type[Exception], ...] = (
    *(ValueError, TypeError, IndexError, SyntaxError, tokenize.TokenError),  # NumPy's header
    *(EOFError, OSError, OverflowError, RuntimeError, zipfile.BadZipFile),  # zipfile
    zlib.error,
)
with contextlib.suppress(ImportError):  # Python is often built without it.
    from lzma import LZMAError

    _DAMAGE += (LZMAError,)


@attrs.frozen(kw_only=True)
class StoredArray:
    """An array in a file. Only its header has been read. `label` names it in messages."""

    label: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    _fortran_order: bool
    _offset: int
    _open: Callable[[], IO[bytes]]

    def read(self) -> Array:
        """The whole array, in this machine's byte order."""
        with self._data() as stream:
            flat = self._take(stream, math.prod(self.shape))
        return flat.reshape(self.shape, order="F" if self._fortran_order else "C")

    def pieces(self, nb_elements: int) -> Generator[Array, None, None]:
        """The elements in C order, as flat arrays of at most `nb_elements`."""
        total = math.prod(self.shape)
        if self._fortran_order:
            whole = self.read().ravel()
            yield from (whole[at : at + nb_elements] for at in range(0, total, nb_elements))
            return
        with self._data() as stream:
            for at in range(0, total, nb_elements):
                yield self._take(stream, min(nb_elements, total - at))

    @contextlib.contextmanager
    def _data(self) -> Iterator[IO[bytes]]:
        with _reading(self.label), self._open() as stream:
            stream.read(self._offset)  # From Python 3.12, a seek turns off a zip entry's CRC check.
            yield stream

    def _take(self, stream: IO[bytes], count: int) -> Array:
        # Checked only now, so that a file may hold other things beside the arrays in use.
        if self.dtype.kind not in "biufU":
            raise ValidationError(f"{self.label}: expected real numbers or text, got {self.dtype}")
        size = count * self.dtype.itemsize
        check_size(self.label, size)
        stored = np.frombuffer(stream.read(size), self.dtype, count)
        return stored.astype(self.dtype.newbyteorder("="), copy=False)


def check_size(label: str, size: int, limit: int = MAX_BYTES_IN_MEMORY) -> None:
    """Refuse to hold more than `limit` bytes in memory."""
    if size > limit:
        raise ValidationError(f"{label}: {size:,} bytes is above the limit of {limit:,}")


def file_size(path: Path) -> int:
    """The size of a regular file. A pipe or device has none, and could block for ever."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ValidationError(f"{path}: expected a regular file")
    return status.st_size


def is_array_file(path: Path) -> bool:
    """Whether the file starts as a .npy or .npz file does."""
    return _magic(path).startswith((npy.MAGIC_PREFIX, _ZIP_MAGIC))


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    """Yield the arrays of a .npz file by key, or the one of a .npy file by the file's stem."""
    magic = _magic(path)
    if magic == npy.MAGIC_PREFIX:
        yield {path.stem: _read_header(str(path), lambda: path.open("rb"), file_size(path))}
        return
    if not magic.startswith(_ZIP_MAGIC):
        found = f"one that starts with {magic!r}" if magic else "an empty one"
        raise ValidationError(f"{path}: expected a .npy or .npz file, got {found}")
    with _reading(str(path)):
        archive = zipfile.ZipFile(path)
    with archive:
        if len(archive.filelist) > MAX_ARRAYS:
            raise ValidationError(f"{path}: holds more than the limit of {MAX_ARRAYS:,} arrays")
        yield {
            (key := entry.filename[: -len(".npy")]): _read_header(
                f"{path}[{key}]", partial(archive.open, entry), entry.file_size
            )
            for entry in archive.filelist
            if is_visible(entry.filename) and entry.filename.lower().endswith(".npy")
        }


def map_array(path: Path) -> Array:
    """The array of a .npy file of any size, of which only the parts in use are read."""
    if _magic(path) != npy.MAGIC_PREFIX:
        raise ValidationError(f"{path} is not a .npy array")
    with open_arrays(path) as arrays, _reading(str(path)):
        (stored,) = arrays.values()
        if stored.dtype.hasobject:
            raise ValidationError(f"{path}: holds Python objects, which are never unpickled")
        order: Any = "F" if stored._fortran_order else "C"
        return np.memmap(path, stored.dtype, "r", stored._offset, stored.shape, order)


def is_visible(name: str) -> bool:
    """False for the "._" files in which macOS keeps another file's attributes."""
    return not name.rpartition("/")[2].startswith("._")


def _magic(path: Path) -> bytes:
    file_size(path)
    with path.open("rb") as stream:
        return stream.read(len(npy.MAGIC_PREFIX))


@contextlib.contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except ValidationError:
        raise
    except _DAMAGE as error:
        raise ValidationError(f"{label}: damaged or cut short ({error})") from error


def _read_header(label: str, open_stream: Callable[[], IO[bytes]], size: int) -> StoredArray:
    with _reading(label), open_stream() as whole, warnings.catch_warnings():
        stream = io.BytesIO(whole.read(_LONGEST_HEADER))
        warnings.simplefilter("ignore")  # NumPy remarks on old headers, and reads them.
        major, _ = npy.read_magic(stream)
        read = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
        offset = stream.tell()
    if len(shape) > MAX_RANK + 1 or not all(type(n) is int and 0 <= n < 1 << 40 for n in shape):
        raise ValidationError(f"{label}: the shape {shape} is not valid")
    expected = math.prod(shape) * dtype.itemsize
    if size - offset != expected and not dtype.hasobject:
        raise ValidationError(
            f"{label}: expected {expected} bytes of data for {dtype} {shape}, found {size - offset}"
        )
    return StoredArray(
        label=label,
        shape=shape,
        dtype=dtype,
        fortran_order=fortran_order,
        offset=offset,
        open=open_stream,
    )


class GrowingArray:
    """An array that grows along axis 0, in a temporary file."""

    def __init__(self, name: str, spool: IO[bytes]) -> None:
        self.name = name
        self.shape: tuple[int, ...] = ()
        self.dtype: np.dtype[Any] = np.dtype("float32")
        self._spool = spool

    def extend(self, rows: Array) -> None:
        if rows.dtype.kind not in "biuf":
            raise ValidationError(f"{self.name}: a .npy file cannot hold {rows.dtype}")
        if self.shape and rows.shape[1:] != self.shape[1:]:
            raise ValidationError(
                f"{self.name}: results of shapes {self.shape} and {rows.shape} cannot be joined"
            )
        self.shape = (len(rows) + (self.shape[0] if self.shape else 0), *rows.shape[1:])
        self.dtype = rows.dtype
        self._spool.write(rows.tobytes())

    def write_npy(self, stream: IO[bytes]) -> None:
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": self.shape}
        npy.write_array_header_1_0(stream, header)
        self._spool.seek(0)
        shutil.copyfileobj(self._spool, stream, 1 << 20)


@contextlib.contextmanager
def growing_arrays(path: Path, names: Sequence[str]) -> Iterator[list[GrowingArray]]:
    """Yield one array per name, and write them to a .npz or .npy file if the block ends well."""
    as_npz = path.suffix.lower() == ".npz"
    if len(names) > 1 and not as_npz:
        raise ValidationError(f"{path}: {len(names)} outputs need a .npz file")
    with atomic_write(path) as stream, contextlib.ExitStack() as spools:
        # Beside the result, since the system's temporary folder may be held in memory.
        folder = None if is_stream(path) else path.parent
        arrays = [
            GrowingArray(name, spools.enter_context(tempfile.TemporaryFile(dir=folder)))
            for name in names
        ]
        yield arrays
        if as_npz:
            _write_npz(stream, {array.name: array.write_npy for array in arrays})
        else:
            arrays[0].write_npy(stream)


def save_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `numpy.savez`, but atomic, and for any key."""
    writers = {
        key: partial(npy.write_array, array=array, allow_pickle=False)
        for key, array in arrays.items()
    }
    with atomic_write(path) as stream:
        _write_npz(stream, writers)


def _write_npz(stream: IO[bytes], writers: Mapping[str, Callable[[IO[bytes]], None]]) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = _FORMAT
        for key, write in writers.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                write(entry)
