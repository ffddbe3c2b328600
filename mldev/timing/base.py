"""What all timing models share: checks, jitter, the cost of a switch, and binding to a model."""

import functools
import inspect
import random
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from mldev.arguments import as_number, as_seconds
from mldev.descriptors.base import Cost
from mldev.errors import ValidationError

MAX_JITTER = 10.0


def as_jitter(value: object) -> float:
    if isinstance(value, str) and value == "exponential":
        return 1.0
    return as_number(value, "jitter", f'0 to {MAX_JITTER:g}, or "exponential"', 0, MAX_JITTER)


def is_seconds(_: object, field: "attrs.Attribute[float]", value: float) -> None:
    as_seconds(value, field.name)


@attrs.frozen(kw_only=True)
class ModelTraits:
    """What a timing model may know of the model that it times. `costs` is None if unknown."""

    name: str
    min_batches: int
    max_batches: int
    batch_step: int
    costs: Sequence[Cost] | None


class TimingModel:
    """The base of timing models. A subclass defines `seconds`, or `prepare` to see the model.

    `jitter` is the standard deviation of a run's time, as a fraction of its mean. Times follow a
    gamma distribution, so they are never negative and 1.0 (or "exponential") is exponential.
    `switch` is the seconds added to a run when its engine last ran another model.
    `per_unit` is the seconds added, before jitter, for each unit of a run's total length.
    `concurrent=False` says that runs cannot overlap, however many engines there are.
    """

    jitter: float = 0.0
    switch: float = 0.0
    per_unit: float = 0.0
    concurrent: bool = True

    def seconds(self, nb_batches: int) -> float:
        """How long a run of `nb_batches` takes, before jitter and switching."""
        raise ValidationError(f"{type(self).__name__}: define seconds(nb_batches)")

    def prepare(self, model: ModelTraits, rng: random.Random) -> Callable[[int], float]:
        """Return the function that times `model`'s runs, or raise `ValidationError` to refuse it.

        It is called once for each load. Draw only from `rng`, so that a seed repeats.
        """
        return self.seconds


@attrs.frozen(kw_only=True, slots=False)
class BuiltinTimingModel(TimingModel):
    jitter: float = attrs.field(default=0.0, converter=as_jitter)
    switch: float = attrs.field(default=0.0, validator=is_seconds)
    per_unit: float = attrs.field(default=0.0, validator=is_seconds)


Timing: TypeAlias = TimingModel | Callable[[int], float]


def check(timing: object, role: str = "timing") -> None:
    """Raise `ValidationError` unless `timing` is a timing model."""
    if isinstance(timing, TimingModel):
        kind = type(timing)
        if kind.seconds is TimingModel.seconds and kind.prepare is TimingModel.prepare:
            raise ValidationError(f"{role}: {kind.__name__} must define seconds(nb_batches)")
        as_jitter(timing.jitter)
        as_seconds(timing.switch, "switch")
        as_seconds(timing.per_unit, "per_unit")
    elif isinstance(timing, type) or not callable(timing) or inspect.iscoroutinefunction(timing):
        raise ValidationError(
            f"{role}: expected a timing model such as Linear(fixed, per_batch), or a plain "
            f"function from the batch count to seconds, got {reprlib.repr(timing)}"
        )


@attrs.frozen(kw_only=True)
class BoundTiming:
    """A timing model for one loaded model, with a random stream of its own.

    The functions give the seconds for a batch count, before `per_unit`, jitter and `switch`.
    """

    label: str
    draw_seconds: Callable[[int], Any] | None
    """None if every run takes the mean. A user's function may raise, or return anything."""
    mean_seconds: Callable[[int], float] | None = None
    """Known for built-in models only."""
    draw_jitter: Callable[[], float] | None = None
    per_unit: float = 0.0
    switch: float = 0.0
    concurrent: bool = True


def bind(timing: Timing, model: ModelTraits, seed: int, role: str = "timing") -> BoundTiming:
    """Raises `ValidationError` if `timing` cannot time this model. `role` names the option."""
    check(timing, role)
    label = f"{role} of {model.name!r}"
    if not isinstance(timing, TimingModel):
        return BoundTiming(label=label, draw_seconds=timing)
    # Unlike hash(), seeding by a string is the same in every process.
    rng = random.Random(f"{role}/{seed}/{model.name}")
    seconds = timing.prepare(model, rng)
    draw: Callable[[int], float] | None = seconds
    mean = None
    if type(timing).__module__.startswith("mldev.timing."):  # A user's subclass may do anything.
        draw = seconds if getattr(timing, "spread", ()) else None
        mean = seconds if draw is None else timing.seconds
    return BoundTiming(
        label=label,
        draw_seconds=draw,
        mean_seconds=mean,
        draw_jitter=_jitter_draws(as_jitter(timing.jitter), rng),
        per_unit=timing.per_unit,
        switch=timing.switch,
        concurrent=timing.concurrent,
    )


def _jitter_draws(jitter: float, rng: random.Random) -> Callable[[], float] | None:
    if jitter < 1e-9:  # No clock could show it, and its square may round to 0.
        return None
    variance = jitter * jitter
    return functools.partial(rng.gammavariate, 1 / variance, variance)
