"""When a stream's ops arrive. Times are generated in chunks, so a run of any length is small."""

# ruff: noqa: RUF009 - the helpers in `fields` return attrs fields, not shared defaults.

import itertools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import attrs
import numpy as np

from mldev.arguments import NOT_A_KEY
from mldev.core.limits import MAX_LENGTH
from mldev.errors import ValidationError
from mldev.harness.scenario import fields
from mldev.harness.scenario.fields import MAX_RATE, NS
from mldev.tensor import Array

CHUNK = 2048
MIN_RATE = 1e-9


def _poisson_chunks(rate: float, rng: np.random.Generator) -> Iterator[Array]:
    # The draws do not depend on the rate, so a capacity search compares like with like.
    last = 0.0
    while True:
        times = last + np.cumsum(rng.standard_exponential(CHUNK)) * (NS / rate)
        last = times[-1]
        yield times


@attrs.frozen
class _AtRate:
    rate: float = fields.number(MIN_RATE, MAX_RATE)

    @property
    def peak_rate(self) -> float:
        """Arrivals a second, while they come."""
        return self.rate

    def expected_count(self, duration: float) -> float:
        """How many arrivals come in the first `duration` seconds, on average."""
        return self.rate * duration


@attrs.frozen
class Constant(_AtRate):
    """`rate` evenly spaced arrivals a second, the first at time 0."""

    def chunks(self, rng: np.random.Generator) -> Iterator[Array]:
        """The arrival times in nanoseconds, in order, many at a time."""
        for first in itertools.count(0, CHUNK):
            yield np.arange(first, first + CHUNK, dtype=np.float64) * NS / self.rate


@attrs.frozen
class Poisson(_AtRate):
    """Independent arrivals, `rate` a second on average."""

    def chunks(self, rng: np.random.Generator) -> Iterator[Array]:
        """The arrival times in nanoseconds, in order, many at a time."""
        return _poisson_chunks(self.rate, rng)


@attrs.frozen
class OnOff(_AtRate):
    """Poisson arrivals at `rate` for `on` seconds, then none for `off` seconds, and so on."""

    on: float = fields.seconds(positive=True)
    off: float = fields.seconds()

    def expected_count(self, duration: float) -> float:
        """How many arrivals come in the first `duration` seconds, on average."""
        cycles, rest = divmod(duration, self.on + self.off)
        return self.rate * (cycles * self.on + min(rest, self.on))

    def chunks(self, rng: np.random.Generator) -> Iterator[Array]:
        """The arrival times in nanoseconds, in order, many at a time."""
        for times in _poisson_chunks(self.rate, rng):
            yield times + times // (self.on * NS) * (self.off * NS)


def _as_times(times: Any) -> Array:
    try:
        seconds = np.array(times, np.float64)
    except (TypeError, ValueError, OverflowError):
        raise fields.expected("times", "a list of seconds", times) from None
    if seconds.ndim != 1 or not 0 < seconds.size <= fields.MAX_ARRIVALS:
        raise fields.expected("times", f"1 to {fields.MAX_ARRIVALS:,} times in seconds", times)
    for extreme in (seconds.min(), seconds.max()):
        if not 0 <= extreme <= fields.MAX_SECONDS:
            raise ValidationError(f"times: {extreme} is outside 0 to {fields.MAX_SECONDS:,} s")
    return seconds


def _as_lengths(lengths: Any, name: str) -> Array:
    what = f"a list of whole numbers from 0 to {MAX_LENGTH:,}"
    try:
        given = np.asarray(lengths)
    except ValueError:
        raise fields.expected(name, what, lengths) from None
    if given.ndim != 1 or given.dtype.kind not in "iuf":
        raise fields.expected(name, what, lengths)
    is_length = (given >= 0) & (given <= MAX_LENGTH) & (given == np.floor(given))
    if not is_length.all():
        raise fields.expected(name, what, given[is_length.argmin()].item())
    return given.astype(np.int64)


@attrs.frozen(kw_only=True)
class Log:
    """What was found in `file`, an `ArrivalFile`.

    `rows` counts those that were kept. `column` is the heading of the times, if they had one.
    `unit` is that of their numbers, or None for dates. `scattered` counts the arrivals whose
    exact time was drawn.
    """

    file: Any
    rows: int
    column: str
    unit: str | None
    scattered: int

    @property
    def path(self) -> str:
        return str(self.file.path)


@attrs.frozen
class Replay:
    """Arrivals at `times`, in seconds from the start, played `speed` times as fast.

    `lengths` has one length for each time. `log` is set if they were read from a file.
    """

    times: Array = attrs.field(converter=_as_times, eq=attrs.cmp_using(np.array_equal), hash=False)
    speed: float = fields.number(1e-9, 1e9, default=1.0)
    lengths: Array | None = fields.converted(
        _as_lengths, None, kw_only=True, eq=attrs.cmp_using(np.array_equal), hash=False
    )
    log: Log | None = attrs.field(default=None, kw_only=True, eq=False, metadata=NOT_A_KEY)

    def __attrs_post_init__(self) -> None:
        if self.lengths is not None:
            if self.lengths.size != self.times.size:
                what = f"one for each of {self.times.size:,} times"
                raise fields.expected("lengths", what, self.lengths.size)
            self.lengths[:] = self.lengths[self.times.argsort(kind="stable")]
            self.lengths.flags.writeable = False
        self.times.sort()
        self.times.flags.writeable = False

    @property
    def end(self) -> float:
        """A duration that just takes in the last arrival."""
        last = float(self.times[-1]) / self.speed
        return last + max(2 / NS, 4 * math.ulp(last))

    @property
    def peak_rate(self) -> float:
        """Arrivals a second, over the whole replay."""
        return self.times.size / self.end

    def expected_count(self, duration: float) -> float:
        """How many arrivals come in the first `duration` seconds, on average."""
        return float(np.searchsorted(self.times, duration * self.speed))

    def chunks(self, rng: np.random.Generator) -> Iterator[Array]:
        """The arrival times in nanoseconds, in order, many at a time."""
        for first in range(0, self.times.size, CHUNK):
            yield self.times[first : first + CHUNK] * (NS / self.speed)


@attrs.frozen
class ClosedLoop:
    """`clients` callers, each of which sends again `think` seconds after its last result."""

    clients: int = fields.count(1, fields.MAX_CLIENTS)
    think: float = fields.seconds(0.0)

    def expected_count(self, duration: float) -> float:
        """Only the first round is known before the run."""
        return self.clients


OpenLoop: TypeAlias = Constant | Poisson | OnOff | Replay
Arrivals: TypeAlias = OpenLoop | ClosedLoop
