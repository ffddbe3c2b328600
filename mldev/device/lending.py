"""Functions that await a device: whatever they wait for must not in turn wait for them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator

from mldev.core.queues import Queue
from mldev.core.runs import Run
from mldev.device.driver import Driver, current_lender
from mldev.device.waiters import Waiters


class Lender:
    """A run as its function's calls see it. It lends its engine while they may need that."""

    __slots__ = ("_awaited", "_returning", "driver", "run")

    def __init__(self, driver: Driver, run: Run) -> None:
        self.driver, self.run = driver, run
        self._awaited: list[Driver] = []  # One entry for each wait.
        self._returning: Waiters | None = None

    def is_calling(self, device: Driver) -> bool:
        """Whether the function is still under way, and on the loop of `device`."""
        lease = self.driver.leases.get(self.run)
        return lease is not None and lease.in_call and self.driver.loop is device.loop

    def hear_news(self) -> None:
        if self._returning is not None:
            self._returning.wake()

    @contextlib.asynccontextmanager
    async def awaiting(self, device: Driver, awaits_return: bool = True) -> AsyncIterator[None]:
        """Afterwards the run wants an engine back. A cancelled function goes on without one."""
        driver, run = self.driver, self.run
        self._awaited.append(device)
        driver.lenders[self] = None
        for lender in [self] if device is driver else self._circle(device):
            lender.lend()
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            awaits_return = False
            raise
        finally:
            self._awaited.remove(device)
            if not self._awaited:
                del driver.lenders[self]
            if not self._awaited and run.lending and run.computing:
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

    def may_hold_up(self, device: Driver, queue: Queue) -> bool:
        """Whether ops in a queue of `device` may be waiting for this function."""
        models = {lender.run.model for lender in (self, *self._circle(device))}
        return self.is_calling(device) and device.scheduler.ledger.holds_any(queue, models)

    def _circle(self, device: Driver) -> list[Lender]:
        """The waiting runs of `device` and of all that they await, if that leads back to ours."""
        devices, lenders = [device], []
        for each in devices:
            for lender in each.lenders:
                lenders.append(lender)
                devices += [one for one in dict.fromkeys(lender._awaited) if one not in devices]
        return lenders if self.driver in devices else []


def lender_to(device: Driver) -> Lender | None:
    """The run whose function is calling `device`, if any is."""
    lender: Lender | None = current_lender.get()
    return lender if lender is not None and lender.is_calling(device) else None


def lending(
    device: Driver, *, awaits_return: bool = True
) -> contextlib.AbstractAsyncContextManager[None]:
    """For every wait on a device that a model's function could make."""
    lender = lender_to(device)
    return contextlib.nullcontext() if lender is None else lender.awaiting(device, awaits_return)
