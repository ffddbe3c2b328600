"""The worker tasks, one for each engine: pop a run, compute it, let its time pass, finish it."""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from mldev.core.work import Engine, Run
from mldev.device import blas
from mldev.engines.program import Executor, Outcome, finish_now, take_inputs
from mldev.engines.threads import EngineThread
from mldev.device.waiters import Waiters, resolve
from mldev.errors import ErrorCode, OpError, StateError

if TYPE_CHECKING:
    from mldev.device.driver import Runtime

MAX_HOLD_NS = 1_000_000  # How long a task of the device works before it lets others run.
_MAX_CATCH_UP_NS = 50_000_000  # How far modelled time may trail a stalled event loop.

_function_tasks: set[asyncio.Task[Outcome]] = set()  # The loop holds only weak references.


class Crew:
    """The workers from one start to the next stop, reset or crash.

    Their task group lives in a task of its own, so a device can be entered and left in different
    tasks.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._clock = runtime.clock
        self._active = True
        self._idle: list[tuple[int, asyncio.Future[None]]] = []  # A heap: lowest engine first.
        self._scope: anyio.CancelScope | None = None
        self.can_wake = False  # A worker is idle, and none is already on its way.
        self._waking = False
        self.threads_at_work = 0

    def wake(self) -> None:
        """Wake one idle worker. If it finds a run, it wakes the next."""
        if self.can_wake:
            self.can_wake, self._waking = False, True
            resolve(heapq.heappop(self._idle)[1])

    def dismiss(self) -> None:
        self._active = False
        blas.release_threads(self)
        if self._scope is not None:
            self._scope.cancel()

    async def host(self) -> None:
        async with anyio.create_task_group() as group:
            self._scope = group.cancel_scope
            for engine in self._runtime.scheduler.engines:
                group.start_soon(self._work, engine, name=f"mldev engine {engine.index}")
            if self._active:
                await self._clock.loop.create_future()  # Until dismissed, even if all engines hang.

    def host_ended(self, _: object) -> None:
        self._crash(StateError("the device's workers were cancelled from outside"))

    def _crash(self, cause: BaseException) -> None:
        if self._active:
            self._runtime.crash(cause)

    async def _work(self, engine: Engine) -> None:
        thread = EngineThread(f"mldev-engine-{engine.index}", self._clock.loop)
        try:
            await self._serve(engine, thread)
        except asyncio.CancelledError:
            self.host_ended(None)
            raise
        except (GeneratorExit, KeyboardInterrupt):
            raise
        except BaseException as cause:
            self._crash(cause)
        finally:
            thread.close()

    async def _serve(self, engine: Engine, thread: EngineThread) -> None:
        runtime, clock = self._runtime, self._clock
        scheduler, now = runtime.scheduler, clock.now
        free_since, awake_since = None, now()
        while self._active and not engine.hung:
            if runtime.arriving is not None:
                runtime.admit_calls()
            run = (
                scheduler.start_run(engine, now(), free_since) if scheduler.backlog.forms else None
            )
            runtime.note_progress()
            if run is None:
                if scheduler.unfinished:
                    runtime.arm_timer()
                wake_up = clock.loop.create_future()
                heapq.heappush(self._idle, (engine.index, wake_up))
                self.can_wake = not self._waking
                await wake_up
                self.can_wake, self._waking = bool(self._idle), False
                free_since, awake_since = None, now()
                continue
            if self.can_wake and scheduler.backlog.forms:
                self.wake()
            if engine.hung:
                return
            outcome, ended, waited = await self._perform(run, thread)
            if not self._active:
                return
            scheduler.finish(run, ended, outcome.columns, outcome.failures, outcome.marks)
            free_since = ended if run.duration else None
            del run, outcome  # An idle worker keeps no tensors.
            if waited:
                awake_since = ended
            elif ended - awake_since > MAX_HOLD_NS:
                await asyncio.sleep(0)
                awake_since = now()

    async def _perform(self, run: Run, thread: EngineThread) -> tuple[Outcome, int, bool]:
        """Returns the outcome, when the run ended, and whether the loop has had its share."""
        clock = self._clock
        executor: Executor = run.model.owner._executor
        due = run.started + run.duration if run.duration else 0
        job = take_inputs(run)
        waited = executor.is_async or (not clock.virtual and executor.needs_thread(run.nb_batches))
        if not waited:
            outcome = await executor.compute(*job)
        elif executor.is_async:
            outcome = await self._call_in_task(run, executor.compute(*job), self._claim(run))
        else:
            if executor.uses_blas:
                blas.limit_threads(self)
            release = self._claim(run)
            # One hop serves for the call and the sleep, unless another engine awaits the call.
            not_before = 0 if release and len(self._runtime.scheduler.engines) > 1 else due
            self.threads_at_work += 1
            try:
                outcome = await thread.call(partial(finish_now, executor, job), not_before, release)
            finally:
                self.threads_at_work -= 1

        if clock.virtual:
            outcome.marks = ()
            if due > clock.now():
                await Waiters().wait(clock, until=due)
            clock.virtual.note_progress()
            return outcome, clock.now(), True
        if due and due > clock.now():
            await thread.call(lambda: None, due)
            waited = True
        if executor.is_steady:
            executor.learn(job[2], run.nb_batches, outcome)
        ended = clock.now()
        if outcome.elapsed < run.duration:
            # The engine was done at its deadline, however late this task has been woken.
            ended = max(due, ended - _MAX_CATCH_UP_NS)
        return outcome, ended, waited

    def _claim(self, run: Run) -> Callable[[], None] | None:
        """Keep other engines from a model whose calls may not overlap, and return the release.

        An abandoned call keeps its claim until it returns, so no threads pile up behind it.
        """
        model, has_duration = run.model, bool(run.duration)
        if model.owner._executor.graph.concurrent:
            return None
        model.in_call = True

        def release() -> None:
            model.in_call = False
            if has_duration or not self._active:  # Otherwise this worker is about to ask again.
                self._runtime.crew.wake()

        return release

    async def _call_in_task(
        self, run: Run, call: Coroutine[Any, Any, Outcome], release: Callable[[], None] | None
    ) -> Outcome:
        """An async function gets a task of its own, to be cancelled once and then not waited for.

        That happens when the run is abandoned, or all its ops have timed out or been withdrawn.
        """
        watchers, is_over, is_cancelled = self._runtime.watchers, False, False

        def end(_: object) -> None:
            nonlocal is_over
            _function_tasks.discard(task)
            if release is not None:
                release()
            is_over = True  # Only now, or the worker could go idle while its model is claimed.
            watchers.wake()

        task = self._clock.loop.create_task(call, name=f"mldev call of {run.model.name!r}")
        _function_tasks.add(task)
        task.add_done_callback(end)
        try:
            while not is_over:
                if not (is_cancelled or any(op._span is run for op in run.ops)):
                    is_cancelled = task.cancel()
                await watchers.wait(self._clock)
        finally:
            if not is_cancelled:
                task.cancel()
        if not task.cancelled():
            return task.result()
        error = OpError(ErrorCode.KERNEL_FAILED, f"the call of {run.model.name!r} was cancelled")
        return Outcome((), dict.fromkeys(range(len(run.ops)), error))
