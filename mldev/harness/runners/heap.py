"""The virtual clock's driver: the device's own scheduler, on a bare event heap, with no kernels.

Within one instant, as on a `Device`: timeouts fire, runs end and their engines take the next, ops
that have sat out `max_wait` start, ops are collected, and ops arrive (closed loops first). Idle
engines choose last, so ops that arrive together can merge.
"""

import functools
import itertools
from collections.abc import Iterable
from heapq import heappop, heappush
from typing import Any

from mldev.core.injector import Injector
from mldev.core.queues import Queue, Ring
from mldev.core.scheduler import Scheduler
from mldev.timeline import Timeline
from mldev.core.work import NEVER, Engine, Form, Verdict
from mldev.errors import ErrorCode
from mldev.faults import InjectedCrash
from mldev.harness.runners.models import Loaded
from mldev.harness.runners.client import Client, Request, Traffic
from mldev.harness.scenario.fields import to_ns

_NO_MODEL: Any = None
_AFTER_ALL = NEVER - 1


class HeapDriver:
    def __init__(self, loaded: Loaded, traffic: Traffic, timeline: Timeline | None) -> None:
        scenario, device = traffic.scenario, traffic.scenario.device
        self._traffic = traffic
        self._scheduler = Scheduler(
            device.engines,
            op_timeout=None if device.op_timeout is None else to_ns(device.op_timeout),
            injector=Injector(traffic.seed, scenario.faults),
            timeline=timeline,
        )
        self._ready: list[int] = []  # Queue pairs with ops to collect.
        self._rings = [
            Ring(
                Queue(f"queue pair {index}", device.queue_size, weight),
                functools.partial(self._ready.append, index),
            )
            for index, weight in enumerate(device.weights or [1] * device.queue_pairs)
        ]
        forms = {name: Form(model.slot(traffic.seed)) for name, model in loaded.models.items()}
        self._routes = [
            (self._rings[stream.queue_pair], Verdict(forms[stream.model], batches), stream.burst)
            for stream, batches in zip(scenario.streams, loaded.batches, strict=True)
        ]
        self._has_deadlines = bool(device.op_timeout or any(m.max_wait for m in scenario.models))
        self._ends: list[tuple[int, int, Any]] = [(NEVER, 0, None)]  # A heap: time, order, run.
        self._runs_started = 0

    def run(self) -> None:
        # Every op and run passes through here, so it is one flat loop over local names.
        scheduler, traffic, clients = self._scheduler, self._traffic, self._traffic.clients
        ready, routes, spare = self._ready, self._routes, traffic.spare
        waiting, engines, has_deadlines = (
            scheduler.backlog.forms,
            scheduler.engines,
            self._has_deadlines,
        )
        idle = list(range(len(engines)))  # A heap, so the lowest goes first.
        ends, start = self._ends, self._start
        now = 0
        due = 0  # Until then, nothing but arrivals can happen.
        arrivals = traffic.arrivals()
        self._send_for_clients(now)
        for arrival, stream in itertools.chain(arrivals, [(_AFTER_ALL, 0)]):
            try:
                while arrival >= due and arrival > now:
                    while idle and waiting and start(engines[idle[0]], now):
                        heappop(idle)
                    due = now if ready else ends[0][0]
                    if has_deadlines:
                        due = min(due, scheduler.deadline)
                    if clients.exist:
                        due = min(due, clients.returns[0][0])
                    if due > arrival:
                        break
                    now = due
                    if has_deadlines:
                        scheduler.expire(now)
                    while ends[0][0] == now:
                        ended = heappop(ends)[2]
                        traffic.ran(ended, now)
                        scheduler.finish(ended, now)
                        if not (waiting and start(ended.engine, now)):
                            heappush(idle, ended.engine.index)
                    while has_deadlines and idle and start(engines[idle[0]], now):
                        heappop(idle)
                    self._collect(now)
                    if clients.exist:
                        self._send_for_clients(now)
            except InjectedCrash as crash:
                self._fail_the_rest(crash, now, itertools.chain([(arrival, stream)], arrivals))
                return
            if arrival == _AFTER_ALL:
                break
            now = arrival
            ring, verdict, burst = routes[stream]
            if burst == 1 and spare and ring.queue.in_flight < ring.queue.size:
                op = spare.pop()
                op.stream, op.scheduled, op.client = stream, now, None
                op._verdict, op._outlet = verdict, ring
                scheduler.submit_one(ring, op, now)
            else:
                self._send(stream, now, now, None)
            if idle or has_deadlines:
                due = now
        self._abandon_runs(max(now, traffic.recorder.end))

    def _start(self, engine: Engine, now: int) -> bool:
        run = self._scheduler.start_run(engine, now)
        if run is None:
            return False
        if not engine.hung:
            self._runs_started += 1
            heappush(self._ends, (now + run.duration, self._runs_started, run))
        return True

    def _collect(self, now: int) -> None:
        for index in self._ready:
            ring = self._rings[index]
            if ops := ring.take(NEVER):
                self._scheduler.collect(ring.queue, ops, now)
                self._traffic.collected(index, ops, now)
        self._ready.clear()

    def _send_for_clients(self, now: int) -> None:
        for client in self._traffic.clients.due(now, self._room):
            self._send(client.stream, client.scheduled, now, client)

    def _room(self, queue_pair: int) -> int:
        queue = self._rings[queue_pair].queue
        return queue.size - queue.in_flight

    def _send(self, stream: int, scheduled: int, now: int, client: Client | None) -> None:
        ring, verdict, burst = self._routes[stream]
        spare, room = self._traffic.spare, ring.queue.size - ring.queue.in_flight
        if burst > room:
            self._traffic.recorder.add_rejection(stream, scheduled, burst - room)
            burst = room
        ops = []
        for _ in range(burst):
            op = spare.pop() if spare else Request(_NO_MODEL)
            op.stream, op.scheduled, op.client = stream, scheduled, client
            op._verdict, op._outlet = verdict, ring
            ops.append(op)
        if ops:
            self._scheduler.submit(ring, ops, now)

    def _fail_the_rest(
        self, crash: InjectedCrash, now: int, arrivals: Iterable[tuple[int, int]]
    ) -> None:
        """A crashed device fails its ops, and refuses all that come later."""
        scheduler, traffic = self._scheduler, self._traffic
        traffic.recorder.crashed = True
        scheduler.fail(scheduler.unfinished_ops(), ErrorCode.DEVICE_FAULT, str(crash), now)
        self._abandon_runs(now)
        self._collect(now)
        returning = [(c.scheduled, c.stream) for c in traffic.clients.due(_AFTER_ALL, self._room)]
        for arrival, stream in itertools.chain(returning, arrivals):
            if arrival != _AFTER_ALL:
                traffic.refused(stream, arrival, ErrorCode.DEVICE_FAULT.name)

    def _abandon_runs(self, now: int) -> None:
        for engine in self._scheduler.engines:
            if engine.hung:
                self._traffic.recorder.hung.add(engine.index)
            if engine.run is not None:
                self._traffic.ran(engine.run, now)
        self._scheduler.abandon_runs(now, free_hung=False)
