"""Seeded random histories of the core, with no event loop."""

import random
from collections import Counter

import pytest

from mldev.core.job import Result
from mldev.core.lifecycle import DeviceState, ModelState
from mldev.core.limits import NEVER
from mldev.core.models import Form, Problem, ScheduledModel
from mldev.core.op import Op, OpStatus, Outlet
from mldev.core.queues import Queue
from mldev.core.rules import Rules
from mldev.core.scheduler import Scheduler
from mldev.errors import ErrorCode
from mldev.timing.base import BoundTiming

BAD = Problem(ErrorCode.INVALID_INPUT, "bad")


class Nanoseconds:
    """Stands for the model, through which an op gives its times."""

    @staticmethod
    def _loop_time(ns):
        return ns


def taking(ns):
    return BoundTiming(label="", draw_seconds=None, mean_seconds=lambda batches: batches * ns / 1e9)


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, engines = 0, rng.randint(1, 3)
        self.op_timeout = rng.choice([None, None, 15, 60])
        self.scheduler = Scheduler(engines, op_timeout=self.op_timeout)
        self.scheduler.move_to(DeviceState.STARTED)
        self.outlets, self.forms = [], []
        for index in range(rng.randint(1, 4)):
            queue = Queue(str(index), 0)
            queue.set_up(rng.randint(1, 12), rng.randint(1, 3), rng.choice([0, 0, 1]))
            self.outlets.append(Outlet(queue, True, None))
        for name in "abc":
            rules = Rules(
                name=name,
                max_batches=rng.randint(3, 8),
                merge=rng.random() < 0.7,
                max_wait=rng.choice([0, 0, 10]),
                buckets=rng.choice([(), (2, 4)]),
                max_total_length=rng.choice([None, 12]),
                pin=rng.choice([(), (), (engines - 1,)]),
                exclusive=rng.random() < 0.3,
                timing=rng.choice([None, taking(2)]),
                transfer_in=rng.choice([None, None, taking(1)]),
                transfer_out=rng.choice([None, None, taking(1)]),
            )
            model = ScheduledModel(rules)
            self.scheduler.move_model(model, ModelState.STARTED)
            self.forms += [Form(model, (key, batches)) for key in "xy" for batches in (1, 3)]
            self.forms.append(Form(model, ("bad", 0)))
        self.sent = {outlet: [] for outlet in self.outlets}
        self.received = {outlet: [] for outlet in self.outlets}
        self.runs, self.times_run = [], Counter()

    def submit(self):
        outlet = self.rng.choice(self.outlets)
        for _ in range(self.rng.randint(0, outlet.queue.room())):
            form, timeout = self.rng.choice(self.forms), self.rng.choice([None, None, 8e-9, 30e-9])
            user = form, outlet.queue.priority
            op = Op(Nanoseconds, user=user, timeout=timeout, length=self.rng.randint(0, 5))
            outlet.stage_with(op, form, id(op), None, None)
            self.scheduler.accept(op, self.now, self.now)
            self.sent[outlet].append(op)

    def start(self):
        while form := self.scheduler.pop_form(self.now):
            key, batches = form.tensors
            form.approve(batches, (), key) if batches else form.refuse(0, BAD)
        self.scheduler.dispatch(self.now)
        while run := self.scheduler.pop_run():
            self.check(run, run.ops())
            self.runs.append((run, run.ops()))

    def check(self, run, ops):
        model = run.model
        self.times_run.update(ops)
        assert not model.pin or run.engine.index in model.pin
        assert not (model.exclusive and any(other.model is model for other, _ in self.runs))
        assert all(other.engine is not run.engine for other, _ in self.runs)
        assert sum(op.nb_batches for op in ops) <= run.nb_batches <= model.max_batches
        if len(ops) > 1:
            padded = [min((b for b in model.buckets if b >= op.length), default=-1) for op in ops]
            kinds = {(op.user[0].model, op.user[0].tensors[0], op.user[1]) for op in ops}
            assert model.merge
            assert len(kinds) == len(set(padded)) == 1
            total = sum(op.nb_batches * max(op.length, padded[0]) for op in ops)
            assert total <= model.max_total_length

    def finish(self):
        if self.runs:
            run, ops = self.runs.pop(self.rng.randrange(len(self.runs)))
            if (ops := run.remaining(ops)) and self.rng.random() < 0.2:
                problem = Problem(ErrorCode.KERNEL_FAILED, "")
                self.scheduler.raised(run, ops.pop(), problem, self.now)
            if ops:
                outputs = [(data,) for data in run.job(ops).inputs]
                self.scheduler.computed(run, ops, Result(outputs, None, (0, 1000)), self.now)
            self.scheduler.release(run, self.now)

    def collect(self):
        outlet = self.rng.choice(self.outlets)
        ops = self.scheduler.ledger.collect(outlet, self.rng.randint(1, 6), self.now, False)
        self.received[outlet] += [(op, op.status, op.completed_at) for op in ops]

    def withdraw(self):
        ops = self.scheduler.ledger.unfinished()
        problem = Problem(ErrorCode.FLUSHED, "")
        self.scheduler.fail(self.rng.sample(ops, len(ops) // 4), self.now, problem)

    def tick(self):
        self.now = max(min(self.now + self.rng.randint(0, 6), self.scheduler.deadline()), self.now)
        self.scheduler.advance(self.now)


@pytest.mark.parametrize("seed", range(150))
def test_every_accepted_op_ends_once_in_order_within_the_bound(seed):
    history = History(seed)
    scheduler = history.scheduler
    progress = [history.start, history.finish, history.collect, history.tick]
    for _ in range(400):
        history.rng.choice(progress * 3 + [history.submit] * 3 + [history.withdraw])()
        for outlet in history.outlets:
            held = len(history.sent[outlet]) - len(history.received[outlet])
            assert held == outlet.queue.in_flight <= outlet.queue.size
    for _ in range(5000):
        if history.runs or any(outlet.queue.in_flight for outlet in history.outlets):
            history.rng.choice(progress)()

    for outlet, sent in history.sent.items():
        assert history.received[outlet] == [(op, op.status, op.completed_at) for op in sent]
        counters = outlet.queue.counters
        assert counters.enqueued == counters.succeeded + counters.failed == len(sent)
        for op in sent:
            assert history.times_run[op] <= 1
            assert op.status is OpStatus.ERROR or op.outputs == (id(op),)
            limit = min(
                history.op_timeout or NEVER, round(op.timeout * 1e9) if op.timeout else NEVER
            )
            timed_out = op.error is not None and "not finished" in op.error.message
            assert op.completed_at - op.enqueued_at <= limit
            assert timed_out == (op.completed_at - op.enqueued_at == limit)
    assert not scheduler.ledger.count_unfinished()
    assert not any(form.model.unfinished or form.model.running for form in history.forms)
