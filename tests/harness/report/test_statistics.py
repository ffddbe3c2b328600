import pickle

import numpy as np
import pytest

from mldev.harness.report.histogram import Histogram, half_width


@pytest.mark.parametrize("median", [2e3, 1e6, 1e12])
def test_percentiles_are_within_half_a_percent_however_they_are_added(median):
    values = np.random.default_rng(1).lognormal(np.log(median), 1.0, 200_000).astype(np.int64)
    whole = Histogram()
    for part in np.array_split(values, 7):
        piece = Histogram()
        piece.add(part)
        whole.merge(piece)
    fractions = [0.5, 0.9, 0.99, 0.999, 1.0]
    exact = np.quantile(values, fractions, method="inverted_cdf") / 1e9
    assert whole.quantiles(fractions) == pytest.approx(exact, rel=0.005)
    assert whole.mean == pytest.approx(values.mean() / 1e9)


def test_size_does_not_grow_with_the_count():
    histogram, values = Histogram(), np.arange(0, 10**9, 10**4)
    histogram.add(values)
    size = len(pickle.dumps(histogram))
    for _ in range(20):
        histogram.add(values)
    assert len(pickle.dumps(histogram)) <= size + 8 < 100_000


def test_a_percentile_counts_exactly():
    histogram = Histogram()
    histogram.add(np.array([1000] * 297 + [9000] * 3))
    assert histogram.quantiles([0.99, 0.991]) == [1e-6, 9e-6]


@pytest.mark.parametrize(("count", "t"), [(2, 12.706), (3, 4.303), (10, 2.262), (1000, 1.962)])
def test_half_width_uses_students_t(count, t):
    samples = list(range(count))
    assert half_width(samples) == pytest.approx(t * np.std(samples, ddof=1) / count**0.5, rel=1e-3)
