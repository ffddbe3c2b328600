"""Small scenarios whose figures can be worked out by hand."""

import json
import tracemalloc

import pytest

from mldev import ValidationError, faults, harness
from mldev.demo import tones_model
from mldev.harness import ClosedLoop, Constant, OnOff, Poisson, Replay, Slo
from mldev.timing import Linear, Roofline, Table
from support.scenarios import run, simple, write


def test_an_idle_device_gives_the_service_time():
    report = run(simple(Constant(500), 1))
    total = report.total
    assert (total.offered, total.completed, total.throughput) == (500, 500, 500)
    assert total.latency.p50 == total.latency.max == 1e-3
    assert total.queue_wait.max == 0
    assert (report.utilization, report.queue_pairs[0].mean_depth) == (0.5, 0.5)
    assert report.slo_met is None
    assert report.passed


def test_a_run_that_ends_frees_room_for_an_arrival_in_the_same_instant():
    assert run(simple(Constant(1000), 1, queue_size=1)).total.rejected == 0


def test_warm_up_is_left_out():
    report = run(simple(Replay([0] * 50 + [0.6, 0.7]), 1, warmup=0.5))
    assert (report.total.offered, report.total.latency.max) == (2, 1e-3)
    assert (report.models[0].runs, report.queue_pairs[0].max_depth) == (2, 1)
    assert report.utilization == pytest.approx(0.004)


def test_ops_that_drain_after_the_duration_do_not_raise_the_throughput():
    total = run(simple(Constant(3000), 1, queue_size=10_000)).total
    assert (total.completed, total.throughput) == (3000, 1000)


def test_bursts_merge_and_the_part_that_does_not_fit_is_rejected():
    scenario = simple(Constant(10), 1, burst=7, batches=2, max_batches=8, queue_size=10)
    assert run(scenario).models[0].batch_sizes == {6: 10, 8: 10}
    total = run(simple(Replay([0, 0]), 1, burst=7, queue_size=10)).total
    assert (total.completed, total.rejected) == (10, 4)


def test_max_wait_trades_latency_for_batch_size():
    report = run(simple(Constant(250), 1.2, max_batches=8, max_wait=0.009))
    assert report.models[0].batch_sizes == {3: 100}
    assert report.total.latency.max == 0.010


def test_on_off_is_silent_between_bursts():
    stream = run(simple(OnOff(500, on=1, off=4), 10)).streams[0]
    busy = [k for k, mean in enumerate(stream.mean_latency_series) if mean is not None]
    assert busy == [*range(10), *range(50, 60)]
    assert stream.offered == pytest.approx(1000, rel=0.1)


def test_a_client_waits_for_room_and_the_wait_counts():
    total = run(simple(ClosedLoop(4), 1, queue_size=1, warmup=0.1)).total
    assert (total.rejected, total.throughput) == (0, pytest.approx(1000, abs=2))
    assert total.latency.p50 == 4e-3


def test_a_replay_runs_to_its_end_or_says_what_it_left_out():
    assert run(simple(Replay([3, 1, 2], speed=2))).total.completed == 3
    report = run(simple(Replay([1, 2, 3]), 1.5))
    assert report.total.completed == 1
    assert "2 replayed arrivals come after" in report.warnings[0]


def test_loss_misses_an_slo_whose_latency_is_fine():
    overloaded = simple(Constant(2000), 1, slo=Slo(p99=0.1), queue_size=4)
    stream = run(overloaded).streams[0]
    assert [(check.metric, check.met) for check in stream.slo] == [("p99", True), ("loss", False)]
    assert run(harness.with_settings(overloaded, {"slo.max_loss": 0.6})).slo_met


def test_an_slo_with_nothing_to_measure_is_missed():
    report = run(simple(Poisson(1e-6), 1, slo=Slo(p99=1)))
    assert (report.slo_met, report.total.latency.p99) == (False, None)


@pytest.mark.parametrize(
    ("rule", "errors"),
    [
        (faults.Fail(after=10, times=5), {"DEVICE_FAULT": 5}),
        (faults.Delay(0.006, times=3), {"TIMEOUT": 3}),
        (faults.Hang(after=40), {"TIMEOUT": 60}),
        (faults.Crash(after=30), {"DEVICE_FAULT": 70}),
    ],
)
def test_faults_fail_ops_and_miss_the_slo(rule, errors):
    report = run(simple(Constant(100), 1, slo=Slo(), faults=[rule], op_timeout=0.005))
    assert (report.total.errors, report.slo_met) == (errors, False)


def test_a_seed_repeats_and_another_stream_does_not_move_it():
    scenario = simple(Poisson(500), 1, Linear(1e-3, jitter=0.3))
    assert run(scenario) == run(scenario)
    assert run(scenario).total != run(harness.with_settings(scenario, {"seed": 1})).total
    crowded = harness.with_settings(scenario, {"streams": scenario.streams * 2})
    first, second = run(crowded).streams
    assert (first.name, second.name) == ("m#0", "m#1")
    assert first.offered == run(scenario).total.offered != second.offered


def test_replications_pool_their_seeds_and_give_intervals():
    alone = [run(simple(Poisson(600), 1, seed=seed)).total for seed in (5, 6)]
    shares = []
    pooled = run(simple(Poisson(600), 1, seed=5, replications=2), progress=shares.append).total
    assert pooled.offered == alone[0].offered + alone[1].offered
    assert pooled.throughput == pytest.approx((alone[0].throughput + alone[1].throughput) / 2)
    gap = abs(alone[0].latency.p99 - alone[1].latency.p99)
    assert pooled.confidence["p99"] == pytest.approx(12.706 * gap / 2, rel=1e-3)
    assert alone[0].confidence == {}
    assert sum(shares) == pytest.approx(1)


def test_a_model_file_gives_its_cost_and_must_fit_its_timing():
    roofline = Roofline(macs_per_second=1e6, bytes_per_second=1e12)
    one, four = (
        run(simple(Constant(0.1), 1, roofline, source=tones_model(), max_batches=4, batches=n))
        for n in (1, 4)
    )
    assert four.total.service.mean == pytest.approx(4 * one.total.service.mean, rel=1e-3)
    with pytest.raises(ValidationError, match=r"models\[0\].timing: the table covers 1 to 2"):
        run(simple(Constant(1), 1, Table({1: 1e-3, 2: 2e-3}), max_batches=4))
    with pytest.raises(ValidationError, match=r"streams\[0\].batches: expected 1 to 1"):
        run(simple(Constant(1), 1, batches=2))


@pytest.mark.parametrize("seconds", [0, 1e-9])
def test_a_closed_loop_that_could_never_end_is_refused(seconds):
    with pytest.raises(ValidationError, match="could never end"):
        run(simple(ClosedLoop(64), 3600, Linear(seconds), max_batches=64))


def test_a_deep_queue_over_a_year_overflows_nothing():
    report = run(simple(Replay([0] * 1000), 3e7, Linear(3e4)))
    assert report.queue_pairs[0].mean_depth == pytest.approx(500.5)
    with pytest.raises(ValidationError, match="centuries"):
        run(simple(Replay([0] * 1000), 1, Linear(1e9)))


def test_memory_does_not_grow_with_the_length():
    def peak(duration):
        tracemalloc.start()
        run(simple(Poisson(30_000), duration, max_batches=64))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4) < 1.2 * peak(0.4)


def test_a_path_runs_and_its_trace_has_every_op(tmp_path):
    report = run(write(tmp_path), trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(e["args"]["ops"] for e in events if e["ph"] == "X") == report.total.completed > 1000
