"""The link in one direction between the host and the engines."""

from mldev.core.agenda import Agenda
from mldev.core.durations import Durations
from mldev.core.events import EventLog, TransferEvent
from mldev.core.heap import Heap
from mldev.core.ledger import Ledger
from mldev.core.limits import MAX_PRIORITY, NEVER
from mldev.core.models import Problem, timing_problem
from mldev.core.op import Line, Op
from mldev.core.stats import Meter
from mldev.errors import ErrorCode

IN, OUT = 0, 1
_TOO_LATE = Problem(ErrorCode.TIMEOUT, "dropped at a link, since it would end after its timeout")


class Link(Line):
    """Carries one op at a time, by priority and then in order.

    As a line it holds the op that is crossing, and it stands in the agenda until that is over.
    A transfer is never interrupted, so an op that fails meanwhile leaves the link busy.
    """

    def __init__(
        self,
        direction: int,
        agenda: Agenda,
        ledger: Ledger,
        log: EventLog | None,
        meter: Meter | None,
    ) -> None:
        Line.__init__(self)
        self.name = "out" if direction == OUT else "in"
        self.carried = self.busy_time = 0
        self._direction = direction
        self._agenda, self._ledger, self._log, self._meter = agenda, ledger, log, meter
        self._lines = [Line() for _ in range(2 * MAX_PRIORITY + 1)]
        self._waiting = Heap()  # Lines by priority. Failures may have emptied some.
        self._started = self._sequence = 0
        self._model = ""

    def count_waiting(self) -> int:
        return sum(line.size for line in self._lines)

    def may_start(self) -> bool:
        return self.heap is None and self._waiting.first is not None

    def add(self, op: Op) -> None:
        priority = op._outlet.queue.priority
        line: Line = self._lines[priority + MAX_PRIORITY]
        line.append(op)
        if line.heap is None:
            self._waiting.push(line, -priority, 0)

    def start(self, now: int) -> None:
        """If the link is free, put the next op on it."""
        while self.may_start():
            line: Line = self._waiting.first
            op = line.first
            if op is not None:
                line.remove(op)
            if self._others_wait() and op is not None and self._is_too_late(op, now):
                op._drop()
                self._ledger.fail(op, now, _TOO_LATE)
            elif op is not None:
                self._carry(op, max(now, op._enqueued))

    def _others_wait(self) -> bool:
        """It also forgets the empty lines that stand first."""
        line: Line | None = self._waiting.first
        while line is not None and line.first is None:
            line.leave()
            line = self._waiting.first
        return line is not None

    def _is_too_late(self, op: Op, now: int) -> bool:
        """Whether the stages ahead of it are expected to outlast its deadline."""
        if op._deadline == NEVER:
            return False
        model, nb_batches = op._form.model, op._form.nb_batches
        length = nb_batches * op._length
        left = op._deadline - now - max(model.transfer_out.expected(nb_batches, length, now), 0)
        if self._direction == IN:
            left -= max(model.transfer_in.expected(nb_batches, length, now), 0)
            length = nb_batches * max(model.padded(op._length), op._length)
            runs = 2 if model.running else 1  # It may have to sit out the one under way.
            left -= runs * max(model.run_time.expected(nb_batches, length, now), 0)
        return left <= 0

    def _carry(self, op: Op, now: int) -> None:
        nb_batches = op._form.nb_batches
        try:
            duration = self._durations(op).draw(nb_batches, nb_batches * op._length)
        except Exception as error:
            self._ledger.fail(op, now, timing_problem(error))
            return
        self._durations(op).note(nb_batches, nb_batches * op._length, duration, now + duration)
        self._started, self._sequence, self._model = now, op._sequence, op._form.model.name
        self.append(op)
        self._agenda.add(self, now + duration)

    def finish(self, now: int) -> Op | None:
        """End the transfer, and return its op unless that has failed."""
        self.leave()
        now = max(now, self._started)
        self.carried += 1
        self.busy_time += now - self._started
        if self._meter is not None:
            self._meter.add_link_time(self._direction, self._started, now)
        if self._log is not None:
            self._log.add(TransferEvent(self.name, self._model, self._sequence, self._started, now))
        op = self.first
        if op is not None:
            self.remove(op)
        return op

    def _durations(self, op: Op) -> Durations:
        return op._form.model.transfer_out if self._direction else op._form.model.transfer_in
