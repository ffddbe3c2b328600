"""Input past each stated limit is refused by name, in a process whose memory and CPU are capped."""

import gzip
import os
import subprocess
import sys

import pytest

from support.tflite import Op, Tensor, build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

# The caps are set after the imports, and far above what a refusal needs.
CAPPED = """
import resource, sys, psutil
import mldev.cli, mldev.cli.info, mldev.cli.load
memory = psutil.Process().memory_info().vms + (512 << 20)
resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
sys.exit(mldev.cli.invoke(sys.argv[1:]))
"""


def refusal(*arguments):
    command = [sys.executable, "-c", CAPPED, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    return result.stderr


def chain(shape, length=1):
    tensors = [Tensor(shape, "float32") for _ in range(length + 1)]
    return build(*(Op("NEG", [tensors[i]], [tensors[i + 1]]) for i in range(length)))


@pytest.mark.parametrize(
    ("shape", "length", "limit"),
    [((1, 1 << 29), 1, "1,073,741,824"), ((1,) * 17, 1, "16"), ((1, 2), 20_001, "20,000")],
    ids=["tensor size", "rank", "workloads"],
)
def test_a_model_past_a_limit(tmp_path, shape, length, limit):
    (path := tmp_path / "model.tflite").write_bytes(chain(shape, length))
    assert f"limit of {limit}" in refusal("info", path)


def test_a_model_file_past_the_limit(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(chain((1, 2)))
    os.truncate(path, 3 << 30)
    assert "limit of 2,147,483,648" in refusal("info", path)


@pytest.mark.parametrize(
    ("setting", "limit"),
    [("queue_size=1000000000", "16,777,216"), ("duration=1000000", "1,000,000,000")],
)
def test_a_scenario_past_a_limit(setting, limit):
    assert limit in refusal("load", "--set", setting)


@pytest.mark.parametrize(
    ("block", "limit"),
    [(b"1" * 2**24, "8 MiB"), (b"1\n" * 2**23, "10,000,000 rows")],
    ids=["line", "rows"],
)
def test_a_small_gzip_file_that_unpacks_past_a_limit(tmp_path, block, limit):
    (tmp_path / "log.gz").write_bytes(gzip.compress(block) * 1000)
    (path := tmp_path / "scenario.toml").write_text(
        """models = [{ name = "m", timing = { kind = "linear" } }]
        streams = [{ model = "m", arrivals = { kind = "replay", path = "log.gz" } }]"""
    )
    assert f"limit of {limit}" in refusal("load", path)
