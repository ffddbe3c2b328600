"""A function of lists as a graph, whose one input and one output hold objects."""

import contextlib
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from mldev.errors import ErrorCode, OpError
from mldev.graph import Graph
from mldev.graph.function import is_async
from mldev.tensor import Array, TensorInfo

_ITEMS, _RESULTS = TensorInfo((1,), object, name="items"), TensorInfo((1,), object, name="results")
_ARRAYS = np.ndarray, np.void  # A row of records is a view too.

Lookup: TypeAlias = Callable[[], tuple[Any, ...]]
"""Gives the function and, for a method, its instance. So a graph need not keep them alive."""


def list_graph(lookup: Lookup, *, name: str, concurrent: bool) -> Graph:
    call = (_AsyncCall if is_async(lookup()[0]) else _Call)(lookup)
    return Graph.from_function(call, [_ITEMS], [_RESULTS], name=name, concurrent=concurrent)


class _Call:
    def __init__(self, lookup: Lookup) -> None:
        self._lookup = lookup

    def __call__(self, items: Array) -> Any:
        return _as_results(self._apply(items), len(items))

    def _apply(self, items: Array) -> Any:
        function, *instance = self._lookup()
        return function(*instance, items.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        function, *instance = self._lookup()
        return _restore, (type(self), _wrapper_name(function) or function, *instance)


class _AsyncCall(_Call):
    async def __call__(self, items: Array) -> Any:
        return _as_results(await self._apply(items), len(items))


def _as_results(returned: object, count: int) -> Array:
    if isinstance(returned, list | tuple) or (isinstance(returned, np.ndarray) and returned.ndim):
        if len(returned) == count:
            return np.fromiter(map(_own_result, returned), object, count)
        came = str(len(returned))
    elif inspect.iscoroutine(returned):
        returned.close()
        came = "a coroutine: decorate the `async def` function itself"
    else:
        came = "None" if returned is None else f"a {type(returned).__name__}"
    raise OpError(
        ErrorCode.INVALID_OUTPUT,
        f"expected a list of {count} result(s), one for each item, got {came}",
    )


def _own_result(result: Any) -> Any:
    """The function may reuse its arrays, and one caller's row must not keep the others alive."""
    if isinstance(result, _ARRAYS):
        return result if result.base is None else result.copy()
    if type(result) is dict and any(map(_is_view, result.values())):
        return {key: _own_result(value) for key, value in result.items()}
    is_tuple = type(result) is tuple or (isinstance(result, tuple) and hasattr(result, "_make"))
    if is_tuple and any(map(_is_view, result)):
        return getattr(result, "_make", tuple)(map(_own_result, result))
    return result


def _is_view(value: object) -> bool:
    return isinstance(value, _ARRAYS) and value.base is not None


def _wrapper_name(function: Any) -> str | None:
    """Where another process can import the function's wrapper from, if it can.

    Pickle finds the wrapper under the function's name, and so cannot store the function by name.
    Stored by value, it would take along copies of its module's globals, such as a whole model.
    """
    with contextlib.suppress(AttributeError, ImportError, ValueError):
        name = f"{function.__module__}:{function.__qualname__}"
        is_of_script = function.__module__ in ("__main__", "__mp_main__")
        if not is_of_script and pkgutil.resolve_name(name).__wrapped__ is function:
            return name
    return None


def _restore(kind: type[_Call], function: Any, *instance: object) -> _Call:
    if isinstance(function, str):
        function = pkgutil.resolve_name(function).__wrapped__
    return kind(lambda: (function, *instance))
