"""What a report says of its setup and of a missed term, in runs that can be worked out by hand."""

import attrs
import numpy as np
import pytest

from mldev.harness import Constant, ModelSpec, OnOff, Replay, Slo, Stream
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
    assert (found.ops, found.share, found.spells, found.rate) == (5, 1, [(42, 43)], 10)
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
