"""Seeded random histories of the core, with no event loop."""

import random
from collections import Counter

import pytest

from mldev.core.op import Op, OpStatus
from mldev.core.queues import Queue, Ring
from mldev.core.scheduler import Scheduler
from mldev.core.work import Form, ModelSlot, Verdict
from mldev.errors import ErrorCode, OpError


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0
        self.scheduler = Scheduler(rng.randint(1, 3), op_timeout=rng.choice([None, 15, 60]))
        self.rings = [
            Ring(Queue(str(index), rng.randint(1, 12), rng.randint(1, 3)), lambda: None)
            for index in range(rng.randint(1, 4))
        ]
        self.verdicts = []
        for name in "abc":
            model = ModelSlot(
                name=name,
                max_batches=rng.randint(3, 8),
                merge=rng.random() < 0.7,
                max_wait=rng.choice([0, 0, 10]),
            )
            for form in (Form(model), Form(model)):
                self.verdicts += [Verdict(form, batches) for batches in (1, 3)]
            self.verdicts.append(Verdict(Form(model, False), 0, (ErrorCode.INVALID_INPUT, "bad")))
        self.sent = {ring: [] for ring in self.rings}
        self.received = {ring: [] for ring in self.rings}
        self.times_run = Counter()

    def submit(self):
        ring = self.rng.choice(self.rings)
        ops = [Op(None) for _ in range(self.rng.randint(0, ring.queue.size - ring.queue.in_flight))]
        for op in ops:
            op._verdict, op._outlet = self.rng.choice(self.verdicts), ring
        self.scheduler.submit(ring, ops, self.now)
        self.sent[ring] += ops

    def start(self):
        engine = self.rng.choice(self.scheduler.engines)
        if engine.run is None and (run := self.scheduler.start_run(engine, self.now)):
            self.times_run.update(run.ops)
            model, (form,) = run.model, {op._verdict.form for op in run.ops}
            assert form.valid
            assert run.nb_batches == sum(op.nb_batches for op in run.ops) <= model.max_batches
            assert model.merge or len(run.ops) == 1
            assert not model.in_call
            model.in_call = self.rng.random() < 0.3
        elif engine.run is None:
            self.assert_nothing_could_run()

    def assert_nothing_could_run(self):
        for lane in self.scheduler.backlog:
            model = lane[0]._verdict.form.model
            may_wait_until = lane[0]._enqueued + model.max_wait
            assert model.in_call or self.now < self.scheduler.deadline <= may_wait_until

    def finish(self):
        if run := self.rng.choice(self.scheduler.engines).run:
            run.model.in_call = False
            failures = {0: OpError(ErrorCode.KERNEL_FAILED, "")} if self.rng.random() < 0.2 else {}
            self.scheduler.finish(run, self.now, [list(run.ops)], failures)

    def collect(self):
        ring = self.rng.choice(self.rings)
        ops = ring.take(self.rng.randint(1, 6))
        self.scheduler.collect(ring.queue, ops, self.now)
        self.received[ring] += [(op, op.status, op._span.ended) for op in ops]

    def withdraw(self):
        ops = self.scheduler.unfinished_ops()
        self.scheduler.fail(self.rng.sample(ops, len(ops) // 4), ErrorCode.FLUSHED, "", self.now)

    def tick(self):
        self.now = min(self.now + self.rng.randint(0, 6), max(self.scheduler.deadline, self.now))
        self.scheduler.expire(self.now)


@pytest.mark.parametrize("seed", range(150))
def test_every_accepted_op_ends_once_in_order_within_the_bound(seed):
    history = History(seed)
    scheduler = history.scheduler
    progress = [history.start, history.finish, history.collect, history.tick]
    for _ in range(400):
        history.rng.choice(progress * 3 + [history.submit] * 3 + [history.withdraw])()
        assert scheduler.unfinished == len(scheduler.unfinished_ops())
        for ring in history.rings:
            held = len(history.sent[ring]) - len(history.received[ring])
            assert held == ring.queue.in_flight <= ring.queue.size
    for _ in range(5000):
        if any(ring.queue.in_flight for ring in history.rings):
            history.rng.choice(progress)()

    for ring, sent in history.sent.items():
        assert history.received[ring] == [(op, op.status, op._span.ended) for op in sent]
        counters = ring.queue.counters
        assert counters.enqueued == counters.succeeded + counters.failed == len(sent)
        for op in sent:
            assert history.times_run[op] <= 1
            assert op.status is OpStatus.ERROR or op.outputs == (op,)
            if scheduler.op_timeout:
                timed_out = op.error is not None and op.error.code is ErrorCode.TIMEOUT
                assert op._span.ended - op._enqueued <= scheduler.op_timeout
                assert timed_out == (op._span.ended - op._enqueued == scheduler.op_timeout)
    assert not scheduler.backlog.forms
    assert not any(scheduler.has_work(verdict.form.model) for verdict in history.verdicts)
