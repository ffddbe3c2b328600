# cython: nonecheck=True
"""The worker tasks from one start to the next stop, reset or crash."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from mldev.errors import StateError


class WorkersCancelled(StateError):
    """As a rule, the device's loop is ending."""


class Crew:
    """Workers belong to no engine. One is added whenever there is work and none is idle."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        start_worker: Callable[[Crew], asyncio.Task[None]],
        crash: Callable[[BaseException], object],
    ) -> None:
        self.workers: list[asyncio.Task[None]] = []
        self._loop, self._start_worker, self._crash = loop, start_worker, crash
        self._idle: list[asyncio.Future[None]] = []
        self.waking = 0
        self._active = True
        self.wake(1)

    def wake(self, wanted: int) -> None:
        """See to it that so many workers are on their way."""
        while self.waking < wanted:
            self.waking += 1
            if not self._idle:
                self.workers.append(self._start_worker(self))
                self.workers[-1].add_done_callback(self._note_end)
            elif not (wake_up := self._idle.pop()).done():
                wake_up.set_result(None)

    def rest(self) -> asyncio.Future[None]:
        wake_up = self._loop.create_future()
        self._idle.append(wake_up)
        return wake_up

    def note_awake(self) -> None:
        """A worker says so when it starts, and after each rest."""
        self.waking -= 1

    def dismiss(self) -> None:
        self._active = False
        for worker in self.workers:
            worker.cancel()

    def _note_end(self, worker: asyncio.Task[None]) -> None:
        if self._active:
            outside = WorkersCancelled("the device's workers were cancelled from outside")
            self._crash(outside if worker.cancelled() else worker.exception() or outside)
