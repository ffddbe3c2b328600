"""The `to_thread` calls for which the virtual clock stands still."""

import asyncio
import contextvars
import math
import sys
import threading
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

_ANYIO = "anyio"

Caller: TypeAlias = tuple[Any, object]
"""An executor, and a token for one of its calls or, for anyio, one of its threads."""


class ThreadCalls:
    """A call holds the clock, except while its thread awaits a task that it started on the loop.

    That is how a FastAPI `def` endpoint calls a model, and the answer needs time to pass.
    """

    def __init__(self) -> None:
        self._calls = Counter[Caller]()  # Those that are still awaited.
        self._tasks = Counter[Caller]()  # Unfinished ones, by whoever started them.
        self._local = threading.local()
        self._caller: Caller | None = None  # Whose callback the loop is running.
        self._anyio_limiter: Any = None

    def add(self, caller: Caller, future: asyncio.Future[Any]) -> None:
        _count_until_done(self._calls, caller, future)

    def marked(self, caller: Caller, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which also tells `traced` whose call it is."""
        if not isinstance(caller[0], ThreadPoolExecutor):
            return function

        def call(*args: Any) -> Any:
            self._local.caller = caller
            try:
                return function(*args)
            finally:
                self._local.caller = None

        return call

    def traced(self, callback: Callable[..., object]) -> Callable[..., object]:
        """`callback`, which the present thread gives the loop, and whose tasks count as its own."""
        is_anyios = type(threading.current_thread()).__module__.startswith(_ANYIO)
        anyios = _ANYIO, threading.get_ident()
        caller = anyios if is_anyios else getattr(self._local, "caller", None)
        if caller is None:
            return callback

        def call(*args: Any) -> None:
            self._caller = caller
            try:
                callback(*args)
            finally:
                self._caller = None

        return call

    def note_task(self, task: asyncio.Task[Any]) -> None:
        if self._caller is not None:
            _count_until_done(self._tasks, self._caller, task)

    def hold_the_clock(self) -> bool:
        if self._anyio_limiter is None and _ANYIO in sys.modules:
            self._anyio_limiter = contextvars.Context().run(_anyio_thread_limiter)
        anyio_calls = 0 if self._anyio_limiter is None else self._anyio_limiter.borrowed_tokens
        if not (anyio_calls or self._calls):
            return False
        waiting = Counter(executor for executor, _ in self._tasks)
        # Once all of a pool's threads wait for the loop, its other calls only wait for a thread.
        return anyio_calls > waiting[_ANYIO] or any(
            waiting[executor] < getattr(executor, "_max_workers", math.inf)
            for executor, _ in self._calls.keys() - self._tasks.keys()
        )


def _count_until_done(counts: Counter[Any], key: Any, future: asyncio.Future[Any]) -> None:
    def end(_: object) -> None:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]

    counts[key] += 1
    future.add_done_callback(end)


def _anyio_thread_limiter() -> Any:
    from anyio.to_thread import current_default_thread_limiter

    # Anyio asks sniffio, where it is installed, and sniffio knows asyncio only inside a task.
    if sniffio := sys.modules.get("sniffio"):
        sniffio.current_async_library_cvar.set("asyncio")
    return current_default_thread_limiter()
