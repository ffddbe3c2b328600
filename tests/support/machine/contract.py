"""The machine's device, and what it knows of every op, queue and lifecycle."""

import asyncio
import collections
import contextlib
import itertools

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import mldev
from mldev import ErrorCode, OpStatus, StateError
from mldev.faults import Corrupt, Fail
from mldev.timing import Linear
from support.ledger import (
    CORRUPT,
    MAX_BATCHES,
    ORACLES,
    Attempt,
    Stream,
    check_run,
    make_graph,
    make_input,
    serial_of,
)
from support.machine.draws import (
    load_options,
    pauses,
    picks,
)

COUNTERS = "enqueued_count", "dequeued_count", "dequeue_err_count"
EXCUSES = {Fail: ErrorCode.DEVICE_FAULT, Corrupt: CORRUPT}


def step(**strategies):
    """A rule that runs inside the loop, between two of its turns, and is followed by a pause."""

    def decorate(action):
        def run(self, pause, **arguments):
            self.broken = True
            asyncio._set_running_loop(self.loop)
            try:
                action(self, **arguments)
                self.observe()
            finally:
                asyncio._set_running_loop(None)
            self.wait(pause)
            self.broken = False

        run.__name__ = action.__name__
        return rule(pause=pauses, **strategies)(run)

    return decorate


class Switch:
    """Whether the device or a model is started: True, False, or None while that is in doubt."""

    def __init__(self):
        self.on, self.calls, self.overlapped = True, 0, False

    @contextlib.contextmanager
    def turning(self, to):
        """Around a control call. Only one that runs alone, from a known state, must succeed."""
        before, self.on = self.on, None
        self.overlapped = self.calls > 0
        self.calls += 1
        try:
            yield
        except StateError:
            assert self.overlapped or before in (None, to)
            self.on = None if self.overlapped else before
        else:
            self.on = None if self.overlapped else to
        finally:
            self.calls -= 1


class Contract(RuleBasedStateMachine):
    device, broken = None, False

    @initialize(
        size=st.sampled_from([1, 2, 3, 8]),
        engines=st.integers(1, 3),
        timing=st.sampled_from(
            [Linear(0.002, 0.001), Linear(0.002, jitter=1, switch=0.001, per_unit=1e-4), None]
        ),
        priority=st.sampled_from([0, 0, 1]),
        options=st.lists(load_options, min_size=2, max_size=2),
        op_timeout=st.sampled_from([None, None, 0.003, 0.01]),
        max_wait=st.sampled_from([0, 0, 0.002, 30]),
        seed=picks,
        recovers=st.sampled_from([True, True, False]),
    )
    def open(self, size, engines, timing, priority, options, op_timeout, max_wait, seed, recovers):
        self.engines, self.recovers, self.priorities = engines, recovers, [0, priority]
        for each in options:
            each["pin"] = each["pin"] and sorted({index % engines for index in each["pin"]})
        self.options = dict(zip(ORACLES, itertools.cycle(options)))
        self.loop = mldev.new_virtual_loop()
        self.loop.spin_limit = 1000
        self.loop_errors = []
        self.loop.set_exception_handler(lambda _, context: self.loop_errors.append(context))
        self.size, self.op_timeout, self.max_wait = size, op_timeout, max_wait
        self.in_flight = [collections.deque(), collections.deque()]
        self.enqueuers, self.dequeuers, self.mapped = [[], []], [[], []], [[], []]
        self.watched, self.returned, self.runs = [], [], []
        self.attempts, self.streams = {}, {}
        self.told_of_flush = collections.Counter()
        self.tasks, self.rules, self.infers, self.maps = [], [], set(), [0, 0]
        self.counts = collections.Counter()
        self.halts, self.may_hang, self.may_crash = {}, False, False
        self.running = Switch()
        self.started = {name: Switch() for name in ORACLES}
        self.models = {}

        async def enter():
            self.device = mldev.Device(
                queue_pairs=2,
                queue_size=size,
                engines=engines,
                timing=timing,
                op_timeout=op_timeout,
                seed=seed,
                timeline=True,
            )
            self.set_up_queues(weight=2)
            await self.device.__aenter__()
            for name in ORACLES:
                await self.deploy(name)

        self.loop.run_until_complete(enter())

    def set_up_queues(self, weight):
        for index, share in enumerate([1, weight]):
            self.device.setup_queue_pair(
                index,
                size=self.size,
                weight=share,
                priority=self.priorities[index],
                on_flush=lambda op: self.told_of_flush.update([op]),
            )

    async def deploy(self, name):
        self.models[name] = await self.device.deploy(
            self.graph(name),
            name=name,
            max_batches=MAX_BATCHES,
            merge=name != "solo",
            max_wait=self.max_wait,
            **self.options[name],
        )

    def graph(self, name):
        return make_graph(name, lambda x: self.runs.append(x[:, 0].tolist()), self.call_the_device)

    async def call_the_device(self):
        self.counts["unseen"] += 1
        with contextlib.suppress(mldev.MLDevError):
            await self.models["native"].infer(make_input(1))

    def stream(self, spec):
        """A closed session is replaced, once its model is loaded again."""
        if spec.name != "stateful" or spec.flaw == "no session":
            return None
        if spec.session not in self.streams or self.streams[spec.session].session.closed:
            if self.models["stateful"].state is mldev.ModelState.UNLOADED:
                return None
            self.streams[spec.session] = Stream(self.models["stateful"].session())
        return self.streams[spec.session]

    # The model of the contract.

    def excuses(self, name):
        excuses = {EXCUSES.get(type(r)) for r in self.rules if r.model in (None, name)}
        if self.may_crash:
            excuses.add(ErrorCode.DEVICE_FAULT)
        if any(flush or self.may_hang or task.cancelling() for task, flush in self.halts.items()):
            excuses.add(ErrorCode.FLUSHED)
        if self.op_timeout:
            excuses.add(ErrorCode.TIMEOUT)
        return excuses

    def attempt(self, spec, priority):
        if spec.name != "stateful" and spec.flaw == "no session":
            spec = spec._replace(flaw=None)
        x = make_input(spec.nb_batches, spec.flaw)
        attempt = Attempt(spec, self.models[spec.name], self.stream(spec), x, priority=priority)
        attempt.make_op()
        self.attempts[attempt.serial] = attempt
        return attempt

    def attempts_for(self, queue, burst):
        return [self.attempt(spec, self.priorities[queue]) for spec in burst]

    def send(self, attempt):
        attempt.excuses |= self.excuses(attempt.name)
        if not self.started[attempt.name].on or attempt.model is not self.models[attempt.name]:
            attempt.excuses.add(ErrorCode.MODEL_NOT_STARTED)

    def accept(self, queue, attempts):
        for attempt in attempts:
            self.send(attempt)
            if attempt.stream is not None:
                attempt.stream.accepted.append(attempt)
            if attempt.spec.memory != "lent":
                attempt.x[...] = -7  # The device has its own copy.
        self.in_flight[queue] += attempts
        self.watched += attempts
        self.counts["enqueued_count"] += len(attempts)

    def collect(self, queue, ops):
        for op in ops:
            attempt = self.in_flight[queue].popleft()
            assert op is attempt.op, "a queue pair completed out of order"
            self.finish(attempt)
            self.counts["dequeue_err_count" if op.error else "dequeued_count"] += 1
            flushed = op.error is not None and op.error.code is ErrorCode.FLUSHED
            assert self.told_of_flush.pop(op, 0) == flushed, "on_flush must hear once"
            self.returned.append(attempt)

    def finish(self, attempt):
        assert attempt.op.status is not OpStatus.NOT_PROCESSED
        attempt.excuses |= self.excuses(attempt.name)
        attempt.observe(self.op_timeout)

    def ready(self, queue):
        ended = [a.op.status is not OpStatus.NOT_PROCESSED for a in self.in_flight[queue]]
        return [*ended, False].index(False)

    def is_private(self, queue):
        """Whether every op in the queue is known: those of a `map` come and go unseen."""
        if not self.maps[queue] and not self.in_flight[queue]:
            self.mapped[queue] = [a for a in self.mapped[queue] if is_unfinished(a.op)]
        return not self.maps[queue] and not self.mapped[queue]

    def must_accept(self):
        return self.running.on is True and not self.may_crash

    def unwatched(self):
        waiting = [a for enqueuers in self.enqueuers for burst in enqueuers for a in burst]
        return [*self.infers, *waiting, *self.mapped[0], *self.mapped[1]]

    def observe(self):
        for attempt in self.unwatched():
            self.send(attempt)
        for attempt in self.watched:
            if attempt.ending is None:
                attempt.excuses |= self.excuses(attempt.name)
            attempt.observe(self.op_timeout)
        for task in [task for task in self.tasks if task.done()]:
            self.tasks.remove(task)
            if not task.cancelled():
                task.result()
        while self.runs:
            rows = self.runs.pop()
            assert len(rows) <= MAX_BATCHES
            if len(serials := set(map(serial_of, rows))) > 1:
                attempts = [self.attempts[serial] for serial in serials]
                check_run(attempts, self.options[attempts[0].name])
        assert not self.loop_errors

    def wait(self, pause):
        if isinstance(pause, float):
            self.loop.call_later(pause, self.loop.stop)
            self.loop.run_forever()
        # Time moves only when the loop is idle, so the turns after it are few.
        for _ in range(pause if isinstance(pause, int) else 12):
            self.observe()
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()
        self.observe()
        if isinstance(pause, float):
            self.check_at_rest()

    def check_at_rest(self):
        """Nobody waits for what is already there, or for what can no longer happen."""
        for queue, in_flight in enumerate(self.in_flight):
            assert len(in_flight) <= self.size
            if self.running.on is False:
                assert self.ready(queue) == len(in_flight)
                assert not any([self.enqueuers[queue], self.dequeuers[queue], self.infers])
            if self.is_private(queue):
                if self.enqueuers[queue]:
                    assert len(in_flight) + len(self.enqueuers[queue][0]) > self.size
                if self.dequeuers[queue]:
                    assert self.ready(queue) < max(self.dequeuers[queue])
        if not self.counts["unseen"]:
            stats = self.device.stats()
            for name in COUNTERS:
                assert getattr(stats, name) == self.counts[name], name

    def spawn(self, function, *args, patience=None):
        async def call():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await function(*args)

        self.tasks.append(self.loop.create_task(call()))


def is_unfinished(op):
    return op.enqueued_at is not None and op.status is OpStatus.NOT_PROCESSED
