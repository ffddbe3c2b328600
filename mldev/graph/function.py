"""Runs a function of whole batches, and checks what it returns."""

import asyncio
import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from mldev.descriptors.memcopy import fits
from mldev.errors import ErrorCode, OpError
from mldev.graph.boundary import joined_shape
from mldev.graph.locks import ProcessLock
from mldev.tensor import Array, TensorInfo

Run = Callable[[Sequence[Array], int], Any]
"""Takes the joined inputs and their number of `batch_step` groups, and gives the outputs."""

_Collect = Callable[[Any, int], Sequence[Array]]


def uncopied(run: Run) -> Run:
    """`run` for a caller that makes one call at a time, and copies each one's outputs itself."""
    return getattr(run, "uncopied", run)


def is_async(function: Callable[..., Any]) -> bool:
    """True for an `async def`, a partial of one, or an object whose `__call__` is one."""
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


class Function:
    """A user's function, whose calls never overlap unless it is `concurrent`.

    The device keeps one model's calls apart. The locks do it for a function that is loaded twice.
    """

    def __init__(self, call: Callable[..., Any], concurrent: bool) -> None:
        self.call, self.concurrent = call, concurrent
        self._thread_lock = ProcessLock()
        self._loop_locks = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self.call, self.concurrent)

    def runner(self, outputs: Sequence[TensorInfo], batched: bool) -> Run:
        """Outputs are copied, because the function may keep or reuse what it returned."""
        function, collect = self.call, _collector(outputs, batched, np.ndarray.copy)

        def run(inputs: Sequence[Array], groups: int) -> Sequence[Array]:
            return collect(function(*inputs), groups)

        def run_alone(inputs: Sequence[Array], groups: int) -> Sequence[Array]:
            with self._thread_lock.current:
                return collect(function(*inputs), groups)

        async def run_async(inputs: Sequence[Array], groups: int) -> Sequence[Array]:
            return collect(await function(*inputs), groups)

        async def run_async_alone(inputs: Sequence[Array], groups: int) -> Sequence[Array]:
            async with self._loop_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
                return await run_async(inputs, groups)

        if is_async(function):
            return run_async if self.concurrent else run_async_alone
        check = _collector(outputs, batched, _copied_if_read_only)
        chosen: Any = run if self.concurrent else run_alone
        chosen.uncopied = lambda inputs, groups: check(function(*inputs), groups)
        return cast(Run, chosen)


def _copied_if_read_only(array: Array) -> Array:
    return np.require(array, requirements=["C", "W"])


def _collector(
    outputs: Sequence[TensorInfo], batched: bool, keep: Callable[[Array], Array]
) -> _Collect:
    def collect(result: Any, groups: int) -> Sequence[Array]:
        pairs = zip(_split(result, outputs), outputs, strict=True)
        return [keep(_checked(*pair, groups if batched else None)) for pair in pairs]

    if len(outputs) > 1 or not batched:
        return collect
    (only,) = outputs
    rows, rest, dtype = only.shape[0], only.shape[1:], only.dtype

    def collect_single(result: Any, groups: int) -> Sequence[Array]:
        if (
            type(result) is np.ndarray
            and result.shape == (rows * groups, *rest)
            and result.dtype == dtype
        ):
            return (keep(result),)
        return collect(result, groups)

    return collect_single


def _split(result: Any, outputs: Sequence[TensorInfo]) -> Sequence[Any]:
    """One value for each output."""
    if len(outputs) == 1 and not _wraps_single(result, outputs[0]):
        values: Sequence[Any] = [result]
    else:
        values = result if isinstance(result, tuple | list) else [result]
    if inspect.iscoroutine(result):
        result.close()
        _refuse("expected arrays, got a coroutine: pass the `async def` function itself")
    if len(values) != len(outputs):
        _refuse(f"expected {len(outputs)} output(s), got {len(values)}")
    return values


def _wraps_single(result: Any, output: TensorInfo) -> bool:
    """Whether `result` holds the outputs. A list may instead be the rows of the only output."""
    return isinstance(result, tuple) or (
        isinstance(result, list)
        and len(result) == 1
        and not output.dtype.hasobject
        and getattr(result[0], "ndim", None) == output.rank
    )


def _checked(value: Any, output: TensorInfo, groups: int | None) -> Array:
    """With no `groups`, the function is unbatched and any shape will do."""
    shape = joined_shape(output.shape, groups or 1)
    try:
        array = object_array(value, output.rank) if output.dtype.hasobject else np.asarray(value)
    except (TypeError, ValueError) as error:
        _refuse(f"output {output.name!r}: expected {output.dtype} {shape}, but {error}")
    if array.dtype != output.dtype or not (groups is None or fits(array.shape, shape)):
        came = "None" if value is None else f"{array.dtype} {array.shape}"
        _refuse(f"output {output.name!r}: expected {output.dtype} {shape}, got {came}")
    return array


def object_array(value: Any, rank: int) -> Array:
    """Lists nested `rank` deep, as an array. Items that are lists themselves stay whole."""
    if isinstance(value, np.ndarray):
        return value.astype(object) if value.dtype.kind in "SUT" else value
    if rank == 0:
        return np.fromiter([value], object, 1).reshape(())
    if not isinstance(value, list | tuple):
        raise TypeError(f"got {type(value).__name__} in place of a list")
    if rank == 1:
        return np.fromiter(value, object, len(value))
    return np.stack([object_array(row, rank - 1) for row in value])


def _refuse(message: str) -> NoReturn:
    raise OpError(ErrorCode.INVALID_OUTPUT, message) from None
