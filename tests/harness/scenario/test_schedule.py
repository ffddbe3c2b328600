import itertools

import numpy as np
import pytest

from mldev.harness import ClosedLoop, Constant, Poisson, Replay, Stream
from mldev.harness.scenario.schedule import draw_lengths, schedule


def arrivals(*streams, duration=10, seed=1):
    columns = [
        np.concatenate(each) for each in zip(*schedule(streams, duration, seed), strict=True)
    ]
    assert all(column.dtype == np.int64 for column in columns)
    return columns


def test_lengths_are_drawn_evenly_and_move_no_arrival():
    plain, _, ones = arrivals(Stream(model="m", arrivals=Poisson(3000)))
    times, _, lengths = arrivals(Stream(model="m", arrivals=Poisson(3000), length=[0, 5, 5, 7]))
    assert np.array_equal(times, plain)
    assert set(ones) == {1}
    shares = np.bincount(lengths)[[0, 5, 7]] / lengths.size
    assert shares == pytest.approx([0.25, 0.5, 0.25], abs=0.01)
    assert abs(np.corrcoef(np.diff(times), lengths[1:])[0, 1]) < 0.02


def test_each_replayed_length_stays_with_its_time():
    ticks = np.random.default_rng(0).permutation(9000)
    replay = Stream(model="m", arrivals=Replay(ticks / 1000, lengths=ticks))
    times, owners, lengths = arrivals(Stream(model="m", arrivals=Constant(700), length=0), replay)
    assert np.array_equal(times[owners == 1], np.arange(9000) * 1_000_000)
    assert np.array_equal(lengths[owners == 1], np.arange(9000))
    assert set(lengths[owners == 0]) == {0}


def test_a_closed_loop_draws_lengths_by_its_seed_and_index():
    stream = Stream(model="m", arrivals=ClosedLoop(2), length=[3, 4])

    def first(index, seed):
        return list(itertools.islice(draw_lengths(stream, index, seed), 5000))

    assert set(first(0, 0)) == {3, 4}
    assert first(0, 1) != first(0, 0) == first(0, 0) != first(1, 0)
