"""Draws the ops and calls that fault rules hit."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from itertools import count
from random import Random
from typing import Any

import attrs
import numpy as np

from mldev.arguments import nanoseconds
from mldev.core.events import EventLog, FaultEvent
from mldev.errors import ModelError, StateError, ValidationError
from mldev.faults import (
    Corrupt,
    Crash,
    Delay,
    Fail,
    FailCall,
    Fault,
    FiredFault,
    Hang,
)
from mldev.tensor import Array

MAX_FIRED_FAULTS = 100_000


class Injection:
    """A rule that is armed on a device. As a context manager, it is removed on leaving."""

    def __init__(self, rule: Fault, model: object, stream: str, armed: list["Injection"]) -> None:
        self.rule = rule
        self._model = model
        self.fired = 0
        self._seen = 0
        self._stream = stream
        self._random = Random(stream)
        self._armed = armed

    def remove(self) -> None:
        """Disarm the rule, if it is still armed."""
        if self in self._armed:
            self._armed.remove(self)

    def __enter__(self) -> "Injection":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _covers(self, name: str | None, model: object) -> bool:
        return (
            self.rule.model is None
            or (model is not None and self._model is model)
            or self.rule.model == name
        )

    def _draw(self) -> bool:
        rule = self.rule
        self._seen += 1
        if self._seen <= rule.after or self.fired == rule.times:
            return False
        drawn = self._random.random() < rule.probability
        self.fired += drawn
        return drawn


@attrs.define
class Effects:
    """What the rules do to a run. Ops are given by their positions in it."""

    failed: list[int] = attrs.Factory(list)
    corrupted: dict[int, Random] = attrs.Factory(dict)  # Once each: a second flip could undo it.
    delay: int = 0
    hangs: bool = False
    crashes: bool = False


class Injector:
    def __init__(self, seed: int, rules: Iterable[Fault], log: EventLog | None) -> None:
        self._log = log
        self.op_rules: list[Injection] = []
        self.call_rules: list[Injection] = []
        self.fired: deque[FiredFault] = deque(maxlen=MAX_FIRED_FAULTS)
        self._seed = seed
        self._times_added: Counter[str] = Counter()
        for rule in rules:
            self.add(rule)

    def add(self, rule: Fault, model: object = None) -> Injection:
        """`model` is the scheduler's view of `rule.model`, if that is more than a name."""
        if not isinstance(rule, Fail | Corrupt | Delay | Hang | Crash | FailCall):
            raise ValidationError(f"faults: expected a rule from mldev.faults, got {rule!r}")
        armed = self.call_rules if isinstance(rule, FailCall) else self.op_rules
        # The stream follows from the rule, not its place, so adding a rule moves no other.
        label = f"{self._seed} {attrs.evolve(rule, model=rule.model_name)!r}"
        self._times_added[label] += 1
        armed.append(Injection(rule, model, f"{label} {self._times_added[label]}", armed))
        return armed[-1]

    def remove(self, rule: Fault) -> None:
        matches = [each for each in self.op_rules + self.call_rules if each.rule == rule]
        if not matches:
            raise ValidationError(f"{rule!r} is not armed on this device")
        matches[-1].remove()

    def unmet_names(self) -> set[str]:
        """The model names of the rules that have seen no op or call."""
        unmet = [each.rule.model for each in self.op_rules + self.call_rules if not each._seen]
        return {name for name in unmet if isinstance(name, str)}

    def draw(
        self, users: Sequence[Any], name: str, model: object, engine: int, now: int
    ) -> Effects:
        """Let every rule draw from the ops of a starting run, given as their `user`s."""
        effects = Effects()
        for injection in self.op_rules:
            if not injection._covers(name, model):
                continue
            rule, earlier = injection.rule, injection.fired
            drawn = [position for position in range(len(users)) if injection._draw()]
            for position in drawn:
                self._record(rule, now, name, engine, users[position])
            if not drawn:
                continue
            if isinstance(rule, Fail):
                effects.failed += drawn
            elif isinstance(rule, Corrupt):
                streams = (Random(f"{injection._stream} {nth}") for nth in count(earlier))
                effects.corrupted.update(zip(drawn, streams, strict=False))
            elif isinstance(rule, Delay):
                effects.delay += nanoseconds("seconds", rule.seconds)
            elif isinstance(rule, Hang):
                effects.hangs = True
            else:
                effects.crashes = True
        return effects

    def check_call(self, call: str, name: str | None, model: object, now: int) -> None:
        """Raise if a `FailCall` rule draws this control call."""
        hits = [
            rule
            for injection in self.call_rules
            if isinstance(rule := injection.rule, FailCall)
            and rule.call == call
            and injection._covers(name, model)
            and injection._draw()
        ]
        for rule in hits:
            self._record(rule, now, name, None, None)
        if hits:
            kind = ModelError if call == "load" else StateError
            raise kind(f"cannot {call}: an injected FailCall rule drew it", errno=hits[0].errno)

    def _record(
        self,
        rule: Fault,
        now: int,
        model: str | None,
        engine: int | None,
        user: Any,
    ) -> None:
        kind = type(rule).__name__
        self.fired.append(
            FiredFault(time=now / 1e9, kind=kind, rule=rule, model=model, engine=engine, user=user)
        )
        if self._log is not None:
            self._log.add(FaultEvent(kind, model, engine, now))


def corrupt(outputs: Sequence[Array], random: Random) -> None:
    """Change one element of each output."""
    for output in outputs:
        _damage(output, random)


def _damage(array: Array, random: Random) -> None:
    if not array.size:
        return
    index = random.randrange(array.size)
    element = array.flat[index : index + 1]
    if array.dtype.hasobject:
        element[0] = (element[0] if isinstance(element[0], str) else "") + "\ufffd"
    else:
        # A high bit of the top byte, so that no tolerance hides it and no zero stays equal.
        element.view(np.uint8)[-1] ^= 1 if array.dtype.kind == "b" else 0x40
    array.flat[index : index + 1] = element
