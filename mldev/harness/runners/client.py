"""What both drivers share: when ops are sent, and the accounts of those that come back."""

import heapq
import itertools
import struct
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from mldev.core.op import Op
from mldev.core.work import NEVER, Run
from mldev.errors import ValidationError
from mldev.harness.report.recorder import Recorder
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrivals import ClosedLoop
from mldev.harness.scenario.schedule import schedule
from mldev.harness.scenario.specs import Scenario
from mldev.tensor import Array

# A closed loop's pace is judged over this many requests: several rounds of the most clients.
_PACE_REQUESTS = 4 * fields.MAX_CLIENTS
# On the real clock, booking holds up the event loop.
_BOOKED_TOGETHER = {"virtual": 4096, "real": 512}


@attrs.define(eq=False)
class Client:
    stream: int
    queue_pair: int
    burst: int
    think: int
    scheduled: int = 0
    rank: int = 0
    outstanding: int = 0


class Request(Op):
    """An op that knows its stream, when it should have been sent, and who waits for it."""

    __slots__ = ("client", "scheduled", "stream")
    client: Client | None
    scheduled: int
    stream: int


class Traffic:
    """One replication's arrivals and accounts. Times are nanoseconds from its start.

    `progress` is told the share of the run that has passed since it was last called.
    """

    def __init__(self, scenario: Scenario, seed: int, progress: Callable[[float], None]) -> None:
        self.scenario = scenario
        self.seed = seed
        self.recorder = Recorder(scenario)
        self.clients = Clients(scenario, self.recorder)
        # What the driver's clock read at the start.
        self.origin = 0
        # Booked ops, which the heap may send again.
        self.spare: list[Request] = []
        self._progress = progress
        self._reported = 0
        self._unbooked: list[tuple[list[Any], list[int]]] = [([], []) for _ in self.recorder.depths]
        # Booking is done in NumPy, whose cost for each stream needs many ops to spread over.
        senders = Counter(stream.queue_pair for stream in scenario.streams)
        share = _BOOKED_TOGETHER[scenario.clock] // len(senders)
        self._booking_sizes = {index: share + 128 * count for index, count in senders.items()}

    def arrivals(self) -> Iterator[tuple[int, int]]:
        """The time and stream of each open-loop arrival."""
        return itertools.chain.from_iterable(self._count_offered())

    def _count_offered(self) -> Iterator[Iterator[tuple[int, int]]]:
        streams = self.scenario.streams
        for times, owners, _ in schedule(streams, self.scenario.end, self.seed):
            counts = np.bincount(owners[times >= self.recorder.warmup])
            for index in np.flatnonzero(counts):
                self.recorder.streams[index].offered += int(counts[index]) * streams[index].burst
            self._report(int(times[0]))
            yield zip(times.tolist(), owners.tolist(), strict=True)

    def collected(self, queue_pair: int, ops: Sequence[Any], now: int) -> None:
        unbooked, times = self._unbooked[queue_pair]
        unbooked += ops
        times += [now] * len(ops)
        if self.clients.exist:
            self.clients.hear(ops, now)
        if len(times) >= self._booking_sizes[queue_pair]:
            self._book(queue_pair)

    def refused(self, stream: int, scheduled: int, cause: str) -> None:
        """Count an arrival that never reached a queue as failed."""
        self.recorder.add_failure(stream, scheduled, cause, self.scenario.streams[stream].burst)

    def ran(self, run: Run, ended: int) -> None:
        """Count a run's size, and the part of its time that is measured."""
        recorder, model = self.recorder, run.model
        started, ended = run.started - self.origin, ended - self.origin
        if started < recorder.warmup:
            started = recorder.warmup
        elif model.merge:
            recorder.batch_sizes[model.name][run.nb_batches] += 1
        else:  # Ops that cannot merge may be handed over together, but run one by one.
            recorder.batch_sizes[model.name][run.nb_batches // len(run.ops)] += len(run.ops)
        if ended > recorder.end:
            ended = recorder.end
        if ended > started:
            recorder.busy[run.engine.index] += ended - started

    def close(self) -> Recorder:
        for queue_pair, (ops, _) in enumerate(self._unbooked):
            if ops:
                self._book(queue_pair)
        self._report(self.recorder.end)
        return self.recorder

    def _book(self, queue_pair: int) -> None:
        recorder, (ops, times) = self.recorder, self._unbooked[queue_pair]
        try:
            dequeued = _integers(times)
        except struct.error:
            raise ValidationError("timing: the accepted ops would take centuries") from None
        scheduled = _integers([op.scheduled for op in ops])
        enqueued = _integers([op._enqueued for op in ops]) - self.origin
        streams = _integers([op.stream for op in ops])
        recorder.depths[queue_pair].add(enqueued, dequeued, recorder.warmup, recorder.edges)
        good = [op for op in ops if op.error is None]
        if len(good) < len(ops):
            for op in ops:
                if op.error is not None:
                    recorder.add_failure(op.stream, op.scheduled, op.error.code.name)
            kept = np.array([op.error is None for op in ops])
            scheduled, dequeued, streams = scheduled[kept], dequeued[kept], streams[kept]
        started = _integers([op._span.started for op in good]) - self.origin
        completed = _integers([op._span.ended for op in good]) - self.origin
        for stream in np.flatnonzero(np.bincount(streams)):
            own = streams == stream
            recorder.add_successes(
                int(stream), scheduled[own], started[own], completed[own], dequeued[own]
            )
        self._report(times[-1])
        if self.scenario.clock == "virtual" and len(self.spare) < _BOOKED_TOGETHER["virtual"]:
            self.spare += ops
        ops.clear()
        times.clear()

    def _report(self, now: int) -> None:
        if (now := min(now, self.recorder.end)) > self._reported:
            self._progress((now - self._reported) / self.recorder.end)
            self._reported = now


def _integers(values: list[int]) -> Array:
    # Three times as fast as np.array(values), and every op has several to convert.
    return np.frombuffer(struct.pack(f"{len(values)}q", *values), np.int64)


class Clients:
    """The callers of closed loops. One that finds its queue full waits, and the wait counts."""

    def __init__(self, scenario: Scenario, recorder: Recorder) -> None:
        self._recorder = recorder
        clients = (
            Client(index, stream.queue_pair, stream.burst, fields.to_ns(stream.arrivals.think))
            for index, stream in enumerate(scenario.streams)
            if isinstance(stream.arrivals, ClosedLoop)
            for _ in range(stream.arrivals.clients)
        )
        # A heap of (time, rank, client), with a last entry that never comes.
        self.returns: list[tuple[int, int, Any]] = [(0, *ranked) for ranked in enumerate(clients)]
        self.exist = bool(self.returns)
        self.returns.append((NEVER, 0, None))
        self._waiting: dict[int, deque[Client]] = {}
        self._requests = 0
        self._paced_at = 0

    def hear(self, ops: Sequence[Request], now: int) -> None:
        """Take collected ops. A client that has all of its own comes back after thinking."""
        for op in ops:
            if (client := op.client) is not None:
                client.outstanding -= 1
                if not client.outstanding and now + client.think < self._recorder.end:
                    heapq.heappush(self.returns, (now + client.think, client.rank, client))

    def due(self, now: int, room: Callable[[int], int]) -> Iterator[Client]:
        """Yield the clients that send now. Send each one's burst before taking the next."""
        while self.returns[0][0] <= now:
            scheduled, rank, client = heapq.heappop(self.returns)
            client.scheduled, client.rank, client.outstanding = scheduled, rank, client.burst
            if scheduled >= self._recorder.warmup:
                self._recorder.streams[client.stream].offered += client.burst
            self._waiting.setdefault(client.queue_pair, deque()).append(client)
            self._requests += 1
            if self._requests % _PACE_REQUESTS == 0:
                self._check_pace(now, client)
        for queue_pair, waiting in list(self._waiting.items()):
            while waiting and waiting[0].burst <= room(queue_pair):
                yield waiting.popleft()
            if not waiting:
                del self._waiting[queue_pair]

    def _check_pace(self, now: int, client: Client) -> None:
        elapsed, self._paced_at = now - self._paced_at, now
        if _PACE_REQUESTS * (self._recorder.end - now) > fields.MAX_OPS * elapsed:
            raise ValidationError(
                f"streams[{client.stream}].arrivals: this closed loop could never end, or not "
                f"within {fields.MAX_OPS:,} ops; lengthen its think time or its model's timing, "
                "or shorten the duration"
            )
