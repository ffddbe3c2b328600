"""A model's child processes. Each has a thread, which starts it again whenever it ends."""

import logging
import os
import threading
import time
from collections import deque
from concurrent.futures import CancelledError, Future
from errno import EINVAL

import attrs

from mldev.core.job import Job
from mldev.engines.base import ProcessDied
from mldev.engines.channel import put_together, take_apart
from mldev.engines.child import Child
from mldev.engines.outline import Outline
from mldev.engines.patience import Patience, alarm
from mldev.engines.program import Outcome
from mldev.engines.resident import Image, pickled_job
from mldev.errors import StateError

_log = logging.getLogger("mldev")
_UNMISSED = 8  # How much longer a load may take while no run has been given up for want of it.


@attrs.define(eq=False)
class _Place:
    """That of one child, and of those that follow it."""

    child: Child | None = None
    failure: Exception | None = None
    """Why the last one did not load. The next job has another one try."""
    dismissed: bool = False
    spared: Future[None] = attrs.Factory(Future)
    """Cancelled once a run has been given up while this place's child was loading."""


class Pool:
    """A job takes whichever child has been ready longest, so none waits for a restart needlessly.

    With `is_maker`, `image` is the pickle of a function that makes the graph. The first child calls
    it, and all later ones load the graph that it made, so a file is read only once.
    """

    def __init__(self, image: Image, *, packed: bool, is_maker: bool) -> None:
        self._name, self._parent = "", os.getpid()
        self.outline: Outline | None = None
        self._image, self._packed, self._is_maker = image, packed, is_maker
        self._changed, self._making = threading.Condition(), threading.Lock()
        self._places: list[_Place] = []
        self._ready: deque[_Place] = deque()
        self._keepers: list[threading.Thread] = []
        self._patience = Patience()

    def resize(self, count: int, *, gently: bool = True) -> None:
        """It waits for no child to start or to end. `gently` lets idle ones exit by themselves."""
        if os.getpid() != self._parent:  # A fork that exits must leave them to their parent.
            return
        with self._changed:
            for place in self._places[count:]:
                place.dismissed = True
                if place.child is not None:
                    is_idle = place in self._ready
                    (place.child.ask_to_leave if gently and is_idle else place.child.kill)()
                self._withdraw(place)
            del self._places[count:]
            self._keepers = [keeper for keeper in self._keepers if keeper.is_alive()]
            while len(self._places) < count:
                place = _Place()
                keeper = threading.Thread(
                    target=self._keep, args=[place], name="mldev-keeper", daemon=True
                )
                keeper.start()
                self._places.append(place)
                self._keepers.append(keeper)
            self._changed.notify_all()

    def call_it(self, name: str) -> None:
        """The model's name in the log. It may be known only once a child has read the file."""
        self._name = name

    def join(self) -> None:
        """Wait for the end of all children, after `resize(0)`."""
        for keeper in self._keepers:
            keeper.join()

    def wait_until_loaded(self) -> None:
        """Raises what kept a child from loading."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._failures() or len(self._ready) == len(self._places)
            )
            if not self._places:
                raise StateError("cannot load: the device was closed", errno=EINVAL)
            for failure in self._failures():
                raise failure

    def compute(self, job: Job, wanted: Future[None]) -> Outcome:
        """Cancelling `wanted` kills a child that hangs on the job, or in a load that it awaits."""
        wanted.add_done_callback(self._wake)
        parts = pickled_job(job, take_apart)
        # All children may have died while idle. If a new one does too, the job is too much for it.
        for _ in range(len(self._places) + 2):
            with self._changed:
                place, child = self._take(wanted)
            try:
                reply = child.compute(parts, wanted, self._patience)
            finally:
                with self._changed:
                    if child.usable:
                        self._offer(place)
            if reply is not None:
                outcome: Outcome = put_together(reply)
                return outcome
        raise ProcessDied("its process keeps ending before it has received the run")

    def _wake(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _take(self, wanted: Future[None]) -> tuple[_Place, Child]:
        """Children that did not load get another try. The job fails only if none can serve it."""
        for place in self._places:
            if place.failure is not None:
                place.failure = None
                self._changed.notify_all()
        while self._places and not wanted.cancelled():
            if self._ready:
                place = self._ready.popleft()
                assert place.child is not None
                return place, place.child
            if len(failures := self._failures()) == len(self._places):
                raise failures[0]
            self._changed.wait()
            if wanted.cancelled() and not self._ready:
                for place in self._places:
                    place.spared.cancel()
        raise CancelledError

    def _failures(self) -> list[Exception]:
        return [place.failure for place in self._places if place.failure is not None]

    def _offer(self, place: _Place) -> None:
        if not place.dismissed:
            self._ready.append(place)
            self._changed.notify_all()

    def _withdraw(self, place: _Place) -> None:
        if place in self._ready:
            self._ready.remove(place)

    def _keep(self, place: _Place) -> None:
        while not place.dismissed:
            try:
                with Child() as child:
                    self._attend(place, child)
            except Exception as error:
                if self._name and not place.dismissed:
                    _log.warning("model %r: a new process did not load it: %s", self._name, error)
                with self._changed:
                    place.child, place.failure = None, error
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: place.failure is None or place.dismissed)

    def _attend(self, place: _Place, child: Child) -> None:
        with self._changed:
            if place.dismissed:
                return
            place.child, place.spared = child, Future()
        began, limit = time.perf_counter(), self._patience.load_limit
        try:
            with (
                alarm(place.spared, began + limit, child.kill),
                alarm(None, began + _UNMISSED * limit, child.kill),
            ):
                self._load(child)
        except ProcessDied:
            if not child.given_up:
                raise
        with self._changed:
            if child.given_up:
                self._patience.note_cut_load(limit)
            else:
                self._patience.note_load(time.perf_counter() - began)
                self._offer(place)
        ending = child.wait()
        with self._changed:
            place.child = None
            self._withdraw(place)
        if not place.dismissed:
            _log.warning("model %r: its process %s, and is started again", self._name, ending)

    def _load(self, child: Child) -> None:
        with self._making:
            if self._is_maker:
                self.outline = child.load(self._image, self._packed, is_maker=True)
                assert self.outline is not None
                self._image, self._is_maker = self.outline.image, False
                return
        child.load(self._image, self._packed, is_maker=False)
