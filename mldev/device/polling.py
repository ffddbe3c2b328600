"""Keeps polling loops from starving the device, on either clock."""

import asyncio
import time

from mldev.clock.nanoseconds import Clock
from mldev.clock.stalls import DeadlockError, SpinError, describe_tasks
from mldev.core.ledger import Ledger
from mldev.device.waiters import Waiters
from mldev.engines.threads import Threads

_SPIN_NS = 1_000_000_000
_SPIN_POLLS = 100
_GIL_INTERVAL_NS = 100_000
_MIN_STEP_NS = 50_000
_MAX_QUIET_NS = 365 * 86_400 * 1_000_000_000


class Poller:
    def __init__(self, clock: Clock, ledger: Ledger, threads: Threads, watchers: Waiters) -> None:
        self._clock, self._ledger, self._threads, self._watchers = clock, ledger, threads, watchers
        self._empty_polls = 0  # Since the event loop last had a turn.
        self._first_empty = 0
        self._task = 0
        self._gave_up_gil = 0
        self._activity: tuple[int, int] | None = None
        self._quiet_since = 0
        self._parked = 0
        self._last_return = 0

    def note_empty_call(self) -> None:
        """A call that does not wait moved no op. The workers need a turn of the loop."""
        loop = self._clock.loop
        if not loop.is_running():
            return
        now, task = time.perf_counter_ns(), id(asyncio.current_task(loop))
        if not self._empty_polls:
            loop.call_soon(self._note_turn)
        if not self._empty_polls or task != self._task:  # Many tasks that try once are no spin.
            self._empty_polls, self._first_empty, self._task = 0, now, task
        self._empty_polls += 1
        if self._empty_polls > _SPIN_POLLS and now - self._first_empty > _SPIN_NS:
            self._first_empty = now
            raise SpinError(
                "this loop polls without ever awaiting, so the device cannot make progress: "
                "add `await device.poll()` to it"
            )
        self._let_engines_run(now)

    def _note_turn(self) -> None:
        self._empty_polls = 0

    def _let_engines_run(self, now: int) -> None:
        """A busy loop takes the GIL back before an engine's thread can, so hand it over."""
        if self._threads.at_work and now - self._gave_up_gil > _GIL_INTERVAL_NS:
            time.sleep(0)
            self._gave_up_gil = time.perf_counter_ns()

    async def poll(self) -> None:
        clock = self._clock
        if clock.loop is not asyncio.get_running_loop() or not clock.virtual:
            self._let_engines_run(time.perf_counter_ns())
            await asyncio.sleep(0)
            return
        # The caller may be watching the clock or another task, so time moves in steps. They grow
        # with the silence: an idle hour costs 300 polls, and a poller overshoots by 1/16 at most.
        now, activity = clock.now(), (self._ledger.accepted, self._ledger.count_ended())
        if activity != self._activity:
            self._activity, self._quiet_since = activity, now
        elif not self._parked:  # Time that the caller spent elsewhere was not spent polling.
            self._quiet_since += now - self._last_return
        quiet = now - self._quiet_since
        if quiet > _MAX_QUIET_NS:
            self._activity = None
            raise DeadlockError(
                "a loop has called poll() for a year of virtual time, and no op has begun or "
                "ended.\n" + describe_tasks(clock.loop)
            )
        self._parked += 1
        try:
            await self._watchers.wait(clock, until=now + max(quiet // 16, _MIN_STEP_NS))
        finally:
            self._parked -= 1
            self._last_return = clock.now()
