"""A bounded record of what a device did. Times are nanoseconds."""

from collections import deque
from typing import NamedTuple, TypeAlias

DEFAULT_MAX_EVENTS = 200_000


class OpEvent(NamedTuple):
    """One collected op. `outcome` is "SUCCESS" or the error code.

    It could join a run from `ready` on, and was on an engine from `started` until `ran`.
    """

    queue: str
    sequence: int
    model: str
    nb_batches: int
    length: int
    priority: int
    outcome: str
    dropped: bool
    enqueued: int
    ready: int | None
    started: int | None
    ran: int | None
    completed: int
    collected: int


class RunEvent(NamedTuple):
    engine: int
    model: str
    nb_ops: int
    nb_batches: int
    started: int
    ended: int


class TransferEvent(NamedTuple):
    link: str
    model: str
    sequence: int
    started: int
    ended: int


class DepthEvent(NamedTuple):
    queue: str
    time: int
    in_flight: int


class FaultEvent(NamedTuple):
    kind: str
    model: str | None
    engine: int | None
    time: int


Event: TypeAlias = OpEvent | RunEvent | TransferEvent | DepthEvent | FaultEvent


class EventLog:
    """The newest `max_events` events, in the order in which they were recorded."""

    def __init__(self, max_events: int = DEFAULT_MAX_EVENTS) -> None:
        self.events: deque[Event] = deque(maxlen=max_events)
        self._recorded = 0

    @property
    def dropped(self) -> int:
        """How many old events have made way for newer ones."""
        return self._recorded - len(self.events)

    def add(self, event: Event) -> None:
        """Record an event. A full log forgets its oldest."""
        self._recorded += 1
        self.events.append(event)

    def add_depth(self, queue: str, time: int, in_flight: int) -> None:
        """The ops of a burst make one event."""
        event = DepthEvent(queue, time, in_flight)
        if self.events and type(self.events[-1]) is DepthEvent and self.events[-1][:2] == event[:2]:
            self.events[-1] = event
        else:
            self.add(event)
