"""The errors of a simulation that cannot go on, and the report of what its tasks wait for."""

import asyncio
import collections
import inspect
import re
from collections.abc import Iterator
from concurrent.futures import Future
from errno import EDEADLK
from pathlib import Path
from types import FrameType
from typing import Any

from mldev.errors import StateError

_MAX_PLACES = 20


class DeadlockError(StateError):
    """On the virtual clock, every task waits and nothing can wake any of them."""

    errno = EDEADLK


class SpinError(StateError):
    """A loop polls without ever letting time pass."""

    errno = EDEADLK


class _LoopsFuture(Future[Any]):
    loop: asyncio.AbstractEventLoop

    def result(self, timeout: float | None = None) -> Any:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if timeout != 0:
            self._refuse_wait()
        return super().exception(timeout)

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        """`wait` and `as_completed` join these, and others read them only once it is done."""
        self._refuse_wait()
        waiters: list[Any] = vars(self)["_waiters"]
        return waiters

    def _refuse_wait(self) -> None:
        if not self.done() and asyncio._get_running_loop() is self.loop:
            self.cancel()
            raise DeadlockError(
                "a function blocks on run_coroutine_threadsafe, but in a simulation it runs on the "
                "loop that it waits for: make it an `async def`"
            )


def forbid_blocking(callback: Any, loop: asyncio.AbstractEventLoop) -> None:
    """If `run_coroutine_threadsafe` sent `callback`, a wait for it on the loop's thread raises.

    A model's blocking function runs on that thread in a simulation, though not on the real clock.
    """
    if getattr(callback, "__qualname__", "").startswith("run_coroutine_threadsafe"):
        future = inspect.getclosurevars(callback).nonlocals["future"]
        future.__class__, future.loop = _LoopsFuture, loop


def describe_tasks(loop: asyncio.AbstractEventLoop) -> str:
    """One entry for each place where tasks wait, with the chain of awaits that led there."""
    places = collections.defaultdict(list)
    for task in sorted(asyncio.all_tasks(loop), key=_creation_order):
        chain = "".join(f"\n    {_describe(frame)}" for frame in _frames(task.get_coro()))
        places[chain].append(task.get_name())
    entries = [
        f"  {names[0]} waits in:{chain}"
        if len(names) == 1
        else f"  {names[0]} and {len(names) - 1} more wait in:{chain}"
        for chain, names in places.items()
    ]
    if len(entries) > _MAX_PLACES:
        entries[_MAX_PLACES:] = [f"  and tasks in {len(entries) - _MAX_PLACES} more places"]
    return "\n".join(entries)


def _creation_order(task: asyncio.Task[Any]) -> tuple[float, str]:
    """Unnamed tasks come first, oldest first, since the main task is one of them."""
    numbered = re.fullmatch(r"Task-(\d+)", task.get_name())
    return int(numbered[1]) if numbered else float("inf"), task.get_name()


def _frames(coroutine: Any) -> Iterator[FrameType]:
    while (frame := getattr(coroutine, "cr_frame", None)) is not None:
        yield frame
        coroutine = coroutine.cr_await


def _describe(frame: FrameType) -> str:
    code = frame.f_code
    return f"{code.co_qualname} ({Path(code.co_filename).name}:{frame.f_lineno})"
