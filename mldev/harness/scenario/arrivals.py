"""When a stream's ops arrive. Times are generated in chunks, so a run of any length is small."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from mldev.errors import ValidationError
from mldev.harness.scenario import fields
from mldev.harness.scenario.fields import MAX_RATE, NS, to_ns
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
        return self.rate

    def expected_count(self, duration: float) -> float:
        return self.rate * duration


@attrs.frozen
class Constant(_AtRate):
    """`rate` evenly spaced arrivals a second, the first at time 0."""

    def chunks(self, rng: np.random.Generator) -> Iterator[Array]:
        for first in itertools.count(0, CHUNK):
            yield np.arange(first, first + CHUNK, dtype=np.float64) * NS / self.rate


@attrs.frozen
class Poisson(_AtRate):
    """Independent arrivals, `rate` a second on average."""

    def chunks(self, rng: np.random.Generator) -> Iterator[Array]:
        return _poisson_chunks(self.rate, rng)


@attrs.frozen
class OnOff(_AtRate):
    """Poisson arrivals at `rate` for `on` seconds, then none for `off` seconds, and so on."""

    on: float = fields.seconds(positive=True)
    off: float = fields.seconds()

    def expected_count(self, duration: float) -> float:
        cycles, rest = divmod(duration, self.on + self.off)
        return self.rate * (cycles * self.on + min(rest, self.on))

    def chunks(self, rng: np.random.Generator) -> Iterator[Array]:
        for times in _poisson_chunks(self.rate, rng):
            yield times + times // (self.on * NS) * (self.off * NS)


def _as_times(times: Any) -> Array:
    try:
        ordered = np.sort(np.array(times, np.float64))
    except (TypeError, ValueError, OverflowError):
        raise fields.expected("times", "a list of seconds", times) from None
    if ordered.ndim != 1 or not 0 < ordered.size <= fields.MAX_ARRIVALS:
        raise fields.expected("times", f"1 to {fields.MAX_ARRIVALS:,} times in seconds", times)
    for extreme in (ordered[0], ordered[-1]):
        if not 0 <= extreme <= fields.MAX_SECONDS:
            raise ValidationError(f"times: {extreme} is outside 0 to {fields.MAX_SECONDS:,} s")
    ordered.flags.writeable = False
    return ordered


@attrs.frozen
class Replay:
    """Arrivals at `times`, in seconds from the start, played `speed` times as fast."""

    times: Array = attrs.field(converter=_as_times, eq=attrs.cmp_using(np.array_equal), hash=False)
    speed: float = fields.number(1e-9, 1e9, default=1.0)

    @property
    def end(self) -> float:
        """A duration that just takes in the last arrival."""
        last = float(self.times[-1]) / self.speed
        return last + max(2 / NS, 4 * math.ulp(last))

    @property
    def peak_rate(self) -> float:
        return self.times.size / self.end

    def expected_count(self, duration: float) -> float:
        return float(np.searchsorted(self.times, duration * self.speed))

    def chunks(self, rng: np.random.Generator) -> Iterator[Array]:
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


class _Source:
    """One stream's arrival times before the end of the run, taken in order."""

    def __init__(self, chunks: Iterator[Array], end: int) -> None:
        self._chunks, self._end = chunks, end
        self._refill()

    def _refill(self) -> None:
        chunk = next(self._chunks, np.array([self._end]))
        self._times = np.rint(np.minimum(chunk, 2.0 * self._end)).astype(np.int64)
        self.next_time = int(self._times[0])

    def take(self, until: int) -> Iterator[Array]:
        while self.next_time < until:
            cut = int(self._times.searchsorted(until))
            yield self._times[:cut]
            if cut == self._times.size:
                self._refill()
            else:
                self._times = self._times[cut:]
                self.next_time = int(self._times[0])


def schedule(
    streams: Sequence[Arrivals], duration: float, seed: int
) -> Iterator[tuple[Array, Array]]:
    """Yield the open-loop arrivals in order, as arrays of nanoseconds and of stream indices.

    Streams that tie go in index order. Each draws from a generator of its own.
    """
    end = to_ns(duration)
    open_loops = {i: s for i, s in enumerate(streams) if not isinstance(s, ClosedLoop)}
    if not open_loops:
        return
    sources = {
        index: _Source(stream.chunks(np.random.default_rng([seed, index])), end)
        for index, stream in open_loops.items()
    }
    # Each step visits every stream, so it has to yield more arrivals when there are more of them.
    step_size = CHUNK + 32 * len(sources)
    step = 1 + to_ns(step_size / sum(stream.peak_rate for stream in open_loops.values()))
    while (start := min(source.next_time for source in sources.values())) < end:
        until = min(start + step, end)
        pieces = [(i, times) for i, source in sources.items() for times in source.take(until)]
        times = np.concatenate([times for _, times in pieces])
        owners = np.repeat([index for index, _ in pieces], [times.size for _, times in pieces])
        order = times.argsort(kind="stable")
        for first in range(0, order.size, 2 * step_size):
            part = order[first : first + 2 * step_size]
            yield times[part], owners[part]
