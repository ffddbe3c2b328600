"""A run's life: it is filled, timed and started on an engine, computed, and ended."""

from collections import deque

from mldev.core.agenda import Agenda
from mldev.core.backlog import Backlog, Lane
from mldev.core.events import EventLog, RunEvent
from mldev.core.injector import Injector, corrupt
from mldev.core.job import Result
from mldev.core.ledger import Ledger
from mldev.core.limits import MAX_CATCH_UP, NEVER
from mldev.core.links import Link
from mldev.core.models import Problem, timing_problem
from mldev.core.op import Op
from mldev.core.runs import Engines, EngineState, Run
from mldev.core.stack import Stack
from mldev.core.stats import Meter
from mldev.errors import ErrorCode
from mldev.faults import InjectedCrash

_DRAWN = Problem(ErrorCode.DEVICE_FAULT, "an injected Fail rule drew this op")
_TOO_LATE = Problem(ErrorCode.TIMEOUT, "dropped, since its run would end after its timeout")


class Dispatcher:
    """If nothing `computes`, as in a virtual load test, a run only takes its modelled time.

    Such a test has figures of its own, so a model's histograms are not kept.
    """

    def __init__(
        self,
        agenda: Agenda,
        engines: Engines,
        backlog: Backlog,
        ledger: Ledger,
        link_out: Link,
        injector: Injector,
        log: EventLog | None,
        meter: Meter | None,
        computes: bool,
    ) -> None:
        self.started: deque[Run] = deque()  # Runs that no worker has popped yet.
        self.news: list[Run] = []  # Runs being computed that lost all ops or regained an engine.
        self._agenda, self._engines, self._backlog = agenda, engines, backlog
        self._ledger, self._link_out, self._injector = ledger, link_out, injector
        self._log, self._meter, self._computes = log, meter, computes
        self._op_rules = injector.op_rules
        self._returning: list[Run] = []  # Runs that want an engine back.
        self._spare = Stack()  # Of runs.

    def may_start(self) -> bool:
        return self._engines.any_idle() and (self._backlog.may_have_work() or self._may_return())

    def _may_return(self) -> bool:
        for run in self._returning:  # noqa: SIM110 - no closure.
            if self._engines.choose(run.model) is not None:
                return True
        return False

    def start_runs(self, instant: int, now: int) -> None:
        """Give idle engines their runs. A late driver's `now` is after the `instant` that is due.

        Raises `InjectedCrash`.
        """
        if self._returning:
            self._return_engines(now)
        while self._engines.any_idle() and self._backlog.may_have_work():
            lane = self._backlog.next_lane(instant)
            if lane is None:
                return
            model = lane.cohort.model
            engine: EngineState = self._engines.choose(model)  # type: ignore[assignment]
            run: Run = self._spare.pop() if self._spare.size else Run()
            run.begin_filling(model)
            run.switch = engine.switch_time(model)
            # Modelled time goes on from the instant, so that lateness does not add up.
            start = instant if model.run_time.modelled else now
            self._fill(run, lane, start)
            if run.first is not None:
                self._backlog.end_turn(lane.queue)
                self._start(run, engine, start)

    def _fill(self, run: Run, lane: Lane, now: int) -> None:
        model = run.model
        if lane.cohort.merges():
            self._backlog.fill(run, lane)
        else:
            most = 1
            # Timing and faults apply run by run, so they rule out chains.
            if model.chains and not (model.run_time.modelled or self._op_rules):
                share = (lane.size - 1) // len(self._engines.all) + 1
                most = min(lane.first._form.chain, share)  # type: ignore[union-attr]
            self._backlog.fill_apart(run, lane, most)
            run.chained = run.size > 1
        if run.has_deadlines and not self._needs_second_opinion(run, lane, now):
            self._drop_late_ops(run, lane, now)

    def _needs_second_opinion(self, run: Run, lane: Lane, now: int) -> bool:
        """One slow run alone does not fail a whole lane. This run will show if it was the rule."""
        run_time = run.model.run_time
        if not run_time.is_unconfirmed(now):
            return False
        expected = run_time.expected(run.nb_batches, run.length, now)
        return run.times_out_within(expected) and lane.times_out_within(expected)

    def _drop_late_ops(self, run: Run, lane: Lane, now: int) -> None:
        while True:
            op = self._too_late(run, now)
            if op is None or (run.size == 1 and not self._others_wait(lane, now)):
                return
            run.take_back(op)
            op._drop()
            self._ledger.fail(op, now, _TOO_LATE)
            if lane.cohort.merges():
                self._backlog.fill(run, lane)

    def _others_wait(self, lane: Lane, now: int) -> bool:
        others = lane.cohort.nb_lanes or self._ledger.next_steps.size
        return others > 0 or self._backlog.next_lane(now) is not None

    def _too_late(self, run: Run, now: int) -> Op | None:
        """The op with the earliest deadline, if the run is not expected to meet that."""
        model, earliest, op = run.model, run.first, run.first
        while op is not None:
            if op._deadline < earliest._deadline:  # type: ignore[union-attr]
                earliest = op
            op = op._behind
        if earliest is None or earliest._deadline == NEVER:
            return None
        expected = model.run_time.expected(run.nb_batches, run.length, now)
        if expected < 0:
            return None
        left = earliest._deadline - now - run.switch - expected
        op = earliest
        while op is not None and left > 0 and model.transfer_out.modelled:
            nb_batches = op._form.nb_batches  # Those ahead of it cross the link first.
            left -= max(model.transfer_out.expected(nb_batches, nb_batches * op._length, now), 0)
            op = op._ahead
        return None if left > 0 else earliest

    def _start(self, run: Run, engine: EngineState, start: int) -> None:
        model, duration = run.model, 0
        if model.run_time.modelled:
            try:
                duration = model.run_time.draw(run.nb_batches, run.length) + run.switch
            except Exception as error:
                problem = timing_problem(error)
                for op in run.ops():
                    run.remove(op)
                    self._ledger.fail(op, start, problem)
                return
        self._occupy(run, engine, start)
        if self._op_rules:
            duration += self._draw_faults(run)
            if engine.hung:
                return
        run.due = run.started + duration
        if duration or not self._computes:
            self._agenda.add(run, run.due)
            run.claims_time = not model.run_time.overlap
        if self._computes:
            run.computing, run.claims_calls = True, model.exclusive
            self.started.append(run)
        model.claims += run.claims_time + run.claims_calls

    def _occupy(self, run: Run, engine: EngineState, start: int) -> None:
        model, start = run.model, max(start, run.ready)
        op = run.first
        while op is not None:
            op._start(start)
            if self._computes:
                model.counts.queue_wait.add(start - op._enqueued)
            op = op._behind
        run.started, run.held_since, run.nb_ops = start, start, run.size
        model.running += run.size
        self._engines.hold(engine, run)
        if self._meter is not None:
            calls = run.size if run.chained else 1
            for _ in range(calls):
                self._meter.add_run(model.name, run.nb_batches // calls, start)

    def _draw_faults(self, run: Run) -> int:
        """Mark the run with what the fault rules do to it, and return its delay."""
        model, engine, ops = run.model, run.engine, run.ops()
        users = [op.user for op in ops]
        effects = self._injector.draw(users, model.name, model, engine.index, run.started)
        if effects.crashes:
            raise InjectedCrash(f"an injected Crash rule crashed engine {engine.index}")
        for position in effects.failed:
            op = ops[position]
            op._doom(_DRAWN)
        run.corrupted = {ops[position]: rng for position, rng in effects.corrupted.items()}
        if effects.hangs:
            engine.hung = True
            self._engines.hangs += 1
            if self._meter is not None:
                self._meter.hung.add(engine.index)
        return min(effects.delay, NEVER)

    def computed(self, run: Run, ops: list[Op], result: Result, now: int) -> None:
        outputs, states, marks = iter(result.outputs), result.states, result.marks
        began: int = marks[0]
        took: int = marks[-1] - began
        run.took += took
        if len(ops) < run.nb_ops:  # The tries that raised took time too.
            run.took = max(run.took, now - run.started)
        for index in range(len(ops)):
            op, own = ops[index], next(outputs)
            if op._line is not run:
                continue
            op._keep_result(own, None if states is None else states[index])
            if run.corrupted and op in run.corrupted:
                corrupt(op._arrays(), run.corrupted.pop(op))
            if run.chained:
                op._start(marks[index])
                self._deliver(run, op, marks[index + 1])
            elif run.heap is None:
                self._deliver(run, op, self._end_time(run, now))
        if run.model.chains:
            op = ops[0]
            op._form.note_time(took // len(ops))

    def raised(self, run: Run, op: Op, problem: Problem, now: int) -> None:
        run.took = max(run.took, now - run.started)
        if op._line is run:
            op._doom(problem)
            op._keep_result(None, None)
            if run.heap is None:
                self._deliver(run, op, now)

    def end_modelled_time(self, run: Run, now: int) -> None:
        op = run.first
        while op is not None:
            behind = op._behind
            if op._computed or not self._computes:
                self._deliver(run, op, now)
            op = behind
        if run.claims_time:
            self._unclaim(run, False)
        self._settle(run, now)

    def release(self, run: Run, now: int) -> None:
        """Nothing computes the run any more."""
        run.computing = False
        run.model.stuck -= run.abandoned
        self._unclaim(run, True)
        if self._returning and run in self._returning:
            self._returning.remove(run)
        if run.heap is None:
            self._settle(run, self._end_time(run, now))

    def _end_time(self, run: Run, now: int) -> int:
        """A run that was computed within its modelled time ended then, however late we hear."""
        return max(run.due, now - MAX_CATCH_UP) if run.took < run.due - run.started else now

    def _deliver(self, run: Run, op: Op, now: int) -> None:
        run.remove(op)
        run.model.running -= 1
        op._leave_engine(now)
        if op._problem is None and run.model.transfer_out.modelled:
            self._link_out.add(op)
        else:
            self._ledger.end(op, now)

    def remove(self, op: Op, now: int) -> None:
        """Take out an op that ends before its run does."""
        run: Run = op._line
        run.remove(op)
        run.model.running -= 1
        op._leave_engine(now)
        if run.first is None and run.computing:
            run.abandoned = True
            run.model.stuck += 1
            self.news.append(run)
            self.review_claim(run)
            if run in self._returning:
                self._returning.remove(run)

    def review_claim(self, run: Run) -> None:
        """A call that nobody waits for does not hold up a later version of its model."""
        if run.abandoned and run.rules.generation != run.model.rules.generation:
            self._unclaim(run, True)

    def _settle(self, run: Run, now: int) -> None:
        """Its modelled time is over."""
        if run.computing:
            if run.lending:
                self._vacate(run, now)
            return
        self._vacate(run, now)
        if run.nb_ops:  # Or it was flushed.
            model, took = run.model, now - run.started
            calls = run.nb_ops if run.chained else 1
            for _ in range(calls if self._computes else 0):
                model.counts.add_run(run.nb_batches // calls, took // calls)
            # One that was given up on tells of other runs only if its ops were late from waiting.
            if not (run.abandoned and took > run.started - run.ready):
                took = max(took - run.switch, 0) // calls
                model.run_time.note(run.nb_batches // calls, run.length // calls, took, now)
        if not self._computes:  # No driver has seen it.
            self._spare.push(run)

    def _vacate(self, run: Run, now: int) -> None:
        engine = run.engine
        if engine is None:
            return
        run.engine, now = None, max(now, run.held_since)
        if self._meter is not None:
            self._meter.add_engine_time(engine.index, run.held_since, now)
        if self._log is not None:
            size = run.nb_ops, run.nb_batches
            self._log.add(RunEvent(engine.index, run.model.name, *size, run.held_since, now))
        self._engines.free(engine)
        self._backlog.note_free_engine()

    def _unclaim(self, run: Run, calls: bool) -> None:
        """Give up its claim on its model's `calls`, or else that on its modelled time."""
        model = run.model
        if calls:
            model.claims -= run.claims_calls
            run.claims_calls = False
        else:
            model.claims -= run.claims_time
            run.claims_time = False
        if not model.claims:
            self._backlog.restore(model.claim_waiters)

    def lend_engine(self, run: Run, now: int) -> None:
        run.lending = True
        self._engines.loans += 1
        if run in self._returning:
            self._returning.remove(run)
        if run.heap is None:
            self._vacate(run, now)

    def want_engine_back(self, run: Run) -> None:
        run.lending = False
        if run.awaits_engine():
            self._returning.append(run)

    def _return_engines(self, now: int) -> None:
        index = 0
        while index < len(self._returning) and self._engines.any_idle():
            run = self._returning[index]
            engine = self._engines.choose(run.model)
            if engine is None:
                index += 1
            else:
                del self._returning[index]
                self._engines.hold(engine, run)
                run.held_since = now
                self.news.append(run)

    def abandon_runs(self, now: int, free_hung: bool) -> None:
        """Free all engines, once every op has ended. A call keeps its claim until it returns."""
        for engine in self._engines.all:
            run = engine.run
            if run is not None:
                run.leave()
                self._unclaim(run, False)
                self._vacate(run, now)
                run.nb_ops, run.due = 0, run.started  # Its modelled end never comes.
            if free_hung and engine.hung:
                engine.hung = False
                self._engines.free(engine)
        while self.started:
            self.release(self.started.pop(), now)
        self._backlog.note_free_engine()
