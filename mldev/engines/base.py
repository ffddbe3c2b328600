"""What every kind of engine offers a worker."""

from collections.abc import Callable
from contextvars import Context
from typing import Protocol, TypeAlias

from mldev.core.job import Job
from mldev.engines.program import Outcome
from mldev.errors import MLDevError

Interrupt: TypeAlias = Callable[[], object]
Wait: TypeAlias = Callable[[], None]


class ProcessDied(MLDevError):
    """The process that computed a run ended before the run did."""


class ExecutorFailure(MLDevError):
    """The executor, not the model, failed a job. The job may have killed its workers."""


class Order(Protocol):
    """A worker's side of a job."""

    def context(self) -> Context:
        """A new context to run a user's code in, with no caller's variables."""

    def deliver(self, outcome: Outcome) -> None:
        """Called on the loop, exactly once, when the job has really ended."""


class Engine(Protocol):
    """Computes the jobs of one model, for all of a device's engines."""

    @property
    def exclusive(self) -> bool:
        """It takes one job at a time, since the model's calls may not overlap."""

    @property
    def chains(self) -> bool:
        """Handing a job over is slow beside the model's steady calls, so it takes several ops."""

    @property
    def pickles(self) -> bool:
        """The model gets copies of a job's objects."""

    @property
    def copies(self) -> int:
        """How many copies of the model take its jobs in turn, as far as it knows."""

    def resize(self, engines: int) -> None:
        """So many of the device's engines may give it jobs."""

    def start(self, job: Job, order: Order) -> Interrupt | None:
        """Begin or finish a job. What it returns is called once nobody waits for the job."""

    def close(self) -> Wait | None:
        """Free what it holds. No job follows, and an abandoned one may still end later.

        What it returns is called on a thread, and blocks until all is free.
        """
