"""The models that the worker of an executor keeps for its clients, and when it lets them go."""

import enum
import os
import threading
import time
import uuid
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import count
from typing import Any, TypeAlias

import attrs

from mldev.engines.pickling import Scope, dumps
from mldev.engines.program import Program
from mldev.engines.resident import Resident, sendable
from mldev.graph.locks import ProcessLock


@attrs.frozen
class Notice:
    """Which of a client's models were in use at some time.

    No two are equal, since Dask takes equal calls for one, and reuses its result.
    """

    client: tuple[str, int]
    serial: int
    """Those of later models are higher."""
    in_use: frozenset[int]


class Roster:
    """A client's side: the serial numbers of the models that this process has on executors."""

    def __init__(self) -> None:
        self._name, self._serials = uuid.uuid4().hex, count()
        self._in_use: set[int] = set()
        self._lock = ProcessLock()

    def enrol(self) -> int:
        with self._lock.current:
            self._in_use.add(serial := next(self._serials))
        return serial

    def strike_off(self, serial: int) -> None:
        self._in_use.discard(serial)

    def notice(self) -> Notice:
        with self._lock.current:
            return Notice((self._name, os.getpid()), next(self._serials), frozenset(self._in_use))


ROSTER = Roster()

_LINGER_SECONDS = 0.01
_SILENT_SECONDS = 3600  # A client that was killed sends no notice.

Supplies: TypeAlias = tuple[bytes | None, ...]
"""The pickles of a model and of its warm-up job, if it has one. None for one that is not sent."""


@attrs.frozen(repr=False)
class Visit:
    notice: Notice
    model: int
    packed: bool
    supplies: Supplies
    job: bytes | None = None
    waits: bool = False
    """For the model to be ready. Otherwise it is prepared in the background."""
    lingers: bool = False
    """It keeps its worker busy for a moment, so that the next calls go to others."""


class Readiness(enum.Enum):
    LACKING = enum.auto()
    FAILED = enum.auto()  # It lacks the model, since its last load failed.
    LOADING = enum.auto()
    READY = enum.auto()


class _Room:
    """It loads and warms up on a thread of its own, so that the worker stays free for runs."""

    def __init__(self) -> None:
        self._stages: list[Future[Any]] = []
        self._lack = Readiness.LACKING
        self._lock = threading.Lock()
        self._scope = Scope()

    def receive(self, visit: Visit) -> object:
        with self._lock:
            for supply in visit.supplies[len(self._stages) :]:
                if supply is None:
                    return self._lack
                self._begin_stage(supply, visit.packed)
            load, *warmups = stages = self._stages[: len(visit.supplies)]
        pause = 0 if visit.job is None else _LINGER_SECONDS  # A job that is handed back returns.
        is_loading = bool(wait(stages, None if visit.waits else pause).not_done)
        if load.done() and load.exception():
            with self._lock:
                if load in self._stages:
                    self._stages, self._lack = [], Readiness.FAILED  # A later visit may try again.
            if visit.job is not None and not visit.waits:
                return Readiness.FAILED  # Another worker may have the model.
        elif is_loading:
            return Readiness.LOADING
        resident = load.result()
        if visit.job is not None:
            return resident.compute(self._scope.loads(visit.job))
        return warmups[0].result() if warmups else Readiness.READY

    def _begin_stage(self, supply: bytes, packed: bool) -> None:
        earlier = self._stages[:]

        def stage() -> object:
            if earlier:
                return earlier[0].result().compute(self._scope.loads(supply))
            return Resident(Program(self._scope.loads(supply), packed=packed))

        loader = ThreadPoolExecutor(1, "mldev-loader")
        self._stages.append(loader.submit(stage))
        loader.shutdown(wait=False)


_rooms: dict[tuple[tuple[str, int], int], _Room] = {}
_last_heard: dict[tuple[str, int], float] = {}


def _evict(notice: Notice) -> None:
    now = _last_heard[notice.client] = time.monotonic()
    for client, heard in _last_heard.copy().items():
        if now - heard > _SILENT_SECONDS:
            _last_heard.pop(client, None)
    for client, model in list(_rooms):
        is_unloaded = model < notice.serial and model not in notice.in_use
        if is_unloaded if client == notice.client else client not in _last_heard:
            _rooms.pop((client, model), None)


def take_notice(notice: Notice) -> None:
    _evict(notice)
    time.sleep(_LINGER_SECONDS)


def receive(visit: Visit) -> bytes:
    """The pickle of a `Readiness`, or of the outcome of the job, or else of the warm-up."""
    _evict(visit.notice)
    try:
        reply = _rooms.setdefault((visit.notice.client, visit.model), _Room()).receive(visit)
    except Exception as error:
        reply = error
    if visit.lingers:
        time.sleep(_LINGER_SECONDS)
    pickled: bytes = sendable(reply, dumps)
    return pickled
