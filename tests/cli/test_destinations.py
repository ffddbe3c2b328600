"""No command loses a file, and trouble with an output is never taken for a verdict."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.commands import mldev

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs links and /dev")

SCENARIO = """
duration = 1.0
[[models]]
name = "m"
source = "tones.tflite"
inputs = "clips.npy"
max_batches = 1
timing = { kind = "table", path = "times.csv" }
[[streams]]
model = "m"
arrivals = { kind = "replay", path = "log.csv" }
slo = { p99 = 1 }
"""
TEST = "test --test=inference_ordered --filelist"


@pytest.fixture(autouse=True)
def files(clips):
    Path("s.cfg").write_text(SCENARIO)
    Path("times.csv").write_text("batch,time_ms\n1,1.5\n")
    Path("log.csv").write_text("time_s\n0.25\n0.5\n")
    np.zeros(128, np.float32).tofile("in.bin")
    np.zeros(8, np.float32).tofile("ref.bin")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def assert_nothing_is_lost(line):
    before = contents()
    mldev(line).assert_refused("would overwrite", status=1 if line.startswith("test") else 2)
    assert contents() == before


@pytest.mark.parametrize("alias", ["itself", "dots", "symlink", "hard link"])
@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("run tones.tflite clips.npy -o {}", "clips.npy"),
        ("trace tones.tflite clips.npy -o {}", "tones.tflite"),
        ("profile tones.tflite clips.npy -o {}", "clips.npy"),
        (f"{TEST} tones.tflite,in.bin,{{}}", "in.bin"),
        (f"{TEST} tones.tflite,in.bin,{{}},ref.bin", "ref.bin"),
        ("load s.cfg --json {}", "s.cfg"),
        ("load s.cfg --trace {}", "tones.tflite"),
        ("load s.cfg --csv {}", "times.csv"),
        ("load s.cfg --report {}", "clips.npy"),
        ("load s.cfg --set source=two.tflite --json {}", "two.tflite"),
        ("plan s.cfg --csv {}", "log.csv"),
        ("plan s.cfg --vary source=tones.tflite,two.tflite --json {}", "two.tflite"),
    ],
)
def test_an_output_never_replaces_an_input(line, file, alias):
    if alias == "symlink":
        os.symlink(file, "alias")
    elif alias == "hard link":
        os.link(file, "alias")
    assert_nothing_is_lost(
        line.format({"itself": file, "dots": f"../{Path.cwd().name}/{file}"}.get(alias, "alias"))
    )


@pytest.mark.parametrize(
    "line",
    [
        "demo --save new --save-samples to_new",
        "load s.cfg --json new --trace ./new",
        "plan s.cfg --json new --keep new",
        "run tones.tflite clips.npy -o missing/../clips.npy",
        f"{TEST} tones.tflite,in.bin,new --filelist two.tflite,in.bin,new.q",
        f"{TEST} tones.tflite,in.bin,new --filelist two.tflite,in.bin,new.0 --debug",
        f"{TEST} tones.tflite,in.bin,out,ref.bin --debug",
    ],
)
def test_outputs_that_would_meet_are_refused(line):
    os.symlink("new", "to_new")
    os.link("in.bin", "out.q.0")
    assert_nothing_is_lost(line)


def test_the_weights_beside_an_onnx_model_are_an_input():
    onnx = pytest.importorskip("onnx")
    weights = onnx.numpy_helper.from_array(np.ones(512, np.float32), "w")
    model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weights]))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w" * 130)
    assert_nothing_is_lost(f"run m.onnx clips.npy -o {'w' * 130}")


@pytest.mark.parametrize(
    "line",
    [
        "run tones.tflite clips.npy -o loop",
        "load s.cfg --json loop/x",
        "load loop",
        "demo --save loop",
        f"{TEST} tones.tflite,in.bin,loop",
    ],
)
def test_a_symlink_loop_gets_one_line(line):
    os.symlink("loop", "loop")
    mldev(line).assert_refused("loop")
    assert Path("loop").is_symlink()


def command(line, **options):
    arguments = [sys.executable, "-m", "mldev", *line.split()]
    return subprocess.run(arguments, stderr=subprocess.PIPE, **options)


def test_standard_output_is_appended_to_and_holds_nothing_else():
    with open("log", "wb", buffering=0) as log:
        log.write(b"earlier\n")
        assert command("load s.cfg --csv /dev/stdout", stdout=log).returncode == 0
        log.write(b"later\n")
    first, header, _, last = Path("log").read_text().splitlines()
    assert (first, header[:12], last) == ("earlier", "stream,model", "later")


def test_an_array_can_be_piped(clips):
    piped = command("demo --save-samples /dev/stdout --samples 5", stdout=subprocess.PIPE).stdout
    assert piped == Path("clips.npy").read_bytes()
    np.testing.assert_array_equal(np.load(io.BytesIO(piped)), clips)


@pytest.mark.parametrize("line", ["load s.cfg", "test", "trace tones.tflite clips.npy", "--help"])
def test_a_closed_pipe_gets_one_line(line):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = command(line, stdout=pipe)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1), done.stderr


@pytest.mark.parametrize("descriptor", [1, 2])
def test_a_closed_stream_leaves_the_verdict_alone(descriptor):
    assert command("load s.cfg", preexec_fn=lambda: os.close(descriptor)).returncode == 0
