"""A function of lists as a graph, whose one input and one output hold objects."""

import contextlib
import copy
import inspect
import operator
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
_CONTAINERS = dict, list, tuple
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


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
            results = list(returned)
            are_rows = {*map(type, results)} == {np.ndarray} and results[0].base is not None
            own: Callable[[Any], Any] = np.ndarray.copy if are_rows else _own_result
            return np.fromiter(map(own, results), object, count)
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


def _own_result(result: Any, levels: int = 4) -> Any:
    """The function may reuse its arrays, and one caller's row must not keep the others alive."""
    if isinstance(result, _ARRAYS):
        return result if result.base is None else result.copy()
    if not (levels and isinstance(result, _CONTAINERS)):
        return result
    members = result.values() if isinstance(result, dict) else result
    if _SCALARS.issuperset(map(type, members)):  # Quick for an embedding as a list.
        return result
    owned = [_own_result(member, levels - 1) for member in members]
    if all(map(operator.is_, owned, members)):
        return result
    if isinstance(result, tuple):
        return tuple.__new__(type(result), owned)
    result = copy.copy(result)
    keys = list(result) if isinstance(result, dict) else range(len(owned))
    for key, member in zip(keys, owned, strict=True):
        result[key] = member
    return result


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
