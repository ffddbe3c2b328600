"""What a report says of its setup and of a missed term, in runs that can be worked out by hand."""

import attrs
import numpy as np
import pytest

from mldev.harness import Constant, ModelSpec, OnOff, Poisson, Replay, Slo, Stream
from mldev.harness.report.recorder import Moments
from mldev.timing import Linear
from support.scenarios import run, simple


def offenders(scenario, stream=0):
    (check,) = [check for check in run(scenario).streams[stream].slo if not check.met]
    return check.offenders


def parts(**seconds):
    return pytest.approx(dict.fromkeys(["link", "queue", "run", "order", "host"], 0) | seconds)


def test_slow_ops_of_a_burst_were_in_the_queue():
    # Of ten ops at once, the last five wait for 5 to 9 runs.
    found = offenders(simple(Replay([1, *[42.5] * 10, 80]), 100, slo=Slo(max=5.5e-3)))
    assert (found.ops, found.share, found.spells, found.rate) == (
        5,
        1,
        [(42.5, 42.5)],
        pytest.approx(10),
    )
    assert found.time_spent == parts(queue=7e-3, run=1e-3)


def test_a_quick_op_behind_a_slow_one_was_waiting_for_it():
    scenario = simple(Replay([0.1]), 10, slo=Slo(max=0.01), engines=2)
    scenario = attrs.evolve(
        scenario,
        models=[*scenario.models, ModelSpec(name="slow", timing=Linear(0.5))],
        streams=[*scenario.streams, Stream(model="slow", arrivals=Replay([0]))],
    )
    assert offenders(scenario).time_spent == parts(run=1e-3, order=0.399)


def test_slow_ops_behind_a_link_were_on_it():
    links = {"transfer_in": Linear(0.01), "transfer_out": Linear(0.002)}
    scenario = simple(Replay([1] * 4), 10, slo=Slo(max=0.03), **links)
    # The last two of four cross after 30 and 40 ms.
    assert offenders(scenario).time_spent == parts(link=0.037, run=1e-3)
    report = run(scenario)
    assert report.links == pytest.approx({"in": 0.004, "out": 0.0008})
    assert (report.total.link.max, report.total.queue_wait.max) == (0.042, 0)


def test_losses_are_placed_in_each_burst_after_the_warmup():
    scenario = simple(OnOff(3000, on=0.1, off=0.4), 2, slo=Slo(), queue_size=4, warmup=0.5)
    found = offenders(scenario)
    assert {round(start // 0.5) for start, _ in found.spells} == {1, 2, 3}
    assert all((end - 1e-9) % 0.5 < 0.1 for _, end in found.spells)
    assert found.rate == pytest.approx(3000, rel=0.15)


def hour_with_bursts(*starts, ops=400):
    """Five ops a second, and `ops` more in the 2 s from each start."""
    rng = np.random.default_rng(0)
    bursts = [rng.uniform(start, start + 2, ops) for start in starts]
    return np.concatenate([rng.uniform(0, 3600, 18_000), *bursts])


@pytest.mark.parametrize(
    ("starts", "settings"),
    [
        ([1000], {}),
        ([1000], {"replications": 2}),
        ([1000], {"speed": 2}),
        ([1000], {"queue_size": 4}),
        ([500, 520, 3000], {}),
        (range(100, 3600, 170), {}),
    ],
)
def test_short_bursts_in_a_long_log_are_found_with_their_load(starts, settings):
    replay, speed = Replay(hour_with_bursts(*starts)), settings.get("speed", 1)
    found = offenders(simple(replay, None, Linear(0.02 / speed), Slo(p99=0.3), **settings))
    expected = np.add.outer(starts, [0, 2]) / speed
    assert np.array(found.spells) == pytest.approx(expected, abs=0.6)
    assert found.rate == pytest.approx(205 * speed, rel=0.15)


def test_the_peak_shows_a_burst_whose_backlog_lasted_for_minutes():
    found = offenders(simple(Replay(hour_with_bursts(1000)), None, Linear(0.16), Slo(p99=5)))
    assert found.rate < 7
    assert found.peak == pytest.approx((1000, 1002), abs=0.5)
    assert found.peak_rate == pytest.approx(205, rel=0.15)


@pytest.mark.parametrize("rate", [150, 250])
def test_the_peak_has_the_load_that_made_a_backlog_and_not_the_capacity(rate):
    times = np.append(np.arange(0, 200, 1 / 50), np.arange(20, 30, 1 / (rate - 50)))
    found = offenders(simple(Replay(times), None, Linear(0.01), Slo(p99=0.1), queue_size=4096))
    assert (found.rate, found.peak_rate) == pytest.approx((100, rate), rel=0.02)
    assert found.peak == pytest.approx((20, 30), abs=0.3)


def test_the_load_includes_other_streams():
    scenario = simple(Constant(100), 100, slo=Slo(max=0.1))
    flood = Stream(model="m", arrivals=Replay(np.arange(50, 50.2, 1e-3)), burst=4)
    found = offenders(attrs.evolve(scenario, streams=[*scenario.streams, flood]))
    ((start, end),) = found.spells
    assert 50 < start < 50.2 < end
    assert found.rate == pytest.approx(100 + 4000 * (50.2 - start) / (end - start), rel=0.01)


def test_bursts_of_one_instant_are_not_joined():
    found = offenders(simple(Replay([0, *[5, 95] * 10, 100]), slo=Slo(max=5e-3)))
    assert (found.spells, found.rate) == ([(5, 5), (95, 95)], pytest.approx(10))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_log", [False, True])
def test_chance_makes_no_spells(seed, is_log):
    times = np.random.default_rng(seed).uniform(0, 100, 10_000)
    arrivals = Replay(times) if is_log else Poisson(100)
    found = offenders(simple(arrivals, 100, Linear(2e-3, jitter=1), Slo(p99=0.009), seed=seed))
    ((start, end),) = found.spells
    assert end - start > 80
    assert found.rate == pytest.approx(100, rel=0.05)


def test_many_moments_are_thinned_evenly():
    singly, at_once, few = Moments(), Moments(), Moments()
    for time in range(20_000):
        singly.add_one(time, 2)
    for times in np.split(np.arange(20_000, 100_000), 16):
        at_once.add(times)
    few.add(np.arange(100_000, 101_000))
    singly.merge(at_once)
    singly.merge(few)
    kept = singly.sorted()
    assert singly.count == 121_000
    assert 2000 < kept.size <= 4096
    assert np.histogram(kept, [0, 20_000, 100_000, 101_000])[0] / kept.size == pytest.approx(
        np.array([40, 80, 1]) / 121, abs=1e-3
    )


@pytest.mark.parametrize(
    ("times", "held", "queue"),
    [
        ([1], 0.05, 0.05),
        ([1, 1.02], 0.02, 0.02),  # The second fills the run, and is not slow.
        ([1] * 40, 0, 0.0145),  # Full runs wait only for the engine.
    ],
)
def test_the_wait_for_a_fuller_run_is_told_from_the_wait_for_an_engine(times, held, queue):
    found = offenders(simple(Replay(times), 2, slo=Slo(max=0.01), max_batches=2, max_wait=0.05))
    assert (found.batching_wait, found.time_spent["queue"]) == pytest.approx((held, queue))


def test_the_wait_for_a_fuller_run_does_not_count_while_the_engine_is_busy():
    slo = Slo(p99=0.015)
    found = offenders(simple(Constant(1000), 1, Linear(0.01), slo, max_batches=32, max_wait=0.01))
    assert found.batching_wait < 0.002 < 0.007 < found.time_spent["queue"]


@pytest.mark.parametrize(
    ("times", "peak_rate", "peak_window"),
    [
        ([0, 0.8, 0.9, 1.1, 1.2, 2.1], 4, 1),  # Across the edge of a second.
        ([0, 0.5, 1, 1.5], 4 / 1.5, 1.5),
        ([0, 0.1, 0.2], 15, 0.2),
        ([0, 50], 2 / 50, 50),
        (np.arange(100) / 10 + 7, 100 / 9.9, 9.9),
    ],
)
def test_a_logs_peak_is_its_busiest_window_and_never_below_its_mean(times, peak_rate, peak_window):
    log = run(simple(Replay(times))).streams[0].log
    assert (log.peak_rate, log.peak_window) == pytest.approx((peak_rate, peak_window))
    assert log.peak_rate >= log.mean_rate


def test_the_arrival_rate_counts_ops_that_were_lost():
    report = run(simple(Constant(4000), 1, queue_size=4, warmup=0.5, replications=2))
    assert report.streams[0].arrival_rate_series == [4000] * 100


def test_the_highest_depth_shows_a_burst_that_the_mean_hides():
    scenario = simple(Replay([10.5] * 20), 100, Linear(0.1), replications=2)
    (queue,) = run(scenario).queue_pairs
    assert queue.max_depth_series[9:14] == [0, 20, 15, 5, 0]
    assert queue.depth_series[10] == pytest.approx(9)


def test_a_log_is_described_as_it_was_recorded():
    times = np.concatenate([np.arange(0, 6001, 10), np.linspace(600, 659, 594)])
    (stream,) = run(simple(Replay(times, speed=4))).streams
    assert stream.arrivals == {"kind": "replay", "speed": 4}
    log = stream.log
    assert (log.path, log.rows, log.span, log.peak_window) == (None, 1195, 6000, 60)
    assert (log.mean_rate, log.peak_rate) == (1195 / 6000, 10)


@pytest.mark.parametrize(("per_unit", "warnings"), [(0, 1), (1e-6, 0)])
def test_lengths_that_take_no_time_are_pointed_out(per_unit, warnings):
    report = run(simple(Replay([0, 1], lengths=[5, 9000]), per_unit=per_unit))
    assert ["per_unit" in warning for warning in report.warnings] == [True] * warnings
