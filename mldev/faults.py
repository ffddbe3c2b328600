"""Rules that make a device misbehave on purpose."""

import numbers
from errno import EIO
from typing import Any, Protocol

import attrs

from mldev.arguments import nanoseconds, one_of, whole_number
from mldev.errors import MLDevError, ValidationError

__all__ = [
    "Corrupt",
    "Crash",
    "Delay",
    "Fail",
    "FailCall",
    "Fault",
    "FiredFault",
    "Hang",
    "InjectedCrash",
]

CONTROL_CALLS = ("load", "start", "stop", "unload", "update_params", "device_start")


class InjectedCrash(MLDevError):
    """What a worker raises when a `Crash` rule fires."""


class _Named(Protocol):
    @property
    def name(self) -> str: ...


@attrs.frozen(kw_only=True)
class Fault:
    """Which ops a rule draws, as their runs start.

    It counts the ops of `model` (a `Model` or a name; None for all), lets the first `after` pass,
    then draws each with `probability` until it has drawn `times`.
    """

    model: str | _Named | None = None
    after: int = 0
    times: int | None = None
    probability: float = 1.0

    def __attrs_post_init__(self) -> None:
        if not (self.model is None or isinstance(self.model_name, str)):
            raise ValidationError(f"model: expected a Model or its name, got {self.model!r}")
        whole_number("after", self.after, 0)
        if self.times is not None:
            whole_number("times", self.times, 0)
        chance: Any = self.probability
        if not (isinstance(chance, numbers.Real) and not chance < 0 and chance <= 1):
            raise ValidationError(f"probability: expected 0 to 1, got {chance!r}")

    @property
    def model_name(self) -> str | None:
        """The name of `model`, whichever way that was given."""
        return self.model if isinstance(self.model, str) else getattr(self.model, "name", None)


@attrs.frozen
class Fail(Fault):
    """Ends the drawn op with `DEVICE_FAULT`. The rest of its run succeeds.

    `model`, `after`, `times` and `probability` choose the ops, as `Fault` says.
    """


@attrs.frozen
class Corrupt(Fault):
    """Changes one element of each of the drawn op's outputs, and reports `SUCCESS`.

    `model`, `after`, `times` and `probability` choose the ops, as `Fault` says.
    """


@attrs.frozen
class Delay(Fault):
    """Holds a run that has a drawn op for `seconds` longer.

    `model`, `after`, `times` and `probability` choose the ops, as `Fault` says.
    """

    seconds: float = attrs.field(validator=lambda _, field, value: nanoseconds(field.name, value))


@attrs.frozen
class Hang(Fault):
    """Holds a run that has a drawn op, and its engine, until `device.reset()`.

    `model`, `after`, `times` and `probability` choose the ops, as `Fault` says.
    """


@attrs.frozen
class Crash(Fault):
    """Crashes the worker that pops the drawn op.

    `model`, `after`, `times` and `probability` choose the ops, as `Fault` says.
    """


@attrs.frozen
class FailCall(Fault):
    """Makes a control call raise with `errno` and change nothing. It counts calls, not ops.

    `call` is a model's "load", "start", "stop", "unload" or "update_params", or "device_start".
    """

    call: str = attrs.field()
    errno: int = attrs.field(default=EIO, kw_only=True)

    @call.validator
    def _check_call(self, _: object, call: str) -> None:
        one_of("call", call, CONTROL_CALLS)


@attrs.frozen(kw_only=True)
class FiredFault:
    """One firing of a rule. `engine` and `user` (the op's) are None for a control call."""

    time: float
    kind: str
    rule: Fault
    model: str | None
    engine: int | None
    user: Any
