"""The virtual clock's runner: the device's own scheduler, with no event loop and no kernels."""

from typing import Any

from mldev.core.lifecycle import DeviceState, ModelState
from mldev.core.limits import NEVER
from mldev.core.models import Form, Problem, ScheduledModel
from mldev.core.op import Outlet
from mldev.core.queues import Queue
from mldev.core.scheduler import Scheduler
from mldev.core.stack import Stack
from mldev.errors import ErrorCode
from mldev.harness.report.recorder import Recorder
from mldev.harness.runners.books import Books, Request
from mldev.harness.runners.client import Client, Route
from mldev.harness.runners.models import Loaded
from mldev.harness.scenario.fields import to_ns
from mldev.harness.scenario.specs import Scenario
from mldev.timeline import Timeline

_STARTED = DeviceState.STARTED
_OVER = Problem(ErrorCode.FLUSHED, "the load test is over")


class VirtualRunner(Client):
    def __init__(
        self, scenario: Scenario, loaded: Loaded, seed: int, books: Books, timeline: Timeline | None
    ) -> None:
        Client.__init__(self, scenario, seed, books)
        device = scenario.device
        self._scheduler = Scheduler(
            device.engines,
            op_timeout=None if device.op_timeout is None else to_ns(device.op_timeout),
            seed=seed,
            faults=scenario.faults,
            log=timeline,
            meter=books.meter,
            computes=False,
        )
        self._outlets = []
        for index, (weight, priority) in enumerate(loaded.queue_pairs):
            queue = Queue(f"queue pair {index}", device.queue_size)
            queue.set_up(device.queue_size, weight, priority)
            self._outlets.append(Outlet(queue, True, None))
        models = {name: ScheduledModel(model.rules(seed)) for name, model in loaded.models.items()}
        for model in models.values():
            self._scheduler.move_model(model, ModelState.STARTED)
        self._forms = [Form(models[stream.model]) for stream in scenario.streams]
        for form, batches in zip(self._forms, loaded.batches, strict=True):
            form.approve(batches, (), merge_key=())
        self._timeouts = [stream.timeout for stream in scenario.streams]
        self._spare = [Stack() for _ in scenario.streams]  # Ops that can be sent again.

    def run(self) -> Recorder:
        scheduler = self._scheduler
        scheduler.move_to(_STARTED)
        self.books.open(0)
        due, wake = NEVER, 0  # Of the device, and of the client.
        while (now := min(due, wake)) != NEVER:
            self._now = now
            if due <= now:
                scheduler.advance(now)
            if scheduler.ledger.news.size:
                self._collect(now)
                if self._has_loops:
                    wake = now
            if min(wake, self.next_arrival) <= now:
                self.send_due(now, NEVER)
                scheduler.dispatch(now)
                wake = now if scheduler.ledger.news.size else self.next_time()
            due = scheduler.deadline()
        crashed, end = not self.is_open(), max(self._now, self.books.recorder.end)
        scheduler.halt(DeviceState.STOPPED, end, _OVER, False)  # A hung run has lasted until now.
        return self.books.close(crashed)

    def _collect(self, now: int) -> None:
        ledger = self._scheduler.ledger
        while ledger.news.size:
            outlet = ledger.pop_news()
            while outlet.ready:
                op: Request = ledger.collect_one(outlet, now, False)  # type: ignore[assignment]
                self.receive(op, now, True)
                spare: Stack = self._spare[op.stream]
                spare.push(op)
            ledger.note_depth(outlet.queue, now)

    def is_open(self) -> bool:
        return self._scheduler.state is _STARTED

    def room(self, queue_pair: int) -> int:
        outlet: Outlet = self._outlets[queue_pair]
        return outlet.queue.room()

    def enqueue(self, route: Route, count: int, scheduled: int, length: int, caller: Any) -> None:
        outlet: Outlet = self._outlets[route.queue_pair]
        spare: Stack = self._spare[route.stream]
        for _ in range(count):
            op = spare.pop() if spare.size else Request(None, timeout=self._timeouts[route.stream])  # type: ignore[arg-type]
            op.address(route.stream, scheduled, caller)
            outlet.stage(op, self._forms[route.stream], length)
            self._scheduler.accept(op, self._now, self._now)
