"""Fuzz scenarios and arrivals with atheris: `python tests/fuzz/scenarios.py -max_total_time=300`.

The first byte of an input says which it is: "#" for a scenario, "+" for a log of counts and
lengths, "=" for a running total, and any other for a plain log.
"""

import json
import sys
import tempfile
from pathlib import Path

_MOST_OPS = 500

_REPLAY = b"""
models = [{ name = "m", timing = { kind = "linear", fixed = 1e-3 } }]
streams = [{ model = "m", arrivals = { kind = "replay", path = "log.csv" } }]
"""
_COUNTS = _REPLAY.replace(
    b'"log.csv"', b'"log.csv", where.model = "a", length_column = 3, count_column = "count"'
)
_TOTALS = _REPLAY.replace(b'"log.csv"', b'"log.csv", count_column = 2, running_total = true')

SAMPLES = [
    b"""#
version = 1
duration = 0.02
warmup = 0.001
seed = 1
replications = 2
faults = [{ kind = "fail", probability = 0.1 }, { kind = "hang", model = "a", after = 9 }]
device = { engines = 2, queue_pairs = 2, queue_size = 8, weights = [2, 1], op_timeout = 0.01 }
[[models]]
name = "a"
max_batches = 4
max_wait = 0.001
buckets = [4, 8]
max_total_length = 16
pin = [0, 1]
transfer_in = { kind = "linear", fixed = 1e-4, per_unit = 1e-6 }
timing = { kind = "linear", fixed = 1e-3, per_batch = 1e-4, jitter = 0.2, switch = 1e-4 }
[[streams]]
model = "a"
burst = 2
timeout = 0.004
length = [1, 9]
batches = 2
arrivals = { kind = "onoff", rate = 2000, on = 0.005, off = 0.001 }
slo = { p99 = 0.005, max_loss = 0.1 }
[[streams]]
name = "b"
model = "a"
queue_pair = 1
arrivals = { kind = "closed", clients = 2, think = 0.001 }
""",
    b"""#
duration = 2
faults = [{ kind = "delay", seconds = 0.1, times = 1 }, { kind = "crash", after = 4 }]
models = [{ name = "m", min_batches = 1, merge = false }]
device.timing = { kind = "table", times = { 1 = 0.1, 32 = 0.2 }, spread = { 1 = [1, 2] } }
streams = [
{ model = "m", arrivals = { kind = "replay", path = "log.csv", column = 1, origin = 0 } },
{ model = "m", arrivals = { kind = "replay", times = [0, 0.5], speed = 2, lengths = [3, 0] } },
{ model = "m", arrivals = { kind = "constant", rate = 3 } },
]
""",
    b"\nA title\r\nid;time (ms)\r\n1;1715938200250\r\n2;1715938200000,5\r\n\r\n3;1,7159382e12\r\n",
    b'\n2024-05-17T09:30:00.250Z,GET\n2024-05-17 11:30:00+02:00,"a,b"\n20240517T093001Z,\n',
    b'\n{"ts": "17/05/2024 9:30:00 PM", "a": [1]}\n{"ts": "Sat, 18 May 2024 00:00:01.5"}\n',
    b'+ts,model,size,count\n0.5,a,7,3\n0.5,b,,1\n1.5,a,"1,200",2\n2.5,A,8.0,0\n',
    b'+{"ts": 0.5, "model": "b"}\n\n{"ts": 1.5, "model": "a", "size": 7, "count": 2}\n'
    b'{"ts": 2.5, "model": "a", "size": 1e1, "count": "3"}',
    b"\ntime_min,served,user\n0,,a\n1,1,b\n2,n/a,c\n",
    b"=time,n\n2024-10-27 01:00,5000000000\n2024-10-27 02:10,5000000009\n2024-10-27 02:50,4\n",
]


def run_or_refuse(folder, data):
    """Return whether the file is accepted. A short scenario must then run, and add up."""
    from mldev import MLDevError, harness

    is_scenario = data.startswith(b"#")
    replay = {b"+": _COUNTS, b"=": _TOTALS}.get(data[:1], _REPLAY)
    (folder / "scenario.toml").write_bytes(data if is_scenario else replay)
    (folder / "log.csv").write_bytes(b"1\n1.5\n" if is_scenario else data[1:])
    try:
        scenario = harness.read_scenario(folder / "scenario.toml")
        if _is_short(scenario):
            report = harness.run(scenario)
            total = report.total
            assert total.offered == total.completed + total.rejected + total.failed
            json.dumps(report.to_dict(), allow_nan=False)
    except MLDevError:
        return False
    return True


def _is_short(scenario):
    loops = [s for s in scenario.streams if hasattr(s.arrivals, "think")]
    rounds = max((scenario.end / (s.arrivals.think + 1e-12) for s in loops), default=1)
    size = scenario.replications * scenario.device.queue_pairs
    return (
        scenario.clock == "virtual"
        and max(scenario.expected_ops * max(rounds / 20, 1), size) < _MOST_OPS
    )


def main():
    import atheris

    with atheris.instrument_imports(include=["mldev.harness", "mldev.files", "tomllib"]):
        import mldev.harness  # noqa: F401

    with tempfile.TemporaryDirectory() as name:
        folder, corpus = Path(name), Path(name, "corpus")
        corpus.mkdir()
        for index, sample in enumerate(SAMPLES):
            (corpus / str(index)).write_bytes(sample)
        atheris.Setup(
            [*sys.argv, "-timeout=2", str(corpus)], lambda data: run_or_refuse(folder, data)
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
