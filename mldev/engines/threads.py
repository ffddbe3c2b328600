"""Daemon threads for kernels and loading. A stuck one holds up neither the loop nor exit."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

from mldev.clock.nanoseconds import Clock

T = TypeVar("T")
_Errands: TypeAlias = SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object]] | None]

_JOIN_SECONDS = 0.1
_PATIENCE_SECONDS = 1e-3  # How long an idle loop waits for a call that should be quick.
_CALLS_AFTER_VAIN_WAIT = 30  # It does not wait for these, since they may need the loop.


class Threads:
    """As many as there are calls at a time. The one that was last used is used first."""

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str) -> None:
        self._loop, self._name = loop, name
        self._idle: list[_Errands] = []
        self._threads: dict[_Errands, threading.Thread] = {}
        self._wary_calls = 0

    @property
    def any_started(self) -> bool:
        return bool(self._threads)

    @property
    def at_work(self) -> int:
        return len(self._threads) - len(self._idle)

    def call(
        self, function: Callable[[], T], deliver: Callable[[T], object], *, quick: bool = False
    ) -> None:
        """Call `function`, which must not raise, on a thread, and then `deliver` on the loop.

        A loop with nothing else to do waits a moment for a `quick` one, and delivers at once.
        That spares it going to sleep and being woken, which takes as long as such a call.
        """
        errands = self._idle.pop() if self._idle else self._start_thread()
        finish = partial(self._return, errands, deliver)
        self._wary_calls -= 1
        if quick and self._wary_calls < 0 and self.at_work == 1 and _is_idle(self._loop):
            handover = _Handover(partial(self._post, finish))
            errands.put((function, handover.give))
            if handover.wait(_PATIENCE_SECONDS):
                finish(handover.value)
            else:
                self._wary_calls = _CALLS_AFTER_VAIN_WAIT
        else:
            errands.put((function, partial(self._post, finish)))

    def dismiss(self) -> None:
        """End the idle threads now, and the others when their calls return."""
        for errands in self._threads:
            errands.put(None)
        for errands in self._idle:
            self._threads[errands].join(_JOIN_SECONDS)
        self._idle, self._threads = [], {}

    def _start_thread(self) -> _Errands:
        errands: _Errands = SimpleQueue()
        name = f"{self._name}-{len(self._threads)}"
        thread = threading.Thread(target=_serve, args=[errands], name=name, daemon=True)
        thread.start()
        self._threads[errands] = thread
        return errands

    def _post(self, finish: Callable[[T], object], returned: T) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed on an abandoned call.
            self._loop.call_soon_threadsafe(finish, returned)

    def _return(self, errands: _Errands, deliver: Callable[[T], object], returned: T) -> None:
        if errands in self._threads:
            self._idle.append(errands)
        deliver(returned)


def _serve(errands: _Errands) -> None:
    while (errand := errands.get()) is not None:
        errand[1](errand[0]())
        del errand  # An idle thread keeps no tensors.


def _is_idle(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether no callback is due. Only asyncio's own loops show that."""
    return not getattr(loop, "_ready", True)


class _Handover:
    """A value for a thread that waits for it or, once that has given up, for `late`."""

    __slots__ = ("_decided", "_given", "_late", "value")
    value: Any

    def __init__(self, late: Callable[[Any], object]) -> None:
        self._late, self._decided, self._given = late, threading.Lock(), threading.Lock()
        self._given.acquire()

    def give(self, value: Any) -> None:
        if self._decided.acquire(False):
            self.value = value
            self._given.release()
        else:
            self._late(value)

    def wait(self, seconds: float) -> bool:
        if self._given.acquire(True, seconds):
            return True
        return not self._decided.acquire(False) and self._given.acquire()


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
