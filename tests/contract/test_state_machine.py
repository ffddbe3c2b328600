"""Every public call in random order, against the model of the contract in support/ledger.py.

It uses the public interface alone. For a longer search that also shrinks a failure, set
MLDEV_MACHINE_CASES=5000.
"""

import asyncio
import collections
import contextlib
import math
import os

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import mldev
from mldev import ErrorCode, OpStatus, StateError
from mldev.faults import Corrupt, Crash, Delay, Fail, FailCall, Hang, InjectedCrash
from mldev.timing import Linear
from support.ledger import CORRUPT, FLAWS, MAX_BATCHES, ORACLES, Attempt, make_graph, make_input

names = st.sampled_from(["merging", *ORACLES])
specs = st.tuples(
    names,
    st.sampled_from([1, 1, 2, 4]),
    st.sampled_from([None] * 12 + ["poison", "poison", *FLAWS]),
    st.sampled_from(["copied", "copied", "lent", "buffer"]),
)
bursts = st.lists(specs, min_size=1, max_size=5)
queues = st.integers(0, 1)
patiences = st.sampled_from([None, None, 0, 0.001, 0.003])
picks = st.integers(0, 7)
# What follows a call: so many turns of the loop, to provoke races, or so many seconds.
pauses = st.sampled_from([0, 0, 1, 1, 2, 3, 1e-9, 1e-9, 0.001, 0.002, 0.02])
fault_rules = st.builds(
    lambda kind, **options: Delay(0.005, **options) if kind is Delay else kind(**options),
    st.sampled_from([Hang, Fail, Delay, Corrupt, Crash]),
    model=st.none() | names,
    after=st.integers(0, 2),
    times=st.sampled_from([None, 1, 2]),
    probability=st.sampled_from([1.0, 0.5]),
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


class DeviceMachine(RuleBasedStateMachine):
    device, broken = None, False

    @initialize(
        size=st.sampled_from([1, 2, 3, 8]),
        engines=st.integers(1, 3),
        timing=st.sampled_from([Linear(0.002, 0.001), Linear(0.002, jitter=1, switch=0.001), None]),
        op_timeout=st.sampled_from([None, None, 0.003, 0.01]),
        max_wait=st.sampled_from([0, 0, 0.002, 30]),
        seed=picks,
        recovers=st.sampled_from([True, True, False]),
    )
    def open(self, size, engines, timing, op_timeout, max_wait, seed, recovers):
        self.engines, self.recovers = engines, recovers
        self.loop = mldev.new_virtual_loop()
        self.loop.spin_limit = 1000
        self.loop_errors = []
        self.loop.set_exception_handler(lambda _, context: self.loop_errors.append(context))
        self.size, self.op_timeout, self.max_wait = size, op_timeout, max_wait
        self.in_flight = [collections.deque(), collections.deque()]
        self.enqueuers, self.dequeuers, self.mapped = [[], []], [[], []], [[], []]
        self.watched, self.returned, self.run_sizes = [], [], []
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
                on_flush=lambda op: self.told_of_flush.update([op]),
            )

    async def deploy(self, name):
        self.models[name] = await self.device.deploy(
            make_graph(name, self.run_sizes),
            name=name,
            max_batches=MAX_BATCHES,
            merge=name != "solo",
            max_wait=self.max_wait,
        )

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

    def attempt(self, spec):
        name, nb_batches, flaw, memory = spec
        attempt = Attempt(name, flaw, make_input(nb_batches, flaw), memory=memory)
        attempt.make_op(self.models[name])
        return attempt

    def send(self, attempt):
        attempt.excuses |= self.excuses(attempt.name)
        if not self.started[attempt.name].on or attempt.op.model is not self.models[attempt.name]:
            attempt.excuses.add(ErrorCode.MODEL_NOT_STARTED)

    def accept(self, queue, attempts):
        for attempt in attempts:
            self.send(attempt)
            if attempt.memory != "lent":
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
        assert max(self.run_sizes, default=0) <= MAX_BATCHES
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

    # The data path.

    @step(queue=queues, burst=bursts)
    def enqueue_nowait(self, queue, burst):
        self.offer(queue, [self.attempt(spec) for spec in burst])

    @precondition(lambda self: self.returned)
    @step(queue=queues)
    def enqueue_again(self, queue):
        old = self.returned.pop()
        self.watched.remove(old)
        old.x[...] = make_input(len(old.x), old.flaw)
        if old.buffer is not None:
            old.buffer[...] = 0
        self.offer(queue, [Attempt(old.name, old.flaw, old.x, old.op, old.memory, old.buffer)])

    def offer(self, queue, attempts):
        room, private = self.size - len(self.in_flight[queue]), self.is_private(queue)
        try:
            count = self.device.queue_pairs[queue].enqueue_burst_nowait([a.op for a in attempts])
        except StateError:
            assert not self.must_accept()
            return
        assert self.running.on is not False
        assert count <= room
        if private and not self.enqueuers[queue]:
            assert count == min(room, len(attempts))
        assert not (count and self.enqueuers[queue]), "a waiting burst was overtaken"
        self.accept(queue, attempts[:count])

    @step(queue=queues, line=st.lists(st.tuples(bursts, patiences), min_size=1, max_size=4))
    def enqueue(self, queue, line):
        for burst, patience in line:
            self.spawn(self.enqueue_burst, queue, burst, patience=patience)

    async def enqueue_burst(self, queue, burst):
        attempts = [self.attempt(spec) for spec in burst[: self.size]]
        ops, ahead = [attempt.op for attempt in attempts], list(self.enqueuers[queue])
        undisturbed = self.watch_control_calls()
        self.counts["room wanted"] += 1
        self.enqueuers[queue].append(attempts)
        try:
            assert await self.device.queue_pairs[queue].enqueue_burst(ops) == len(ops)
        except StateError:
            assert not undisturbed()
        else:
            ops.clear()
            assert not any(burst in self.enqueuers[queue] for burst in ahead), "overtaken"
            self.accept(queue, attempts)
        finally:
            self.enqueuers[queue].remove(attempts)
            assert all(op.enqueued_at is None for op in ops), "a failed call took ops"

    def watch_control_calls(self):
        before = self.counts["control"], self.must_accept()
        return lambda: before == (self.counts["control"], True) and not self.may_crash

    @step(queue=queues, max_ops=st.integers(1, 4))
    def dequeue_nowait(self, queue, max_ops):
        expected, private = min(max_ops, self.ready(queue)), self.is_private(queue)
        ops = self.device.queue_pairs[queue].dequeue_burst_nowait(max_ops)
        assert len(ops) <= expected
        if private and not self.dequeuers[queue]:
            assert len(ops) == expected
        self.collect(queue, ops)

    @step(
        queue=queues,
        least=st.integers(1, 3),
        timeout=st.sampled_from([None, 0, 0.003]),
        refill=st.lists(specs, max_size=1),
    )
    def dequeue(self, queue, least, timeout, refill):
        async def dequeue(least):
            start = self.loop.time()
            self.dequeuers[queue].append(least)
            try:
                pair = self.device.queue_pairs[queue]
                ops = await pair.dequeue_burst(3, min_ops=least, timeout=timeout)
            except StateError:
                assert not undisturbed()
                return
            finally:
                self.dequeuers[queue].remove(least)
            waited = self.loop.time() - start
            assert not timeout or waited < timeout + 1e-8  # A timeout of 0 is a poll().
            if len(ops) < least and undisturbed() and not self.counts["room wanted"]:
                assert waited > timeout - 1e-8
            assert len(ops) <= 3
            self.collect(queue, ops)
            if refill:  # At once, before a waiting burst has had its turn.
                await self.enqueue_burst(queue, refill)

        undisturbed = self.watch_control_calls()
        self.spawn(dequeue, min(least, self.size))

    @step(burst=bursts, wait=st.booleans(), patience=patiences)
    def infer(self, burst, wait, patience):
        async def infer(attempt):
            self.counts["unseen"] += 1
            self.send(attempt)
            self.infers.add(attempt)
            try:
                outputs = await self.models[attempt.name].infer(attempt.x, wait=wait)
            except mldev.OpError as error:
                self.send(attempt)
                attempt.judge(error, None)
            except mldev.QueueFull:
                assert not wait
                assert self.counts["unseen"] > self.size
            except StateError:
                assert not undisturbed() or ErrorCode.MODEL_NOT_STARTED in attempt.excuses
            else:
                attempt.judge(None, outputs)
            finally:
                self.infers.remove(attempt)

        undisturbed = self.watch_control_calls()
        for index, spec in enumerate(burst):
            self.spawn(infer, self.attempt(spec), patience=None if index % 2 else patience)

    @step(
        queue=queues,
        burst=st.lists(specs, max_size=10),
        gap=st.sampled_from([None, None, 0.002]),
        quit_after=st.sampled_from([None, None, 1, 3]),
    )
    def map(self, queue, burst, gap, quit_after):
        pending = collections.deque()

        def source():
            for spec in burst:
                attempt = self.attempt(spec)
                self.send(attempt)
                pending.append(attempt)
                self.mapped[queue].append(attempt)
                yield attempt.op

        async def slow_source():
            for op in source():
                yield op
                await asyncio.sleep(gap)

        async def consume():
            self.counts["unseen"] += 1
            self.counts["room wanted"] += 1
            self.maps[queue] += 1
            count = 0
            try:
                async for op in self.device.queue_pairs[queue].map(
                    slow_source() if gap else source()
                ):
                    attempt = pending.popleft()
                    assert op is attempt.op, "map yielded out of order"
                    self.send(attempt)
                    self.finish(attempt)
                    self.watched.append(attempt)
                    count += 1
                    if count == quit_after:
                        return
                assert count == len(burst), "map lost ops"
            except StateError:
                assert not undisturbed()
                assert not any(a.op.enqueued_at is not None for a in pending), "map lost ops"
            finally:
                self.maps[queue] -= 1

        undisturbed = self.watch_control_calls()
        self.spawn(consume)

    @precondition(lambda self: self.tasks)
    @step(pick=picks)
    def cancel(self, pick):
        self.tasks[-1 - pick % len(self.tasks)].cancel()

    @step(queue=queues, spec=specs, twice=st.booleans())
    def wrong_call(self, queue, spec, twice):
        fresh = self.attempt(spec).op
        flying = [a.op for in_flight in self.in_flight for a in in_flight]
        ops = [fresh, fresh if twice or not flying else flying[-1]]
        with pytest.raises((StateError, mldev.ValidationError)):
            self.device.queue_pairs[queue].enqueue_burst_nowait(ops)
        assert fresh.enqueued_at is None

    @step()
    def look(self):
        assert self.device.xstats() is not None
        assert self.device.dump()
        self.spawn(self.device.poll)

    @precondition(lambda self: self.running.on)
    @step()
    def selftest(self):
        async def selftest():
            self.counts["unseen"] += 1
            if self.must_accept() and not self.running.calls:
                # A queue that is slow to clear, a fault or a halt may fail it.
                with contextlib.suppress(mldev.MLDevError):
                    await self.device.selftest()

        self.spawn(selftest)

    # Faults and lifecycles.

    @step(fault=fault_rules)
    def inject(self, fault):
        if not any(fault == other for other in self.rules):
            self.rules.append(fault)
            self.note_faults()
            self.device.inject(fault)

    def note_faults(self):
        self.may_hang |= any(isinstance(rule, Hang) for rule in self.rules)
        self.may_crash |= any(isinstance(rule, Crash) for rule in self.rules)

    @step(name=names)
    def fail_a_control_call(self, name):
        async def fail():
            model, on = self.models[name], self.started[name].on
            if on is not None:
                state, verb = model.state, "stop" if on else "start"
                with self.device.inject(FailCall(verb)), pytest.raises(mldev.MLDevError):
                    await getattr(model, verb)()
                assert model.state is state

        self.spawn(fail)

    @precondition(lambda self: self.rules)
    @step()
    def remove_fault(self):
        self.device.remove_fault(self.rules.pop())

    @contextlib.contextmanager
    def halting(self, *, flush):
        """Around a stop or a reset. Even a draining stop flushes what a hang holds up."""
        task = asyncio.current_task()
        self.halts[task] = flush
        try:
            yield
        finally:
            if ErrorCode.FLUSHED in self.excuses(None):
                self.excuse_all(ErrorCode.FLUSHED)
            del self.halts[task]

    def excuse_all(self, excuse):
        for attempt in [*self.watched, *self.unwatched()]:
            attempt.excuses.add(excuse)

    @step(drain=st.booleans())
    def stop(self, drain):
        async def stop():
            self.counts["control"] += 1
            with self.running.turning(False), self.halting(flush=not drain):
                await self.device.stop(drain=drain)
            if self.may_crash:
                self.running.on = None

        self.spawn(stop)

    @precondition(lambda self: self.running.on is not True)
    @step()
    def start(self):
        async def start():
            self.counts["control"] += 1
            with self.running.turning(True):
                await self.device.start()

        self.spawn(start)

    @step()
    def reset(self):
        self.spawn(self.reset_device)

    @step(burst=bursts)
    def interrupt_a_run(self, burst):
        """Runs are short, so a reset seldom lands in one by chance."""

        async def interrupt():
            await asyncio.sleep(0.0005)
            await self.reset_device()

        self.offer(0, [self.attempt(spec) for spec in burst])
        self.spawn(interrupt)

    async def reset_device(self):
        self.counts["control"] += 1
        state = None if self.may_crash else self.running.on
        with self.running.turning(state), self.halting(flush=True):
            await self.device.reset()
            self.excuse_all(ErrorCode.DEVICE_FAULT if self.may_crash else None)
            self.may_hang = self.may_crash = False
            self.note_faults()

    @precondition(lambda self: self.running.on is False)
    @step(size=st.sampled_from([1, 3, 8]), engines=st.integers(1, 3))
    def configure(self, size, engines):
        if self.tasks or not (self.is_private(0) and self.is_private(1)):
            return
        if any(self.in_flight):
            with pytest.raises(StateError):
                self.device.configure(queue_size=size, engines=engines)
            return
        self.device.configure(queue_size=size, engines=engines)
        self.size, self.engines = size, engines
        self.set_up_queues(weight=engines)
        self.device.reset_stats()
        for name in *COUNTERS, "unseen":
            self.counts[name] = 0

    @step(name=names, reload=st.booleans())
    def toggle_model(self, name, reload):
        async def toggle():
            switch, model = self.started[name], self.models[name]
            if switch.on is False and reload:
                with switch.turning(True):
                    await model.unload()
                    await self.deploy(name)
            elif switch.on is False or (switch.on is None and reload):
                with switch.turning(True):
                    if name == "native" and not switch.overlapped:
                        with contextlib.suppress(StateError):
                            await model.update_params(model.params())
                    await model.start()
            else:
                # An op that came while its model was stopped is not that model's work.
                ours = [a for a in self.watched if a.op.model is model]
                earlier = [a for a in ours if ErrorCode.MODEL_NOT_STARTED not in a.excuses]
                with switch.turning(False), self.halting(flush=False):
                    await model.stop()
                    if not switch.overlapped:
                        assert not any(is_unfinished(a.op) for a in earlier if a in self.watched)

        self.spawn(toggle)

    def teardown(self):
        if self.device is None:
            return
        try:
            if not self.broken:
                self.close()
        finally:
            with (
                contextlib.suppress(Exception),
                asyncio.Runner(loop_factory=lambda: self.loop) as r,
            ):
                r.get_loop()  # Leaving cancels what a failure left behind.

    async def recover(self):
        """Whatever has happened, a reset brings back every engine and every started model."""
        self.counts["unseen"] += 1
        while self.rules:
            self.device.remove_fault(self.rules.pop())
        await self.reset_device()
        await asyncio.sleep(100_000)
        self.counts["control"] += 1
        if self.device.state is not mldev.DeviceState.STARTED:
            await self.device.start()
        self.running.on = True
        for name in [name for name, switch in self.started.items() if switch.on]:
            attempts = [self.attempt((name, MAX_BATCHES, None, "copied")) for _ in range(3)]
            calls, start = [self.models[name].infer(a.x) for a in attempts], self.loop.time()
            with self.device.inject(Delay(100.0)):
                for attempt, outputs in zip(attempts, await asyncio.gather(*calls), strict=True):
                    attempt.judge(None, outputs)
            if name == "native":
                assert (self.loop.time() - start) // 100 == math.ceil(
                    3 / min(self.engines, self.size)
                )

    def close(self):
        self.wait(100_000.0)
        if not self.may_hang and not self.may_crash and not self.running.calls:
            assert not self.infers
            assert not any(is_unfinished(attempt.op) for attempt in self.watched)

        if self.recovers and not self.op_timeout:
            self.loop.run_until_complete(self.recover())

        async def leave():
            self.counts["control"] += 1
            self.running.on = None
            with self.halting(flush=False):
                try:
                    await self.device.__aexit__(None, None, None)
                except InjectedCrash:
                    assert self.may_crash
            self.running.on = False

        self.loop.run_until_complete(leave())
        self.wait(1.0)
        assert not asyncio.all_tasks(self.loop), "a task outlived the device"
        for queue, pair in enumerate(self.device.queue_pairs):
            self.collect(queue, pair.dequeue_burst_nowait(100))
        assert not any(self.in_flight), "ops were lost"
        stats = self.device.stats()
        assert stats.enqueued_count == stats.dequeued_count + stats.dequeue_err_count


def is_unfinished(op):
    return op.enqueued_at is not None and op.status is OpStatus.NOT_PROCESSED


TestDevice = DeviceMachine.TestCase
TestDevice.settings = settings(
    max_examples=int(os.environ.get("MLDEV_MACHINE_CASES", 1000)),
    stateful_step_count=40,
    # Shrinking a failure takes minutes.
    phases=list(Phase) if "MLDEV_MACHINE_CASES" in os.environ else [Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
