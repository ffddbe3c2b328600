"""A session's state, and the steps that wait for it."""

from typing import Any

from mldev.core.models import Problem, ScheduledModel
from mldev.core.op import Line, Op, OpStatus
from mldev.errors import ErrorCode, StateError

CANCELLED = Problem(ErrorCode.FLUSHED, "its caller was cancelled")
STATE_LOST = Problem(
    ErrorCode.KERNEL_FAILED,
    "an earlier step of the session failed or was cancelled too late to take it back; "
    "session.reset() starts afresh",
)


class SessionState(Line):
    """One step is under way at a time, and the later ones stand in this line."""

    def __init__(self, model: ScheduledModel) -> None:
        Line.__init__(self)
        self.model = model
        self.unfinished = 0
        self.step: Op | None = None
        self.value: Any = None  # The graph's own. None is the initial state.
        self.lost = False
        self.resets = self.changes = 0

    def reset(self) -> None:
        if self.unfinished:
            raise StateError(f"cannot reset: the session has {self.unfinished} unfinished op(s)")
        self.value, self.lost = None, False
        self.resets += 1

    def mark(self) -> tuple[int, int, Any]:
        """Where the stream stands, for `give_up`."""
        return self.resets, self.changes, self.value

    def give_up(self, op: Op, mark: tuple[int, int, Any]) -> None:
        """Its caller will never see this step, sent at `mark`, so it must not count.

        One that has just succeeded is undone. If other steps are mixed up with it, the state is
        lost instead.
        """
        resets, changes, value = mark
        if op.status is OpStatus.NOT_PROCESSED:
            op._doom(CANCELLED)
        elif op.error is None and self.resets == resets:
            has_begun = self.step is not None and self.step._started >= 0
            if self.model.revocable and self.changes == changes + 1 and not has_begun:
                self.value = value
                self.changes += 1
            else:
                self.lost = True
                if self.step is not None:
                    self.step._doom(STATE_LOST)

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
