"""The engines that compute elsewhere. A thread sees each job there and back."""

import contextlib
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle

from mldev.core.job import Job
from mldev.engines import guests
from mldev.engines.base import Interrupt, Order, Wait
from mldev.engines.pool import Pool
from mldev.engines.program import Outcome, Program
from mldev.engines.resident import Resident
from mldev.engines.threads import Threads
from mldev.errors import MLDevError

_CHECK_SECONDS = 0.25
_SMALL_IMAGE_BYTES = 16 << 10  # Cheaper to send with every job than to be asked for.


class _RemoteEngine:
    """`concurrent=False` holds within each process, so jobs may always overlap."""

    exclusive = chains = False

    def __init__(self, threads: Threads) -> None:
        self._threads = threads
        self.copies = self._engines = 1

    def start(self, job: Job, order: Order) -> Interrupt:
        wanted = Future[None]()
        self._threads.call(partial(self._attempt, job, wanted), order.deliver)
        return wanted.cancel

    def resize(self, engines: int) -> None:
        self._engines = engines

    def _attempt(self, job: Job, wanted: Future[None]) -> Outcome:
        try:
            return self._compute(job, wanted)
        except Exception as error:
            return error.with_traceback(None)

    def _compute(self, job: Job, wanted: Future[None]) -> Outcome:
        raise NotImplementedError


class ProcessEngine(_RemoteEngine):
    def __init__(self, pool: Pool, threads: Threads) -> None:
        super().__init__(threads)
        self._pool = pool
        self._end_children = weakref.finalize(self, pool.resize, 0)  # Also if it is never closed.

    def resize(self, engines: int) -> None:
        self.copies = engines
        self._pool.resize(engines)

    def close(self) -> Wait:
        self._end_children()
        return self._pool.join

    def _compute(self, job: Job, wanted: Future[None]) -> Outcome:
        return self._pool.compute(job, wanted)


class ThreadPoolEngine(_RemoteEngine):
    """The threads share this process's model, so nothing is pickled."""

    def __init__(self, executor: ThreadPoolExecutor, program: Program, threads: Threads) -> None:
        super().__init__(threads)
        self._executor, self._resident = executor, Resident(program)
        self.exclusive = not program.graph.concurrent

    def close(self) -> None:
        """The executor is the user's."""

    def _compute(self, job: Job, wanted: Future[None]) -> Outcome:
        outcome: Outcome = _call(self._executor, wanted, self._resident.compute, job)
        return outcome


class ExecutorEngine(_RemoteEngine):
    """A worker that lacks the model says so, and the job is sent again with it."""

    def __init__(self, executor: Executor, image: bytes, packed: bool, threads: Threads) -> None:
        super().__init__(threads)
        self._executor, self._image, self._packed = executor, image, packed
        self._serial = guests.ROSTER.enrol()
        self._strike_off = weakref.finalize(self, guests.ROSTER.strike_off, self._serial)

    def load_in_a_worker(self, wanted: Future[None]) -> None:
        """Raises what kept the worker from loading the model."""
        if isinstance(failure := self._ask(None, self._image, wanted), Exception):
            raise failure

    def close(self) -> Wait:
        self._strike_off()
        return self._send_notices

    def _send_notices(self) -> None:
        """A worker that gets none frees the model at its next job from this process."""
        with contextlib.suppress(Exception):  # The executor may have been shut down.
            for _ in range(self._engines):
                self._executor.submit(guests.evict, guests.ROSTER.notice())

    def _compute(self, job: Job, wanted: Future[None]) -> Outcome:
        work, is_small = cloudpickle.dumps(job), len(self._image) < _SMALL_IMAGE_BYTES
        outcome: Outcome | None = None if is_small else self._ask(work, None, wanted)
        if outcome is None:
            outcome = self._ask(work, self._image, wanted)
        return outcome

    def _ask(self, job: bytes | None, image: bytes | None, wanted: Future[None]) -> Any:
        visit = guests.Visit(guests.ROSTER.notice(), self._serial, self._packed, image, job)
        return cloudpickle.loads(_call(self._executor, wanted, guests.receive, visit))


def _call(
    executor: Executor, wanted: Future[None], function: Callable[[Any], Any], argument: object
) -> Any:
    """Cancelling `wanted` withdraws the call, if the executor can."""
    name, done = type(executor).__name__, SimpleQueue[object]()
    try:
        future = executor.submit(function, argument)
        for either in future, wanted:
            either.add_done_callback(done.put)
        while not future.done():
            if _has_no_scheduler(executor):
                raise CancelledError
            with contextlib.suppress(Empty):
                if done.get(timeout=_CHECK_SECONDS) is wanted:
                    future.cancel()
        return future.result()
    except Exception as error:
        if _has_no_scheduler(executor):
            raise MLDevError(f"its {name} has lost its scheduler, or was closed") from None
        if isinstance(error, CancelledError):
            raise MLDevError(
                f"its {name} cancelled the run: it was shut down, or has lost its scheduler"
            ) from None
        raise MLDevError(f"its {name} failed with {type(error).__name__}: {error}") from error


def _has_no_scheduler(executor: Executor) -> bool:
    """Dask never ends a future that was submitted while its client closed."""
    return getattr(getattr(executor, "_client", None), "status", None) == "closed"
