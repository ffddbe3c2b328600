"""Runs, and the engines that hold them."""

from __future__ import annotations

from random import Random
from typing import Any

from mldev.core.heap import Entry, Heap, Proxy
from mldev.core.job import Job
from mldev.core.limits import NEVER
from mldev.core.models import ScheduledModel
from mldev.core.op import Line, Op
from mldev.core.sessions import SessionState


class Run(Line):
    """Ops that hold an engine together. One that ends early leaves the run.

    It is over when its modelled time has passed and its driver has released it. While the first
    lasts, it stands in the agenda.
    """

    def __init__(self) -> None:
        Line.__init__(self)
        self.engine: Any = None  # None while it has lent its engine, and once it is abandoned.
        self.corrupted: dict[Op, Random] | None = None

    def begin_filling(self, model: ScheduledModel) -> None:
        self.model, self.rules = model, model.rules
        self.nb_batches = self.length = self.nb_ops = 0
        self.chained = False  # Its ops run in turn, each as a run of its own.
        self.started = self.held_since = self.due = self.switch = 0
        self.took = 0  # The time that computing it has taken.
        self.computing = self.lending = self.abandoned = False
        self.claims_calls = self.claims_time = False
        self.has_deadlines = False
        self.ready = 0  # When its newest op could join a run.

    def has_room_for(self, op: Op) -> bool:
        """An op that is too long for any run runs alone."""
        return self.first is None or (
            self.nb_batches + op._form.nb_batches <= self.model.max_batches
            and self.length + op._counted_length <= self.model.max_total_length
        )

    def add(self, op: Op) -> None:
        self.append(op)
        self.nb_batches += op._form.nb_batches
        self.length += op._counted_length
        self.ready = max(self.ready, op._ready)
        self.has_deadlines |= op._deadline != NEVER

    def take_back(self, op: Op) -> None:
        """Undo `add`, before the run starts."""
        self.remove(op)
        self.nb_batches -= op._form.nb_batches
        self.length -= op._counted_length

    def awaits_engine(self) -> bool:
        """Whether it has lent its engine, and now wants one back."""
        return self.engine is None and self.computing and not (self.lending or self.abandoned)

    def remaining(self, ops: list[Op]) -> list[Op]:
        """Those of `ops` that have not left it."""
        return [op for op in ops if op._line is self]

    def job(self, ops: list[Op]) -> Job:
        op = ops[0]
        form, size = op._form, len(ops)
        inputs, batches, total = [None] * size, [form.nb_batches] * size, 0
        for index in range(size):
            op = ops[index]
            inputs[index] = op._data
            total += op._form.nb_batches
            if op._form is not form:
                batches[index] = op._form.nb_batches
        states = [op._session.value for op in ops] if self.model.stateful else None
        return Job(inputs, form.shapes, batches, total, states, not self.chained)


def obstacles(ops: list[Op]) -> set[Run | ScheduledModel]:
    """What the unfinished of `ops` wait for: their run or, until they have one, their model."""
    found: set[Run | ScheduledModel] = set()
    for op in ops:
        if type(op._line) is SessionState:
            op = op._session.step
        if type(op._line) is Run:
            found.add(op._line)
        elif op._line is not None and op._ran < 0:
            found.add(op._form.model)
    return found


class EngineState(Entry):
    def __init__(self, index: int) -> None:
        Entry.__init__(self)
        self.index = index
        self.run: Run | None = None
        self.last_model: ScheduledModel | None = None
        self.hung = False
        self.warmth = Proxy(self)  # Its place among its last model's warm engines.

    def switch_time(self, model: ScheduledModel) -> int:
        return 0 if self.last_model is None or self.last_model is model else model.run_time.switch


class Engines:
    """A device's engines, and the choice among the idle ones."""

    def __init__(self, count: int) -> None:
        self.all: list[EngineState] = []
        self.hangs = self.loans = 0  # How often one has hung, and has been lent.
        self._idle = Heap()  # Those that have run nothing come first.
        self.resize(count)

    def resize(self, count: int) -> None:
        """Only while no run is under way."""
        for engine in self.all[count:]:
            self._leave_idle(engine)
        del self.all[count:]
        for index in range(len(self.all), count):
            engine = EngineState(index)
            self.all.append(engine)
            self.free(engine)

    def any_idle(self) -> bool:
        return self._idle.first is not None

    def choose(self, model: ScheduledModel) -> EngineState | None:
        """An idle engine that last ran the model, else one that ran nothing, else the lowest."""
        if not (model.pin and self.any_idle()):
            if model.warm_engines.first is None:
                return self._idle.first  # type: ignore[no-any-return]
            warm: Proxy = model.warm_engines.first
            return warm.owner  # type: ignore[no-any-return]
        chosen = None
        for index in model.pin:
            engine = self.all[index]
            if engine.heap is not None:
                if engine.last_model is model:
                    return engine
                if chosen is None or engine.major < chosen.major:
                    chosen = engine
        return chosen

    def hold(self, engine: EngineState, run: Run) -> None:
        self._leave_idle(engine)
        engine.run, engine.last_model, run.engine = run, run.model, engine

    def free(self, engine: EngineState) -> None:
        engine.run = None
        if not engine.hung:
            self._idle.push(engine, engine.last_model is not None, engine.index)
            if engine.last_model is not None:
                engine.last_model.warm_engines.push(engine.warmth, engine.index, 0)

    def any_hung(self) -> bool:
        return any(engine.hung for engine in self.all)

    def can_ever_run(self, model: ScheduledModel) -> bool:
        """Whether an engine that may run the model is not hung."""
        allowed = [self.all[index] for index in model.pin] or self.all
        return not all(engine.hung for engine in allowed)

    def _leave_idle(self, engine: EngineState) -> None:
        engine.leave()
        engine.warmth.leave()
