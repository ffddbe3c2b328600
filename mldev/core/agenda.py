"""Everything that will happen at a known time, and the order within one instant.

Timeouts come first, so that one wins a tie with the end of a run. The other events follow in the
order in which they were set. Only when all have happened do links and engines choose their next
work, so they choose among everything that the instant has made ready.
"""

from mldev.core.heap import Entry, Heap
from mldev.core.limits import NEVER
from mldev.errors import ValidationError


class Agenda:
    def __init__(self) -> None:
        self._events, self._timeouts = Heap(), Heap()
        self._count = 0

    def next_time(self) -> int:
        return min(self._timeouts.lowest, self._events.lowest)

    def add(self, event: Entry, when: int) -> None:
        if when >= NEVER:
            raise ValidationError("timing: the accepted ops would take centuries")
        self._count += 1
        self._events.push(event, when, self._count)

    def add_timeout(self, event: Entry, when: int) -> None:
        self._count += 1
        self._timeouts.push(event, when, self._count)

    def pop(self) -> Entry:
        heap = self._timeouts if self._timeouts.lowest <= self._events.lowest else self._events
        event: Entry = heap.first
        heap.remove(event)
        return event
