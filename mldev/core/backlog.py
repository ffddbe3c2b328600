"""The ops that wait for an engine, and the rules for which of them run next.

Ops that may share a run are a cohort, and a cohort's ops from one queue are a lane. A lane that
is found unable to run is parked with whatever it waits for, so no step looks at it again
until that changes.
"""

from __future__ import annotations

from mldev.core.agenda import Agenda
from mldev.core.heap import Entry, Heap, Proxy
from mldev.core.lifecycle import ModelState
from mldev.core.limits import MAX_PRIORITY, NEVER
from mldev.core.models import Form
from mldev.core.op import Line, Op
from mldev.core.queues import Queue
from mldev.core.runs import Engines, Run

_STOPPING = ModelState.STOPPING


class Cohort(Entry):
    """Ops of one model, merge key, bucket and priority. It stands in the agenda while held."""

    def __init__(self, form: Form, padded: int, key: int) -> None:
        Entry.__init__(self)
        self.key = key  # Its bucket and priority.
        self.model = model = form.model
        self._alone = form.merge_key is None
        self.lanes: dict[Queue, Lane] = {}
        self.company = Heap()  # The lanes with ops, the next to be asked for company first.
        self.nb_lanes = self.nb_batches = self.length = 0
        self.held: list[Lane] = []
        self.hold_until = NEVER  # The earliest of its ops', or earlier if `hold_is_stale`.
        self.hold_is_stale = False
        self._least_length = max(padded * model.min_batches, 1)

    def merges(self) -> bool:
        return self.model.merge and not self._alone

    def is_full(self, nb_batches: int, length: int) -> bool:
        """Whether a run of this size has no room for another of its ops."""
        model = self.model
        return (
            nb_batches + model.min_batches > model.max_batches
            or length + self._least_length > model.max_total_length
        )

    def is_held(self, now: int) -> bool:
        """Whether its ops still wait for company."""
        model = self.model
        if not (model.max_wait and self.merges()) or self.is_full(self.nb_batches, self.length):
            return False
        if self.hold_is_stale and self.hold_until <= now:
            self.hold_until, self.hold_is_stale = NEVER, False
            for lane in self.lanes.values():
                for op in lane.ops():
                    self.hold_until = min(self.hold_until, op._hold_until)
        return self.hold_until > now


class Lane(Line):
    def __init__(self, queue: Queue, cohort: Cohort) -> None:
        Line.__init__(self)
        self.queue = queue
        self.cohort = cohort
        self.place = Proxy(self)  # In its cohort's company.
        self.parked = False


class Backlog:
    def __init__(self, agenda: Agenda, engines: Engines) -> None:
        self._agenda = agenda
        self._engines = engines
        self._rotation = Heap()  # Queues by priority, and then by whose turn it is.
        self._tickets = 0
        self._draining = False
        self._held: dict[Cohort, None] = {}
        self._pinned: list[Lane] = []  # Lanes that wait for an engine of their own.

    def may_have_work(self) -> bool:
        return self._rotation.first is not None

    def add(self, op: Op, now: int) -> None:
        form, queue = op._form, op._outlet.queue
        model = form.model
        padded = model.padded(op._length) if model.buckets else -1
        lane = self._lane(form, queue, padded)
        cohort = lane.cohort
        hold_until = self._hold_until(op, padded, now) if model.max_wait else now
        op._await_engine(now, form.nb_batches * max(padded, op._length), hold_until)
        lane.append(op)
        cohort.nb_batches += form.nb_batches
        cohort.length += op._counted_length
        cohort.hold_until = min(cohort.hold_until, hold_until)
        if lane.size == 1:
            cohort.nb_lanes += 1
            cohort.company.push(lane.place, self._ticket(), 0)
            if not lane.parked:
                self._offer(lane, False)
        if cohort.held and (hold_until < cohort.major or not cohort.is_held(now)):
            self.end_hold(cohort)

    def _lane(self, form: Form, queue: Queue, padded: int) -> Lane:
        """The lane for an op, which is usually that of a recent op of its form."""
        key = (padded + 1) * (2 * MAX_PRIORITY + 1) + queue.priority + MAX_PRIORITY
        slot = key % len(form.recent_lanes)
        lane: Lane = form.recent_lanes[slot]
        if lane is None or lane.queue is not queue or lane.cohort.key != key:
            lane = form.recent_lanes[slot] = self._find_lane(form, queue, padded, key)
        return lane

    def _find_lane(self, form: Form, queue: Queue, padded: int, key: int) -> Lane:
        cohort: Cohort | None = form.cohorts.get(key)
        if cohort is None:
            new = Cohort(form, padded, key)
            cohort = form.cohorts[key] = form.model.cohorts.setdefault((form.merge_key, key), new)
        lane: Lane | None = cohort.lanes.get(queue)
        if lane is None:
            lane = cohort.lanes[queue] = Lane(queue, cohort)
        return lane

    def _hold_until(self, op: Op, padded: int, now: int) -> int:
        """An op waits for company for `max_wait`, and for at most half of its slack."""
        model, nb_batches = op._form.model, op._form.nb_batches
        if op._deadline == NEVER:
            return op._enqueued + model.max_wait
        engine = self._engines.choose(model)
        expected = model.run_time.switch if engine is None else engine.switch_time(model)
        length = nb_batches * max(padded, op._length)
        expected += max(model.run_time.expected(nb_batches, length, now), 0)
        expected += max(model.transfer_out.expected(nb_batches, nb_batches * op._length, now), 0)
        return op._enqueued + min(model.max_wait, (op._deadline - op._enqueued - expected) // 2)

    def remove(self, op: Op) -> None:
        lane: Lane = op._line
        self._take_out(op, lane)
        self._reposition(lane)

    def next_lane(self, now: int) -> Lane | None:
        """Of the queue whose turn it is, the lane with the oldest op that can run now."""
        while self._rotation.first is not None:
            queue: Queue = self._rotation.first
            lane: Lane = queue.lanes.first
            cohort = lane.cohort
            model = cohort.model
            if not (self._draining or model.state is _STOPPING) and cohort.is_held(now):
                self._held[cohort] = None
                self._agenda.add(cohort, cohort.hold_until)
                self._park(lane, cohort.held)
            elif model.claims:
                self._park(lane, model.claim_waiters)
            elif model.pin and self._engines.choose(model) is None:
                self._park(lane, self._pinned)
            else:
                return lane
        return None

    def fill(self, run: Run, lane: Lane) -> None:
        """Move ops into `run`: those of `lane` first, then company from other queues."""
        cohort = lane.cohort
        others = cohort.nb_lanes
        if lane.size:
            others -= 1
            self._fill_from(run, lane)
        while others and not cohort.is_full(run.nb_batches, run.length):
            others -= 1
            place: Proxy = cohort.company.first
            self._fill_from(run, place.owner)

    def _fill_from(self, run: Run, lane: Lane) -> None:
        while lane.first is not None and run.has_room_for(lane.first):
            self._move(lane, run)
        if lane.first is not None:
            lane.cohort.company.push(lane.place, self._ticket(), 0)
        self._reposition(lane)

    def fill_apart(self, run: Run, lane: Lane, most: int) -> None:
        """Move one op into `run`, or up to `most` like ones that have no deadline."""
        first: Op = lane.first  # type: ignore[assignment]
        self._move(lane, run)
        while (
            run.size < most
            and lane.first is not None
            and lane.first._form is first._form
            and lane.first._deadline == first._deadline == NEVER
        ):
            self._move(lane, run)
        self._reposition(lane)

    def end_turn(self, queue: Queue) -> None:
        """Count a run that was started for `queue`."""
        queue.turns_taken += 1
        if queue.turns_taken >= queue.weight and queue.heap is not None:
            queue.turns_taken = 0
            self._rotation.push(queue, -queue.priority, self._ticket())

    def end_hold(self, cohort: Cohort) -> None:
        cohort.leave()
        del self._held[cohort]
        for lane in cohort.held:
            self._unpark(lane, False)
        cohort.held.clear()

    def review_holds(self, draining: bool) -> None:
        """Look at all held ops again. While `draining`, none waits for company."""
        self._draining = draining
        for cohort in list(self._held):
            self.end_hold(cohort)

    def note_free_engine(self) -> None:
        self.restore(self._pinned)

    def restore(self, parked: list[Lane]) -> None:
        """Their queues were passed over on their turn, so they get it back."""
        while parked:
            self._unpark(parked.pop(), True)

    def _move(self, lane: Lane, run: Run) -> None:
        op: Op = lane.first  # type: ignore[assignment]
        self._take_out(op, lane)
        run.add(op)

    def _take_out(self, op: Op, lane: Lane) -> None:
        cohort = lane.cohort
        lane.remove(op)
        cohort.nb_batches -= op._form.nb_batches
        cohort.length -= op._counted_length
        cohort.hold_is_stale = True

    def _reposition(self, lane: Lane) -> None:
        """Put a lane that has lost ops in its new place."""
        cohort = lane.cohort
        if lane.first is not None:
            if not lane.parked:
                lane.queue.lanes.push(lane, lane.first._sequence, 0)
            return
        self._withhold(lane)
        lane.place.leave()
        cohort.nb_lanes -= 1
        if not cohort.nb_lanes:
            cohort.hold_until, cohort.hold_is_stale = NEVER, False
            if cohort.held:
                self.end_hold(cohort)

    def _offer(self, lane: Lane, has_turn: bool) -> None:
        queue = lane.queue
        queue.lanes.push(lane, lane.first._sequence, 0)  # type: ignore[union-attr]
        if queue.heap is None:
            ticket = self._ticket()
            self._rotation.push(queue, -queue.priority, -ticket if has_turn else ticket)
            if not has_turn:
                queue.turns_taken = 0

    def _withhold(self, lane: Lane) -> None:
        lane.leave()
        if lane.queue.lanes.first is None:
            lane.queue.leave()

    def _park(self, lane: Lane, parked: list[Lane]) -> None:
        self._withhold(lane)
        lane.parked = True
        parked.append(lane)

    def _unpark(self, lane: Lane, has_turn: bool) -> None:
        lane.parked = False
        if lane.first is not None:
            self._offer(lane, has_turn)

    def _ticket(self) -> int:
        self._tickets += 1
        return self._tickets
