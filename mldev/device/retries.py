"""A run that raises is tried again in halves, so that only the guilty op fails."""

import hashlib
import pickle

from mldev.core.job import Job
from mldev.core.op import Op
from mldev.core.runs import Run


class Tries:
    """The parts of a run that are still to be computed. At first that is all of it."""

    __slots__ = ("_has_items", "_parts", "_watched", "_watches", "ops", "run")

    def __init__(self, run: Run, has_items: bool) -> None:
        self.run = run
        self.ops: list[Op] = []  # Those of the latest job.
        self._parts = [run.ops()]
        self._has_items, self._watches = has_items, False
        self._watched: list[tuple[Op, object, bytes | None]] = []

    def next_job(self) -> Job | None:
        self.ops, self._watched = [], []
        while self._parts and not self.ops:
            self.ops = self.run.remaining(self._parts.pop())
        if not self.ops:
            return None
        job = self.run.job(self.ops)
        if self._watches:
            self._watched = [*zip(self.ops, job.inputs, map(_fingerprint, job.inputs), strict=True)]
        return job

    def halve(self) -> None:
        middle = len(self.ops) // 2
        self._parts += self.ops[middle:], self.ops[:middle]
        self._watches = self._has_items

    def changed_ops(self) -> list[Op]:
        """Those whose objects the latest retry has changed, as the failed try may have too.

        Objects cannot be copied as tensors are, and a look at them is too slow for every run.
        """
        return [op for op, inputs, before in self._watched if _fingerprint(inputs) != before]


def _fingerprint(inputs: object) -> bytes | None:
    try:
        return hashlib.sha256(pickle.dumps(inputs)).digest()
    except Exception:  # What cannot be pickled cannot be seen to change.
        return None
