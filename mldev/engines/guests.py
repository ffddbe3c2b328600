"""The models that the worker of an executor keeps for its clients, and when it lets them go."""

import enum
import os
import pickle
import threading
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count

import attrs
import cloudpickle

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
        with self._lock:
            self._in_use.add(serial := next(self._serials))
        return serial

    def strike_off(self, serial: int) -> None:
        self._in_use.discard(serial)

    def notice(self) -> Notice:
        with self._lock:
            return Notice((self._name, os.getpid()), next(self._serials), frozenset(self._in_use))


ROSTER = Roster()
NO_JOB = b""


@attrs.frozen(repr=False)
class Visit:
    notice: Notice
    model: int
    packed: bool
    image: bytes | None
    job: bytes | None
    """None has the model loaded in the background, and `NO_JOB` waits for that."""


class Readiness(enum.Enum):
    LACKING = enum.auto()
    LOADING = enum.auto()
    READY = enum.auto()


class _Room:
    def __init__(self) -> None:
        self._resident: Resident | None = None
        self._loading = threading.Lock()
        self._preparation: Future[object] | None = None

    def resident(self, visit: Visit) -> Resident | None:
        with self._loading:
            if self._resident is None and visit.image is not None:
                self._resident = Resident(Program(pickle.loads(visit.image), packed=visit.packed))
        return self._resident

    def prepare(self, visit: Visit) -> Readiness:
        """It loads on a thread of its own, so that the worker stays free for other models' runs."""
        if self._resident is not None:
            return Readiness.READY
        if self._preparation is None:
            if visit.image is None:
                return Readiness.LACKING
            loader = ThreadPoolExecutor(1, "mldev-loader")
            self._preparation = loader.submit(self.resident, visit)
            loader.shutdown(wait=False)
        if self._preparation.done():
            self._preparation.result()
        return Readiness.LOADING


_rooms: dict[tuple[tuple[str, int], int], _Room] = {}


def evict(notice: Notice) -> None:
    for client, model in list(_rooms):
        if client == notice.client and model < notice.serial and model not in notice.in_use:
            _rooms.pop((client, model), None)


def receive(visit: Visit) -> bytes:
    """The pickle of the job's outcome, or of a `Readiness` if there is no job or no model here."""
    evict(visit.notice)
    room = _rooms.setdefault((visit.notice.client, visit.model), _Room())
    reply: object = Readiness.LACKING
    try:
        if visit.job is None:
            reply = room.prepare(visit)
        elif resident := room.resident(visit):
            reply = resident.compute(pickle.loads(visit.job)) if visit.job else Readiness.READY
    except Exception as error:
        reply = error
    pickled: bytes = sendable(reply, cloudpickle.dumps)
    return pickled
