"""Daemon threads for kernels and loading. A stuck one holds up neither the loop nor exit."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

from mldev.clock.nanoseconds import Clock

T = TypeVar("T")
_Errands: TypeAlias = SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object]] | None]

_JOIN_SECONDS = 0.1


class Threads:
    """As many as there are calls at a time. The one that was last used is used first."""

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str) -> None:
        self._loop, self._name = loop, name
        self._idle: list[_Errands] = []
        self._threads: dict[_Errands, threading.Thread] = {}

    @property
    def at_work(self) -> int:
        return len(self._threads) - len(self._idle)

    def call(self, function: Callable[[], T], deliver: Callable[[T], object]) -> None:
        """Call `function`, which must not raise, on a thread, and then `deliver` on the loop."""
        if self._idle:
            errands = self._idle.pop()
        else:
            errands, name = SimpleQueue(), f"{self._name}-{len(self._threads)}"
            thread = threading.Thread(target=self._serve, args=[errands], name=name, daemon=True)
            thread.start()
            self._threads[errands] = thread
        errands.put((function, deliver))

    def dismiss(self) -> None:
        """End the idle threads now, and the others when their calls return."""
        for errands in self._threads:
            errands.put(None)
        for errands in self._idle:
            self._threads[errands].join(_JOIN_SECONDS)
        self._idle, self._threads = [], {}

    def _serve(self, errands: _Errands) -> None:
        while (errand := errands.get()) is not None:
            returned = errand[0]()
            with contextlib.suppress(RuntimeError):  # The loop has closed on an abandoned call.
                self._loop.call_soon_threadsafe(self._return, errands, errand[1], returned)
            del errand, returned  # An idle thread keeps no tensors.

    def _return(self, errands: _Errands, deliver: Callable[[T], object], returned: T) -> None:
        if errands in self._threads:
            self._idle.append(errands)
        deliver(returned)


async def off_loop(clock: Clock, function: Callable[[], T]) -> T:
    """Run slow control work on a thread of its own or, to keep a simulation repeatable, inline."""
    if clock.virtual:
        await asyncio.sleep(0)
        return function()
    outcome, returned = Future[T](), asyncio.Event()

    def attempt() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threads = Threads(clock.loop, "mldev-control")
    threads.call(attempt, lambda _: returned.set())
    try:
        await returned.wait()
    finally:
        threads.dismiss()
    return outcome.result()
