"""An asyncio event loop whose clock jumps to the next timer when every task is waiting."""

import asyncio
import contextlib
import contextvars
import heapq
import inspect
import itertools
import logging
import math
import selectors
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import Any, TypeVar, TypeVarTuple

from mldev.clock.stalls import DeadlockError, SpinError, describe_tasks, forbid_blocking
from mldev.clock.thread_calls import ThreadCalls
from mldev.errors import StateError, ValidationError

__all__ = ["DeadlockError", "SpinError", "VirtualLoop", "new_virtual_loop", "simulate"]

T = TypeVar("T")
Args = TypeVarTuple("Args")
_Events = list[tuple[selectors.SelectorKey, int]]

# Tasks that wait for one another are probably working, and tasks that only yield probably are not.
_WAITING_TURN = 1 / 25
_HELD_WARNING_SECONDS = 30.0
# How many turns the tasks that a device has woken get before the instant's other timers fire.
_SETTLING_TURNS = 32
_DEVICES_END_NS = 1 << 62


class _Selector(selectors.DefaultSelector):
    """Asyncio calls `select` once a turn, with None if no callback is ready."""

    turn: Callable[[bool], _Events]

    def select(self, timeout: float | None = None) -> _Events:
        return self.turn(timeout is None)

    def wait(self, seconds: float) -> _Events:
        return super().select(seconds)


class VirtualLoop(asyncio.SelectorEventLoop):
    """The clock starts at 0 and counts whole nanoseconds. Timers that tie fire as they were set.

    `spin_limit` is how many turns of the loop may pass at one instant with no op finishing.
    `patience` is how many real seconds a socket or a plain thread gets to end a deadlock.
    """

    spin_limit = 200_000
    patience = 2.0

    def __init__(self) -> None:
        self._now_ns = 0
        self._timers: list[tuple[int, int, asyncio.TimerHandle]] = []
        self._order = itertools.count()
        self._cancellations = 0
        self._turns = 0.0
        self._turn_weight = 1.0
        self._settling = self._work_done = 0
        self._thread_calls = ThreadCalls()
        self._older_threads = set(threading.enumerate())
        self._io = _Selector()
        self._io.turn = self._turn
        super().__init__(self._io)
        self._default_executor: ThreadPoolExecutor | None = None

    def time(self) -> float:
        return self._now_ns / 1_000_000_000

    def time_ns(self) -> int:
        """The time for a device, which keeps it in 64 bits."""
        if self._now_ns >= _DEVICES_END_NS:
            raise StateError(f"no device works after 146 years of virtual time: {self.time():g} s")
        return self._now_ns

    def note_progress(self) -> None:
        """Say that useful work was done, so that more of it at this instant is not a spin."""
        self._turns = 0.0
        self._work_done += 1
        if self._work_done == self.spin_limit:
            self._warn(
                "The virtual clock is still at %g s after much work. A model with no timing model "
                "takes no time, so a loop that calls one until a later time will never end."
            )

    def _warn(self, message: str) -> None:
        """Of what may be a mistake that never ends, or only slow work."""
        logging.getLogger("mldev").warning(f"{message}\n%s", self.time(), describe_tasks(self))

    def call_at_ns(
        self,
        when_ns: int,
        callback: Callable[[*Args], object],
        *args: *Args,
        context: contextvars.Context | None = None,
    ) -> asyncio.TimerHandle:
        timer = asyncio.TimerHandle(when_ns / 1_000_000_000, callback, args, self, context)
        return self._set(timer, when_ns, next(self._order))

    def call_first_at_ns(self, when_ns: int, callback: Callable[[], object]) -> asyncio.TimerHandle:
        """For a device: it fires, and the tasks that it wakes run, before timers that tie with it.

        So a program sees the order of events that the scheduler defines.
        """
        timer = asyncio.TimerHandle(when_ns / 1e9, callback, (), self, contextvars.Context())
        return self._set(timer, when_ns, next(self._order) - sys.maxsize)

    def _set(self, timer: asyncio.TimerHandle, when_ns: int, order: int) -> asyncio.TimerHandle:
        self._check_closed()  # type: ignore[attr-defined]
        heapq.heappush(self._timers, (when_ns, order, timer))
        return timer

    def call_at(
        self,
        when: float,
        callback: Callable[[*Args], object],
        *args: *Args,
        context: contextvars.Context | None = None,
    ) -> asyncio.TimerHandle:
        if when * 1e9 == math.inf:  # A sleep for ever must end in a deadlock, not in a jump.
            return asyncio.TimerHandle(when, callback, args, self, context)
        when_ns = round(max(when, 0.0) * 1e9)
        if when_ns <= self._now_ns and when > self.time():
            # Anyio sets its timer again until time() reaches the deadline, so this must round up.
            when_ns = math.ceil(Fraction(when) * 1_000_000_000)
        return self.call_at_ns(when_ns, callback, *args, context=context)

    def call_later(
        self,
        delay: float,
        callback: Callable[[*Args], object],
        *args: *Args,
        context: contextvars.Context | None = None,
    ) -> asyncio.TimerHandle:
        if delay * 1e9 == math.inf:
            return self.call_at(math.inf, callback, *args, context=context)
        delay_ns = 0 if delay <= 0 else round(delay * 1e9) or 1
        return self.call_at_ns(self._now_ns + delay_ns, callback, *args, context=context)

    def _timer_handle_cancelled(self, handle: asyncio.TimerHandle) -> None:
        self._cancellations += 1

    def create_future(self) -> asyncio.Future[Any]:
        self._turn_weight = _WAITING_TURN
        return asyncio.Future(loop=self)

    def run_in_executor(
        self, executor: Any, func: Callable[[*Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        if executor is None:
            self._check_default_executor()  # type: ignore[attr-defined]
            executor = self._default_executor = self._default_executor or ThreadPoolExecutor()
        caller = executor, object()
        marked: Any = self._thread_calls.marked(caller, func)
        future: asyncio.Future[T] = super().run_in_executor(executor, marked, *args)
        self._thread_calls.add(caller, future)
        future.add_done_callback(lambda _: self.note_progress())
        return future

    def call_soon_threadsafe(
        self,
        callback: Callable[[*Args], object],
        *args: *Args,
        context: contextvars.Context | None = None,
    ) -> asyncio.Handle:
        if asyncio._get_running_loop() is self:
            forbid_blocking(callback, self)
        traced: Any = self._thread_calls.traced(callback)
        return super().call_soon_threadsafe(traced, *args, context=context)

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        self._thread_calls.note_task(task)
        return task

    async def shutdown_default_executor(self, *args: Any, **kwargs: Any) -> None:
        over = self.create_future()
        self._thread_calls.add((None, over), over)
        try:
            await super().shutdown_default_executor(*args, **kwargs)
        finally:
            over.set_result(None)

    def run_until_complete(self, future: Awaitable[T]) -> T:  # type: ignore[override]
        """As in asyncio. After a deadlock or a spin, `future` is cancelled and may clean up."""
        task = asyncio.ensure_future(future, loop=self)
        try:
            return super().run_until_complete(task)
        except (DeadlockError, SpinError):
            if task.cancel():
                with contextlib.suppress(Exception, asyncio.CancelledError):
                    super().run_until_complete(task)
            raise

    def close(self) -> None:
        super().close()
        self._timers.clear()

    def _turn(self, idle: bool) -> _Events:
        events = self._io.wait(0)
        timers = self._timers
        if self._cancellations > 100 + len(timers) // 2:
            timers[:] = [entry for entry in timers if not entry[2].cancelled()]
            heapq.heapify(timers)
            self._cancellations = 0
        while timers and timers[0][2].cancelled():
            heapq.heappop(timers)

        ready = self._ready  # type: ignore[attr-defined]
        if not idle or events or (timers and timers[0][0] <= self._now_ns):
            self._count_turn()
        elif self._thread_calls.hold_the_clock():
            return self._wait_for_threads()
        elif ready:  # A thread added a callback just now.
            return events
        elif timers:
            self._now_ns = timers[0][0]
            self._turns, self._work_done = 0.0, 0
        else:
            return self._wait_for_outside()

        self._settling = 0 if idle else max(self._settling - 1, 0)
        while timers and timers[0][0] <= self._now_ns and (timers[0][1] < 0 or not self._settling):
            _, order, timer = heapq.heappop(timers)
            ready.append(timer)
            if order < 0:
                self._settling = _SETTLING_TURNS
        return events

    def _count_turn(self) -> None:
        self._turns += self._turn_weight
        self._turn_weight = 1.0
        if self._turns > self.spin_limit:
            self._turns = 0.0
            if not self._thread_calls.hold_the_clock():
                raise SpinError(
                    f"the virtual clock is stuck at {self.time():g} s, because a task keeps "
                    "yielding without waiting for anything. In a polling loop, replace "
                    "`await asyncio.sleep(0)` with `await device.poll()`.\n" + describe_tasks(self)
                )

    def _wait_for_threads(self) -> _Events:
        self._turns = 0.0
        events = self._io.wait(_HELD_WARNING_SECONDS)
        if not events:
            self._warn(
                "A to_thread call is holding the virtual clock at %g s. If it waits for virtual "
                "time to pass, it will never end."
            )
        return events

    def _wait_for_outside(self) -> _Events:
        has_sockets = len(self._io.get_map()) > 1  # One is the loop's own, to wake it.
        if has_sockets or not self._older_threads.issuperset(threading.enumerate()):
            events = self._io.wait(self.patience)
            if events:
                return events
        raise DeadlockError(
            f"deadlock at {self.time():g} s of virtual time: every task is waiting and no timer "
            "is set.\n" + describe_tasks(self)
        )


def new_virtual_loop() -> VirtualLoop:
    """A loop factory for `asyncio.Runner`, anyio or pytest-asyncio."""
    return VirtualLoop()


def simulate(main: Callable[[*Args], Coroutine[Any, Any, T]], *args: *Args) -> T:
    """Run `main(*args)` on a virtual clock, clean up as `asyncio.run` does, and return its result.

    Raises `DeadlockError` if nothing can wake any task, and `SpinError` if a task keeps the clock
    from moving.
    """
    if inspect.iscoroutine(main):
        main.close()
        raise ValidationError(
            f"main: expected a coroutine function, got a coroutine; "
            f"write simulate({main.__name__}), not simulate({main.__name__}())"
        )
    if not callable(main):
        raise ValidationError(f"main: expected a coroutine function, got {main!r}")
    if asyncio._get_running_loop() is not None:
        raise StateError(
            "simulate() cannot run inside an event loop; "
            "in a notebook, write `await asyncio.to_thread(mldev.simulate, main)`"
        )
    with _closing_loop() as loop:
        coroutine = main(*args)
        if not inspect.isawaitable(coroutine):
            raise ValidationError(f"main: expected a coroutine function, got {main!r}")
        # Runner.run turns Ctrl-C into a cancellation, which an inline kernel would never see.
        return loop.run_until_complete(coroutine)


@contextlib.contextmanager
def _closing_loop() -> Iterator[asyncio.AbstractEventLoop]:
    runner = asyncio.Runner(loop_factory=new_virtual_loop)
    try:
        yield runner.get_loop()
    except BaseException:
        # A clean-up that is stuck too must not hide the first error.
        with contextlib.suppress(DeadlockError, SpinError):
            runner.close()
        raise
    runner.close()
