"""The engines that compute elsewhere. A thread sees each job there and back."""

import contextlib
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from errno import EINVAL
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import cloudpickle

from mldev.core.job import Job
from mldev.engines import guests
from mldev.engines.base import Interrupt, Order, Wait
from mldev.engines.guests import Readiness
from mldev.engines.pool import Pool
from mldev.engines.program import Outcome, Program
from mldev.engines.resident import Resident
from mldev.engines.threads import Threads
from mldev.errors import MLDevError, StateError

T = TypeVar("T")
R = TypeVar("R")

_CHECK_SECONDS = 0.25
_LOADING_SECONDS = 0.02
_OFFERS, _QUIET_ROUNDS = 3, 3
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
        return _map(self._executor, wanted, self._resident.compute, [job])[0]


class ExecutorEngine(_RemoteEngine):
    """A worker that lacks the model says so, and the job is sent again with it."""

    def __init__(self, executor: Executor, image: bytes, packed: bool, threads: Threads) -> None:
        super().__init__(threads)
        self._executor, self._image, self._packed = executor, image, packed
        self._serial = guests.ROSTER.enrol()
        self._strike_off = weakref.finalize(self, guests.ROSTER.strike_off, self._serial)

    def load_in_workers(self, wanted: Future[None]) -> None:
        """Raises what kept a worker from loading the model.

        An executor does not let us choose a worker, so one may be missed until its first job.
        """
        found = self._offer(1, wanted)  # One first, in case the model crashes its worker.
        if Readiness.READY not in found:  # Lost or not found again. Waiting for it tells which.
            self._look_in([self._image], wanted, guests.NO_JOB)
        for _ in range(_OFFERS):
            if Readiness.LACKING in found:
                found = self._offer(self._engines, wanted)

    def _offer(self, copies: int, wanted: Future[None]) -> set[Readiness]:
        """Send the model, and look in on the workers until none is found loading it."""
        found = self._look_in([self._image] * copies, wanted)
        quiet_rounds = 0
        while quiet_rounds < _QUIET_ROUNDS:
            latest = self._look_in([None] * self._engines, wanted)
            if Readiness.LOADING in latest:
                found, quiet_rounds = set(), 0
                time.sleep(_LOADING_SECONDS)
            else:
                found, quiet_rounds = found | latest, quiet_rounds + 1
        return found

    def _look_in(
        self, images: Sequence[bytes | None], wanted: Future[None], job: bytes | None = None
    ) -> set[Readiness]:
        if not self._strike_off.alive:  # Also after a load that was cancelled.
            raise StateError("cannot load: the device was closed", errno=EINVAL)
        replies = self._ask(job, images, wanted)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return set(replies)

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
        (reply,) = self._ask(work, [self._image if is_small else None], wanted)
        if reply is Readiness.LACKING:
            (reply,) = self._ask(work, [self._image], wanted)
        outcome: Outcome = reply
        return outcome

    def _ask(
        self, job: bytes | None, images: Sequence[bytes | None], wanted: Future[None]
    ) -> list[Any]:
        visits = [
            guests.Visit(guests.ROSTER.notice(), self._serial, self._packed, image, job)
            for image in images
        ]
        return list(map(cloudpickle.loads, _map(self._executor, wanted, guests.receive, visits)))


def _map(
    executor: Executor, wanted: Future[None], function: Callable[[T], R], arguments: Sequence[T]
) -> list[R]:
    """Cancelling `wanted` withdraws the calls, if the executor can."""
    name, done = type(executor).__name__, SimpleQueue[object]()
    try:
        futures = [executor.submit(function, argument) for argument in arguments]
        wanted.add_done_callback(done.put)
        for future in futures:
            future.add_done_callback(done.put)
        while not all(future.done() for future in futures):
            if _has_no_scheduler(executor):
                raise CancelledError
            with contextlib.suppress(Empty):
                if done.get(timeout=_CHECK_SECONDS) is wanted:
                    for future in futures:
                        future.cancel()
        return [future.result() for future in futures]
    except Exception as error:
        if _has_no_scheduler(executor):
            raise MLDevError(f"its {name} has lost its scheduler, or was closed") from None
        if isinstance(error, CancelledError):
            raise MLDevError(
                f"its {name} cancelled the run: it was shut down, or has lost its scheduler"
            ) from None
        raise MLDevError(f"its {name} failed with {type(error).__name__}: {error}") from error


def _has_no_scheduler(executor: Executor) -> bool:
    """Dask never ends a future that was submitted while its client closed.

    Its executor has no public way to its client, nor any to ask this without blocking.
    """
    return getattr(getattr(executor, "_client", None), "status", None) == "closed"
