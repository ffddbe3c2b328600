"""Timing models that follow from a few numbers."""

import functools
import math
import random
from collections.abc import Callable

import attrs

from mldev.arguments import as_number
from mldev.errors import ValidationError
from mldev.timing.base import BuiltinTimingModel, ModelTraits, is_seconds


@attrs.frozen(slots=False)
class Linear(BuiltinTimingModel):
    """A run takes `fixed + per_batch * nb_batches` seconds."""

    fixed: float = attrs.field(default=0.0, validator=is_seconds)
    per_batch: float = attrs.field(default=0.0, validator=is_seconds)

    def seconds(self, nb_batches: int) -> float:
        return self.fixed + self.per_batch * nb_batches


def _is_rate(_: object, field: "attrs.Attribute[float]", value: float) -> None:
    if value != math.inf:
        as_number(value, field.name, "a rate from 1 to 1e30 a second, or inf", 1, 1e30)


@attrs.frozen(slots=False)
class Roofline(BuiltinTimingModel):
    """A run takes `fixed` seconds, plus each workload's compute or memory time if that is longer.

    Weights are read once a run. Activations are read and written for every batch, at
    `activation_bytes_per_second` if it is given: `math.inf` keeps them on the chip.
    """

    macs_per_second: float = attrs.field(validator=_is_rate)
    bytes_per_second: float = attrs.field(validator=_is_rate)
    fixed: float = attrs.field(default=0.0, validator=is_seconds)
    activation_bytes_per_second: float | None = attrs.field(
        default=None, kw_only=True, validator=attrs.validators.optional(_is_rate)
    )

    def prepare(self, model: ModelTraits, rng: random.Random) -> Callable[[int], float]:
        costs = model.costs
        if costs is None:
            raise ValidationError(
                f"timing: Roofline needs the cost of every workload, and that of {model.name!r} "
                "is unknown; use Linear or a measured Table, or give each descriptor a cost()"
            )
        activation_rate = self.activation_bytes_per_second or self.bytes_per_second

        @functools.cache
        def seconds(nb_batches: int) -> float:
            groups = nb_batches / model.batch_step
            return self.fixed + math.fsum(
                max(
                    groups * cost.macs / self.macs_per_second,
                    cost.weight_bytes / self.bytes_per_second
                    + groups * cost.activation_bytes / activation_rate,
                )
                for cost in costs
            )

        return seconds
