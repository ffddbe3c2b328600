"""The example under the real MLPerf LoadGen, which can crash or hang, so in a subprocess."""

import json
import subprocess
import sys

import pytest

from mldev.demo import tone_samples, tones_model
from support.scenarios import EXAMPLES
from support.tflite import reference

pytest.importorskip("mlperf_loadgen")


def example(folder, line):
    command = [sys.executable, EXAMPLES / "mlperf_loadgen_sut.py", *line.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=90)


def test_server_answers_every_query_even_those_that_fail(tmp_path):
    done = example(tmp_path, "Server --seconds 0.5 --fail 0.1")
    assert done.returncode == 1, done.stderr
    assert "Scenario : Server" in done.stdout
    succeeded, _, _, failed, _ = done.stdout.splitlines()[-1].split()
    assert int(succeeded) > int(failed) > 0
    assert not list(tmp_path.iterdir())


def test_offline_reports_a_throughput(tmp_path):
    done = example(tmp_path, "Offline --seconds 0.1")
    assert done.returncode == 0, done.stderr
    assert "Samples per second" in done.stdout


def test_loadgen_logs_the_outputs_that_litert_gives(tmp_path):
    assert example(tmp_path, "Offline --accuracy --logs logs").returncode == 0
    log = json.loads((tmp_path / "logs/mlperf_log_accuracy.json").read_text())
    model, (clips, _) = tones_model(), tone_samples(256)
    expected = {i: reference(model, [clip[None]])[0].tobytes() for i, clip in enumerate(clips)}
    assert {entry["qsl_idx"]: bytes.fromhex(entry["data"]) for entry in log} == expected
