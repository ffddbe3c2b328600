"""Daemon threads for loading and kernels. A stuck one holds up neither the loop nor exit."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from mldev.clock.nanoseconds import Clock

T = TypeVar("T")
_Outcome = tuple[Any, BaseException | None]
_Job = tuple[Callable[[], Any], int, asyncio.Future[_Outcome], Callable[[], None] | None]

_JOIN_SECONDS = 0.1


class EngineThread:
    """Runs one call at a time. The thread starts with the first."""

    def __init__(self, name: str, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._closed = threading.Event()
        self._in_call = False
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    async def call(
        self,
        function: Callable[[], T],
        not_before: int = 0,
        on_return: Callable[[], None] | None = None,
    ) -> T:
        """Return `function()`, no earlier than `not_before` on the monotonic clock.

        A sleep on the thread is about ten times as punctual as a timer of the loop. `on_return` is
        called on the loop when the thread has done with the call, even an abandoned one.
        """
        if self._thread.ident is None:
            try:
                self._thread.start()
            except RuntimeError:  # The system has no thread to give.
                if on_return is not None:
                    on_return()
                raise
        future = self._loop.create_future()
        self._in_call = True
        self._jobs.put((function, not_before, future, on_return))
        result: T
        result, error = await future
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        """End the thread. A running call is abandoned, and the thread ends when it returns."""
        self._closed.set()
        self._jobs.put(None)
        if self._thread.ident is not None and not self._in_call:
            self._thread.join(_JOIN_SECONDS)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        """Its own frame, so that an idle thread holds none of the last run's tensors."""
        job = self._jobs.get()
        if job is None:
            return False
        function, not_before, future, on_return = job
        outcome: _Outcome
        try:
            outcome = None if self._closed.is_set() else function(), None
        except BaseException as error:
            outcome = None, error
        self._in_call = False
        while not_before and (left := not_before - time.monotonic_ns()) > 0:
            if self._closed.wait(min(left / 1e9, threading.TIMEOUT_MAX)):
                break
        with contextlib.suppress(RuntimeError):  # The loop has closed on an abandoned call.
            self._loop.call_soon_threadsafe(_deliver, future, outcome, on_return)
        return True


def _deliver(
    future: asyncio.Future[_Outcome], outcome: _Outcome, on_return: Callable[[], None] | None
) -> None:
    if not future.done():
        future.set_result(outcome)
    if on_return is not None:
        on_return()


async def off_loop(clock: Clock, function: Callable[[], T]) -> T:
    """Run slow control work on a thread of its own or, to keep a simulation repeatable, inline."""
    if clock.virtual:
        await asyncio.sleep(0)
        return function()
    thread = EngineThread("mldev-control", clock.loop)
    try:
        return await thread.call(function)
    finally:
        thread.close()
