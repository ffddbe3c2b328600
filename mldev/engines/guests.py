"""The models that the worker of an executor keeps for its clients, and when it lets them go."""

import os
import pickle
import threading
import uuid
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


@attrs.frozen(repr=False)
class Visit:
    notice: Notice
    model: int
    packed: bool
    image: bytes | None
    job: bytes | None
    """None only loads the model."""


@attrs.define
class _Room:
    resident: Resident | None = None
    loading: threading.Lock = attrs.Factory(threading.Lock)


_rooms: dict[tuple[tuple[str, int], int], _Room] = {}


def evict(notice: Notice) -> None:
    for client, model in list(_rooms):
        if client == notice.client and model < notice.serial and model not in notice.in_use:
            _rooms.pop((client, model), None)


def receive(visit: Visit) -> bytes:
    """The pickle of the job's outcome, or of None if the model is not here."""
    evict(visit.notice)
    room = _rooms.setdefault((visit.notice.client, visit.model), _Room())
    reply: object = None
    try:
        with room.loading:
            if room.resident is None and visit.image is not None:
                room.resident = Resident(Program(pickle.loads(visit.image), packed=visit.packed))
        if room.resident is not None and visit.job is not None:
            reply = room.resident.compute(pickle.loads(visit.job))
    except Exception as error:
        reply = error
    pickled: bytes = sendable(reply, cloudpickle.dumps)
    return pickled
