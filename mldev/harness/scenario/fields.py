"""The limits on scenarios, and the attrs fields that check one value each."""

import contextlib
import difflib
import functools
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import numpy as np

from mldev.arguments import NS_PER_SECOND, as_number, one_of
from mldev.errors import ModelError, ValidationError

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


def join(place: str, key: str) -> str:
    return f"{place}.{key}" if place else key


@contextlib.contextmanager
def placed(place: str) -> Iterator[None]:
    """Put `place` in front of what the block raises. Messages start with a field, if any."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{place}.source: {error}") from error
    except ValidationError as error:
        field = str(error).partition(": ")[0].partition("[")[0]
        is_field = field.isidentifier() or not place
        raise ValidationError(
            join(place, str(error)) if is_field else f"{place}: {error}"
        ) from None
    except OSError as error:
        raise ValidationError(f"{place}: {error.filename}: {error.strerror}") from None


def converted(convert: Callable[[Any, str], Any], default: Any, **options: Any) -> Any:
    """A field that holds `convert(value, its name)`, or None if that is its default."""

    def converter(value: Any, field: "attrs.Attribute[Any]") -> Any:
        return None if value is None and default is None else convert(value, field.name)

    return attrs.field(
        default=default, converter=attrs.Converter(converter, takes_field=True), **options
    )


def number(low: float, high: float, *, default: Any = attrs.NOTHING) -> Any:
    what = f"a number from {low:,} to {high:,}"
    return converted(lambda value, name: as_number(value, name, what, low, high), default)


def as_count(value: Any, name: str, low: int, high: int) -> int:
    """Unlike `whole_number` it takes 2.0, since files and options do not keep types apart."""
    what = f"a whole number from {low:,} to {high:,}"
    if not as_number(value, name, what, low, high).is_integer():
        raise expected(name, what, value)
    return int(value)


def as_counts(values: Any, name: str, low: int, high: int) -> tuple[int, ...]:
    if not isinstance(values, list | tuple | range | np.ndarray):
        raise expected(name, "a list of whole numbers", values)
    return tuple(as_count(value, name, low, high) for value in values)


def count(low: int, high: int, default: Any = attrs.NOTHING) -> Any:
    return converted(functools.partial(as_count, low=low, high=high), default)


def counts(low: int, high: int, default: Any = ()) -> Any:
    return converted(functools.partial(as_counts, low=low, high=high), default)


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
        if value is not None or default is not None:
            one_of(field.name, value, known)

    return attrs.field(default=default, validator=validate)


def as_tuple(values: Any, name: str, kind: Any, what: str) -> tuple[Any, ...]:
    if not isinstance(values, list | tuple) or not all(isinstance(v, kind) for v in values):
        raise expected(name, f"a list of {what}", values)
    return tuple(values)


def several(kind: Any, what: str, default: Any = attrs.NOTHING) -> Any:
    """A field that takes a list or tuple of `kind`, and holds a tuple."""
    return converted(functools.partial(as_tuple, kind=kind, what=what), default)
