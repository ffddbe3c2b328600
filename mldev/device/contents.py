"""What an object holds, and how to undo what merely reading it does.

An instance holds its attributes, private ones too. Its own `__getstate__` is not asked, since that
may leave some out, or use up a stream. Only what an extension type hides is found as pickle would.
"""

import array
import asyncio
import contextlib
import copyreg
import functools
import io
import logging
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

from mldev.device.images import of_image
from mldev.device.marks import Equal, Undo

_Reader: TypeAlias = Callable[[Any, Undo], list[Any] | None]

_POINTER_BYTES = np.dtype(object).itemsize
_LEFT_OUT: tuple[Any, ...] = None, None, None  # What `__reduce__` need not return.
_BUFFERS = bytearray, memoryview, array.array, pickle.PickleBuffer, np.void
_FILES = io.IOBase, tempfile._TemporaryFileWrapper  # That of `NamedTemporaryFile`.
_UPLOADS = io.BytesIO, io.StringIO, tempfile.SpooledTemporaryFile, tempfile._TemporaryFileWrapper
# Parts of the program, which hold none of an item's data.
_FIXTURES: Any = (
    *(type, types.ModuleType, asyncio.AbstractEventLoop, logging.Logger),
    *(weakref.ref, *weakref.ProxyTypes, type(threading.Lock()), type(threading.RLock())),
)
_ARROW_DATA = {"Array", "ChunkedArray", "Table", "RecordBatch", "Scalar", "DataType"}
_KEEP_CACHES = {"pandas", "pathlib"}  # Reading changes their attributes, but not their pickles.
_QUICK_TO_PICKLE = {"numpy", "torch", "pydantic_core", *_KEEP_CACHES, *sys.stdlib_module_names}


def contents_of(value: object, is_item: bool, is_shared: bool, undo: Undo) -> list[Any] | None:
    """The objects that make up its state, or None if nobody can tell. It may raise anything."""
    kind: Any = type(value)
    return _reader(kind, is_item, is_shared)(value, undo)


@functools.lru_cache(256)
def _reader(kind: Any, is_item: bool, is_shared: bool) -> _Reader:
    """An item's caches and position are its own. Those that it leads to may be a whole app's."""
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in kind.__mro__}
    if issubclass(kind, _FIXTURES):
        return lambda value, _: [id(value)]
    if issubclass(kind, np.dtype) or any(("pyarrow", name) in bases for name in _ARROW_DATA):
        return lambda value, _: [Equal(value)]
    if issubclass(kind, _BUFFERS):
        return lambda value, _: [np.asarray(value)]
    if issubclass(kind, _FILES):
        return _of_own_file if is_item or issubclass(kind, _UPLOADS) else _of_file
    if issubclass(kind, Iterator):
        return _unknown  # Its source may be used up while it looks the same.
    if issubclass(kind, asyncio.Future):
        return lambda future, _: [id(future), future.done()]
    if kind is types.FunctionType:
        return _of_function
    if kind is types.MappingProxyType:
        return lambda mapping, _: [dict(mapping)]
    if ("torch", "Tensor") in bases:
        return _of_tensor
    if ("PIL", "Image") in bases:
        return of_image
    return _instance_reader(kind, {package for package, _ in bases}, is_item, is_shared)


def _instance_reader(kind: Any, packages: set[str], is_item: bool, is_shared: bool) -> _Reader:
    reduce = copyreg.dispatch_table.get(kind) or (lambda value: kind.__reduce_ex__(value, 5))
    if packages & _KEEP_CACHES:
        return lambda value, _: _pickled_parts(reduce, value)
    fields = {name: field for base in kind.__mro__[::-1] for name, field in vars(base).items()}
    caches = [name for name, field in fields.items() if type(field) is functools.cached_property]
    attributes = partial(
        _of_instance, kind.__dictoffset__ != 0, _slots(kind), caches if is_item else []
    )
    hiders = [base for base in kind.__mro__ if _hides_data(base)]
    if not hiders:
        return attributes
    if is_shared and hiders[-1].__module__.partition(".")[0] not in _QUICK_TO_PICKLE:
        return _unknown  # A tokenizer, say, would be written out for each run.
    return lambda value, undo: attributes(value, undo) + _pickled_parts(reduce, value)


def _slots(kind: type) -> list[Any]:
    fields = [vars(base).values() for base in kind.__mro__ if "__slots__" in vars(base)]
    return [field for own in fields for field in own if type(field) is types.MemberDescriptorType]


def _hides_data(kind: type) -> bool:
    """Whether an instance is larger than its attributes make it, which is pickle's own test."""
    nb_pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return kind.__basicsize__ > object.__basicsize__ + nb_pointers * _POINTER_BYTES


def _unknown(value: object, undo: Undo) -> None:
    return None


def _of_instance(
    has_dict: bool, slots: list[Any], caches: list[str], value: object, undo: Undo
) -> list[Any]:
    attributes = object.__getattribute__(value, "__dict__") if has_dict else {}
    for name in caches:
        if name not in attributes:
            undo.append(partial(attributes.pop, name, None))
    members = [*attributes, *attributes.values()]
    for slot in slots:
        with contextlib.suppress(AttributeError):
            members += slot.__name__, slot.__get__(value)
    return members


def _pickled_parts(reduce: Any, value: object) -> list[Any]:
    recipe: str | tuple[Any, ...] = reduce(value)
    if isinstance(recipe, str):  # It is a global.
        return [id(value)]
    arguments, state, elements, pairs = (recipe + _LEFT_OUT)[1:5]
    return [*arguments, state, *(elements or ()), *(pairs or ())]


def _of_function(function: types.FunctionType, _: Undo) -> list[Any]:
    return [id(function.__code__), *(cell.cell_contents for cell in function.__closure__ or ())]


def _of_tensor(tensor: Any, _: Undo) -> list[Any]:
    """It raises for one on a GPU. `numpy()` would keep a tensor from ever growing."""
    torch = sys.modules["torch"]
    bits = {1: torch.uint8, 2: torch.int16}.get(tensor.element_size())  # NumPy lacks bfloat16.
    data = np.from_dlpack(tensor.detach().view(bits or tensor.dtype))
    gradient = tensor.grad if tensor.is_leaf else None
    return [data, str(tensor.dtype), *tensor.shape, tensor.requires_grad, gradient, vars(tensor)]


def _of_own_file(file: Any, undo: Undo) -> list[Any] | None:
    members = _of_file(file, undo)
    if members and file.readable():
        undo.append(partial(_wind_back, file, *members))
    return members


def _wind_back(file: Any, position: int, *version: object) -> None:
    """But not one that has been written to, whose next write would then destroy data."""
    if _of_file(file, []) == [file.tell(), *version]:
        file.seek(position)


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
