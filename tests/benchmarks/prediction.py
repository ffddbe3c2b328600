"""How well the virtual clock, given a profiled table, predicts the real one. It needs the corpus.

Load is the share of what one engine finishes in full runs. Both clocks get the same arrivals. A
machine's speed drifts, so each round profiles afresh, and the errors of all rounds are shown.
"""

import os
import statistics
from pathlib import Path

from mldev import harness

MODELS = (
    "detection",
    "face_landmark",
    "mobilenet_v2_1.0_224_quant",
    "movenet_single_pose_lightning_ptq",
)
LOADS = (0.3, 0.7)
MAX_BATCHES = 4
SECONDS = 8
ROUNDS = 3
TARGETS = {"throughput": 0.10, "p50": 0.25, "p99": 0.25}


def figures(path, clock, timing, rate, seed):
    scenario = harness.Scenario(
        clock=clock,
        duration=SECONDS + 0.5,
        warmup=0.5,
        seed=seed,
        models=[harness.ModelSpec(source=path, max_batches=MAX_BATCHES, timing=timing)],
        streams=[harness.Stream(model=path.stem, arrivals=harness.Poisson(rate))],
    )
    report = harness.run(scenario)
    assert report.passed, "outputs differ from solo runs"
    total = report.total
    return {"throughput": total.throughput, "p50": total.latency.p50, "p99": total.latency.p99}


def one_round(path, load, seed):
    """The time of a lone run, and each figure's relative error."""
    table = harness.profile(path, batches=range(1, MAX_BATCHES + 1))
    rate = load * MAX_BATCHES / table.seconds(MAX_BATCHES)
    real = figures(path, "real", None, rate, seed)
    virtual = figures(path, "virtual", table, rate, seed)
    return table.seconds(1), {name: virtual[name] / real[name] - 1 for name in TARGETS}


def main():
    if "MLDEV_MODEL_DIR" not in os.environ:
        print("skipped: MLDEV_MODEL_DIR is not set")
        return
    print("Error of the virtual clock: median (each round). Targets: 10% throughput, 25% latency")
    for path in (Path(os.environ["MLDEV_MODEL_DIR"], "wide", f"{name}.tflite") for name in MODELS):
        for load in LOADS:
            rounds = [one_round(path, load, seed) for seed in range(ROUNDS)]
            times = ", ".join(f"{seconds * 1e3:.1f}" for seconds, _ in rounds)
            print(f"{path.stem} at {load:.0%} load, profiled at {times} ms a run")
            for name, target in TARGETS.items():
                errors = [errors[name] for _, errors in rounds]
                median, each = statistics.median(errors), " ".join(f"{e:+.0%}" for e in errors)
                verdict = "met" if abs(median) <= target else "MISSED"
                print(f"  {name:10} {median:+5.0%} ({each}) {verdict}", flush=True)


if __name__ == "__main__":
    main()
