"""Functions that await a device: whatever they wait for must not in turn wait for them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from errno import EDEADLK
from typing import Any, NamedTuple

from mldev.arguments import NS_PER_SECOND
from mldev.core.models import ScheduledModel
from mldev.core.op import Op
from mldev.core.queues import Queue
from mldev.core.runs import Run, obstacles
from mldev.device.driver import Driver, current_lender
from mldev.device.logs import STUCK_SECONDS, log_own_wait, log_recursion
from mldev.device.waiters import Waiters
from mldev.errors import StateError

_STUCK_NS = round(STUCK_SECONDS * NS_PER_SECOND)
# With a task that waits for its own function, which may or may not be awaiting that task.
_PATIENCE_NS = 60 * NS_PER_SECOND
_OUT_OF_PATIENCE = (
    "what waits for it, or has left a task to do so for a minute. A call of itself needs "
    "concurrent=True, or a timeout"
)


class _Wait(NamedTuple):
    device: Driver
    ops: Callable[[], list[Op]]  # Those that it is known to be for.
    caller: asyncio.Task[Any] | None  # If it is a call of a model, which nothing but its op ends.
    since: int
    scope: asyncio.Timeout


class Lender:
    """A run as its function's calls see it. It lends its engine while they may need that."""

    __slots__ = ("_has_warned", "_next_look", "_returning", "_waits", "driver", "run")

    def __init__(self, driver: Driver, run: Run) -> None:
        self.driver, self.run = driver, run
        self._waits: list[_Wait] = []
        self._next_look: asyncio.TimerHandle | None = None
        self._has_warned = False
        self._returning: Waiters | None = None

    def is_calling(self, device: Driver) -> bool:
        """Whether the function is still under way, and on the loop of `device`."""
        lease = self.driver.leases.get(self.run)
        return lease is not None and lease.in_call and self.driver.loop is device.loop

    def hear_news(self) -> None:
        if self._returning is not None:
            self._returning.wake()

    @contextlib.asynccontextmanager
    async def awaiting(
        self, wait: _Wait, awaits_return: bool, is_stop: bool
    ) -> AsyncIterator[None]:
        """Afterwards the run wants an engine back. A cancelled function goes on without one."""
        driver, run, (device, ops, *_) = self.driver, self.run, wait
        self._waits.append(wait)
        driver.lenders[self] = None
        self.look_soon()
        # A stop that waits for this very run ends only if the function is not waiting for it.
        if not (is_stop and run in obstacles(ops())):
            for lender in [self] if device is driver else self._circle(device):
                lender.lend()
        try:
            async with wait.scope:
                yield
        except TimeoutError:
            if not wait.scope.expired():
                raise
            raise endless_wait(run, _OUT_OF_PATIENCE) from None
        except (asyncio.CancelledError, GeneratorExit):
            awaits_return = False
            raise
        finally:
            self._waits.remove(wait)
            if not self._waits:
                del driver.lenders[self]
                self._stop_looking()
            if not self._waits and run.lending and run.computing:
                driver.scheduler.want_engine_back(run)
                driver.publish()
                self._returning = self._returning or Waiters()
                while awaits_return and run.awaits_engine():
                    await self._returning.wait(driver.clock)

    def lend(self) -> None:
        now = self.driver.catch_up()
        if self.run.computing:
            self.driver.scheduler.lend_engine(self.run, now)
            self.driver.publish()
            self.hear_news()  # The new wait may depend on a task that is waiting for an engine.

    def look_soon(self) -> None:
        if self._next_look is None:
            self._next_look = self.driver.loop.call_later(STUCK_SECONDS, self._look_for_a_circle)

    def _stop_looking(self) -> None:
        if self._next_look is not None:
            self._next_look.cancel()
            self._next_look = None

    def _look_for_a_circle(self) -> None:
        """As in a database, one side of a deadlock fails, and the others can then go on."""
        self._next_look, now = None, self.driver.clock.now()
        long_waits = [wait for wait in self._waits if now - wait.since >= _STUCK_NS]
        awaited = _awaited_through(long_waits, lambda lender: lender._waits)
        if self in awaited or now - self._waits[-1].since < _STUCK_NS:
            self.look_soon()
        if self not in awaited:
            return
        why = f"model {self.run.model.name!r} awaits itself through its calls"
        for wait in (closing := self._closing(Lender._awaited_calls)):
            wait.device.flush(wait.ops(), f"{why}, which needs concurrent=True", tell=False)
        if not closing and not self._has_warned:
            self._has_warned = True
            self._warn_of_circle(awaited)
        if not closing and now - self._waits[0].since >= _PATIENCE_NS:
            for wait in self._closing(Lender._untimed_waits):
                if now - wait.since >= _PATIENCE_NS:
                    wait.scope.reschedule(0)

    def _closing(self, waits_of: Callable[[Lender], list[_Wait]]) -> list[_Wait]:
        """Those of such waits that lead back here through others of their kind."""
        return [wait for wait in waits_of(self) if self in _awaited_through([wait], waits_of)]

    def _warn_of_circle(self, awaited: Iterable[Lender]) -> None:
        for lender in awaited:
            if lender.run.model.exclusive and lender in _awaited_by([lender]):
                log_recursion(lender.run.model.name)
                return
        log_own_wait(self.run.model.name)

    def _untimed_waits(self) -> list[_Wait]:
        return [
            wait
            for wait in self._waits
            if wait.scope.when() is None and not any(op.timeout for op in wait.ops())
        ]

    def _awaited_calls(self) -> list[_Wait]:
        """Of those, the calls of a model that the function is seen to await."""
        lease = self.driver.leases.get(self.run)
        return [wait for wait in self._untimed_waits() if lease and lease.waits_for(wait.caller)]

    def is_needed_by(self, device: Driver) -> bool:
        """Whether this is a run of `device`, or one that a run of `device` waits for."""
        return self.run in device.leases or self in _awaited_by(device.lenders)

    def awaited_ops(self) -> list[Op] | None:
        """Its own and those of the runs that it waits for. None if one polls or awaits room."""
        awaited = [wait.ops() for each in (self, *_awaited_by([self])) for wait in each._waits]
        return [op for ops in awaited for op in ops] if all(awaited) else None

    def may_hold_up(self, device: Driver, queue: Queue) -> bool:
        """Whether ops in a queue of `device` may be waiting for this run's model."""
        models = {lender.run.model for lender in (self, *self._circle(device))}
        return device.scheduler.ledger.holds_any(queue, models)

    def _circle(self, device: Driver) -> list[Lender]:
        """The waiting runs of `device` and of all that they await, if that leads back to ours."""
        devices, lenders = [device], []
        for each in devices:
            for lender in each.lenders:
                lenders.append(lender)
                awaited = dict.fromkeys(wait.device for wait in lender._waits)
                devices += [one for one in awaited if one not in devices]
        return lenders if self.driver in devices else []


def _awaited_by(lenders: Iterable[Lender]) -> dict[Lender, None]:
    """The runs that must end before these can go on, those that they await in turn, and so on."""
    waits = [wait for lender in lenders for wait in lender._waits]
    return _awaited_through(waits, lambda lender: lender._waits)


def _awaited_through(
    waits: list[_Wait], waits_of: Callable[[Lender], list[_Wait]]
) -> dict[Lender, None]:
    found: dict[Lender, None] = {}
    while waits:
        ahead = obstacles([op for wait in waits for op in wait.ops()])
        lenders = [
            lease.lender
            for device in dict.fromkeys(wait.device for wait in waits)
            for run, lease in device.leases.items()
            if (run in ahead or (run.model.exclusive and run.model in ahead))
            and lease.lender not in found
        ]
        found |= dict.fromkeys(lenders)
        waits = [wait for lender in lenders for wait in waits_of(lender)]
    return found


def lender_to(device: Driver) -> Lender | None:
    """The run whose function is calling `device`, if any is."""
    lender: Lender | None = current_lender.get()
    return lender if lender is not None and lender.is_calling(device) else None


def own_run(device: Driver, model: ScheduledModel | None = None) -> Run | None:
    """The run of `device`, and of `model` if given, whose function is, or awaits, the present task.

    A task that the function has only started may go on by itself.
    """
    lender = lender_to(device)
    if lender is None or lender.driver is not device or model not in (None, lender.run.model):
        return None
    return lender.run if device.leases[lender.run].waits_for(asyncio.current_task()) else None


def endless_wait(run: Run, what: str) -> StateError:
    return StateError(f"model {run.model.name!r} awaits {what}", errno=EDEADLK)


def lending(
    device: Driver,
    ops: Callable[[], list[Op]] = list,
    *,
    caller: asyncio.Task[Any] | None = None,
    awaits_return: bool = True,
    is_stop: bool = False,
) -> contextlib.AbstractAsyncContextManager[None]:
    """For every wait on a device that a model's function could make."""
    lender = lender_to(device)
    if lender is None:
        return contextlib.nullcontext()
    wait = _Wait(device, ops, caller, lender.driver.clock.now(), asyncio.timeout(None))
    return lender.awaiting(wait, awaits_return, is_stop)
