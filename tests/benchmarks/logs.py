"""The time and memory that a long log takes to load, each in a process of its own.

The yardstick is `csv.reader` alone, which splits the rows and keeps nothing.
"""

import gzip
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROWS = 5_000_000
MAX_SECONDS, MAX_MEGABYTES, MAX_GROWTH = 15, 500, 12

# A child's ru_maxrss starts from its parent's, so the peak is read from /proc.
LOAD = """
import collections, csv, gzip, re, sys, time
from mldev.harness import ArrivalFile
path, began = sys.argv[1], time.process_time()
rows = ArrivalFile(path, length_column="tokens").read().times.size
loaded = time.process_time()
collections.deque(csv.reader((gzip.open if path.endswith("gz") else open)(path, "rt")), 0)
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(rows, loaded - began, time.process_time() - loaded, int(peak) * 1024 / 1e6)
"""


def iso(moments):
    return np.datetime_as_string(moments).tolist()


def epoch(moments):
    return [f"{each / 1e6:.6f}" for each in moments.astype(np.int64).tolist()]


def whole_seconds(moments):
    return moments.astype("M8[s]").astype(np.int64).tolist()


def exponents(moments):
    return [f"{each / 1e6:.18e}" for each in moments.astype(np.int64).tolist()]


def spelled(moments):
    return [f"{each[8:10]}/{each[5:7]}/{each[:4]} {each[11:]}" for each in iso(moments)]


# The targets are for all but the last.
FORMS = {
    "epoch.csv": (epoch, "{},{}\n"),
    "whole-seconds.csv": (whole_seconds, "{},{}\n"),
    "savetxt.csv": (exponents, "{},{}\n"),
    "iso.csv": (iso, "{}Z,{}\n"),
    "iso.csv.gz": (iso, "{}Z,{}\n"),
    "epoch.jsonl": (epoch, '{{"timestamp": {}, "tokens": {}}}\n'),
    "day-first.csv": (spelled, "{},{}\n"),
}


def measure(path, rows):
    spell, line = FORMS[path.name]
    rng = np.random.default_rng(0)
    moments = np.datetime64("2024-05-17", "us") + rng.exponential(1e4, rows).cumsum().astype(int)
    with gzip.open(path, "wt", 1) if path.suffix == ".gz" else open(path, "w") as file:
        file.write("" if path.suffix == ".jsonl" else "timestamp,tokens\n")
        for part in np.array_split(moments, 50):
            file.writelines(
                map(line.format, spell(part), rng.integers(1, 8000, part.size).tolist())
            )
    output = subprocess.check_output([sys.executable, "-c", LOAD, path], text=True)
    path.unlink()
    loaded, *figures = map(float, output.split())
    assert loaded == rows
    return figures


def main():
    print(
        f"{ROWS:,} rows with lengths, in CPU time. Targets for numbers or ISO times: "
        f"{MAX_SECONDS} s, {MAX_MEGABYTES} MB, and {MAX_GROWTH}x the time of a tenth of the rows"
    )
    with tempfile.TemporaryDirectory() as folder:
        for index, name in enumerate(FORMS):
            if sys.argv[1:] and name not in sys.argv:
                continue
            # A machine's speed drifts, so the short log is timed on both sides of the long one.
            sizes = [ROWS // 10] * 3 + [ROWS] + [ROWS // 10] * 3
            figures = [measure(Path(folder, name), rows) for rows in sizes]
            seconds, splitting, megabytes = figures.pop(3)
            growth = seconds / np.mean([each[0] for each in figures])
            is_met = seconds < MAX_SECONDS and megabytes < MAX_MEGABYTES and growth <= MAX_GROWTH
            print(
                f"  {name:18} {seconds:5.1f} s ({seconds / splitting:4.1f}x csv.reader) "
                f"{megabytes:4.0f} MB {growth:5.1f}x",
                "" if index == len(FORMS) - 1 else "met" if is_met else "MISSED",
                flush=True,
            )


if __name__ == "__main__":
    main()
