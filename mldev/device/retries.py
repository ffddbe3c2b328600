"""A run that raises is tried again in parts, so that only the guilty op fails."""

from mldev.core.job import Job
from mldev.core.op import Op
from mldev.core.runs import Run
from mldev.device.imprints import Look


class Tries:
    """The parts of a run that are still to be computed. At first that is all of it."""

    __slots__ = ("_look", "_parts", "_shares_items", "ops", "run")

    def __init__(self, run: Run, shares_items: bool) -> None:
        self.run = run
        self.ops = run.ops()  # Those of the present try, or none once all is done.
        self._parts: list[list[Op]] = []
        self._shares_items = shares_items
        self._look: Look | None = None

    def job(self) -> Job:
        job = self.run.job(self.ops)
        if self._shares_items and len(self.ops) > 1:
            self._look = Look(job.inputs)
        return job

    def has_more(self) -> bool:
        return bool(self._parts)

    def move_on(self) -> None:
        self.ops, self._look = [], None  # An idle worker keeps no items.
        while self._parts and not self.ops:
            self.ops = self.run.remaining(self._parts.pop())

    def halve(self) -> None:
        middle = len(self.ops) // 2
        self._parts += self.ops[middle:], self.ops[:middle]

    def separate(self) -> None:
        self._parts += [[op] for op in reversed(self.ops)]

    def spoilt_ops(self) -> list[tuple[Op, str]]:
        """Those that cannot be tried again, each with what is wrong with its objects."""
        remaining = set(map(id, self.run.remaining(self.ops)))
        unfinished = {index for index, op in enumerate(self.ops) if id(op) in remaining}
        reasons = self._look.spoilt(unfinished) if self._look else {}
        return [(op, reasons[index]) for index, op in enumerate(self.ops) if index in reasons]
