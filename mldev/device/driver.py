"""What a device, its queue pairs and its models share: the scheduler, on one event loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable, Sequence
from errno import EINVAL
from typing import Any

import anyio

from mldev.clock.nanoseconds import Clock
from mldev.core.lifecycle import DEVICE_CALLS, DeviceState, next_state, refusal
from mldev.core.op import Op
from mldev.core.queues import Outlet, Queue
from mldev.core.scheduler import Scheduler
from mldev.core.work import NEVER, ModelSlot
from mldev.device.polling import Poller
from mldev.device.waiters import Waiters
from mldev.device.workers import Crew
from mldev.errors import ErrorCode, StateError

_running_loop = asyncio._get_running_loop


class Runtime:
    # Set by the first call that is made on an event loop.
    clock: Clock
    crew: Crew

    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self.scheduler = scheduler
        self.name = name
        self.state = DeviceState.STOPPED
        self.loop: asyncio.AbstractEventLoop | None = None
        self.crash_cause: BaseException | None = None
        self.on_flush: dict[Queue, Callable[[Op], object]] = {}
        # Told when the device takes no more ops, and again when it has ended the last.
        self.on_stop: dict[Callable[[], object], None] = {}
        self.watchers = Waiters()  # Woken whenever an op may have ended.
        self.tasks: set[asyncio.Task[None]] = set()
        self.hosts: set[asyncio.Task[None]] = set()  # Those of the tasks that hold workers.
        # The `infer` calls of this turn of the loop, which go to the scheduler as one burst.
        self.arriving: Outlet | None = None
        self.arrivals: list[Op] = []
        self.thread_id = 0
        self.poller = Poller(self)
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = NEVER

    def check_loop(self) -> None:
        """Refuse a call from another loop or thread. The first loop to call is the device's.

        Every call comes through here, so each sees the `infer` calls that were made before it.
        """
        loop = _running_loop()
        if loop is self.loop or self.state is DeviceState.CLOSED:
            if self.arriving is not None:
                self.admit_calls()
        elif self.loop is None and loop is not None:
            self.loop, self.clock, self.thread_id = loop, Clock(loop), threading.get_ident()
            self.crew = Crew(self)  # It has no workers until a start replaces it.
        elif loop is not None or threading.get_ident() != self.thread_id:
            raise StateError(
                f"{self.name} belongs to another event loop or thread; reach it with "
                "asyncio.run_coroutine_threadsafe, or give each loop its own Device",
                errno=EINVAL,
            )

    def require(self, call: str) -> DeviceState:
        """Raise unless `call` is allowed now, and return the state that it leads to."""
        self.check_loop()
        return next_state(DEVICE_CALLS, self.state, call, self.name)

    def cannot_enqueue(self) -> StateError:
        return refusal(self.state, "enqueue", self.name)

    def check_faults(self, call: str, name: str | None = None, model: object = None) -> None:
        scheduler = self.scheduler
        scheduler.injector.check_call(call, name, model, self.clock.now(), scheduler.timeline)

    def submit(self, outlet: Outlet, ops: Sequence[Op]) -> None:
        scheduler = self.scheduler
        scheduler.submit(outlet, ops, self.clock.now())
        if self.crew.can_wake:
            self.crew.wake()
        if scheduler.op_timeout is not None:
            self.arm_timer()

    def expect_calls(self, outlet: Outlet) -> None:
        """Begin a burst of `infer` calls. Whatever next uses the scheduler submits it."""
        self.arriving = outlet
        if self.crew.can_wake:
            self.crew.wake()
        else:
            self.clock.loop.call_soon(self.admit_calls)

    def admit_calls(self) -> None:
        outlet, calls = self.arriving, self.arrivals
        self.arriving, self.arrivals = None, []
        if outlet is not None and calls:
            outlet.queue.in_flight -= len(calls)  # Each took its room as it came.
            self.submit(outlet, calls)

    def note_progress(self) -> None:
        if self.watchers.parked:
            self.watchers.wake()

    def arm_timer(self) -> None:
        due = self.scheduler.deadline
        if due < self._timer_due:
            self._cancel_timer()
            self._timer, self._timer_due = self.clock.call_at(due, self._on_timer), due

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._timer_due = None, NEVER

    def _on_timer(self) -> None:
        self._cancel_timer()
        self.scheduler.expire(self.clock.now())
        # An engine whose run ends at this instant chooses before an idle one.
        self.clock.loop.call_soon(self.crew.wake)
        self.note_progress()
        self.arm_timer()

    def spawn(self, coroutine: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        """Start a task that the device waits for when it closes."""
        task = self.clock.loop.create_task(coroutine, name=name)
        self.tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        self.hosts.discard(task)
        if not task.cancelled():
            task.exception()  # Its owner reports it, unless the owner has gone.

    def start_workers(self) -> None:
        self.state = DeviceState.STARTED
        self.crew = Crew(self)
        host = self.spawn(self.crew.host(), f"mldev {self.name}")
        host.add_done_callback(self.crew.host_ended)
        self.hosts.add(host)

    def enter(self, state: DeviceState) -> None:
        self.state = state
        self.scheduler.backlog.draining = state is DeviceState.STOPPING
        if state is not DeviceState.STARTED:
            for listener in list(self.on_stop):
                listener()
        self.note_progress()

    def halt(self, state: DeviceState, code: ErrorCode, why: str, *, reset: bool = False) -> None:
        """End every unfinished op, abandon running calls and go to `state`, without awaiting."""
        self.admit_calls()
        self.crew.dismiss()
        self._cancel_timer()
        tell = self._end(self.scheduler.unfinished_ops(), code, why)
        self.scheduler.abandon_runs(self.clock.now(), free_hung=reset)
        if state is DeviceState.STARTED:
            self.start_workers()
        self.enter(state)
        tell()

    def crash(self, cause: BaseException) -> None:
        self.crash_cause = cause
        self.halt(DeviceState.FAULTED, ErrorCode.DEVICE_FAULT, f"a worker crashed: {cause!r}")

    def flush_stuck(self, model: ModelSlot | None = None) -> None:
        """Stopping never waits for an injected hang."""
        ops = [op for op in self.scheduler.stuck_ops() if model in (None, op._verdict.form.model)]
        if ops:
            self._end(ops, ErrorCode.FLUSHED, "stopped while a hung engine held it up")()
            self.note_progress()

    def withdraw(self, ops: Sequence[Op], why: str) -> None:
        """End unfinished ops that nobody waits for any more."""
        self.scheduler.fail(ops, ErrorCode.FLUSHED, why, self.clock.now())
        self.note_progress()

    def _end(self, ops: Sequence[Op], code: ErrorCode, why: str) -> Callable[[], None]:
        """Fail `ops`. Returns the call that tells `on_flush`, whose users may call the device."""
        callbacks = self.on_flush if code is ErrorCode.FLUSHED else {}
        queues = [op._outlet.queue if op._outlet else None for op in ops]
        told = [(callbacks[q], op) for q, op in zip(queues, ops, strict=True) if q in callbacks]
        cause = self.crash_cause if code is ErrorCode.DEVICE_FAULT else None
        self.scheduler.fail(ops, code, why, self.clock.now(), cause)

        def tell() -> None:
            for callback, op in told:
                try:
                    callback(op)
                except Exception as error:  # It must not keep the news from the other ops.
                    report = {"message": "an on_flush callback raised", "exception": error}
                    self.clock.loop.call_exception_handler(report)

        return tell

    async def join(self, tasks: Iterable[asyncio.Task[None]]) -> None:
        """Wait for tasks that have been told to end, even in a cancelled scope."""
        others = [task for task in tasks if task is not asyncio.current_task()]
        if others:
            with anyio.CancelScope(shield=True):
                await asyncio.wait(others)
