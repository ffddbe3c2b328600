"""Checks of the numbers and words that users pass, each refused by name."""

import math
import numbers
import operator
import reprlib
from collections.abc import Iterable
from typing import Any

from mldev.errors import ValidationError

NS_PER_SECOND = 1_000_000_000
MAX_SECONDS = 1e9
# The metadata of an attrs field that says where a value came from, and that no file or option sets.
NOT_A_KEY = {"not_a_key": True}
_SECONDS = f"seconds from 0 to {MAX_SECONDS:g}"


def whole_number(name: str, value: Any, lowest: float = 1, highest: float = math.inf) -> int:
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise ValidationError(f"{name}: expected a whole number, got {value!r}") from None
    if not lowest <= number <= highest:
        span = f"{lowest} or more" if highest == math.inf else f"{lowest} to {highest}"
        raise ValidationError(f"{name}: expected {span}, got {value}")
    return number


def one_of(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in (known := tuple(choices)):
        what = " or ".join(map(repr, known))
        raise ValidationError(f"{name}: expected {what}, got {reprlib.repr(value)}")


def as_number(value: object, field: str, expected: str, low: float, high: float) -> float:
    # The comparison is also false for NaN.
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= value <= high:  # type: ignore[operator]
        raise ValidationError(f"{field}: expected {expected}, got {reprlib.repr(value)}")
    return float(value)


def as_seconds(value: object, field: str) -> float:
    return as_number(value, field, _SECONDS, 0, MAX_SECONDS)


def nanoseconds(name: str, seconds: object) -> int:
    return round(as_seconds(seconds, name) * NS_PER_SECOND)
