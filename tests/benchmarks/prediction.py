"""How well the virtual clock, given a profiled table, predicts the real one. It needs the corpus.

Load is the share of what one engine finishes in full runs. Both clocks get the same arrivals.
A machine's speed drifts within seconds, and at high load latency follows it steeply. So a round's
profile and its real runs take turns, and meet the same machine. Every round is shown and counted.
Other work on the machine spoils the comparison, so its share of the CPUs is shown too.
Name models to try only those: `python -m benchmarks.prediction person_detect`.
"""

import os
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from mldev import harness
from mldev.harness.report.summary import summarize
from mldev.harness.runners.books import Books
from mldev.harness.runners.live import RealRunner
from mldev.harness.runners.models import GraphCache, load_models
from mldev.loaders import load_graph

MODELS = (
    "kws_ref_model_float32",
    "person_detect",
    "mbnet96_0.25_q",
    "face_landmark",
    "face_detection_front",
    "mobilenet_v2_1.0_224_quant",
    "movenet_single_pose_lightning_ptq",
)
LOADS = (0.3, 0.7)
MAX_BATCHES = 4
ROUNDS = 5
TURNS = 8
# Of real runs, for each load and round.
SECONDS = 8
ENOUGH_OPS = 12_000
WARMUP = 0.05
TARGETS = {"throughput": 0.10, "p50": 0.15, "p99": 0.15}


def load_test(graph, rate, seed):
    """Each turn is one replication."""
    return harness.Scenario(
        clock="real",
        duration=min(SECONDS, ENOUGH_OPS / rate) / TURNS + WARMUP,
        warmup=WARMUP,
        seed=seed * TURNS,
        replications=TURNS,
        models=[harness.ModelSpec(source=graph, max_batches=MAX_BATCHES)],
        streams=[harness.Stream(model=graph.name, arrivals=harness.Poisson(rate))],
    )


def replicate(scenario, index):
    """As `harness.run` does, which cannot pause between replications."""
    loaded, books = load_models(scenario, GraphCache()), Books(scenario, lambda share: None)
    return RealRunner(scenario, loaded, scenario.seed + index, books, None).run()


def profile_in_turn_with(graph, scenarios):
    """One default profile, which stands still for each real replication. Also their reports."""
    recorders, done = [[] for _ in scenarios], 0.0

    def take_turn(share):
        nonlocal done
        done += share
        while (turn := len(recorders[0])) + 0.5 <= done * TURNS:
            for index in range(len(scenarios))[:: -1 if turn % 2 else 1]:
                recorders[index].append(thread.submit(replicate, scenarios[index], turn).result())

    with ThreadPoolExecutor(1) as thread:  # This one has the profile's event loop.
        table = harness.profile(graph, max_batches=MAX_BATCHES, progress=take_turn)
    return table, list(map(summarize, scenarios, map(iter, recorders)))


def figures(report):
    total = report.total
    return {"throughput": total.throughput, "p50": total.latency.p50, "p99": total.latency.p99}


def one_round(graph, seed):
    """The time of a lone run, and each figure's relative error at each load."""
    full_run = harness.profile(graph, batches=[MAX_BATCHES], seconds=0.25).spread[MAX_BATCHES]
    capacity = MAX_BATCHES / statistics.fmean(full_run)
    scenarios = [load_test(graph, load * capacity, seed) for load in LOADS]
    (table, reports), errors = profile_in_turn_with(graph, scenarios), {}
    for load, scenario, report in zip(LOADS, scenarios, reports, strict=True):
        assert report.passed, "outputs differ from solo runs"
        predicted = harness.with_settings(scenario, {"clock": "virtual", "device.timing": table})
        real, virtual = figures(report), figures(harness.run(predicted))
        errors |= {(load, name): virtual[name] / real[name] - 1 for name in TARGETS}
    return table.seconds(1), errors


def others_cpu_seconds():
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "steal", 0) - time.process_time()


def main():
    if "MLDEV_MODEL_DIR" not in os.environ:
        print("skipped: MLDEV_MODEL_DIR is not set")
        return
    print("Error of the virtual clock: median (each round). Targets: 10% throughput, 15% latency")
    for model in sys.argv[1:] or MODELS:
        graph = load_graph(Path(os.environ["MLDEV_MODEL_DIR"], "wide", f"{model}.tflite"))
        began, used = time.monotonic(), others_cpu_seconds()
        rounds = [one_round(graph, seed) for seed in range(ROUNDS)]
        others = (others_cpu_seconds() - used) / (time.monotonic() - began)
        times = ", ".join(f"{seconds * 1e3:.2f}" for seconds, _ in rounds)
        print(
            f"{model}, profiled at {times} ms a run, while other work kept {others:.1f} CPUs busy"
        )
        for load in LOADS:
            for name, target in TARGETS.items():
                errors = [errors[load, name] for _, errors in rounds]
                median, each = statistics.median(errors), " ".join(f"{e:+.0%}" for e in errors)
                verdict = "met" if abs(median) <= target else "MISSED"
                print(f"  {load:.0%} load {name:10} {median:+5.0%} ({each}) {verdict}", flush=True)


if __name__ == "__main__":
    main()
