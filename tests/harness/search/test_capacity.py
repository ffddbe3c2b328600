from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mldev import ValidationError, harness
from mldev.harness import ClosedLoop, Constant, Poisson, Replay, Slo
from mldev.timing import Linear, Table
from support.scenarios import simple


def plan(scenario, **options):
    with ThreadPoolExecutor(1) as executor:
        return harness.plan(scenario, executor=executor, **options)


@pytest.mark.parametrize("start", [30, 900, 20_000])
def test_the_highest_rate_is_found_from_any_start(start):
    found = plan(simple(Constant(start), 0.5, slo=Slo(max=1e-3)))
    assert 1000 / 1.0125 <= found.pick.settings["streams[0].arrivals.rate"] <= 1000
    assert [report.seed for report in found.confirmations] == [1, 2, 3]
    assert found.deterministic
    rates = [point.rate for point in found.curve]
    assert rates == sorted(rates)
    assert rates[0] < 300 < 1200 < rates[-1]


def test_the_highest_rate_agrees_with_md1():
    # A mean of 1.5 services is reached at half load.
    found = plan(simple(Poisson(400), 20, slo=Slo(mean=1.5e-3)), confirm=1)
    assert found.pick.rate == pytest.approx(500, rel=0.05)
    assert not found.deterministic


def test_a_short_run_does_not_recommend_more_than_the_device_can_do():
    # In one second, the backlog of 1,130 ops/s on a device that does 1,000 still meets this p99.
    scenario = simple(Poisson(1100), 1, slo=Slo(p99=0.2))
    report = harness.run(scenario)
    assert report.total.latency.p99 < 0.2
    assert "still filling" in report.warnings[0]
    assert 900 < plan(scenario).pick.settings["streams[0].arrivals.rate"] <= 1000
    assert plan(scenario, vary={"engines": [1, 2]}).pick.settings == {"engines": 2}


@pytest.mark.parametrize("arrivals", [Poisson(850), Replay(np.sqrt(np.arange(3000) / 750))])
def test_a_busy_queue_or_a_replayed_ramp_is_not_called_growing(arrivals):
    for seed in range(10):
        scenario = harness.with_settings(simple(arrivals, 2), {"seed": seed})
        assert not harness.run(scenario).queue_pairs[0].growing


def test_closed_loops_gain_clients_and_replays_speed():
    found = plan(simple(ClosedLoop(1), 0.1, slo=Slo(max=6.5e-3)))
    assert found.pick.settings == {"streams[0].arrivals.clients": 6}
    found = plan(simple(Replay(np.arange(200) / 100), 2, slo=Slo(max=1e-3)))
    assert found.pick.settings["streams[0].arrivals.speed"] == pytest.approx(10, rel=0.0125)
    assert found.pick.report.total.offered == 200


def test_only_the_named_stream_is_raised():
    scenario = simple(Constant(400), 0.5, slo=Slo(), queue_size=4)
    scenario = harness.with_settings(scenario, {"streams": scenario.streams * 2})
    found = plan(scenario, streams=["m#1"])
    assert found.pick.settings == {"streams[1].arrivals.rate": pytest.approx(600, rel=0.03)}


def test_a_target_that_load_cannot_break_ends_with_a_warning():
    found = plan(simple(Constant(500), 0.2, slo=Slo(p50=1, max_loss=1), queue_size=4))
    assert "still held" in found.warnings[0]


def test_the_smallest_configuration_has_the_fewest_engines():
    scenario = simple(Constant(2500), 0.4, Linear(1e-3, 4e-4), slo=Slo(p99=0.01))
    found = plan(scenario, vary={"max_batches": [8, 1, 2, 4], "engines": range(1, 5)})
    # An engine does n / (1 + 0.4 n) ops a millisecond: 1.9 at most, and 1.25 from n = 2.5.
    assert found.pick.settings == {"engines": 2, "max_batches": 4}
    assert len(found.configurations) == 16


@pytest.mark.parametrize(("concurrent", "pick"), [(False, None), (True, {"engines": 2})])
def test_engines_help_only_if_runs_can_overlap(concurrent, pick):
    timing = Table({1: 0.02}, concurrent=concurrent)
    found = plan(simple(Poisson(70), 20, timing, Slo(p99=0.15)), vary={"engines": [1, 2, 3]})
    assert (found.pick and found.pick.settings) == pick


def test_a_pick_that_was_lucky_is_dropped():
    lucky = 0
    scenario = simple(Poisson(500), 0.1, slo=Slo(), queue_size=3)
    while not harness.run(harness.with_settings(scenario, {"seed": lucky})).passed:
        lucky += 1
    scenario = harness.with_settings(scenario, {"seed": lucky})
    assert plan(scenario, vary={"queue_size": [3, 64]}, confirm=0).pick.settings["queue_size"] == 3
    found = plan(scenario, vary={"queue_size": [3, 64]}, confirm=10)
    assert found.pick.settings == {"queue_size": 64}
    assert [point.settings for point in found.unconfirmed] == [{"queue_size": 3}]


@pytest.mark.parametrize("vary", [None, {"engines": [1, 2]}])
@pytest.mark.parametrize("arrivals", [Constant(1000), ClosedLoop(4), Replay(np.arange(300) / 1e3)])
def test_nothing_qualifies(arrivals, vary):
    found = plan(simple(arrivals, 0.5, slo=Slo(p50=1e-4)), vary=vary)
    assert found.pick is None
    assert found.curve


@pytest.mark.parametrize(
    ("slo", "options", "message"),
    [
        (None, {}, "a plan needs a target"),
        (Slo(), {"streams": ["n"]}, "there is no stream 'n'"),
        (Slo(), {"confirm": -1}, "confirm: expected"),
        (Slo(), {"vary": {"engines": []}}, "vary: expected 1 to 10,000 combinations"),
        (Slo(), {"vary": {"seed": range(10**12)}}, "vary: expected 1 to 10,000 combinations"),
        (Slo(), {"vary": {"engines": [1], "device.engines": [2]}}, "each field once"),
        (Slo(), {"vary": {"engines": [1, 0]}}, "device.engines: expected"),
        (Slo(), {"vary": {"engines": 3}}, "vary: expected a list of values for each field"),
    ],
)
def test_bad_arguments(slo, options, message):
    with pytest.raises(ValidationError, match=message):
        plan(simple(Constant(10), 1, slo=slo), **options)
