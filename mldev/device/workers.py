"""A worker task: it pops work, validates it, executes it and completes it."""

import asyncio
import traceback

from mldev.core.job import Result
from mldev.core.models import Form, Problem
from mldev.core.runs import Run
from mldev.device.crew import Crew
from mldev.device.driver import Driver
from mldev.device.leases import Lease
from mldev.device.retries import Tries
from mldev.engines.base import ExecutorFailure, ProcessDied
from mldev.engines.program import Outcome
from mldev.errors import ErrorCode, OpError

MAX_HOLD_NS = 1_000_000  # How long a task of the device works before it lets others run.
_GRAPHS_OWN = (ErrorCode.INVALID_INPUT, ErrorCode.INVALID_OUTPUT)
_SPOILT = (
    "model {!r} raised {} for the run that this op was in, and cannot try the op again, because "
    "its objects {}. Pass plain data, and have the function work on copies"
)


async def work(driver: Driver, crew: Crew) -> None:
    await Worker(driver, crew).serve()


class Worker:
    def __init__(self, driver: Driver, crew: Crew) -> None:
        self._driver, self._crew, self._clock = driver, crew, driver.clock
        self._awake_since = 0
        self._wake_up()

    async def serve(self) -> None:
        """Ops of a new form come to be validated first. Runs then hold valid ops only."""
        while True:
            work = await self._pop()
            if isinstance(work, Form):
                self._validate(work)
                continue
            with Lease(self._driver, work) as lease:
                tries = Tries(work, lease.shares_items)
                while tries.ops:
                    self._complete(tries, await lease.execute(tries.job()))
                    if tries.has_more() and self._has_worked_long():
                        await self._let_others_run()
                    tries.move_on()

    async def _pop(self) -> Form | Run:
        if self._clock.virtual:
            self._clock.virtual.note_progress()
        elif self._has_worked_long():
            await self._let_others_run()
        while (work := self._driver.pop()) is None:
            await self._crew.rest()
            self._wake_up()
        return work

    def _has_worked_long(self) -> bool:
        return not self._clock.virtual and self._clock.now() - self._awake_since > MAX_HOLD_NS

    async def _let_others_run(self) -> None:
        self._driver.publish()
        await asyncio.sleep(0)
        self._awake_since = self._clock.now()

    def _wake_up(self) -> None:
        self._crew.note_awake()
        self._awake_since = self._clock.now()

    def _validate(self, form: Form) -> None:
        self._driver.deployments[form.model].validator.validate(form)

    def _complete(self, tries: Tries, outcome: Outcome) -> None:
        """End the ops of the latest try, or leave them to be tried again."""
        driver, run, ops = self._driver, tries.run, tries.ops
        if isinstance(outcome, Result):
            driver.scheduler.computed(run, ops, outcome, driver.catch_up())
        elif isinstance(outcome, KeyboardInterrupt):
            raise outcome
        elif not isinstance(outcome, Exception | asyncio.CancelledError):
            driver.crash(outcome)
        elif len(ops) == 1:
            problem = _as_problem(outcome, run.model.name)
            driver.scheduler.raised(run, ops[0], problem, driver.catch_up())
        else:
            self._try_again(tries, outcome)
        if run.size and run.heap is None:  # Those that have ended need not wait for the rest.
            driver.publish()

    def _try_again(self, tries: Tries, error: BaseException) -> None:
        for op, reason in tries.spoilt_ops():
            message = _SPOILT.format(tries.run.model.name, type(error).__name__, reason)
            problem = Problem(ErrorCode.KERNEL_FAILED, message)
            self._driver.scheduler.raised(tries.run, op, problem, self._driver.catch_up())
        if isinstance(error, ExecutorFailure):
            tries.separate()  # Each halving might cost its cluster several more workers.
        else:
            tries.halve()


def _as_problem(error: BaseException, model: str) -> Problem:
    if isinstance(error, OpError) and error.code in _GRAPHS_OWN:
        return Problem(error.code, f"model {model!r}: {error.message}")
    if isinstance(error, ProcessDied | ExecutorFailure):
        return Problem(ErrorCode.KERNEL_FAILED, f"model {model!r}: {error}", error)
    # Unlike str(), this survives an exception whose __str__ raises.
    text = traceback.format_exception_only(error)[0].strip()
    return Problem(ErrorCode.KERNEL_FAILED, f"model {model!r} raised {text}", error)
