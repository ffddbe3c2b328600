"""Tasks that last as long as their event loop, however the program ends that loop."""

import asyncio
import atexit
import weakref
from collections.abc import Coroutine
from contextvars import Context
from typing import Any

_tasks: set[asyncio.Task[None]] = set()  # A loop holds only weak references.
_watched = weakref.WeakSet[asyncio.AbstractEventLoop]()


def run_until_the_loop_ends(coroutine: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
    """Start a task that is cancelled, and may clean up, before the running loop closes."""
    loop = asyncio.get_running_loop()
    # An empty context, so that it keeps nothing of the request that happened to start it.
    task = asyncio.Task(coroutine, loop=loop, name=name, context=Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    if loop not in _watched:
        _watched.add(loop)
        _end_tasks_on_close(loop)
    return task


def _end_tasks_on_close(loop: asyncio.AbstractEventLoop) -> None:
    """`asyncio.run` cancels every task, but a bare `loop.close()` does not, and has no hook."""
    close = loop.close

    def end_tasks_and_close() -> None:
        try:
            _end_tasks(loop)
        finally:
            close()

    loop.close = end_tasks_and_close  # type: ignore[method-assign]


def _end_tasks(loop: asyncio.AbstractEventLoop) -> None:
    tasks = [task for task in _tasks.copy() if task.get_loop() is loop]
    if tasks and not (loop.is_running() or loop.is_closed() or asyncio._get_running_loop()):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks))


@atexit.register
def _end_tasks_of_unclosed_loops() -> None:
    for loop in list(_watched):
        _end_tasks(loop)
