"""Wall time, CPU time and peak memory of each command, on small and large inputs."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from mldev.demo import tone_samples, tones_model
from support.tflite import Op, Tensor, build

INFERENCE = "test --test=inference_interleave --filelist tones.tflite,in.bin,out.bin"
LINES = [
    "--version",
    "demo",
    "info tones.tflite",
    "info deep.tflite",
    "run tones.tflite 1.npy -o out.npy",
    "run tones.tflite 100000.npy -o out.npy",
    "run tones.tflite 1000000.npy -o out.npy",
    "trace tones.tflite 1.npy -o 1.npz",
    "compare tones.tflite 1.npy 1.npz",
    "trace tones.tflite 100000.npy -o 100000.npz",
    "compare tones.tflite 100000.npy 100000.npz",
    "trace wide.tflite wide.npy -o wide.txt",
    "compare wide.tflite wide.npy wide.txt",
    "trace deep.tflite deep.npy -o deep.npz",
    "compare deep.tflite deep.npy deep.npz",
    "test",
    f"{INFERENCE} --repetitions 4K",
    f"{INFERENCE} --repetitions 128K --queue_pairs 4 --queue_size 256 --burst_size 64",
    "load log.toml",
    "load log.toml --report load.html",
    "plan log.toml --vary engines=1..10 --vary max_batches=1..10",
]

LOG_SCENARIO = """
device = { engines = 2 }
models = [{ name = "m", timing = { kind = "linear", fixed = 0.01, per_unit = 100e-6 } }]
[[streams]]
model = "m"
arrivals = { kind = "replay", path = "log.csv", length_column = "tokens" }
slo = { p99 = 5.0 }
"""


def write_log(folder, rows=20_000):
    """An hour of requests of very unequal lengths, the size of Azure's public trace."""
    rng = np.random.default_rng(0)
    columns = np.sort(rng.uniform(0, 3600, rows)), rng.exponential(1150, rows)
    options = {"fmt": ["%.6f", "%d"], "delimiter": ",", "header": "time_s,tokens"}
    np.savetxt(folder / "log.csv", np.transpose(columns), **options)
    (folder / "log.toml").write_text(LOG_SCENARIO)


def write_files(folder):
    (folder / "tones.tflite").write_bytes(tones_model())
    clips, _ = tone_samples(1000)
    for count in (1, 100_000, 1_000_000):
        np.save(folder / f"{count}.npy", np.resize(clips, (count, 128)))
    (clips[0] / 128).astype(np.float32).tofile(folder / "in.bin")
    for name, layers, shape in (("deep", 3000, (1, 8)), ("wide", 10, (1, 224, 224, 8))):
        tensors = [Tensor(shape, "int8", 0.1) for _ in range(layers + 1)]
        ops = [
            Op("ADD", [tensors[0], tensors[i]], [tensors[i + 1]], "AddOptions")
            for i in range(layers)
        ]
        (folder / f"{name}.tflite").write_bytes(build(*ops))
        np.save(folder / f"{name}.npy", np.resize(clips, shape))


# A child's peak memory counts its parent's at the fork, so a small process starts each command.
MEASURE = """
import resource, subprocess, sys
command = [sys.executable, "-m", "mldev", *sys.argv[1:]]
subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
mebibyte = 2**20 if sys.platform == "darwin" else 2**10
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / mebibyte)
"""


def time_imports(rounds=9):
    programs = {code: [] for code in ("import numpy", "import mldev", "from mldev import Device")}
    for _ in range(rounds):
        for code, times in programs.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, "-c", code], check=True)
            times.append(time.perf_counter() - started)
    for code, times in programs.items():
        print(f"{code}: {statistics.median(times) * 1e3:.0f} ms")


def main():
    time_imports()
    with tempfile.TemporaryDirectory() as name:
        write_files(Path(name))
        write_log(Path(name))
        print(f"{'wall s':>7} {'CPU s':>7} {'MiB':>5}  command")
        for line in LINES:
            started = time.perf_counter()
            figures = subprocess.check_output(
                [sys.executable, "-c", MEASURE, *line.split()], cwd=name
            )
            cpu, memory = map(float, figures.split())
            print(f"{time.perf_counter() - started:7.2f} {cpu:7.2f} {memory:5.0f}  mldev {line}")


if __name__ == "__main__":
    main()
