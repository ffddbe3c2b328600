"""`batch`, and the types that carry a function's items and results through it."""

from collections.abc import Awaitable, Callable, Collection
from functools import partial
from typing import Any, Protocol, TypeAlias, Unpack, overload

from mldev.batching.batched import Batched, Item, Result
from mldev.batching.options import BatchOptions, check
from mldev.errors import ValidationError

# A Collection, since an array of rows is no Sequence.
_Results: TypeAlias = Awaitable[Collection[Result]] | Collection[Result]
_Function: TypeAlias = Callable[[list[Item]], _Results[Result]]
_Method: TypeAlias = Callable[[Any, list[Item]], _Results[Result]]


class _Decorator(Protocol):
    def __call__(
        self, function: _Function[Item, Result] | _Method[Item, Result], /
    ) -> Batched[Item, Result]: ...


@overload
def batch(
    function: _Function[Item, Result] | _Method[Item, Result], /, **options: Unpack[BatchOptions]
) -> Batched[Item, Result]: ...
@overload
def batch(**options: Unpack[BatchOptions]) -> _Decorator: ...
def batch(function: Any = None, /, **options: Unpack[BatchOptions]) -> Any:
    """Turn a function from a list of items to as many results into an async function of one item.

    Calls that wait at the same time share a run. Using it promises that no result depends on the
    other items of its run. It wraps plain and async functions and methods, bare or with options:

    - `max_size`: the most items in a run, 32 by default.
    - `length`: a function that gives an item's size. Only items of one of the `buckets`, by
      default the powers of two, then share a run.
    - `concurrent`: calls of the function may overlap.
    - `engines`, `queue_size`: those of the `Device` that it opens on each event loop.
    - `name`, `max_wait`, `buckets`, `max_total_length`, `timing`, `pin`, `executor`: those of
      `Device.load`.
    """
    check(options)
    return partial(_wrap, options) if function is None else _wrap(options, function)


def _wrap(options: BatchOptions, function: Any) -> Batched[Any, Any]:
    if isinstance(function, staticmethod | classmethod):
        raise ValidationError(f"put @mldev.batch below @{type(function).__name__}, not above it")
    if not callable(function):
        raise ValidationError(
            f"batch: expected a function, or options by keyword, got {function!r}"
        )
    return Batched(function, options)
