"""Checks of the numbers that users pass, each refused by name."""

import math
import numbers
import operator
from typing import Any

from mldev.errors import ValidationError

NS_PER_SECOND = 1_000_000_000
MAX_SECONDS = 1e9


def whole_number(name: str, value: Any, lowest: float = 1, highest: float = math.inf) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValidationError(f"{name}: expected a whole number, got {value!r}")
    if not lowest <= value <= highest:
        span = f"{lowest} or more" if highest == math.inf else f"{lowest} to {highest}"
        raise ValidationError(f"{name}: expected {span}, got {value}")
    return operator.index(value)


def nanoseconds(name: str, seconds: Any) -> int:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise ValidationError(f"{name}: expected seconds as a number, got {seconds!r}")
    if seconds < 0 or not seconds <= MAX_SECONDS:
        raise ValidationError(f"{name}: expected 0 to {MAX_SECONDS:g} seconds, got {seconds}")
    return round(float(seconds) * NS_PER_SECOND)
