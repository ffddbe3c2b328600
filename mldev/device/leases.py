"""A run's hold on its engine while it is computed, and the lending of that engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from contextvars import Context
from typing import Any, Self

from mldev.core.job import Job
from mldev.core.runs import Run
from mldev.device.driver import Driver, current_run
from mldev.device.logs import STUCK_SECONDS, log_stuck_call
from mldev.device.waiters import Waiters, resolve
from mldev.engines.base import Interrupt
from mldev.engines.program import Outcome


class Lease:
    """Leaving it releases the run, or if a call is still under way, that call's return does.

    So an abandoned call keeps its model's claim, and no threads pile up behind it.
    """

    __slots__ = (
        *("_arrived", "_borrowers", "_deployment", "_driver", "_interrupt", "_left", "_outcome"),
        *("_returning", "_run", "_warning", "engine", "engine_index", "in_call"),
    )

    def __init__(self, driver: Driver, run: Run) -> None:
        self._driver, self._run = driver, run
        self.engine_index: int = run.engine.index
        self._deployment = driver.deployments[run.model] if run.size else None
        self.engine = self._deployment and self._deployment.engine
        self.in_call = self._left = False
        self._borrowers = 0
        self._outcome: Any = None
        self._interrupt: Interrupt | None = None
        self._arrived: asyncio.Future[None] | None = None
        self._returning: Waiters | None = None
        self._warning: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._driver.leases[self._run] = self
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._left = True
        if self.in_call:
            self._stop_call()
        elif kind is not GeneratorExit:  # Or its loop is gone.
            self._release()
            if kind is not None:  # No pop follows.
                self._driver.publish()

    async def execute(self, job: Job) -> Outcome:
        self._interrupt = self.engine.start(job, self)  # type: ignore[union-attr]
        if self._outcome is None:
            self.in_call, self._arrived = True, self._driver.loop.create_future()
            await self._arrived
        self._interrupt = None
        try:
            return self._outcome  # type: ignore[no-any-return]
        finally:
            self._outcome = None

    def context(self) -> Context:
        context = Context()
        context.run(current_run.set, self._run)
        return context

    def deliver(self, outcome: Outcome) -> None:
        self.in_call = False
        if self._left:
            self._release()
            self._driver.publish()
            self._driver.watchers.wake()
        else:
            self._outcome = outcome
            if self._arrived is not None:
                resolve(self._arrived)

    def hear_news(self) -> None:
        if self._run.abandoned:
            self._stop_call()
        if self._returning is not None:
            self._returning.wake()

    def _stop_call(self) -> None:
        if self.in_call and self._warning is None and not self._driver.loop.is_closed():
            name = self._run.model.name
            self._warning = self._driver.loop.call_later(STUCK_SECONDS, log_stuck_call, name)
        interrupt, self._interrupt = self._interrupt, None
        if interrupt is not None and self.in_call:
            interrupt()

    def _release(self) -> None:
        self.engine = self._outcome = None
        if self._warning is not None:
            self._warning.cancel()
        del self._driver.leases[self._run]
        if self._deployment is not None and self._deployment.retired:
            self._deployment.free_retired()
        self._driver.scheduler.release(self._run, self._driver.catch_up())
        if self._returning is not None:
            self._returning.wake()

    @contextlib.asynccontextmanager
    async def lent(self, *, awaits_return: bool = True) -> AsyncIterator[None]:
        """Free the engine while the run's function awaits ops that may need it.

        The run then wants an engine back. A cancelled function goes on before it has one.
        """
        driver, run = self._driver, self._run
        self._borrowers += 1
        driver.scheduler.lend_engine(run, driver.catch_up())
        driver.publish()
        try:
            yield
        except (asyncio.CancelledError, GeneratorExit):
            awaits_return = False
            raise
        finally:
            self._borrowers -= 1
            if not self._borrowers and run.computing:
                driver.scheduler.want_engine_back(run)
                driver.publish()
                self._returning = self._returning or Waiters()
                while awaits_return and run.awaits_engine():
                    await self._returning.wait(driver.clock)


def lease_on(driver: Driver) -> Lease | None:
    """The lease that the caller holds on one of this device's engines, if any."""
    run = current_run.get()
    lease: Lease | None = None if run is None else driver.leases.get(run)
    return lease if lease is not None and lease.in_call else None


def lending(
    driver: Driver, *, awaits_return: bool = True
) -> contextlib.AbstractAsyncContextManager[None]:
    """For every wait on a device that a model's own function could make."""
    lease = lease_on(driver)
    return contextlib.nullcontext() if lease is None else lease.lent(awaits_return=awaits_return)
