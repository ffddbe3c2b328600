"""A run that raises is tried again in parts, so that only the guilty op fails."""

from mldev.core.job import Job
from mldev.core.op import Op
from mldev.core.runs import Run
from mldev.device.imprints import Imprints


class Tries:
    """The parts of a run that are still to be computed. At first that is all of it."""

    __slots__ = ("_imprints", "_parts", "_shares_items", "ops", "run")

    def __init__(self, run: Run, shares_items: bool) -> None:
        self.run = run
        self.ops = run.ops()  # Those of the present try, or none once all is done.
        self._parts: list[list[Op]] = []
        self._shares_items = shares_items
        self._imprints: Imprints | None = None

    def job(self) -> Job:
        job = self.run.job(self.ops)
        if self._shares_items and self._imprints is None and len(self.ops) > 1:
            self._imprints = Imprints(self.ops, job.inputs)
        return job

    def has_more(self) -> bool:
        return bool(self._parts)

    def move_on(self) -> None:
        self.ops = []
        while self._parts and not self.ops:
            self.ops = self.run.remaining(self._parts.pop())
        if not self.ops:
            self._imprints = None  # An idle worker keeps no items.

    def halve(self) -> None:
        middle = len(self.ops) // 2
        self._parts += self.ops[middle:], self.ops[:middle]

    def separate(self) -> None:
        self._parts += [[op] for op in reversed(self.ops)]

    def spoilt_ops(self) -> list[Op]:
        """Those whose objects the latest try has changed, so that they cannot be tried again."""
        spoilt = self._imprints.spoilt(self.ops) if self._imprints else ()
        return [op for op in self.ops if op in spoilt]
