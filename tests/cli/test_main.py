"""What all commands share, and `demo` and `info`."""

import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

from mldev.cli import COMMANDS
from mldev.demo import tone_samples, tones_model
from support.commands import litert_outputs, mldev
from support.tflite import Op, Tensor, build

pytestmark = pytest.mark.usefixtures("clips")


def test_version_through_python_m():
    done = subprocess.run([sys.executable, "-m", "mldev", "--version"], capture_output=True)
    name, number, build = done.stdout.decode().strip().split(" ", 2)
    assert (done.returncode, name, number) == (0, "mldev", version("mldev-sim"))
    assert build in ("(compiled)", "(not compiled)")


def test_a_python_without_lzma_loads_every_command():
    program = "import sys, mldev.cli; sys.modules['lzma'] = None; mldev.cli.main()"
    done = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_help_lists_every_command():
    outcome = mldev("")
    assert outcome.status == 0
    assert all(f"\n  {command} " in outcome.out for command in COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    outcome = mldev(f"{command} --help")
    assert outcome.status == 0
    assert f"mldev {command}" in outcome.out.partition("Example")[2]
    assert "--json" in outcome.out


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("nonsense", ["nonsense"]),
        ("info", ["MODEL"]),
        ("info missing.tflite", ["missing.tflite"]),
        ("info clips.npy", ["clips.npy"]),
        ("info tones.tflite --backend cuda", ["cuda", "native"]),
        ("demo --samples 0", ["--samples"]),
        ("demo --save nowhere/tones.tflite", ["nowhere/tones.tflite"]),
    ],
)
def test_bad_input_gets_one_line(line, words):
    mldev(line).assert_refused(*words)


def test_demo_measures_what_litert_gives():
    clips, labels = tone_samples(301, seed=4)
    (scores,) = litert_outputs(tones_model(), clips)
    figures = mldev("demo --samples 301 --seed 4 --json").json
    assert figures["correct"] == np.count_nonzero(scores.argmax(axis=1) == labels)
    assert 0 < figures["latency"]["p50"] <= figures["latency"]["p99"]
    assert figures["throughput"] > 0


def test_demo_shows_an_op_that_fails_for_its_batch_count():
    outcome = mldev("demo --samples 1")
    assert outcome.status == 0
    assert "BATCH_OUT_OF_RANGE" in outcome.out


def test_demo_saves_files_that_run_takes():
    assert mldev("demo --save m.tflite --save-samples c.npz --samples 7").status == 0
    assert mldev("demo --save-samples c.npy --samples 7").status == 0
    assert mldev("run m.tflite c.npz -o out.npy").status == 0
    (expected,) = litert_outputs(Path("m.tflite").read_bytes(), np.load("c.npy"))
    np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)


def test_info_has_the_files_names_scales_and_costs():
    info = mldev("info tones.tflite --json").json
    assert (info["name"], info["io_layout"], info["wb_size"]) == ("tones", "split", 8992)
    (audio,), (scores,) = info["input_info"], info["output_info"]
    assert (audio["name"], audio["shape"], audio["scale"]) == ("audio", [1, 128], 1 / 128)
    assert (scores["dtype"], scores["scale"], scores["zero_point"]) == ("int8", 1 / 256, -128)
    assert [row["name"] for row in info["workloads"]] == ["filters", "levels", "scores"]
    assert [row["macs"] for row in info["workloads"][:2]] == [128 * 64, 64 * 8]
    assert "8,192" in mldev("info tones.tflite").out


def test_info_of_a_runtimes_model_has_no_costs():
    assert mldev("info tones.tflite --backend litert --json").json["total"]["macs"] is None
    assert "PreCompiled" in mldev("info tones.tflite --backend litert").out


def test_names_stay_text():
    x, y = Tensor((1, 2), name="[bold]x[/]:smile:"), Tensor((1, 2), name="\x1b[2Jy\n")
    Path("odd.tflite").write_bytes(build(Op("ADD", [x, x], [y], "AddOptions")))
    printed = mldev("info odd.tflite").out
    assert "[bold]x[/]:smile:" in printed
    assert r"\x1b[2Jy\n" in printed
    assert "\x1b" not in printed


STUCK = """
import sys, time
import mldev.cli, mldev.graph.plan

def stuck(self, inputs):
    print("stuck", flush=True)
    while True:
        try:
            time.sleep(60)
        except KeyboardInterrupt:  # As compiled code would, it does not give way.
            pass

mldev.graph.plan.Plan.run = stuck
mldev.cli.main()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
@pytest.mark.parametrize(
    "line",
    [
        "demo",
        "run tones.tflite clips.npy -o out.npz",
        "trace tones.tflite clips.npy -o out.npz",
        "test --test inference_ordered --filelist tones.tflite,in.bin,out.bin",
    ],
)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_stuck_kernel_and_leaves_no_file(line, number):
    np.zeros(128, np.float32).tofile("in.bin")
    before = set(os.listdir())
    with subprocess.Popen(
        [sys.executable, "-c", STUCK, *line.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A runner may ignore it.
    ) as process:
        try:
            assert process.stdout.readline() == b"stuck\n"
            process.send_signal(number)
            _, errors = process.communicate(timeout=20)
        finally:
            process.kill()
    assert (process.returncode, errors) == (128 + number, b"")
    assert set(os.listdir()) == before
