"""The limits on scenarios, and the attrs fields that check one value each."""

import difflib
import numbers
import reprlib
from collections.abc import Iterable
from typing import Any

import attrs

from mldev.arguments import NS_PER_SECOND
from mldev.errors import ValidationError

NS = NS_PER_SECOND

MAX_SECONDS = 366 * 86_400
MAX_RATE = 1e9
MAX_OPS = 1_000_000_000
MAX_STREAMS = 1024
MAX_CLIENTS = 65_536
MAX_BURST = 65_536
MAX_REPLICATIONS = 1000
MAX_ARRIVALS = 10_000_000
MAX_FILE_BYTES = 1 << 20
MAX_POINTS = 10_000


def to_ns(seconds: float) -> int:
    return round(seconds * NS)


def expected(name: str, what: str, value: object) -> ValidationError:
    return ValidationError(f"{name}: expected {what}, got {reprlib.repr(value)}")


def nearest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    known = list(known)
    close = difflib.get_close_matches(str(word)[:100].lower(), known, n=1, cutoff=0.55)
    if close:
        return f"did you mean {close[0]!r}?"
    return f"expected one of {', '.join(map(repr, known[:20]))}"


def number(
    low: float, high: float, *, default: Any = attrs.NOTHING, whole: bool = False, **options: Any
) -> Any:
    """A field that holds a number from `low` to `high`, or None if that is its default."""
    kind = "a whole number" if whole else "a number"

    def convert(value: Any, field: "attrs.Attribute[Any]") -> float | None:
        if value is None and default is None:
            return None
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not low <= value <= high or (whole and value != int(value)):
            raise expected(field.name, f"{kind} from {low:,} to {high:,}", value)
        return int(value) if whole else float(value)

    converter = attrs.Converter(convert, takes_field=True)
    return attrs.field(default=default, converter=converter, **options)


def count(low: int, high: int, default: Any = attrs.NOTHING) -> Any:
    return number(low, high, default=default, whole=True)


def seconds(default: Any = attrs.NOTHING, *, positive: bool = False) -> Any:
    return number(1 / NS if positive else 0, MAX_SECONDS, default=default)


def instance(kind: Any, what: str, default: Any = attrs.NOTHING, **options: Any) -> Any:
    """A field that holds an instance of `kind`, or None if that is its default."""

    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if not isinstance(value, kind) and not (value is None and default is None):
            raise expected(field.name, what, value)

    return attrs.field(default=default, validator=validate, **options)


def choice(words: Iterable[str], default: Any = attrs.NOTHING) -> Any:
    known = tuple(words)

    def validate(_: object, field: "attrs.Attribute[Any]", value: object) -> None:
        if value not in known and not (value is None and default is None):
            raise expected(field.name, " or ".join(map(repr, known)), value)

    return attrs.field(default=default, validator=validate)


def several(kind: Any, what: str, default: Any = attrs.NOTHING) -> Any:
    """A field that takes a list or tuple of `kind`, and holds a tuple."""

    def convert(values: Any, field: "attrs.Attribute[Any]") -> tuple[Any, ...]:
        if not isinstance(values, list | tuple) or not all(isinstance(v, kind) for v in values):
            raise expected(field.name, f"a list of {what}", values)
        return tuple(values)

    return attrs.field(default=default, converter=attrs.Converter(convert, takes_field=True))
