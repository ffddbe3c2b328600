import random
import statistics

import attrs
import numpy as np
import pytest

from mldev import ValidationError, harness
from mldev.timing import ModelTraits, Table
from support.scenarios import run, simple, write


def usual(batches):
    return (70 + 80 * batches) * 1e-6


def on_a_stalling_host(rng, batches, runs):
    """It stalls 10 times a second, for about 4 ms."""
    times = usual(batches) * rng.gamma(100, 0.01, runs)
    return times + (rng.random(runs) < 10 * times) * rng.uniform(2e-3, 6e-3, runs)


def measured(seed, counts):
    rng = np.random.default_rng(seed)
    runs = {n: round(5 / counts / usual(n)) for n in range(1, counts + 1)}
    samples = {n: on_a_stalling_host(rng, n, runs[n]).tolist() for n in runs}
    return Table.from_samples(samples, share_stalls=True)


def draws(table, batches, runs):
    traits = ModelTraits(name="m", min_batches=1, max_batches=batches, batch_step=1, costs=None)
    draw = table.prepare(traits, random.Random(0))
    return [draw(batches) for _ in range(runs)]


@pytest.mark.parametrize("counts", [4, 32])
def test_every_count_gets_the_stalls_that_its_runs_would_meet(counts):
    tables = [measured(seed, counts) for seed in range(9)]
    for batches in 1, counts:
        chances = [sum(stall.chance for stall in table.stalls[batches]) for table in tables]
        assert statistics.median(chances) == pytest.approx(10 * usual(batches), rel=0.3)
        mean = statistics.median(table.times[batches] for table in tables)
        assert mean == pytest.approx(usual(batches) * 1.04, rel=0.015)


def test_a_short_models_tail_is_predicted_from_a_short_profile():
    def p99(timing):
        scenario = simple(harness.Poisson(3000), 15, timing, max_batches=4)
        return run(scenario).total.latency.p99

    rng = np.random.default_rng(0)
    times = {n: iter(on_a_stalling_host(rng, n, 50_000).tolist()) for n in range(1, 5)}
    real = p99(lambda batches: next(times[batches]))
    assert real > 10 * usual(1)
    predicted = statistics.median(p99(measured(seed, 4)) for seed in range(3))
    assert predicted == pytest.approx(real, rel=0.15)


def test_a_stall_is_shared_by_the_time_that_runs_take():
    samples = {1: [1.0] * 200, 2: [2.0] * 99 + [42.0]}
    table = Table.from_samples(samples, share_stalls=True)
    assert table.stalls == {1: ((40, 1 / 400),), 2: ((40, 2 / 400),)}
    assert table.times == pytest.approx({1: 1.1, 2: 2.2})
    assert Table.from_samples(samples).times == pytest.approx({1: 1, 2: 2.4})


def test_slow_runs_that_are_common_stay_in_their_spread():
    samples = {1: [1.0] * 90 + [5.0] * 10, 2: [2.0] * 100, 3: [0.0] * 100, 4: [4.0, 90.0]}
    assert Table.from_samples(samples, share_stalls=True) == Table.from_samples(samples)


def test_slow_runs_that_do_not_come_with_time_stay_with_their_count():
    samples = {1: [1.0] * 9950 + [900.0] * 50, 100: [100.0] * 100}
    table = Table.from_samples(samples, share_stalls=True)
    assert table.times == pytest.approx(Table.from_samples(samples).times)
    assert list(table.stalls) == [1]


def test_a_late_wake_is_not_averaged_away():
    assert max(Table({1: 1e-4}, host=[1e-4] * 3999 + [1e-2]).host) == 1e-2


@pytest.mark.parametrize("sequence", [(), (0.1, 0.9)])
def test_draws_keep_the_mean_at_and_between_rows(sequence):
    table = Table({1: 4, 3: 12}, spread={1: [1, 3]}, stalls={1: [(20, 0.1)]}, sequence=sequence)
    assert sorted(set(draws(table, 1, 500))) == pytest.approx([1, 3, 21, 23])
    assert statistics.fmean(draws(table, 2, 20_000)) == pytest.approx(8, rel=0.03)
    with pytest.raises(ValidationError, match="stalls: spread has no row for 1 batches"):
        attrs.evolve(table, spread={3: [12]})  # No run would draw them.


def test_stalls_are_stored_and_read_from_a_scenario(tmp_path):
    table = Table({1: 4.0}, spread={1: [1, 3]}, stalls={1: [(20, 0.1)]})
    table.save(tmp_path / "t.json")
    assert Table.load(tmp_path / "t.json") == table
    assert Table.load(tmp_path / "t.json", spread=False) == Table({1: 4.0})
    text = """duration = 1
        models = [{ name = "m" }]
        streams = [{ model = "m", arrivals = { kind = "constant", rate = 1 } }]
        [device.timing]
        kind = "table"
        times.1 = 4
        spread.1 = [1, 3]
        stalls.1 = [[20, 0.1]]"""
    assert harness.read_scenario(write(tmp_path, text)).device.timing == table


@pytest.mark.parametrize("pairs", [5, [5], [(1, 2)], [(-1, 0.5)], [(1, 0.6)] * 2, [(1, 0, 0)]])
def test_bad_stalls_are_named(pairs):
    with pytest.raises(ValidationError, match=r"stalls\[1\]: expected pairs of seconds and a"):
        Table({1: 1.0}, stalls={1: pairs})
