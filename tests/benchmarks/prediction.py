"""How well the virtual clock, given a profiled table, predicts the real one. It needs the corpus.

Load is the share of what one engine finishes in full runs. Both clocks get the same arrivals. A
machine's speed drifts, so each round profiles afresh, and the errors of all rounds are shown.
Other work on the machine spoils the comparison, so its share of the CPUs is shown too.
Name models to try only those: `python -m benchmarks.prediction person_detect`.
"""

import os
import statistics
import sys
import time
from pathlib import Path

import psutil

from mldev import harness

MODELS = (
    "kws_ref_model_float32",
    "person_detect",
    "face_detection_front",
    "mobilenet_v2_1.0_224_quant",
    "movenet_single_pose_lightning_ptq",
)
LOADS = (0.3, 0.7)
MAX_BATCHES = 4
SECONDS = 8
ENOUGH_OPS = 12_000
ROUNDS = 5
TARGETS = {"throughput": 0.10, "p50": 0.15, "p99": 0.15}


def figures(path, clock, timing, rate, seed):
    scenario = harness.Scenario(
        clock=clock,
        duration=min(SECONDS, ENOUGH_OPS / rate) + 0.5,
        warmup=0.5,
        seed=seed,
        models=[harness.ModelSpec(source=path, max_batches=MAX_BATCHES, timing=timing)],
        streams=[harness.Stream(model=path.stem, arrivals=harness.Poisson(rate))],
    )
    report = harness.run(scenario)
    assert report.passed, "outputs differ from solo runs"
    total = report.total
    return {"throughput": total.throughput, "p50": total.latency.p50, "p99": total.latency.p99}


def one_round(path, seed):
    """The time of a lone run, and each figure's relative error at each load."""
    table, errors = harness.profile(path, max_batches=MAX_BATCHES), {}
    for load in LOADS[:: -1 if seed % 2 else 1]:
        rate = load * MAX_BATCHES / table.seconds(MAX_BATCHES)
        real = figures(path, "real", None, rate, seed)
        virtual = figures(path, "virtual", table, rate, seed)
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
        path = Path(os.environ["MLDEV_MODEL_DIR"], "wide", f"{model}.tflite")
        began, used = time.monotonic(), others_cpu_seconds()
        rounds = [one_round(path, seed) for seed in range(ROUNDS)]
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
