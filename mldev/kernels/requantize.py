"""Turns exact sums into quantized outputs, with a few float64 passes where that is provably exact.

docs/exactness.md gives the argument.
"""

from functools import partial
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from mldev.kernels import fixed_point
from mldev.kernels.epilogue import Epilogue, Spread, Step, bind_clip, bind_steps
from mldev.kernels.program import Call, even_slices, scratch
from mldev.tensor import Array

Rounding: TypeAlias = Literal["double", "wide", "float"]
"""TFLite's rules: its int32 rescale, its int64 rescale, and `round(sum * ratio)` in float64."""

_EXACT_FLOAT64 = 2.0**53
_CHANNELS_PER_CHECK = 64
# A proof takes about 10 us a channel at load. In a wider layer, the sums dwarf what it would save.
_MOST_PROVED_FOR_SPEED = 512


@attrs.frozen(kw_only=True, eq=False)
class Requantization:
    """`clamp(round((sum + bias) * ratio) + zero_point, low, high)`, where `|sum| <= bound`.

    `ratio`, `bias` (int64) and `bound` have one value per channel.
    """

    ratio: Array
    bias: Array
    bound: Array
    rounding: Rounding
    zero_point: int
    low: int
    high: int
    dtype: np.dtype[Any]

    def select(self, spread: Spread) -> "Requantization":
        """The same, with the vectors picked from or reshaped."""
        return attrs.evolve(
            self, ratio=spread(self.ratio), bias=spread(self.bias), bound=spread(self.bound)
        )

    def exact(self, sums: Array) -> Array:
        """The reference's own arithmetic: the definition that the fast routes must equal."""
        totals = sums.astype(np.int64) + self.bias
        if self.rounding == "float":
            scaled = fixed_point.round_away(totals * self.ratio)
        else:
            rescale = fixed_point.rescale if self.rounding == "double" else fixed_point.rescale_wide
            scaled = rescale(totals, *fixed_point.quantize_multiplier(self.ratio))
        clamped: Array = np.clip(scaled + self.zero_point, self.low, self.high)
        return clamped

    @property
    def lift(self) -> int:
        """Added to signed outputs, so that a cast's truncation floors them. Wrapping removes it."""
        return 1 << 8 * self.dtype.itemsize if self.dtype.kind == "i" else 0

    @property
    def offset(self) -> int:
        return self.zero_point + self.lift

    @property
    def is_one_sided(self) -> bool:
        """Whether negative results are clamped away, so that their ties do not matter."""
        return self.low >= self.zero_point


def requantizer(rule: Requantization) -> Epilogue:
    """The quickest epilogue that equals `rule.exact` for every sum within the bounds."""
    totals = rule.bound + np.abs(rule.bias.astype(np.float64))
    # The margins cover the multiplier's rounding, and the sum's.
    largest = float((totals * rule.ratio).max()) * 1.001 + rule.offset + 2
    # The reference wraps in int32, and first shifts left by up to twice the ratio.
    if 2 * largest >= 2**31 or (rule.rounding == "double" and totals.max() >= 2**31):
        return _IntegerEpilogue(rule)
    steps = _float_steps(rule) if rule.rounding == "float" else _fixed_point_steps(rule)
    if steps is None:
        return _IntegerEpilogue(rule)
    return _SteppedEpilogue(rule, steps, np.dtype(np.int16 if largest < 2**15 else np.int32))


def _float_steps(rule: Requantization) -> list[Step]:
    line = _line(rule.ratio, rule.bias, 0.5 + rule.offset)
    channels = np.arange(len(rule.ratio))
    is_worth_proving = rule.is_one_sided and len(channels) <= _MOST_PROVED_FOR_SPEED
    if is_worth_proving and _agrees_at_every_level(rule, line, channels):
        return line
    # round(t) is trunc(2 * t) / 2 with ties away from zero, and doubling is exact.
    doubled = [Step(np.add, rule.bias), Step(np.multiply, 2 * rule.ratio), Step(np.trunc)]
    return doubled + _shift_with_ties_away(np.ones_like(rule.bias), rule.offset)


def _fixed_point_steps(rule: Requantization) -> list[Step] | None:
    multiplier, exponent = fixed_point.quantize_multiplier(rule.ratio)
    shift = np.maximum(-exponent, 0)
    tail: list[Step] = []
    constant: Array | float
    if rule.rounding == "wide":
        multiplier, unit = fixed_point.narrow_multiplier(multiplier), 2.0 ** (exponent - 15)
        constant = 0.5 + rule.offset
    elif rule.is_one_sided:
        # Two floors in a row are one: the first rounding's half joins the second's.
        unit = 2.0 ** (exponent - 31)
        constant = 0.5 * 2.0**-shift + 0.5 * (shift > 0) + rule.offset
    else:
        unit, constant = 2.0 ** (exponent + shift - 31), 0.5
        tail = [Step(np.floor), *_shift_with_ties_away(shift, rule.offset)]
    steps = _line(multiplier * unit, rule.bias, constant) + tail

    # The line's terms are whole numbers of `unit`, so it is exact while they stay below 2**53.
    # Sums far into the clamp need not be: rounding errors cannot reverse their order.
    bias = np.abs(rule.bias.astype(np.float64))
    span = max(rule.high - rule.zero_point, rule.zero_point - rule.low) + 2
    reach = np.minimum(rule.bound, bias + span / np.maximum(rule.ratio, 2.0**-64) + 2)
    unproved = np.flatnonzero((reach + bias) * multiplier + constant / unit >= _EXACT_FLOAT64)
    return steps if _agrees_at_every_level(rule, steps, unproved) else None


def _line(slope: Array, bias: Array, constant: Array | float) -> list[Step]:
    return [Step(np.multiply, slope), Step(np.add, bias * slope + constant)]


def _shift_with_ties_away(bits: Array, offset: int) -> list[Step]:
    """Steps whose floor is `rounding_shift(x, bits) + offset`, for whole `|x| < 2**31`."""
    # The stretch moves a tie away from zero, and is too small to carry anything else across one.
    stretched = 2.0**-bits * (1 + 2.0**-32)
    return [Step(np.multiply, stretched), Step(np.add, np.full(bits.shape, 0.5 + offset))]


def _agrees_at_every_level(rule: Requantization, steps: list[Step], channels: Array) -> bool:
    """Prove that `steps` equal the rule on `channels`, by trying the sums around each change.

    Both rise with the sum. So if they agree at two sums that give the same output, they agree at
    every sum between.
    """
    if not len(channels):
        return True
    if rule.dtype.itemsize > 1:
        return False
    edges = np.arange(rule.low, rule.high) - rule.zero_point + 0.5
    for part in even_slices(len(channels), _CHANNELS_PER_CHECK):
        spread = partial(np.take, indices=channels[part, np.newaxis])
        some = rule.select(spread)
        changes = np.floor(edges / np.maximum(some.ratio, 2.0**-64)) - some.bias
        around = (changes[..., np.newaxis] + np.arange(-2, 3)).reshape(len(changes), -1)
        sums = np.sort(np.hstack([-some.bound, around, some.bound]).clip(-some.bound, some.bound))
        expected = some.exact(sums)
        if ((np.diff(sums) > 1) & (np.diff(expected) != 0)).any():
            return False
        for call in bind_steps(steps, sums, spread):
            call()
        if ((np.floor(sums) - rule.lift).clip(rule.low, rule.high) != expected).any():
            return False
    return True


@attrs.frozen(eq=False)
class _SteppedEpilogue:
    rule: Requantization
    steps: list[Step]
    dtype: np.dtype[Any]

    def calls(self, sums: Array, target: Array, spread: Spread) -> list[Call]:
        rule = self.rule
        wide = sums if sums.dtype == np.float64 else scratch("wide", sums.shape, np.float64)
        return [
            *([] if wide is sums else [partial(wide.__setitem__, ..., sums)]),
            *bind_steps(self.steps, wide, spread),
            # Clamping narrow integers is several times quicker than clamping float64.
            partial(target.__setitem__, ..., wide),
            bind_clip(target, rule.low + rule.lift, rule.high + rule.lift, target),
        ]


@attrs.frozen(eq=False)
class _IntegerEpilogue:
    rule: Requantization

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.rule.dtype

    def calls(self, sums: Array, target: Array, spread: Spread) -> list[Call]:
        exact = self.rule.select(spread).exact
        return [lambda: target.__setitem__(..., exact(sums))]
