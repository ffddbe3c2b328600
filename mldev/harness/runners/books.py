"""The accounts of the ops that come back, kept as rows of a table and summed up in NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mldev.core.op import Op
from mldev.core.stats import Meter
from mldev.harness.report.recorder import Recorder
from mldev.harness.scenario.arrivals import ClosedLoop
from mldev.harness.scenario.specs import Scenario
from mldev.tensor import Array

_COLUMNS = 9
# Summing up has a cost for each stream, which needs many ops to spread over. On the real clock it
# holds up the event loop.
_ROWS = {"virtual": (12_288, 2048, 1 << 17), "real": (4096, 128, 1 << 14)}


class Request(Op):
    """An op that knows its stream, when it should have been sent, and who waits for it."""

    def address(self, stream: int, scheduled: int, caller: Any) -> None:
        self.stream, self.scheduled, self.caller = stream, scheduled, caller


class Page:
    """The rows of one queue pair that are yet to be summed up."""

    def __init__(self, queue_pair: int, rows: int) -> None:
        self.queue_pair, self.filled = queue_pair, 0
        self.rows = rows + 8  # Columns that are 4 KiB apart would share a few lines of the cache.
        self._table = np.empty((_COLUMNS, self.rows), np.int64)
        self._cells = self._table.reshape(-1).data

    def add(self, op: Request, origin: int, now: int, is_right: bool) -> None:
        row, rows = self.filled, self.rows
        self._cells[row] = op.stream
        self._cells[row + rows] = op.scheduled
        self._cells[row + 2 * rows] = op._enqueued - origin
        self._cells[row + 3 * rows] = op._ready - origin
        self._cells[row + 4 * rows] = op._started - origin
        self._cells[row + 5 * rows] = op._ran - origin
        self._cells[row + 6 * rows] = op._ended - origin if op.error is None and is_right else -1
        self._cells[row + 7 * rows] = now
        self._cells[row + 8 * rows] = op._depth
        self.filled += 1

    def take(self) -> Array:
        filled, self.filled = self.filled, 0
        return self._table[:, :filled]


class Books:
    """Those of one replication. Times are nanoseconds from its start.

    `progress` is told the share of the run that has passed since it was last called.
    """

    def __init__(self, scenario: Scenario, progress: Callable[[float], None]) -> None:
        self.recorder = Recorder(scenario)
        self.meter = Meter()
        self.origin = 0
        self._progress, self._reported = progress, 0
        self._engines = scenario.device.engines
        self._is_closed = [isinstance(each.arrivals, ClosedLoop) for each in scenario.streams]
        least, each, most = _ROWS[scenario.clock]
        used = {stream.queue_pair for stream in scenario.streams}
        rows = min(least + each * len(scenario.streams), most) // len(used)
        pages = {index: Page(index, rows) for index in sorted(used)}
        self._pages = list(pages.values())
        self._page_of = [pages[stream.queue_pair] for stream in scenario.streams]

    def open(self, origin: int) -> None:
        """The run starts when the driver's clock reads `origin`."""
        self.origin = origin
        self.meter.measure(origin + self.recorder.warmup, origin + self.recorder.end)

    def add(self, op: Request, now: int, is_right: bool) -> None:
        """Book an op that was dequeued at `now`, with the right outputs or not."""
        page: Page = self._page_of[op.stream]
        page.add(op, self.origin, now, is_right)
        if op.error is not None:
            self.recorder.add_failure(op.stream, op.scheduled, op.error.code.name, 1, op._dropped)
        elif not is_right:
            self.recorder.add_failure(op.stream, op.scheduled, "INVALID_OUTPUT")
        if page.filled == page.rows:
            self._sum_up(page)

    def _sum_up(self, page: Page) -> None:
        rows, recorder = page.take(), self.recorder
        self.note_time(int(rows[7, -1]))
        depth = recorder.depths[page.queue_pair]
        depth.add(rows[2], rows[7], rows[8], recorder.warmup, recorder.edges)
        if rows[6].min() < 0:
            rows = rows.compress(rows[6] >= 0, axis=1)
        for stream, own in _split(rows[:8], rows[0]):
            self._add_successes(stream, own)

    def _add_successes(self, stream: int, own: Array) -> None:
        _, scheduled, enqueued, ready, started, ran, completed, dequeued = own
        self.recorder.add_successes(
            stream,
            scheduled,
            started,
            completed,
            dequeued,
            inbound=ready - enqueued,
            outbound=completed - ran,
            # A closed loop's caller may have waited for room, which is not the host's doing.
            sent=scheduled if self._is_closed[stream] else enqueued,
        )

    def note_time(self, now: int) -> None:
        if (now := min(now, self.recorder.end)) > self._reported:
            self._progress((now - self._reported) / self.recorder.end)
            self._reported = now

    def close(self, crashed: bool) -> Recorder:
        recorder, meter = self.recorder, self.meter
        for page in self._pages:
            if page.filled:
                self._sum_up(page)
        self.note_time(recorder.end)
        recorder.crashed, recorder.hung = crashed, meter.hung
        recorder.busy = list(meter.engine_time)[: self._engines]
        recorder.link_busy = dict(zip(("in", "out"), meter.link_time, strict=True))
        for name, sizes in meter.run_sizes.items():
            recorder.batch_sizes[name].update(
                {size: runs for size, runs in enumerate(sizes) if runs}
            )
        return recorder


def _split(columns: Array, keys: Array) -> list[tuple[int, Array]]:
    """For each key, the columns of its rows, in their order."""
    if keys.size and keys.min() == keys.max():
        return [(int(keys[0]), columns)]
    order, counts = keys.astype(np.int16).argsort(kind="stable"), np.bincount(keys)
    ends, present = counts.cumsum(), np.flatnonzero(counts).tolist()
    grouped = columns.take(order, 1)
    return [(key, grouped[:, ends[key] - counts[key] : ends[key]]) for key in present]
