"""A run's hold on its engine while it is computed."""

import asyncio
from contextvars import Context
from typing import Any, Self

from mldev.core.job import Job
from mldev.core.runs import Run
from mldev.device.driver import Driver, current_lender
from mldev.device.lending import Lender
from mldev.device.logs import STUCK_SECONDS, log_stuck_call
from mldev.device.waiters import resolve
from mldev.engines.base import Interrupt
from mldev.engines.program import Outcome


class Lease:
    """Leaving it releases the run, or if a call is still under way, that call's return does.

    So an abandoned call keeps its model's claim, and no threads pile up behind it.
    """

    __slots__ = (
        *("_arrived", "_deployment", "_driver", "_interrupt", "_left", "_outcome", "_run"),
        *("_warning", "engine", "in_call", "lender"),
    )

    def __init__(self, driver: Driver, run: Run) -> None:
        self._driver, self._run = driver, run
        self._deployment = driver.deployments[run.model] if run.size else None
        self.engine = self._deployment and self._deployment.engine
        self.in_call = self._left = False
        self.lender = Lender(driver, run)
        self._outcome: Any = None
        self._interrupt: Interrupt | None = None
        self._arrived: asyncio.Future[None] | None = None
        self._warning: asyncio.TimerHandle | None = None

    @property
    def shares_items(self) -> bool:
        """Whether the model is given its callers' own objects."""
        deployment = self._deployment
        return bool(deployment and deployment.intake.has_items and not deployment.engine.pickles)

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
        context.run(current_lender.set, self.lender)
        return context

    def waits_for(self, task: asyncio.Task[Any] | None) -> bool:
        """Whether an async function is `task`, or is seen to await it. Its task is what cancels."""
        return task is not None and _leads_to(getattr(self._interrupt, "__self__", None), task)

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
        self.lender.hear_news()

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
        self.lender.hear_news()


def _leads_to(future: object, task: asyncio.Task[Any]) -> bool:
    """Through awaited tasks and `gather`. asyncio shows no other waits before Python 3.14."""
    futures = [future]
    while futures and (future := futures.pop()) is not task:
        if waiter := getattr(future, "_fut_waiter", None):
            futures.append(waiter)
        futures += getattr(future, "_children", ())
    return future is task
