import pytest

from mldev import harness
from mldev.timing import Table
from support.scenarios import run, simple


def test_the_hosts_time_adds_to_latency_and_holds_no_engine():
    timing = Table({1: 1e-3}, host=[2e-3, 4e-3])
    report = run(simple(harness.Constant(100), 50, timing))
    assert report.total.latency.mean == pytest.approx(4e-3, rel=0.02)
    assert report.total.latency.max == pytest.approx(5e-3)
    assert report.utilization == pytest.approx(0.1)


def test_ops_that_come_while_the_host_wakes_are_sent_together():
    timing = Table({1: 1.0, 2: 3.0}, host=[0.5])
    scenario = simple(harness.Replay([1, 1.25, 4.25]), 10, timing)
    report = run(harness.with_settings(scenario, {"max_batches": 2}))
    # Two run from 1.5 s to 4.5 s. Their end wakes the host for the third, which ends at 5.5 s.
    assert report.models[0].runs == 2
    assert report.total.latency.mean == pytest.approx((3.5 + 3.25 + 1.25) / 3)


def test_a_missed_slo_tells_the_hosts_time_from_the_queues():
    timing, slo = Table({1: 1.0}, host=[0.5]), harness.Slo(max=1)
    checks = run(simple(harness.Replay([1, 1]), 10, timing, slo)).streams[0].slo
    spent = next(check for check in checks if check.metric == "max").offenders.time_spent
    assert spent == pytest.approx({"host": 0.5, "queue": 0.5, "run": 1, "link": 0, "order": 0})


@pytest.mark.parametrize(("think", "latency"), [(0, 1.0), (2, 1.5)])
def test_a_closed_loop_wakes_late_only_if_it_has_slept(think, latency):
    report = run(simple(harness.ClosedLoop(1, think), 20, Table({1: 1.0}, host=[0.5])))
    assert report.total.latency.max == pytest.approx(latency)


def test_a_real_host_is_not_counted_twice():
    timing = Table({1: 1e-3}, host=[1000.0])
    assert run(simple(harness.Constant(100), 0.05, timing, clock="real")).total.latency.max < 1000
