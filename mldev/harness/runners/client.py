"""The client of a load test on either clock: what it sends when, and what it does with answers."""

from typing import Any

import numpy as np

from mldev.core.limits import NEVER
from mldev.errors import ErrorCode
from mldev.harness.runners.books import Books, Request
from mldev.harness.runners.closed_loops import ClosedLoops
from mldev.harness.runners.lateness import Lateness
from mldev.harness.scenario.schedule import schedule
from mldev.harness.scenario.specs import Scenario


class Route:
    """What a stream's ops have in common. A runner adds where they go."""

    def __init__(self, stream: int, queue_pair: int, burst: int) -> None:
        self.stream, self.queue_pair, self.burst = stream, queue_pair, burst


class Client:
    """A runner says how ops reach its device. Times are nanoseconds from the start of the run.

    At each instant the runner hands back what has ended, and then lets the client `send_due`.
    """

    def __init__(self, scenario: Scenario, seed: int, books: Books) -> None:
        self.books = books
        self.routes = [
            Route(index, stream.queue_pair, stream.burst)
            for index, stream in enumerate(scenario.streams)
        ]
        self._lateness = Lateness(scenario, seed)
        self._loops = ClosedLoops(scenario, seed, books.recorder, self._lateness)
        self._has_loops = self._loops.exist
        self._chunks = schedule(scenario.streams, scenario.end, seed)
        self._times = self._wakes = self._streams = self._lengths = np.zeros(1, np.int64).data
        self._next = self.next_arrival = self._next_wake = 0
        self._read_arrivals()

    def is_open(self) -> bool:
        """Whether the device takes ops. One that has crashed does not."""
        raise NotImplementedError

    def room(self, queue_pair: int) -> int:
        raise NotImplementedError

    def enqueue(self, route: Route, count: int, scheduled: int, length: int, caller: Any) -> None:
        """Enqueue so many of the stream's ops, which fit."""
        raise NotImplementedError

    def next_time(self) -> int:
        """When it will next send, unless an answer comes first, or NEVER."""
        if self._has_loops:
            return min(self._next_wake, self._loops.next_time())
        return self._next_wake

    def receive(self, op: Request, now: int, is_right: bool) -> None:
        self.books.add(op, now, is_right)
        if op.caller is not None:
            self._loops.hear(op.caller, now)

    def send_due(self, now: int, most: int) -> None:
        """Closed loops go first, and then up to `most` arrivals."""
        if self._has_loops:
            for caller in self._loops.due(now, self.room):
                route = self.routes[caller.stream]
                self._send(route, caller.scheduled, next(caller.lengths), caller)
        while self.next_arrival <= now and most:
            route = self.routes[self._streams[self._next]]
            self._send(route, self.next_arrival, self._lengths[self._next], None)
            self._pass_arrival()
            most -= 1

    def skip_arrival(self, cause: str) -> None:
        """Count the next arrival as failed, in place of sending it."""
        route: Route = self.routes[self._streams[self._next]]
        self.books.recorder.add_failure(route.stream, self.next_arrival, cause, route.burst)
        self._pass_arrival()

    def _send(self, route: Route, scheduled: int, length: int, caller: Any) -> None:
        if not self.is_open():
            cause = ErrorCode.DEVICE_FAULT.name
            self.books.recorder.add_failure(route.stream, scheduled, cause, route.burst)
            return
        count = min(route.burst, self.room(route.queue_pair))
        if count < route.burst:
            self.books.recorder.add_rejection(route.stream, scheduled, route.burst - count)
        if count:
            self.enqueue(route, count, scheduled, length, caller)

    def _pass_arrival(self) -> None:
        self._next += 1
        if self._next < len(self._times):
            self.next_arrival = self._times[self._next]
            self._next_wake = self._wakes[self._next]
        else:
            self._read_arrivals()

    def _read_arrivals(self) -> None:
        chunk, recorder = next(self._chunks, None), self.books.recorder
        if chunk is None:
            self.next_arrival = self._next_wake = NEVER
            return
        columns = (*chunk, self._lateness.wake_times(chunk[0], chunk[1]))
        self._times, self._streams, self._lengths, self._wakes = [
            np.ascontiguousarray(column, np.int64).data for column in columns
        ]
        self._next, self.next_arrival, self._next_wake = 0, self._times[0], self._wakes[0]
        counts = np.bincount(chunk[1][chunk[0] >= recorder.warmup])
        for index in np.flatnonzero(counts):
            recorder.streams[index].offered += int(counts[index]) * self.routes[index].burst
        self.books.note_time(self.next_arrival)
