"""The real clock. Nothing here depends on how fast the machine is."""

import asyncio
import itertools
import time

import numpy as np
import pytest

from mldev import Graph, StateError, TensorInfo, ValidationError, faults, harness
from mldev.demo import tones_model
from mldev.harness import ClosedLoop, Constant, Replay
from mldev.harness.runners import live
from mldev.harness.runners.cases import agrees
from support.scenarios import run

ROW = [TensorInfo((1, 4), "float32")]


def real(source, arrivals, duration=0.2, **settings):
    scenario = harness.Scenario(
        clock="real",
        duration=duration,
        models=[harness.ModelSpec(name="m", source=source)],
        streams=[harness.Stream(model="m", arrivals=arrivals)],
    )
    return harness.with_settings(scenario, settings)


def test_real_kernels_are_checked_against_solo_runs():
    report = run(real(tones_model(), Constant(100), burst=4, batches=2, engines=2))
    assert report.total.completed == report.outputs.checked == 80
    assert report.passed
    model = report.models[0]
    assert model.runs * model.mean_batches == pytest.approx(160)
    assert model.mean_batches >= 8
    assert 0 < report.utilization <= 1


def test_corrupted_outputs_are_caught():
    report = run(real(tones_model(), Constant(200), faults=[faults.Corrupt(times=3)]))
    assert (report.outputs.wrong, report.total.errors) == (3, {"INVALID_OUTPUT": 3})
    assert not report.passed


def test_a_false_promise_of_independent_rows_is_caught():
    graph = Graph.from_function(lambda x: x / x.max(), ROW, ROW)
    assert run(real(graph, Constant(20), burst=8)).outputs.wrong == 0
    assert run(real(graph, Constant(20), burst=8, merge=True)).outputs.wrong > 0


def test_a_model_that_never_repeats_can_go_unchecked():
    calls = itertools.count()

    async def count(x):
        return x + np.float32(next(calls))

    graph = Graph.from_function(count, ROW, ROW)
    assert run(real(graph, Constant(20))).outputs.wrong == 4
    assert run(real(graph, Constant(20), check_outputs=False)).passed


def test_each_size_is_run_before_the_clock_starts():
    sizes = []
    graph = Graph.from_function(lambda x: sizes.append(len(x)) or x, ROW, ROW)
    settings = {"merge": True, "max_batches": 6, "batches": 2, "check_outputs": False}
    report = run(real(graph, Replay([0]), 1.0, faults=[faults.Fail(times=1)], **settings))
    assert sizes[:3] == [2, 4, 6]
    assert (report.total.offered, report.total.failed) == (1, 1)


def test_given_inputs_are_sent():
    seen = set()
    text = [TensorInfo((1,), object)]
    graph = Graph.from_function(lambda words: seen.update(words) or list(words), text, text)
    assert run(real(graph, ClosedLoop(2, 0.05), inputs=[["a", "b", "c"]])).passed
    assert seen == {"a", "b", "c"}
    with pytest.raises(ValidationError, match=r"models\[0\].inputs: .* give typical samples"):
        run(real(graph, Constant(20)))
    with pytest.raises(ValidationError, match=r"models\[0\].inputs: expected samples of int8"):
        run(real(tones_model(), Constant(20), inputs=[np.zeros((2, 3))]))


def test_a_late_generator_is_reported_and_its_lateness_counts(monkeypatch):
    stalls_the_loop = Graph.from_function(lambda x: time.sleep(0.03) or x, ROW, ROW, blocking=False)
    scenario = real(stalls_the_loop, Replay([0, 0.01]), 0.011, check_outputs=False)
    report = run(scenario)
    assert report.total.latency.max >= 0.05  # Sent 20 ms late, and then 30 ms of its own.
    assert report.generator.lag.max >= 0.02

    monkeypatch.setattr(live, "_GRACE_NS", 0)
    report = run(real(None, Constant(2e6), 0.05))
    assert report.total.errors["NOT_SENT"] > 0
    assert "fell behind" in report.warnings[0]


def test_a_crash_and_a_hang_both_end():
    crashed = run(real(None, Constant(100), faults=[faults.Crash(after=5)], merge=False)).total
    assert (crashed.completed, crashed.errors) == (5, {"DEVICE_FAULT": 15})
    hung = run(real(None, Constant(100), faults=[faults.Hang()], op_timeout=0.02)).total
    assert hung.errors == {"TIMEOUT": 20}


async def test_inside_an_event_loop_it_needs_a_thread():
    scenario = real(None, Constant(100), 0.02)
    with pytest.raises(StateError, match="to_thread"):
        harness.run(scenario)
    assert (await asyncio.to_thread(run, scenario)).total.completed == 2


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "same"),
    [
        ([1, 100], [2, 100], "int8", False),
        ([1e-6, 100], [0, 100], "float32", True),
        ([1, 100], [0, 100], "float32", False),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1.00001], "float32", True),
        ([np.nan, 1], [0, 1], "float32", False),
        ([np.inf, 5], [np.inf, 1], "float32", False),
        ([1.001], [1], "float16", True),
        (["a"], ["b"], object, False),
    ],
)
def test_what_counts_as_the_same_output(actual, expected, dtype, same):
    assert agrees(np.array(actual, dtype), np.array(expected, dtype)) is same
