import math
import pickle
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mldev.core.durations import Durations
from mldev.descriptors.base import Cost
from mldev.errors import ValidationError
from mldev.timing import Linear, ModelTraits, Roofline, Table, TimingModel
from mldev.timing.base import bind, check


def bound(timing, seed=0, **changes):
    """The nanoseconds of the next run, from its batch count and whether it switches model."""
    model = {"name": "m", "min_batches": 1, "max_batches": 8, "batch_step": 1, "costs": None}
    durations = Durations(bind(timing, ModelTraits(**model | changes), seed))
    return lambda batches, switched: durations.draw(batches, batches) + switched * durations.switch


def draws(timing, count=20_000, nb_batches=1, **changes):
    duration = bound(timing, **changes)
    return np.array([duration(nb_batches, False) for _ in range(count)]) / 1e9


class Stepped(TimingModel):
    switch = 0.5

    def __init__(self, width):
        self.width = width

    def seconds(self, nb_batches):
        return math.ceil(nb_batches / self.width)


def test_linear_and_the_cost_of_a_switch():
    duration = bound(Linear(200e-6, 50e-6, switch=1e-3))
    assert (duration(1, False), duration(8, False), duration(8, True)) == (250e3, 600e3, 1600e3)


def test_a_users_function_or_subclass_is_a_timing_model():
    assert bound(lambda n: np.float32(n / 2))(3, True) == 1_500_000_000
    assert bound(Stepped(4))(5, True) == 2_500_000_000


def test_a_users_subclass_is_asked_for_every_run():
    slowdowns = iter([1, 2])

    class Throttled(Linear):
        def seconds(self, nb_batches):
            return super().seconds(nb_batches) * next(slowdowns)

    assert draws(Throttled(1.0), 2).tolist() == [1, 2]


@pytest.mark.parametrize("value", [-1.0, math.nan, math.inf, None, "1", True])
def test_a_users_model_must_return_seconds(value):
    with pytest.raises(ValidationError, match="timing of 'm' at 2 batches: expected seconds"):
        bound(lambda n: value)(2, False)


@given(st.dictionaries(st.integers(1, 60), st.floats(0, 10), min_size=1))
def test_a_table_interpolates_as_numpy_does(times):
    counts = sorted(times)
    duration = bound(Table(times), min_batches=counts[0], max_batches=counts[-1])
    for n in range(counts[0], counts[-1] + 1):
        expected = np.interp(n, counts, [times[count] for count in counts])
        assert duration(n, False) == pytest.approx(expected * 1e9, abs=1)


@pytest.mark.parametrize("times", [{2: 1, 8: 2}, {1: 1, 7: 2}])
def test_a_table_must_cover_the_models_range(times):
    with pytest.raises(ValidationError, match=r"covers \d to \d batches.*'m', which takes 1 to 8"):
        bound(Table(times))


def test_a_tables_spread_keeps_the_mean_and_the_tail():
    measured = np.random.default_rng(0).lognormal(-6, 0.5, 5000)
    table = Table.from_samples({1: measured, 8: 3 * measured})
    modelled = draws(table, 100_000)
    assert modelled.mean() == pytest.approx(measured.mean(), rel=0.01)
    assert np.percentile(modelled, [50, 90]) == pytest.approx(
        np.percentile(measured, [50, 90]), rel=0.02
    )
    assert np.percentile(modelled, 99) == pytest.approx(np.percentile(measured, 99), rel=0.1)
    assert draws(table, nb_batches=4).mean() == pytest.approx(table.seconds(4), rel=0.02)


# TPU v1 (Jouppi et al., ISCA 2017): weights, batch, MACs per weight byte, and the TOPS that follow.
@pytest.mark.parametrize(
    ("weights", "batch", "intensity", "tops"),
    [
        (20e6, 200, 200, 13.6),
        (5e6, 168, 168, 11.4),
        (52e6, 64, 64, 4.4),
        (34e6, 96, 96, 6.5),
        (8e6, 8, 2888, 92),
        (100e6, 32, 1750, 92),
    ],
    ids=["MLP0", "MLP1", "LSTM0", "LSTM1", "CNN0", "CNN1"],
)
def test_roofline_reproduces_the_tpu_v1(weights, batch, intensity, tops):
    cost = Cost(macs=int(weights * intensity / batch), weight_bytes=int(weights))
    nanoseconds = bound(Roofline(46e12, 34e9), costs=[cost], max_batches=batch)(batch, False)
    assert round(2 * cost.macs * batch / nanoseconds / 1e3, 1) == tops


def test_roofline_limits_each_workload_apart():
    costs = [Cost(macs=100, weight_bytes=1), Cost(macs=1, weight_bytes=50, activation_bytes=10)]
    model = {"costs": costs, "min_batches": 2, "batch_step": 2}
    assert bound(Roofline(10, 10, 0.5), **model)(6, False) == (0.5 + 30 + 8) * 1e9
    on_chip = Roofline(10, 10, activation_bytes_per_second=math.inf)
    assert bound(on_chip, **model)(6, False) == (30 + 5) * 1e9


def test_roofline_refuses_an_unknown_cost():
    with pytest.raises(ValidationError, match="that of 'm' is unknown"):
        bound(Roofline(1e9, 1e9))


@pytest.mark.parametrize("jitter", [0.05, 0.5, 2.0])
def test_jitter_keeps_the_mean(jitter):
    times = draws(Linear(0.01, jitter=jitter), 50_000)
    assert statistics.fmean(times) == pytest.approx(0.01, rel=0.03)
    assert times.std() / times.mean() == pytest.approx(jitter, rel=0.03)


def test_exponential_jitter_passes_a_kolmogorov_smirnov_test():
    times = np.sort(draws(Linear(2.0, jitter="exponential")))
    distance = np.abs(1 - np.exp(-times / 2) - np.arange(len(times)) / len(times)).max()
    assert distance < 1.63 / math.sqrt(len(times))


def test_jitter_follows_the_seed_and_the_name():
    timing = Linear(1.0, jitter=0.1)
    first, again, other_seed, other_name = (
        draws(timing, 5, **changes).tolist() for changes in ({}, {}, {"seed": 1}, {"name": "n"})
    )
    assert first == again
    assert other_seed != first != other_name


@pytest.mark.parametrize(
    "timing",
    [
        Linear(1, 2, jitter=0.1, switch=3),
        Roofline(1e9, 1e9, jitter="exponential"),
        Table({1: 1, 8: 2}, spread={1: [1, 2]}),
    ],
)
def test_timing_models_survive_pickling(timing):
    before = draws(timing, 5, 3, costs=[Cost(macs=100)])
    copy = pickle.loads(pickle.dumps(timing))
    assert copy == timing
    assert hash(copy) == hash(timing)
    assert np.array_equal(draws(copy, 5, 3, costs=[Cost(macs=100)]), before)


@pytest.mark.parametrize("bad", [-1, math.nan, "1", None, True, pytest.param(10**400, id="huge")])
@pytest.mark.parametrize(
    ("field", "make"),
    [
        ("fixed", lambda bad: Linear(bad, 0)),
        ("per_batch", lambda bad: Linear(0, bad)),
        ("jitter", lambda bad: Linear(jitter=bad)),
        ("switch", lambda bad: Table({1: 1}, switch=bad)),
        ("macs_per_second", lambda bad: Roofline(bad, 1)),
        ("bytes_per_second", lambda bad: Roofline(1, bad)),
        ("times", lambda bad: Table({1: bad})),
        ("times", lambda bad: Table({bad: 1})),
        ("times", Table),
        ("spread", lambda bad: Table({1: 1}, spread={1: [bad]})),
    ],
)
def test_bad_numbers_are_refused_by_field(field, make, bad):
    with pytest.raises(ValidationError, match=f"^{field}.*expected"):
        make(bad)


@pytest.mark.parametrize("timing", [0.001, {1: 0.001}, "linear", Linear, TimingModel()])
def test_what_is_no_timing_model_is_refused(timing):
    with pytest.raises(ValidationError, match=r"^timing: "):
        check(timing)
