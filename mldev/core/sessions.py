"""A session's state, and the steps that wait for it."""

from typing import Any

from mldev.core.models import ScheduledModel
from mldev.core.op import Line, Op
from mldev.errors import StateError


class SessionState(Line):
    """One step is under way at a time, and the later ones stand in this line."""

    def __init__(self, model: ScheduledModel) -> None:
        Line.__init__(self)
        self.model = model
        self.unfinished = 0
        self.step: Op | None = None
        self.value: Any = None  # The graph's own. None is the initial state.
        self.lost = False

    def reset(self) -> None:
        if self.unfinished:
            raise StateError(f"cannot reset: the session has {self.unfinished} unfinished op(s)")
        self.value, self.lost = None, False

    def end(self, op: Op) -> Op | None:
        """Note that one of its ops ends, and return the step that may go on now."""
        self.unfinished -= 1
        if op is not self.step:
            return None
        if op._problem is None:
            self.value = op._next_state
        elif op._started >= 0 and not self.model.revocable:
            self.value, self.lost = None, True
        self.step = self.first
        if self.step is not None:
            self.remove(self.step)
        return self.step
