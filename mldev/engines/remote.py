"""The engines that compute elsewhere. A thread sees each job there and back."""

import contextlib
import pickle
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from errno import EINVAL
from functools import partial
from queue import Empty, Queue
from typing import Any, TypeVar

from mldev.core.job import Job
from mldev.engines import guests
from mldev.engines.base import ExecutorFailure, Interrupt, Order, Wait
from mldev.engines.guests import Readiness, Supplies, Visit
from mldev.engines.pickling import dumps
from mldev.engines.pool import Pool
from mldev.engines.program import Outcome, Program
from mldev.engines.resident import Resident, pickled_job
from mldev.engines.threads import Threads
from mldev.errors import StateError

T = TypeVar("T")
R = TypeVar("R")

_CHECK_SECONDS = 0.25
_LOADING_SECONDS = 0.02
_OFFERS, _QUIET_ROUNDS = 4, 3


class _RemoteEngine:
    """`concurrent=False` holds within each process, so jobs may always overlap."""

    exclusive = chains = False
    pickles = True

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
        weakref.finalize(self, pool.resize, 0, gently=False)  # If it is never closed.

    def resize(self, engines: int) -> None:
        self.copies = engines
        self._pool.resize(engines)

    def close(self) -> Wait:
        self._pool.resize(0)
        return self._pool.join

    def _compute(self, job: Job, wanted: Future[None]) -> Outcome:
        return self._pool.compute(job, wanted)


class ThreadPoolEngine(_RemoteEngine):
    """The threads share this process's model, so nothing is pickled."""

    pickles = False

    def __init__(self, executor: ThreadPoolExecutor, program: Program, threads: Threads) -> None:
        super().__init__(threads)
        self._executor, self._resident = executor, Resident(program)
        self.exclusive = not program.graph.concurrent

    def close(self) -> None:
        """The executor is the user's."""

    def _compute(self, job: Job, wanted: Future[None]) -> Outcome:
        return _map(self._executor, wanted, self._resident.compute, [job])[0]


class ExecutorEngine(_RemoteEngine):
    """An executor does not let us choose a worker, so visits go to whichever they reach."""

    def __init__(self, executor: Executor, image: bytes, packed: bool, threads: Threads) -> None:
        super().__init__(threads)
        self._executor, self._packed = executor, packed
        self._supplies: Supplies = (image,)
        self._awaits_warm_up = False
        self._serial = guests.ROSTER.enrol()
        self._strike_off = weakref.finalize(self, guests.ROSTER.strike_off, self._serial)

    def warm_up_with_next_job(self) -> None:
        """Each worker runs that job before any other, also one that joins later."""
        self._awaits_warm_up = True

    def load_in_workers(self, wanted: Future[None]) -> Any:
        """Returns the warm-up's result, if any. Raises what kept a worker from getting ready."""
        ready: list[Any] = []
        for _ in range(_OFFERS):
            # One first, in case the model crashes its worker.
            found = self._offer(self._engines if ready else 1, wanted)
            lacks = [reply is Readiness.LACKING or reply is Readiness.FAILED for reply in found]
            ready += [reply for reply, lack in zip(found, lacks, strict=True) if not lack]
            if ready and not any(lacks):
                break
        # If none got ready, waiting for one shows why.
        return (ready or self._look_in(self._supplies, 1, wanted, waits=True))[0]

    def _offer(self, copies: int, wanted: Future[None]) -> list[Any]:
        """Send the supplies, and look in on the workers until none is found loading."""
        found = self._look_in(self._supplies, copies, wanted, lingers=True)
        quiet_rounds = 0
        while quiet_rounds < _QUIET_ROUNDS:
            latest = self._look_in(self._nothing(), self._engines, wanted, lingers=quiet_rounds > 0)
            if Readiness.LOADING in latest:
                found, quiet_rounds = [], 0
                time.sleep(_LOADING_SECONDS)
            else:
                found, quiet_rounds = found + latest, quiet_rounds + 1
        return [reply for reply in found if reply is not Readiness.LOADING]

    def _look_in(
        self, supplies: Supplies, copies: int, wanted: Future[None], **manner: bool
    ) -> list[Any]:
        if not self._strike_off.alive:  # Also after a load that was cancelled.
            raise StateError("cannot load: the device was closed", errno=EINVAL)
        replies = self._replies(supplies, copies, wanted, **manner)
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def close(self) -> Wait:
        self._strike_off()
        return self._send_notices

    def _send_notices(self) -> None:
        """A worker that gets none frees the model at its next job from this process."""
        with contextlib.suppress(Exception):  # The executor may have been shut down.
            for _ in range(2 * self._engines):
                self._executor.submit(guests.take_notice, guests.ROSTER.notice())

    def _compute(self, job: Job, wanted: Future[None]) -> Outcome:
        work = pickled_job(job, dumps)
        if self._awaits_warm_up:
            self._supplies, self._awaits_warm_up = (*self._supplies, work), False
            outcome: Outcome = self.load_in_workers(wanted)
        else:
            outcome = self._run(work, len(job.batches), wanted)
        return outcome

    def _run(self, work: bytes, nb_ops: int, wanted: Future[None]) -> Any:
        """A worker that is not ready hands the job back, and it is sent again.

        A worker that lacks the model may be the heir of one that the job has killed, and an
        executor gives up on such a job only if it stays one call. So it soon does.
        """
        tries, nb_lacking = range(_OFFERS + self._engines), 0
        for _ in tries:
            while (reply := self._send(self._nothing(), wanted, job=work)) is Readiness.LOADING:
                pass
            if not isinstance(reply, Readiness):
                return reply
            nb_lacking += reply is Readiness.LACKING
            if nb_lacking > 1 and nb_ops > 1:
                return ExecutorFailure("the run keeps reaching new workers")  # Its ops go on alone.
            if nb_lacking > 1:
                break
            for _ in tries:  # Workers may take calls in turn, so the next may reach another.
                if self._send(self._supplies, wanted) is Readiness.LOADING:
                    break
        return self._send(self._supplies, wanted, job=work, waits=True)  # It shows why loads fail.

    def _nothing(self) -> Supplies:
        return (None,) * len(self._supplies)

    def _send(self, supplies: Supplies, wanted: Future[None], **manner: Any) -> Any:
        return self._replies(supplies, 1, wanted, **manner)[0]

    def _replies(
        self, supplies: Supplies, copies: int, wanted: Future[None], **manner: Any
    ) -> list[Any]:
        visits = [
            Visit(guests.ROSTER.notice(), self._serial, self._packed, supplies, **manner)
            for _ in range(copies)
        ]
        return list(map(pickle.loads, _map(self._executor, wanted, guests.receive, visits)))


def _map(
    executor: Executor, wanted: Future[None], function: Callable[[T], R], arguments: Sequence[T]
) -> list[R]:
    """Cancelling `wanted` withdraws the calls, if the executor can."""
    name, done = type(executor).__name__, Queue[object]()  # See `Alarm` on SimpleQueue.
    try:
        if wanted.cancelled():
            raise CancelledError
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
            raise ExecutorFailure(f"its {name} has lost its scheduler, or was closed") from None
        if isinstance(error, CancelledError):
            raise ExecutorFailure(
                f"its {name} cancelled the run: it was shut down, or has lost its scheduler"
            ) from None
        raise ExecutorFailure(f"its {name} failed with {type(error).__name__}: {error}") from error


def _has_no_scheduler(executor: Executor) -> bool:
    """Dask never ends a future that was submitted while its client closed.

    Its executor has no public way to its client, nor any to ask this without blocking.
    """
    return getattr(getattr(executor, "_client", None), "status", None) == "closed"
