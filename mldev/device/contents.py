"""What an object holds, and how to undo what merely reading it does.

As a rule, it holds what pickle would save. That is its class's own account of its state, and shows
private attributes and the data of extension types too.
"""

import array
import asyncio
import copyreg
import functools
import io
import os
import pickle
import sys
import tempfile
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np

Undo: TypeAlias = list[Callable[[], object]]
_Reader: TypeAlias = Callable[[Any, Undo], list[Any] | None]

_LEFT_OUT: tuple[Any, ...] = None, None, None  # What `__reduce__` need not return.
_BUFFERS = bytearray, memoryview, array.array, pickle.PickleBuffer, np.void
_FILES = io.IOBase, tempfile._TemporaryFileWrapper  # That of `NamedTemporaryFile`.
_UPLOADS = io.BytesIO, tempfile.SpooledTemporaryFile
# Parts of the program, which hold none of an item's data.
_FIXTURES: Any = (
    *(type, types.ModuleType, types.CodeType, np.dtype, asyncio.AbstractEventLoop),
    *(weakref.ref, *weakref.ProxyTypes, type(threading.Lock()), type(threading.RLock())),
)


def contents_of(value: object, is_item: bool, undo: Undo) -> list[Any] | None:
    """The objects that make up its state, or None if nobody can tell. It may raise anything."""
    kind: Any = type(value)
    read = _reader(kind)
    if read is _of_file and (is_item or issubclass(kind, _UPLOADS)):  # Others may be anybody's.
        _wind_back(value, undo)
    return read(value, undo)


@functools.lru_cache(256)
def _reader(kind: Any) -> _Reader:
    bases = {f"{base.__module__}.{base.__name__}" for base in kind.__mro__}
    if issubclass(kind, _FIXTURES):
        return lambda value, _: [id(value)]
    if issubclass(kind, _BUFFERS):
        return lambda value, _: [np.asarray(value)]
    if issubclass(kind, _FILES):
        return _of_file
    if issubclass(kind, Iterator):
        return lambda *_: None  # Its source may be used up while it looks the same.
    if issubclass(kind, asyncio.Future):
        return lambda future, _: [id(future), future.done()]
    if kind is types.FunctionType:
        return _of_function
    if kind is types.MappingProxyType:
        return lambda mapping, _: [dict(mapping)]
    if "torch.Tensor" in bases:
        return _of_tensor
    if "PIL.Image.Image" in bases:
        return _of_image
    fields = {name: field for base in kind.__mro__[::-1] for name, field in vars(base).items()}
    caches = [name for name, field in fields.items() if type(field) is functools.cached_property]
    reduce = copyreg.dispatch_table.get(kind) or (lambda value: kind.__reduce_ex__(value, 5))
    return partial(_of_instance, reduce, caches)


def _of_instance(reduce: Any, caches: list[str], value: Any, undo: Undo) -> list[Any]:
    attributes = getattr(value, "__dict__", {})
    for name in caches:
        if name not in attributes:
            undo.append(partial(attributes.pop, name, None))
    recipe: str | tuple[Any, ...] = reduce(value)
    if isinstance(recipe, str):  # It is a global.
        return [id(value)]
    arguments, state, elements, pairs = (recipe + _LEFT_OUT)[1:5]
    members = [*arguments, state, *(elements or ()), *(pairs or ())]
    if state is not attributes:  # A `Counter`, for one, leaves them out.
        members += [held for name, held in attributes.items() if not name.startswith("_")]
    return members


def _of_function(function: types.FunctionType, _: Undo) -> list[Any]:
    return [function.__code__, *(cell.cell_contents for cell in function.__closure__ or ())]


def _of_tensor(tensor: Any, _: Undo) -> list[Any]:
    try:
        return [tensor.detach().numpy()]
    except TypeError:  # It is on a GPU, or of a type that NumPy lacks.
        return [id(tensor), tensor._version]  # This counts its changes in place.


def _wind_back(file: Any, undo: Undo) -> None:
    if not file.closed and file.readable():
        undo.append(partial(file.seek, file.tell()))


def _of_file(file: Any, _: Undo) -> list[Any] | None:
    if file.closed:
        return []
    if not file.seekable():
        return None
    inner = getattr(file, "_file", file)  # A spooled file would go to disk for its number.
    if isinstance(inner, io.BytesIO | io.StringIO):
        return [file.tell(), inner.getvalue()]
    if file.writable():
        status = os.fstat(inner.fileno())
        return [file.tell(), status.st_size, status.st_mtime_ns]
    return [file.tell()]


def _of_image(image: Any, undo: Undo) -> list[Any] | None:
    """Pillow decodes a file at its first use. If that raises, the next use gets wrong pixels."""
    if not _is_decoded(image):
        undo.append(partial(_open_again, image, image.filename or image.fp, _header(image)))
        return _header(image)
    if getattr(image, "tile", None):  # Another frame is still to be decoded.
        return None
    pixels = np.frombuffer(bytearray(image.tobytes()), np.uint8)
    return [image.mode, image.size, image.info, image.getpalette(), pixels]


def _is_decoded(image: Any) -> bool:
    return vars(image).get("_im", vars(image).get("im")) is not None  # The latter until Pillow 11.


def _header(image: Any) -> list[Any]:
    return [image.mode, image.size, image.tell(), dict(image.info)]


def _open_again(image: Any, source: Any, header: list[Any]) -> None:
    if _is_decoded(image):
        with sys.modules["PIL.Image"].open(source) as fresh:
            if _header(fresh) == header:
                image.__dict__, fresh.__dict__ = fresh.__dict__, image.__dict__
