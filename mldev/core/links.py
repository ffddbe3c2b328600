"""The link in one direction between the host and the engines."""

from typing import Any

from mldev.core.agenda import Agenda
from mldev.core.events import EventLog, TransferEvent
from mldev.core.ledger import Ledger
from mldev.core.limits import MAX_PRIORITY, NEVER
from mldev.core.models import Problem, timing_problem
from mldev.core.op import Line, Op
from mldev.core.runs import Engines
from mldev.core.stats import Meter
from mldev.errors import ErrorCode

_TOO_LATE = Problem(ErrorCode.TIMEOUT, "dropped at a link, since it would end after its timeout")


class Link(Line):
    """Carries one op at a time, by priority and then in order.

    As a line it holds the op that is crossing, and it stands in the agenda until that is over.
    A transfer is never interrupted, so an op that fails meanwhile leaves the link busy.
    """

    def __init__(
        self,
        is_out: bool,
        agenda: Agenda,
        engines: Engines,
        ledger: Ledger,
        log: EventLog | None,
        meter: Meter | None,
    ) -> None:
        Line.__init__(self)
        self.name = "out" if is_out else "in"
        self.carried = self.busy_time = 0
        self._is_out, self._engines = is_out, engines
        self._agenda, self._ledger, self._log, self._meter = agenda, ledger, log, meter
        self.may_start = False  # It is free, and an op may be waiting.
        self._waiting = 0  # At most: an op that fails leaves its line without a word.
        self._by_priority: list[Any] = [None] * (2 * MAX_PRIORITY + 1)
        self._lines: list[Line] = []  # Those that have been used, highest priority first.
        self._started = self._sequence = 0
        self._model = ""

    def count_waiting(self) -> int:
        return sum(line.size for line in self._lines)

    def add(self, op: Op) -> None:
        index = MAX_PRIORITY - op._outlet.queue.priority
        line: Line = self._by_priority[index]
        if line is None:
            line = self._by_priority[index] = Line()
            self._lines = list(filter(None, self._by_priority))
        line.append(op)
        self._waiting += 1
        self.may_start = self.heap is None

    def start(self, now: int) -> None:
        """Put the next op on the free link."""
        self.may_start = False
        while self.heap is None and (op := self._next()) is not None:
            op._line.remove(op)
            self._waiting -= 1
            if self._waiting and self._is_too_late(op, now) and self._next() is not None:
                op._drop()
                self._ledger.fail(op, now, _TOO_LATE)
            else:
                self._carry(op, max(now, op._enqueued))

    def _next(self) -> Op | None:
        for line in self._lines:
            if line.first is not None:
                return line.first
        self._waiting = 0
        return None

    def _is_too_late(self, op: Op, now: int) -> bool:
        """Whether the stages ahead of it are expected to outlast its deadline."""
        if op._deadline == NEVER:
            return False
        model, nb_batches = op._form.model, op._form.nb_batches
        length = nb_batches * op._length
        left = op._deadline - now - max(model.transfer_out.expected(nb_batches, length, now), 0)
        if not self._is_out:
            left -= max(model.transfer_in.expected(nb_batches, length, now), 0)
            length = nb_batches * max(model.padded(op._length), op._length)
            runs = 1
            if model.running and (model.claims or self._engines.choose(model) is None):
                runs = 2  # It may have to sit out the one under way.
            expected = model.run_time.expected(nb_batches, length, now)
            if expected < op._timeout or not model.run_time.is_unconfirmed(now):
                left -= runs * max(expected, 0)
        return left <= 0

    def _carry(self, op: Op, now: int) -> None:
        model, nb_batches = op._form.model, op._form.nb_batches
        durations = model.transfer_out if self._is_out else model.transfer_in
        try:
            duration = durations.draw(nb_batches, nb_batches * op._length)
        except Exception as error:
            self._ledger.fail(op, now, timing_problem(error))
            return
        durations.note(nb_batches, nb_batches * op._length, duration, now + duration)
        self._started = now
        if self._log is not None:
            self._sequence, self._model = op._sequence, model.name
        self.append(op)
        self._agenda.add(self, now + duration)

    def finish(self, now: int) -> Op | None:
        """End a transfer that has left the agenda, and return its op unless that has failed."""
        self.may_start = self._waiting > 0
        now = max(now, self._started)
        self.carried += 1
        self.busy_time += now - self._started
        if self._meter is not None:
            self._meter.add_link_time(self._is_out, self._started, now)
        if self._log is not None:
            self._log.add(TransferEvent(self.name, self._model, self._sequence, self._started, now))
        op = self.first
        if op is not None:
            self.remove(op)
        return op
