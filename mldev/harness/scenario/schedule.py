"""All streams' arrivals in order of time, each with its length."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mldev.harness.scenario.arrivals import CHUNK, ClosedLoop, Replay
from mldev.harness.scenario.fields import to_ns
from mldev.harness.scenario.specs import Stream
from mldev.tensor import Array


def schedule(
    streams: Sequence[Stream], duration: float, seed: int
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the open-loop arrivals in order, as arrays of nanoseconds, stream indices and lengths.

    Streams that tie go in index order. Each draws from generators of its own.
    """
    end, sources, rate = to_ns(duration), {}, 0.0
    for index, stream in enumerate(streams):
        if not isinstance(stream.arrivals, ClosedLoop):
            chunks = stream.arrivals.chunks(np.random.default_rng([seed, index]))
            sources[index] = _Source(chunks, _length_chunks(stream, index, seed), end)
            rate += stream.arrivals.peak_rate
    if not sources:
        return
    # Each step visits every stream, so it has to yield more arrivals when there are more of them.
    step_size = CHUNK * min(len(sources), 4) + 256 * len(sources)
    step = 1 + to_ns(step_size / rate)
    while (start := min(source.next_time for source in sources.values())) < end:
        until = min(start + step, end)
        pieces = [(i, *piece) for i, source in sources.items() for piece in source.take(until)]
        indices, time_pieces, length_pieces = zip(*pieces, strict=True)
        times, lengths = np.concatenate(time_pieces), np.concatenate(length_pieces)
        owners = np.repeat(indices, [piece.size for piece in time_pieces])
        order = times.argsort(kind="stable")
        for first in range(0, order.size, 2 * step_size):
            part = order[first : first + 2 * step_size]
            yield times[part], owners[part], lengths[part]


def draw_lengths(stream: Stream, index: int, seed: int) -> Iterator[int]:
    """The length of each of a closed loop's requests, without end. `index` is the stream's."""
    chunks = _length_chunks(stream, index, seed)
    return itertools.chain.from_iterable(chunk.tolist() for chunk in chunks)


def _length_chunks(stream: Stream, index: int, seed: int) -> Iterator[Array]:
    if isinstance(stream.arrivals, Replay) and (lengths := stream.arrivals.lengths) is not None:
        return (lengths[first : first + CHUNK] for first in itertools.count(0, CHUNK))
    if isinstance(stream.length, tuple):
        # Not the generator of the times, so that adding lengths moves no arrival.
        rng, choices = np.random.default_rng([seed, index, 1]), np.array(stream.length)
        return (choices[rng.integers(choices.size, size=CHUNK)] for _ in itertools.count())
    return itertools.repeat(np.broadcast_to(1 if stream.length is None else stream.length, CHUNK))


class _Source:
    """One stream's arrivals before the end of the run, taken in order."""

    def __init__(self, times: Iterator[Array], lengths: Iterator[Array], end: int) -> None:
        self._time_chunks, self._length_chunks, self._end = times, lengths, end
        self._refill()

    def _refill(self) -> None:
        chunk = next(self._time_chunks, np.array([self._end]))
        self._times = np.rint(np.minimum(chunk, 2.0 * self._end)).astype(np.int64)
        self._lengths = next(self._length_chunks)
        self.next_time = int(self._times[0])

    def take(self, until: int) -> Iterator[tuple[Array, Array]]:
        while self.next_time < until:
            cut = int(self._times.searchsorted(until))
            yield self._times[:cut], self._lengths[:cut]
            if cut == self._times.size:
                self._refill()
            else:
                self._times, self._lengths = self._times[cut:], self._lengths[cut:]
                self.next_time = int(self._times[0])
