import pytest

from mldev import harness
from mldev.timing import Table
from support.scenarios import run, simple


def test_the_hosts_time_adds_to_latency_and_holds_no_engine():
    timing = Table({1: 1e-3}, host=[2e-3, 4e-3])
    report = run(simple(harness.Constant(900), 5, timing))
    assert report.total.latency.mean == pytest.approx(4e-3, rel=0.02)
    assert report.total.latency.max == pytest.approx(5e-3)
    assert report.utilization == pytest.approx(0.9)


def test_a_real_host_is_not_counted_twice():
    timing = Table({1: 1e-3}, host=[1000.0])
    assert run(simple(harness.Constant(100), 0.05, timing, clock="real")).total.latency.max < 1000
