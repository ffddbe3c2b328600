"""What a task is seen to await. asyncio has no public way to ask before Python 3.14."""

import asyncio
import inspect
from collections.abc import Iterable
from typing import Any


def leads_to(future: object, task: asyncio.Task[Any]) -> bool:
    """Whether `future` is `task`, or cannot end by itself before that has."""
    futures, seen = [future], set()
    while futures and (future := futures.pop()) is not task:
        if future not in seen:
            seen.add(future)
            futures += _awaited_by(future)
    return future is task


def _awaited_by(future: Any) -> Iterable[object]:
    if waiter := getattr(future, "_fut_waiter", None):
        return [waiter, *_joined_by(future)]
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "") == "shield.<locals>._outer_done_callback":
            return [inspect.getclosurevars(callback).nonlocals["inner"]]
    return getattr(future, "_children", ())  # Those of a `gather`.


def _joined_by(task: Any) -> Iterable[object]:
    """The tasks of the group that it is leaving, asyncio's or anyio's, or of its `asyncio.wait`."""
    coroutine = task.get_coro()
    while hasattr(getattr(coroutine, "cr_await", None), "cr_frame"):
        coroutine = coroutine.cr_await
    if (frame := getattr(coroutine, "cr_frame", None)) is None:
        return ()
    name = frame.f_code.co_qualname
    if name in ("TaskGroup.__aexit__", "TaskGroup._aexit"):
        return getattr(frame.f_locals["self"], "_tasks", ())
    if name == "_wait" and frame.f_globals is vars(asyncio.tasks):
        given = frame.f_locals
        has_choice = given["return_when"] == asyncio.FIRST_COMPLETED and len(given["fs"]) > 1
        return given["fs"] if given["timeout"] is None and not has_choice else ()
    return ()
