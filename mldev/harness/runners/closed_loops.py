"""The callers of a load test's closed loops."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from mldev.core.limits import NEVER
from mldev.errors import ValidationError
from mldev.harness.report.recorder import Recorder
from mldev.harness.runners.lateness import Lateness
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrivals import ClosedLoop
from mldev.harness.scenario.schedule import draw_lengths
from mldev.harness.scenario.specs import Scenario

# A closed loop's pace is judged over this many requests: several rounds of the most clients.
_PACE_REQUESTS = 4 * fields.MAX_CLIENTS


@attrs.define(eq=False)
class Caller:
    stream: int
    queue_pair: int
    burst: int
    think: int
    lengths: Iterator[int]
    rank: int
    scheduled: int = 0
    outstanding: int = 0
    late: int = 0  # How late the host wakes for its return, if nothing wakes it sooner.


class ClosedLoops:
    """A caller that finds its queue full waits, and the wait counts."""

    def __init__(
        self, scenario: Scenario, seed: int, recorder: Recorder, lateness: Lateness
    ) -> None:
        self._recorder, self._lateness = recorder, lateness
        self._returns: list[tuple[int, int, Any]] = []  # A heap of (time, rank, caller).
        for index, stream in enumerate(scenario.streams):
            if isinstance(loop := stream.arrivals, ClosedLoop):
                shared = stream.queue_pair, stream.burst, fields.to_ns(loop.think)
                lengths = draw_lengths(stream, index, seed)
                for rank in range(len(self._returns), len(self._returns) + loop.clients):
                    self._returns.append((0, rank, Caller(index, *shared, lengths, rank)))
        self.exist = bool(self._returns)
        self._waiting: dict[int, deque[Caller]] = {}
        self._requests = 0
        self._paced_at = 0

    def next_time(self) -> int:
        return self._returns[0][0] + self._returns[0][2].late if self._returns else NEVER

    def hear(self, caller: Caller, now: int) -> None:
        """One of its ops is back. With the last, it returns after thinking."""
        caller.outstanding -= 1
        if not caller.outstanding and now + caller.think < self._recorder.end:
            if caller.think:
                caller.late = self._lateness.draw(caller.stream)
            heapq.heappush(self._returns, (now + caller.think, caller.rank, caller))

    def due(self, now: int, room: Callable[[int], int]) -> Iterator[Caller]:
        """Yield the callers that send now. Send each one's burst before taking the next."""
        while self._returns and self._returns[0][0] <= now:
            scheduled, _, caller = heapq.heappop(self._returns)
            caller.scheduled, caller.outstanding = scheduled, caller.burst
            if scheduled >= self._recorder.warmup:
                self._recorder.streams[caller.stream].offered += caller.burst
            self._waiting.setdefault(caller.queue_pair, deque()).append(caller)
            self._requests += 1
            if self._requests % _PACE_REQUESTS == 0:
                self._check_pace(now, caller)
        for queue_pair, waiting in list(self._waiting.items()):
            while waiting and waiting[0].burst <= room(queue_pair):
                yield waiting.popleft()
            if not waiting:
                del self._waiting[queue_pair]

    def _check_pace(self, now: int, caller: Caller) -> None:
        elapsed, self._paced_at = now - self._paced_at, now
        if _PACE_REQUESTS * (self._recorder.end - now) > fields.MAX_OPS * elapsed:
            raise ValidationError(
                f"streams[{caller.stream}].arrivals: this closed loop could never end, or not "
                f"within {fields.MAX_OPS:,} ops; lengthen its think time or its model's timing, "
                "or shorten the duration"
            )
