"""What all timing models share: checks, jitter, the cost of a switch, and binding to a model."""

import functools
import inspect
import random
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import attrs

from mldev.arguments import MAX_SECONDS, as_number, as_seconds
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


def check(timing: object) -> None:
    """Raise `ValidationError` unless `timing` is a timing model."""
    if isinstance(timing, TimingModel):
        kind = type(timing)
        if kind.seconds is TimingModel.seconds and kind.prepare is TimingModel.prepare:
            raise ValidationError(f"timing: {kind.__name__} must define seconds(nb_batches)")
        as_jitter(timing.jitter)
        as_seconds(timing.switch, "switch")
    elif isinstance(timing, type) or not callable(timing) or inspect.iscoroutinefunction(timing):
        raise ValidationError(
            "timing: expected a timing model such as Linear(fixed, per_batch), or a plain "
            f"function from the batch count to seconds, got {reprlib.repr(timing)}"
        )


def bind(
    timing: Timing,
    *,
    name: str,
    min_batches: int,
    max_batches: int,
    batch_step: int,
    costs: Sequence[Cost] | None,
    seed: int,
) -> Callable[[int, bool], int]:
    """Return a function from a run's batch count, and whether it switches model, to nanoseconds.

    Raises `ValidationError` if `timing` cannot time this model. The function raises what a user's
    model raises, and `ValidationError` if that returns anything but seconds.
    """
    check(timing)
    # Unlike hash(), seeding by a string is the same in every process.
    rng = random.Random(f"timing/{seed}/{name}")
    if isinstance(timing, TimingModel):
        model = ModelTraits(
            name=name,
            min_batches=min_batches,
            max_batches=max_batches,
            batch_step=batch_step,
            costs=costs,
        )
        seconds = _with_jitter(timing.prepare(model, rng), as_jitter(timing.jitter), rng)
        switch_ns = round(timing.switch * 1e9)
    else:
        seconds, switch_ns = timing, 0

    def duration_ns(nb_batches: int, switched: bool) -> int:
        value: Any = seconds(nb_batches)
        if type(value) is not float or not 0.0 <= value <= MAX_SECONDS:
            value = as_seconds(value, f"timing of {name!r} at {nb_batches} batches")
        duration: int = round(value * 1e9)
        return duration + switch_ns if switched else duration

    # With no draws, a built-in model gives each size one time. A user's subclass of it may not.
    is_built_in = type(timing).__module__.startswith("mldev.timing.")
    is_fixed = is_built_in and not any(getattr(timing, draw, None) for draw in ("jitter", "spread"))
    return functools.cache(duration_ns) if is_fixed else duration_ns


def _with_jitter(
    seconds: Callable[[int], float], jitter: float, rng: random.Random
) -> Callable[[int], float]:
    if jitter < 1e-9:  # No clock could show it, and its square may round to 0.
        return seconds
    variance, draw = jitter * jitter, rng.gammavariate
    shape = 1 / variance
    return lambda nb_batches: seconds(nb_batches) * draw(shape, variance)
