"""How well the virtual clock, given a profiled table, predicts the real one. It needs the corpus.

Load is the share of what one engine finishes in full runs. Both clocks get the same arrivals.
"""

import os
from pathlib import Path

from mldev import harness

MODELS = ("core/vww_96_int8.tflite", "core/pretrainedResnet_quant.tflite")
LOADS = (0.3, 0.7)
MAX_BATCHES = 4
SECONDS = 20
TARGETS = {"throughput": 0.10, "p50": 0.25, "p99": 0.25}


def figures(path, table, rate, clock):
    scenario = harness.Scenario(
        clock=clock,
        duration=SECONDS + 1,
        warmup=1,
        models=[
            harness.ModelSpec(
                source=path,
                max_batches=MAX_BATCHES,
                timing=table if clock == "virtual" else None,
            )
        ],
        streams=[harness.Stream(model=path.stem, arrivals=harness.Poisson(rate))],
    )
    report = harness.run(scenario)
    assert report.passed, "outputs differ from solo runs"
    total = report.total
    values = {"throughput": total.throughput, "p50": total.latency.p50, "p99": total.latency.p99}
    return values, report.generator and report.generator.fell_behind


def main():
    if "MLDEV_MODEL_DIR" not in os.environ:
        print("skipped: MLDEV_MODEL_DIR is not set")
        return
    print("virtual / real (error); latencies in ms. Targets: throughput 10%, p50 and p99 25%")
    for path in (Path(os.environ["MLDEV_MODEL_DIR"], name) for name in MODELS):
        for load in LOADS:
            # Profiled afresh each time, since a machine's speed drifts.
            table = harness.profile(path, batches=range(1, MAX_BATCHES + 1))
            rate = load * MAX_BATCHES / table.seconds(MAX_BATCHES)
            real, fell_behind = figures(path, table, rate, "real")
            virtual, _ = figures(path, table, rate, "virtual")
            cells = [f"{path.stem} ({table.seconds(1) * 1e3:.1f} ms a run) at {load:.0%}:"]
            for name, target in TARGETS.items():
                error, scale = virtual[name] / real[name] - 1, 1 if name == "throughput" else 1e3
                cells.append(
                    f"{name} {virtual[name] * scale:.1f} / {real[name] * scale:.1f} "
                    f"({error:+.0%}{', MISSED' if abs(error) > target else ''})"
                )
            print(*cells, *["the generator fell behind"] * fell_behind, sep="  ", flush=True)


if __name__ == "__main__":
    main()
