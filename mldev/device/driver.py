# cython: nonecheck=True
"""The scheduler on an event loop: it tells the scheduler the time, and passes its news on."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from contextvars import Context, ContextVar
from errno import EINVAL
from typing import Any

from mldev.clock.alarm import Alarm
from mldev.clock.nanoseconds import Clock
from mldev.core.lifecycle import DEVICE_CALLS, RUNNING, DeviceState, next_state, refusal
from mldev.core.limits import NEVER
from mldev.core.models import Form, Problem, ScheduledModel
from mldev.core.op import Op
from mldev.core.queues import Queue
from mldev.core.runs import Run
from mldev.core.scheduler import Scheduler
from mldev.core.sessions import CANCELLED
from mldev.device.crew import Crew, WorkersCancelled
from mldev.device.logs import log_crash
from mldev.device.polling import Poller
from mldev.device.waiters import Admission, Waiters
from mldev.engines.threads import Threads
from mldev.errors import ErrorCode, StateError

_running_loop, _this_thread = asyncio._get_running_loop, threading.get_ident
_STARTED, _STOPPING = DeviceState.STARTED, DeviceState.STOPPING

current_lender: ContextVar[Any] = ContextVar("mldev.lender", default=None)
"""That of the function which the present code, or the code that started its task, is a part of."""


class Driver:
    """What a device, its queue pairs, its models and its workers share.

    Each of them calls `enter`, then the scheduler, and then `publish`, all without awaiting.
    `work` is the body of a worker task.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        name: str,
        work: Callable[[Any, Crew], Coroutine[Any, Any, None]],
    ) -> None:
        self.scheduler = scheduler
        self.name = name
        self.loop: Any = None
        self.deployments: dict[ScheduledModel, Any] = {}
        self.leases: dict[Run, Any] = {}  # Those of the runs that are being computed.
        self.lenders: dict[Any, None] = {}  # Of those whose functions await a device now.
        self.on_flush: dict[Queue, Callable[[Op], object] | None] = {}
        # Told when the device takes no more ops, and again when it has ended the last.
        self.on_stop: dict[Callable[[], object], None] = {}
        self.watchers = Waiters()  # Woken whenever an op has ended or an engine has hung.
        self.tasks: set[asyncio.Task[None]] = set()
        self.crew: Crew | None = None
        self._work = work
        self._published = scheduler.state
        self._cancelled: list[Op] = []
        self._drains: dict[Callable[[], bool], ScheduledModel | None] = {}
        self._room_waits: dict[tuple[Admission, ScheduledModel], list[Any]] = {}  # Of lenders.
        self._alarm_due = NEVER
        self._punctual = self._on_loop = self._clearing = False
        self._progress = self._holdups = self._thread_id = 0

    def _bind(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._thread_id = loop, _this_thread()
        self.clock = Clock(loop)
        self.threads = Threads(loop, "mldev-engine")
        self.poller = Poller(self.clock, self.scheduler.ledger, self.threads, self.watchers)
        self.now = self.clock.now
        self._alarm = Alarm(self.clock, self._ring)

    def enter(self) -> int:
        """Bring the scheduler up to the present, and return the time.

        The first loop to call is the device's, and a call from another loop or thread is refused.
        """
        if not (self._on_loop and self._is_on_own_thread()):
            loop = _running_loop()
            if loop is not self.loop:
                self._admit_stranger(loop)
        return 0 if self.loop is None else self.catch_up()

    def note_on_loop(self, on_loop: bool) -> None:
        """Around a callback that makes many calls, since asking for the loop is a system call."""
        self._on_loop = on_loop

    def _is_on_own_thread(self) -> bool:
        thread = _this_thread()
        return thread == self._thread_id

    def _admit_stranger(self, loop: asyncio.AbstractEventLoop | None) -> None:
        if self.loop is None and loop is not None:
            self._bind(loop)
        elif self.scheduler.state is not DeviceState.CLOSED and (
            loop is not None or not self._is_on_own_thread()
        ):
            raise StateError(
                f"{self.name} belongs to another event loop or thread; reach it with "
                "asyncio.run_coroutine_threadsafe, or give each loop its own Device",
                errno=EINVAL,
            )

    def catch_up(self) -> int:
        """`enter`, for a caller that is known to be on the loop."""
        now: int = self.now()
        if self.scheduler.deadline() <= now or self._cancelled:
            self.scheduler.advance(now)
            cancelled, self._cancelled = self._cancelled, []
            self.scheduler.fail(cancelled, now, CANCELLED)
            self.publish()
        return now

    def publish(self) -> None:
        """Wake whoever the scheduler's latest steps concern, and set the alarm."""
        scheduler = self.scheduler
        while scheduler.ledger.news.size:
            scheduler.ledger.pop_news().listener()  # type: ignore[misc]
        while scheduler.run_news:
            run = scheduler.run_news.pop()
            if run in self.leases:
                self.leases[run].hear_news()
        if scheduler.state is not self._published:
            self._publish_state()
        wanted = scheduler.wanted_workers()
        if wanted and self.crew is not None:
            self.crew.wake(wanted)
        if scheduler.deadline() < self._alarm_due:
            self._alarm_due = scheduler.deadline()
            self._alarm.set(self._alarm_due, punctual=self._punctual)
        progress = scheduler.ledger.count_ended() + scheduler.engines.hangs
        if progress != self._progress:
            self._progress = progress
            self.watchers.wake()
        if self._drains or self._room_waits or self.lenders:
            self._watch_holdups()

    def _ring(self) -> None:
        self._alarm_due = NEVER
        try:
            self.catch_up()
        except Exception as error:  # The loop would only log it, and the ops would never end.
            self.crash(error)
        self.publish()

    def keep_modelled_time(self) -> None:
        """From now on the alarm is punctual."""
        self._punctual = True

    def pop(self) -> Form | Run | None:
        """For a worker: a form to validate, or else a run to compute."""
        now = self.catch_up()
        work: Form | Run | None = self.scheduler.pop_form(now)
        if work is None:
            self.scheduler.dispatch(now)
            work = self.scheduler.pop_run()
            self.publish()
        return work

    def may_compute_next_turn(self) -> bool:
        """Whether a worker wakes in the real loop's next turn, and no run has needed a thread."""
        is_waking = self.crew is not None and self.crew.waking > 0
        return is_waking and self.clock.virtual is None and not self.threads.any_started

    def require(self, call: str) -> DeviceState:
        """Raise unless `call` is allowed now, and return the state that it leads to."""
        self.enter()
        return next_state(DEVICE_CALLS, self.scheduler.state, call, self.name)

    def accepts_ops(self) -> bool:
        """From the present caller. A stop finishes accepted ops, so their functions may go on."""
        if self.scheduler.state is _STOPPING:
            lender = current_lender.get()
            return lender is not None and lender.is_needed_by(self)
        return self.scheduler.state is _STARTED

    def enter_to_enqueue(self) -> int:
        """`enter`, and raise unless the device `accepts_ops`."""
        now = self.enter()
        if not self.accepts_ops():
            raise self.cannot_enqueue()
        return now

    async def wait_for_room(self, admission: Admission, count: int, until: int | None) -> None:
        """A function does not wait for the room of ops that may, now or later, wait for it."""
        lender = current_lender.get()
        if lender is None or not lender.is_calling(self):
            await self._line_up(admission, count, until, None)
        elif not lender.may_hold_up(self, admission.queue):
            key = admission, lender.run.model
            self._room_waits.setdefault(key, []).append(lender)
            try:
                await self._line_up(admission, count, until, lender.run.model)
            finally:
                self._room_waits[key].remove(lender)
                if not self._room_waits[key]:
                    del self._room_waits[key]

    async def _line_up(
        self, admission: Admission, count: int, until: int | None, party: object
    ) -> None:
        """A stop turns all waiters away, and those whose ops it still accepts line up again."""
        try:
            await admission.wait(self.clock, count, until, party)
        except StateError:
            if self.scheduler.state is _STARTED or not self.accepts_ops():
                raise
            await admission.wait(self.clock, count, until, party)

    def cannot_enqueue(self) -> StateError:
        return refusal(self.scheduler.state, "enqueue", self.name)

    def check_faults(self, call: str, name: str | None = None, model: object = None) -> None:
        self.scheduler.injector.check_call(call, name, model, self.now())

    def note_empty_call(self) -> None:
        if self.loop is not None:
            self.poller.note_empty_call()

    def cancel_call(self, op: Op) -> None:
        """Those of one turn are withdrawn oldest first, since a TaskGroup's order is by chance."""
        if not self._cancelled:
            self.loop.call_soon(self.catch_up)
        self._cancelled.append(op)

    def flush(self, ops: list[Op], why: str, *, tell: bool) -> None:
        """End unfinished ops. With `tell`, their queues' `on_flush` hears of them."""
        flushed = self.scheduler.fail(ops, self.catch_up(), Problem(ErrorCode.FLUSHED, why))
        self.publish()
        self._tell(flushed if tell else ())

    async def drain(self, model: ScheduledModel | None, is_over: Callable[[], bool]) -> None:
        """Wait for the stop of a model, or of the device, but never for an injected hang."""
        self._drains[is_over] = model
        try:
            self._flush_hung()
            while not is_over():
                await self.watchers.wait(self.clock)
        finally:
            del self._drains[is_over]

    def _watch_holdups(self) -> None:
        """Only a new hang, op or loan can put more ops behind a hang or a waiting function."""
        engines = self.scheduler.engines
        holdups = engines.hangs + engines.loans + self.scheduler.ledger.accepted
        if (engines.hangs or self._room_waits or self.lenders) and holdups != self._holdups:
            self._holdups = holdups
            if not self._clearing:
                self._clearing = True
                self.loop.call_soon(self._clear_holdups)

    def _clear_holdups(self) -> None:
        self._clearing = False
        for (admission, model), lenders in self._room_waits.items():
            if lenders[0].may_hold_up(self, admission.queue):
                admission.let_in(model)
        for lender in self.lenders:
            lender.look_soon()
        self._flush_hung()

    def _flush_hung(self) -> None:
        for is_over, model in list(self._drains.items()):
            if not is_over() and (ops := self.scheduler.hung_ops(model, self._awaited_ops)):
                self.flush(ops, "stopped while a hung engine held it up", tell=True)

    def _awaited_ops(self, run: Run) -> Any:
        return self.leases[run].lender.awaited_ops() if run in self.leases else []

    def move_to(self, state: DeviceState) -> None:
        self.scheduler.move_to(state)
        if self.loop is not None:
            self.publish()

    def halt(self, state: DeviceState, why: str, *, reset: bool = False) -> None:
        """Flush every unfinished op, abandon running calls and go to `state`, without awaiting."""
        problem = Problem(ErrorCode.FLUSHED, why)
        flushed = self.scheduler.halt(state, self.catch_up(), problem, reset)
        self._dismiss_crew()
        self._publish_state()
        self.publish()
        self._tell(flushed)

    def crash(self, cause: BaseException) -> None:
        self.scheduler.crash(cause, self.now())
        self.publish()

    def _publish_state(self) -> None:
        state = self._published = self.scheduler.state
        cause = self.scheduler.crash_cause
        if state is DeviceState.FAULTED and not isinstance(cause, WorkersCancelled):
            log_crash(self.name, cause)
        if state not in RUNNING:
            self._dismiss_crew()
        elif self.crew is None:
            self.crew = Crew(self.loop, self._start_worker, self.crash)
        if state is not _STARTED:
            for listener in list(self.on_stop):
                listener()
        self.watchers.wake()

    def _start_worker(self, crew: Crew) -> asyncio.Task[None]:
        return self.spawn(self._work(self, crew), f"mldev worker of {self.name}", Context())

    def _dismiss_crew(self) -> None:
        if self.crew is not None:
            self.crew.dismiss()
        self.crew, self._alarm_due = None, NEVER
        self._alarm.cancel()
        self.threads.dismiss()

    def _tell(self, flushed: Iterable[tuple[Queue, Op]]) -> None:
        """It comes last, since an `on_flush` may call the device."""
        for callback, op in [(self.on_flush.get(queue), op) for queue, op in flushed]:
            try:
                if callback is not None:
                    callback(op)
            except Exception as error:  # It must not keep the news from the other ops.
                report = {"message": "an on_flush callback raised", "exception": error}
                self.loop.call_exception_handler(report)

    def spawn(
        self, coroutine: Coroutine[Any, Any, None], name: str, context: Context | None = None
    ) -> asyncio.Task[None]:
        """Start a task that the device waits for when it closes. It never starts eagerly."""
        task = asyncio.Task(coroutine, loop=self.loop, name=name, context=context)
        self.tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled():
            task.exception()  # Its owner reports it, unless the owner has gone.
