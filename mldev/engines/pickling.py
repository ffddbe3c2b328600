"""Pickles for another process, in which a script's classes and functions still share its globals.

cloudpickle sends those by value. Left to itself, it gives each pickle a new copy of the globals,
and has one copy of a class for all, which it overwrites even in the process that defined it.
"""

import io
import os
import pickle
import uuid
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

import cloudpickle

_Globals: TypeAlias = dict[str, Any]
_Origin: TypeAlias = tuple[tuple[str, int], str]  # A class's process, and cloudpickle's name.
_SetState: TypeAlias = Callable[[Any, Any], object]

_PROGRAM = uuid.uuid4().hex

_scope: ContextVar["Scope | None"] = ContextVar("mldev.scope", default=None)
_modules: dict[int, _Globals] = {}  # Those that were sent. Kept, so that no address is used again.
_origins = weakref.WeakKeyDictionary[type, _Origin]()
_filled = weakref.WeakSet[type]()


class Scope:
    """One model's copy of its script's globals and classes. Each stays as it first came."""

    def __init__(self) -> None:
        self.globals: dict[object, _Globals] = {}
        self.classes: dict[_Origin, type] = {}

    def loads(self, data: Any, buffers: Iterable[Any] = ()) -> Any:
        token = _scope.set(self)
        try:
            return pickle.loads(data, buffers=buffers)
        finally:
            _scope.reset(token)


class Call:
    """Unpickles as what the function returns."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """For inputs and outputs. A lambda or a closure among them brings its own values along."""

    def shares_globals(self, function: Any) -> bool:
        place = function.__qualname__.rpartition(".")[0]
        return function.__name__ != "<lambda>" and not place.endswith("<locals>")

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or len(reduced) < 6:  # It does not go by value.
            return reduced
        make, arguments, state, _, _, set_state = reduced
        if isinstance(value, type):
            _filled.add(value)
            *outline, name, extra = arguments
            recipe = _origins.get(value, (_process(), name)), partial(make, *outline), extra
            return _class_of, recipe, state, None, None, partial(_fill_class, set_state)
        if "__spec__" not in value.__globals__ or not self.shares_globals(value):
            return reduced
        _modules[address := id(value.__globals__)] = value.__globals__
        code, fresh, *others = arguments
        shared = Call(_globals_of, _process(), address, fresh)
        return make, (code, shared, *others), state, None, None, partial(_fill_function, set_state)


class ModelPickler(Pickler):
    def shares_globals(self, function: Any) -> bool:
        return True


def dumps(message: object, stays_inside: Callable[[Any], bool] | None = None) -> bytes:
    file = io.BytesIO()
    Pickler(file, pickle.HIGHEST_PROTOCOL, stays_inside).dump(message)
    return file.getvalue()


def _process() -> tuple[str, int]:
    return _PROGRAM, os.getpid()


def _globals_of(process: tuple[str, int], address: int, fresh: _Globals) -> _Globals:
    if process == _process():  # An executor's workers may be threads.
        return _modules[address]
    scope = _scope.get()
    return fresh if scope is None else scope.globals.setdefault((process, address), fresh)


def _fill_function(set_state: _SetState, function: Any, state: Any) -> None:
    _, slots = state
    for name in slots["__globals__"].keys() & function.__globals__.keys():
        del slots["__globals__"][name]
    set_state(function, state)


def _class_of(origin: _Origin, make: Callable[[str | None, Any], type], extra: Any) -> type:
    """Given a name, cloudpickle returns the class that it knows by that. Given None, a new one."""
    (process, name), scope = origin, _scope.get()
    if scope is None or process == _process():
        kind = make(name, extra)
    else:
        kind = scope.classes.setdefault(origin, make(None, extra))
    _origins[kind] = origin
    return kind


def _fill_class(set_state: _SetState, kind: type, state: Any) -> None:
    if kind not in _filled:
        set_state(kind, state)
        _filled.add(kind)
