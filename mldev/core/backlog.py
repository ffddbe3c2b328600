"""The waiting ops, and the rules for which of them run next."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from operator import attrgetter

from mldev.core.lifecycle import ModelState
from mldev.core.op import Op
from mldev.core.queues import Queue
from mldev.core.work import NEVER, Form, Run

_sequence_of = attrgetter("_sequence")


class Backlog:
    """Ops wait in lanes, one for each queue and form, so a step costs by lanes, not by ops."""

    def __init__(self) -> None:
        self.forms: dict[Form, None] = {}  # Those with waiting ops.
        self.draining = False  # Nothing waits for company.
        self.held_until = NEVER  # When a form that `choose` passed over stops waiting.
        self._rotation: deque[Queue] = deque()  # Queues with waiting ops; the first has the turn.

    def __iter__(self) -> Iterator[deque[Op]]:
        return (lane for form in self.forms for lane in form.lanes.values())

    def open_lane(self, queue: Queue, form: Form, now: int) -> deque[Op]:
        if not queue.lanes:
            queue.turns_taken = 0
            self._rotation.append(queue)
        if not form.lanes:
            self.forms[form] = None
            form.held_until = now + form.model.max_wait
        lane = queue.lanes[form] = form.lanes[queue] = deque()
        return lane

    def choose(self, now: int) -> tuple[Queue, Form] | None:
        """The queue whose turn it is, and the form of its oldest op that may run now."""
        self.held_until = NEVER
        for form in self.forms:
            if self._may_run(form, now):
                break
        else:
            return None
        rotation = self._rotation
        if len(rotation) == len(self.forms) == 1 and rotation[0].weight == 1:  # No choice.
            return rotation[0], form
        while True:
            queue, chosen, oldest = rotation[0], None, NEVER
            for candidate, lane in queue.lanes.items():
                if lane[0]._sequence < oldest and (
                    candidate is form or self._may_run(candidate, now)
                ):
                    chosen, oldest = candidate, lane[0]._sequence
            queue.turns_taken += 1
            if chosen is None or queue.turns_taken >= queue.weight:
                queue.turns_taken = 0
                rotation.rotate(-1)
            if chosen is not None:
                return queue, chosen

    def _may_run(self, form: Form, now: int) -> bool:
        model = form.model
        if model.in_call and form.valid:
            return False
        if (
            form.held_until <= now
            or form.waiting_batches + model.min_batches > model.max_batches
            or not (form.valid and model.merge)
            or self.draining
            or model.state is ModelState.STOPPING
        ):
            return True
        self.held_until = min(self.held_until, form.held_until)
        return False

    def fill(self, run: Run, queue: Queue, form: Form) -> None:
        """Move ops into `run`: those of `queue` first, then company from other queues."""
        model, ops, lanes = form.model, run.ops, form.lanes
        room = model.max_batches
        if form.waiting_batches <= room and len(lanes) == 1:  # Usual, and twice as quick.
            ops += lanes[queue]
            for op in ops:
                op._span = run
            run.nb_batches, form.waiting_batches = form.waiting_batches, 0
            self._close(queue, form)
            return
        asked = []
        others = iter(lanes)
        source: Queue | None = queue
        while source is not None:
            lane = lanes[source]
            while lane:
                op = lane[0]
                nb_batches = op._verdict.nb_batches
                if nb_batches > room:
                    break
                room -= nb_batches
                op._span = run
                ops.append(lane.popleft())
            asked.append(source)
            if room < model.min_batches:
                break
            source = next(others, None)
            if source is queue:
                source = next(others, None)
        run.nb_batches = model.max_batches - room
        form.waiting_batches -= run.nb_batches
        for source in asked:
            self._settle(source, form)
        self._renew_hold(form)

    def fill_apart(self, run: Run, queue: Queue, form: Form, sharers: int | None) -> None:
        """Move one op into `run`, or a chain of like ones that leaves `sharers` equal shares."""
        lane = form.lanes[queue]
        verdict = lane[0]._verdict
        length = min(verdict.chain, math.ceil(len(lane) / sharers)) if sharers else 1
        while len(run.ops) < length and lane[0]._verdict is verdict:
            lane[0]._span = run
            run.ops.append(lane.popleft())
        run.nb_batches = verdict.nb_batches * len(run.ops)
        form.waiting_batches -= run.nb_batches
        self._settle(queue, form)

    def remove(self, op: Op, queue: Queue) -> None:
        form = op._verdict.form
        lane = form.lanes[queue]
        first = lane[0] is op
        del lane[0 if first else bisect_left(lane, op._sequence, key=_sequence_of)]
        form.waiting_batches -= op._verdict.nb_batches
        if not lane:
            self._close(queue, form)
        if first:
            self._renew_hold(form)

    def _settle(self, queue: Queue, form: Form) -> None:
        """Close a lane that was taken from or, if it still has ops, send it to the back."""
        if form.lanes[queue]:
            form.lanes[queue] = form.lanes.pop(queue)
        else:
            self._close(queue, form)

    def _close(self, queue: Queue, form: Form) -> None:
        del queue.lanes[form], form.lanes[queue]
        if not form.lanes:
            del self.forms[form]
        if not queue.lanes:
            if self._rotation[-1] is queue:
                self._rotation.pop()
            else:
                self._rotation.remove(queue)

    @staticmethod
    def _renew_hold(form: Form) -> None:
        if form.model.max_wait and form.lanes:
            oldest = min(lane[0]._enqueued for lane in form.lanes.values())
            form.held_until = oldest + form.model.max_wait
