"""A session's state, and the steps that wait for it."""

from typing import Any

from mldev.core.models import Problem, ScheduledModel
from mldev.core.op import Line, Op, OpStatus
from mldev.errors import ErrorCode, StateError

CANCELLED = Problem(ErrorCode.FLUSHED, "its caller was cancelled")


class SessionState(Line):
    """One step is under way at a time, and the later ones stand in this line."""

    def __init__(self, model: ScheduledModel) -> None:
        Line.__init__(self)
        self.model = model
        self.unfinished = 0
        self.step: Op | None = None
        self.value: Any = None  # The graph's own. None is the initial state.
        self.lost = False
        self.changes = 0

    def reset(self) -> None:
        if self.unfinished:
            raise StateError(f"cannot reset: the session has {self.unfinished} unfinished op(s)")
        self.value, self.lost = None, False
        self.changes += 1

    def mark(self) -> tuple[int, Any]:
        """Where the stream stands, for `give_up`."""
        return self.changes, self.value

    def give_up(self, op: Op, mark: tuple[int, Any]) -> None:
        """Its caller will never see this step, sent at `mark`, so it must not count.

        One that has just succeeded is undone, unless another was under way beside it.
        """
        changes, value = mark
        if op.status is OpStatus.NOT_PROCESSED:
            op._doom(CANCELLED)
        elif op.error is None and self.changes == changes + 1 and not self.unfinished:
            self.lost = not self.model.revocable
            self.value = None if self.lost else value

    def end(self, op: Op) -> Op | None:
        """Note that one of its ops ends, and return the step that may go on now."""
        self.unfinished -= 1
        if op is not self.step:
            return None
        if op._problem is None:
            self.value = op._next_state
            self.changes += 1
        elif op._started >= 0 and not self.model.revocable:
            self.value, self.lost = None, True
        self.step = self.first
        if self.step is not None:
            self.remove(self.step)
        return self.step
