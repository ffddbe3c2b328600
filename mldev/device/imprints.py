# cython: nonecheck=True
"""Tells whether a call has changed the objects that it was given, so that a retry would be wrong.

Objects cannot be copied as tensors are: one may lead to a whole application. So each gets a look at
the public data that is its own. The look runs none of the user's code.
"""

import array
import contextlib
import functools
import io
import tempfile
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from types import MemberDescriptorType
from typing import Any

import numpy as np

_MOST_MEMBERS = 100_000  # Of an op's items, and of all that they lead to.
_MOST_ARRAY_BYTES = 256 << 20
_COPIED_BYTES = 64 << 10  # Larger arrays are summed, which takes no memory.
_ROW_WORDS = 509  # A prime, so that no image's lines or channels keep step with the rows.

_CONSTANTS = frozenset({str, bytes, int, float, bool, complex, type(None)})
_FILES = io.IOBase, tempfile._TemporaryFileWrapper  # That of `NamedTemporaryFile`.
_UPLOADS = io.BytesIO, tempfile.SpooledTemporaryFile  # Another file in an item may be anybody's.
_SHARED = object()
_CONTAINERS = OrderedDict, dict, list, tuple, deque, set
_ndarray, _bytes_of = np.ndarray, np.ndarray.tobytes


class Imprints:
    """The items of a run's ops, as they were before its first try.

    An item may hold thousands of containers. So all is kept in two flat lists, which spares the
    garbage collector an object for each.
    """

    def __init__(self, owners: Sequence[object], items: Sequence[Iterable[object]]) -> None:
        self._members: list[Any] = []
        # For each value: its owner, itself, and its state or else where its members end.
        self._seen: list[Any] = []
        self._by_owner: defaultdict[object, list[Any]] = defaultdict(list)
        self._owner_of: dict[int, object] = {}  # By `id`, for what lies within the items.
        self._sizes: dict[object, int] = {}
        level: list[Any] = []
        for index in range(len(owners)):
            for item in items[index]:
                self._note(owners[index], item, level)
        self._nb_items = len(self._seen) // 3
        while level:
            level = self._descend(level)

    def _descend(self, level: list[Any]) -> list[Any]:
        """What several owners lead to, such as their tenant, is none's own and may change."""
        below: list[Any] = []
        for value in level:
            owner = self._owner_of[id(value)]
            if owner is not _SHARED:
                self._note(owner, value, below)
        return below

    def _note(self, owner: object, value: object, below: list[Any]) -> None:
        state = _state(value)
        if type(state) is list:
            size = self._sizes[owner] = self._sizes.get(owner, 0) + len(state)
            state = self._keep(owner, state, below) if size <= _MOST_MEMBERS else _unknown(value)
        if state is not None:
            self._seen.append(owner)
            self._seen.append(value)
            self._seen.append(state)

    def _keep(self, owner: object, members: list[Any], below: list[Any]) -> int:
        for member in members:
            self._members.append(member)
            if not _is_constant(member):
                key = id(member)
                if key not in self._owner_of:
                    self._owner_of[key] = owner
                    below.append(member)
                elif self._owner_of[key] is not owner:
                    self._owner_of[key] = _SHARED
        return len(self._members)

    def spoilt(self, owners: Iterable[object]) -> set[object]:
        """Those of `owners` whose items may have changed. Their own files are wound back."""
        if not self._by_owner:
            self._sort_by_owner()
        spoilt = set()
        for owner in owners:
            for value, state, is_item in self._by_owner[owner]:
                if issubclass(type(value), _FILES if is_item else _UPLOADS):
                    with contextlib.suppress(Exception):
                        value.seek(*state)
                if not _is_same(state, _state(value), True):
                    spoilt.add(owner)
        return spoilt

    def _sort_by_owner(self) -> None:
        start, seen = 0, iter(self._seen)
        for index, (owner, value, state) in enumerate(zip(seen, seen, seen, strict=True)):
            if type(state) is int:
                start, state = state, self._members[start:state]
            is_item = index < self._nb_items
            if is_item or self._owner_of[id(value)] is not _SHARED:
                self._by_owner[owner].append((value, state, is_item))


def _is_same(before: Any, now: Any, allows_copies: bool) -> bool:
    """Of two states. Starlette, for one, swaps a list for an equal one as it is read."""
    if type(before) is not list or type(now) is not list:
        return bool(now == before)
    return len(now) == len(before) and all(map(_is_kept, before, now, repeat(allows_copies)))


def _is_kept(before: Any, now: Any, allows_copy: bool) -> bool:
    if before is now or type(before) is not type(now):
        return before is now
    if allows_copy and type(now) is list:
        return _is_same(before, now, False)
    return _is_constant(now) and before == now


def _is_constant(value: object) -> bool:
    return type(type(value)) is type and type(value) in _CONSTANTS  # A metaclass may not hash.


def _state(value: Any) -> Any:
    """A list of its members, a tuple that changes with it, or None if nothing is watched."""
    if _is_constant(value):
        return None
    kind: Any = type(value)
    try:
        if kind is dict or kind is list or kind is tuple:
            return _of_container(kind, value)
        return _of_array(value) if kind is _ndarray else _reader(kind)(value)
    except Exception:  # A closed file, say. The user's own code will meet the same.
        return None


def _unknown(_: object) -> tuple[object]:
    """A state that equals no other."""
    return (object(),)


@functools.lru_cache(256)
def _reader(kind: Any) -> Callable[[Any], Any]:
    if issubclass(kind, _ndarray | np.void | bytearray | memoryview | array.array):
        return lambda value: _of_array(np.asarray(value))
    if any(base.__module__ == "torch" and base.__name__ == "Tensor" for base in kind.__mro__):
        return _of_tensor
    if issubclass(kind, _FILES):
        return lambda file: (file.tell(),) if file.seekable() else _unknown(file)
    fields = {name: field for base in kind.__mro__[::-1] for name, field in vars(base).items()}
    if "__call__" in fields or "__enter__" in fields or kind is weakref.ProxyType:
        return lambda _: None  # Models, clients and lazy images change as they are read.
    if "__next__" in fields:
        return _unknown  # Nobody can tell how much of an iterator is used up.
    slots = {name: field for name, field in fields.items() if type(field) is MemberDescriptorType}
    caches = {name for name, field in fields.items() if type(field) is functools.cached_property}
    attributes = functools.partial(_of_instance, kind.__dictoffset__ != 0, slots, caches)
    for container in _CONTAINERS:
        if issubclass(kind, container):
            return functools.partial(_of_both, container, attributes)
    return attributes


def _of_both(container: Any, attributes: Callable[[Any], Any], value: Any) -> Any:
    members = _of_container(container, value)
    return members + attributes(value) if type(members) is list else members


def _of_container(container: Any, value: Any) -> Any:
    is_plain = type(value) is container  # Else its own methods might run the user's code.
    if (len(value) if is_plain else container.__len__(value)) > _MOST_MEMBERS:
        return _unknown(value)
    members = list(value if is_plain else container.__iter__(value))
    if container is dict or container is OrderedDict:
        members += dict.values(value)
    return members


def _of_array(value: Any) -> Any:
    dtype, nbytes = value.dtype, value.nbytes
    if dtype.hasobject or dtype.names:  # Their bytes are addresses and padding.
        return _of_parts(value) if nbytes <= _MOST_ARRAY_BYTES else _unknown(value)
    if nbytes <= _COPIED_BYTES:
        return value.shape, _bytes_of(value)
    if not value.flags.writeable:
        return None
    return (value.shape, _sums(value)) if nbytes <= _MOST_ARRAY_BYTES else _unknown(value)


def _of_parts(value: Any) -> Any:
    if not value.dtype.names:
        return _of_container(list, value.ravel().tolist())
    states = [_of_array(value[name]) or () for name in value.dtype.names]
    return [one for state in states for one in (state if type(state) is list else state[-1:])]


def _sums(value: Any) -> bytes:
    """Those of its words by row and by column, so that moved values show too."""
    forwards = np.flip(value, tuple(np.flatnonzero(np.less(value.strides, 0))))
    data = np.ascontiguousarray(forwards.ravel("K")).view(np.uint8)  # As a rule, with no copy.
    end = len(data) - len(data) % (8 * _ROW_WORDS)
    words = data[:end].view(np.uint64).reshape(-1, _ROW_WORDS)
    return b"".join(part.tobytes() for part in (words.sum(0), words.sum(1), data[end:]))


def _of_tensor(tensor: Any) -> Any:
    try:
        return _of_array(tensor.detach().numpy())
    except TypeError:  # It is on a GPU, or of a type that NumPy lacks.
        return (tensor._version,)  # This counts its changes in place.


def _of_instance(has_dict: bool, slots: dict[str, Any], caches: set[str], value: object) -> Any:
    attributes = dict(object.__getattribute__(value, "__dict__")) if has_dict else {}
    for name, slot in slots.items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    names = [name for name in attributes if name not in caches and not _is_private(name)]
    return names + [attributes[name] for name in names]


def _is_private(name: object) -> bool:
    return isinstance(name, str) and name.startswith("_")
