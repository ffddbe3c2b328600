"""The steps that send ops and take them back."""

import asyncio
import collections
import contextlib
import math

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import precondition

import mldev
from mldev import ErrorCode, StateError
from support.ledger import (
    Attempt,
    make_input,
)
from support.machine.contract import Contract, step
from support.machine.draws import (
    bursts,
    patiences,
    picks,
    queues,
    specs,
)


class DataPath(Contract):
    @step(queue=queues, burst=bursts)
    def enqueue_nowait(self, queue, burst):
        self.offer(queue, self.attempts_for(queue, burst))

    @precondition(lambda self: self.returned)
    @step(queue=queues)
    def enqueue_again(self, queue):
        old = self.returned.pop()
        if old.stream is not None and old.stream.session.closed:
            with pytest.raises(StateError):
                self.device.queue_pairs[queue].enqueue_burst_nowait([old.op])
            return
        self.watched.remove(old)
        old.x[...] = make_input(len(old.x), old.spec.flaw)
        if old.buffer is not None:
            old.buffer[...] = 0
        same = old.spec, old.model, old.stream, old.x, old.op, old.buffer
        again = Attempt(*same, priority=self.priorities[queue])
        self.attempts[again.serial] = again
        self.offer(queue, [again])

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
        attempts = self.attempts_for(queue, burst[: self.size])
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
        async def infer(spec):
            attempt, start = self.attempt(spec, spec.priority), self.loop.time()
            request = {"priority": spec.priority, "timeout": spec.timeout, "length": spec.length}
            self.counts["unseen"] += 1
            if attempt.stream and self.counts["unseen"] > self.size:
                for earlier in self.infers:
                    if earlier.stream is attempt.stream:
                        attempt.inherited |= {earlier.priority, *earlier.inherited}
            self.send(attempt)
            self.infers.add(attempt)
            try:
                with attempt.stream.calling() if attempt.stream else contextlib.nullcontext():
                    outputs = await attempt.target.infer(attempt.x, wait=wait, **request)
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
            assert self.loop.time() - start < (spec.timeout or math.inf) + 1e-10

        undisturbed = self.watch_control_calls()
        for index, spec in enumerate(burst):
            self.spawn(infer, spec, patience=None if index % 2 else patience)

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
                attempt = self.attempt(spec, self.priorities[queue])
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
        fresh = self.attempt(spec, None).op
        flying = [a.op for in_flight in self.in_flight for a in in_flight]
        ops = [fresh, fresh if twice or not flying else flying[-1]]
        with pytest.raises((StateError, mldev.ValidationError)):
            self.device.queue_pairs[queue].enqueue_burst_nowait(ops)
        assert fresh.enqueued_at is None

    @precondition(lambda self: self.streams)
    @step(pick=picks, close=st.booleans())
    def end_a_stream(self, pick, close):
        stream = list(self.streams.values())[pick % len(self.streams)]
        if close:
            stream.session.close()
            return
        with contextlib.suppress(StateError):
            stream.session.reset()
            assert all(attempt.ending for attempt in stream.accepted)
            stream.fresh_starts += 1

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
