"""The engines that compute in this process: on the loop, in a task, or on a thread."""

import asyncio
from contextvars import Context
from functools import partial

from mldev.clock.nanoseconds import Clock
from mldev.core.job import Job, Result
from mldev.engines.base import Engine, Interrupt, Order
from mldev.engines.program import Outcome, Program
from mldev.engines.threads import Threads

_HOP_NS = 300_000  # To a thread and back, with the caches that this leaves cold.
# A lone engine has no other to work beside, and a thread that is seldom used is slow to wake.
_LONE_ENGINE_NS = 1_000_000

_function_tasks: set[asyncio.Task[Outcome]] = set()  # The loop holds only weak references.


def local_engine(program: Program, clock: Clock, threads: Threads) -> Engine:
    """On the virtual clock nothing goes to a thread, so that a simulation repeats."""
    execution = program.graph.execution
    if execution == "async":
        return TaskEngine(program, clock)
    if execution == "inline" or clock.virtual:
        return InlineEngine(program, clock)
    return ThreadEngine(program, clock, threads)


class InlineEngine:
    exclusive = chains = pickles = False
    copies = 1

    def __init__(self, program: Program, clock: Clock) -> None:
        self._program, self._clock = program, clock

    def start(self, job: Job, order: Order) -> Interrupt | None:
        order.deliver(Context().run(self._program.compute, job, self._clock.now))
        return None

    def resize(self, engines: int) -> None:
        """All share one model."""

    def close(self) -> None:
        """It holds nothing."""


class TaskEngine(InlineEngine):
    """An async function gets a task of its own, to be cancelled once and then not waited for."""

    def __init__(self, program: Program, clock: Clock) -> None:
        super().__init__(program, clock)
        self.exclusive = not program.graph.concurrent

    def start(self, job: Job, order: Order) -> Interrupt:
        task = asyncio.Task(  # An eager task factory would run the function inside `start`.
            self._program.compute_async(job, self._clock.now),
            loop=self._clock.loop,
            name=f"mldev call of {self._program.graph.name!r}",
            context=order.context(),
        )
        _function_tasks.add(task)
        task.add_done_callback(partial(_deliver_from_task, order))
        return task.cancel


def _deliver_from_task(order: Order, task: asyncio.Task[Outcome]) -> None:
    _function_tasks.discard(task)
    order.deliver(asyncio.CancelledError() if task.cancelled() else task.result())


class ThreadEngine(InlineEngine):
    """Built-in kernels run inline once they are measured to be too quick for a thread to pay.

    A user's function always gets the thread, since it may block the next time.
    """

    def __init__(self, program: Program, clock: Clock, threads: Threads) -> None:
        super().__init__(program, clock)
        graph, self._threads = program.graph, threads
        self._is_native = graph.execution == "native"
        self.exclusive = not graph.concurrent
        self.chains = graph.state is None and (
            self._is_native or graph.backend in ("litert", "onnxruntime")
        )
        self._quick_batches, self._quick_ns, self._was_slow = 0, _HOP_NS, False

    def resize(self, engines: int) -> None:
        self._quick_ns = _LONE_ENGINE_NS if self._is_native and engines == 1 else _HOP_NS

    def start(self, job: Job, order: Order) -> None:
        nb_batches = job.nb_batches
        compute = partial(self._program.compute, job, self._clock.now)
        deliver = partial(self._learn, nb_batches, order)
        quick = nb_batches <= self._quick_batches
        if quick and self._is_native:
            deliver(compute())
        else:
            self._threads.call(partial(order.context().run, compute), deliver, quick=quick)

    def _learn(self, nb_batches: int, order: Order, outcome: Outcome) -> None:
        if isinstance(outcome, Result):
            taken = max(1, outcome.marks[-1] - outcome.marks[0])
            is_slow = taken >= self._quick_ns
            if not is_slow:
                # Built-in kernels take about as long for each batch, or less in a fuller run.
                reach = nb_batches * self._quick_ns // taken if self._is_native else nb_batches
                self._quick_batches = max(self._quick_batches, reach)
            elif self._was_slow:  # One slow run may be a stall of the host.
                self._quick_batches = min(self._quick_batches, nb_batches - 1)
            self._was_slow = is_slow
        order.deliver(outcome)
