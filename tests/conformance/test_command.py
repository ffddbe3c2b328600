"""`mldev test`, and the kinds of bug that dpdk-test-mldev has had."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from mldev import Device, faults, simulate, timing
from mldev.conformance import FileList, Options, Result, run_test
from mldev.conformance.options import parse_count
from mldev.demo import tones_model
from support.commands import litert_outputs, mldev

FILES = "tones.tflite,in.bin,out.bin,ref.bin"
ORDERED = f"test --test=inference_ordered --filelist {FILES}"


@pytest.fixture(autouse=True)
def scores(clips):
    """LiteRT's result for in.bin. ref.bin holds it dequantized."""
    (stored,) = litert_outputs(tones_model(), clips[:1])
    (clips[0].astype(np.float32) / 128).tofile("in.bin")
    ((stored.astype(np.float32) + 128) / 256).tofile("ref.bin")
    return stored


def assert_result(outcome, result, *words):
    assert outcome.out.splitlines()[-1] == f"Result: {result}", outcome
    assert outcome.status == (result == "Failed")
    for word in words:
        assert word in outcome.err


def simulated(device, test="inference_ordered", **options):
    filelist = [FileList.parse(FILES)]
    return simulate(run_test, Options(test=test, filelist=filelist, **options), device)


def change_reference(change):
    reference = np.fromfile("ref.bin", np.float32)
    change(reference).astype(np.float32).tofile("ref.bin")


def test_device_ops_is_the_default():
    assert mldev("test").out == "Model Device Reconfigure Test: Passed\nResult: Success\n"


def test_eal_options_are_skipped():
    outcome = mldev("test -c 0xf -a 0000:00:10.0,fw_path=/x --vdev ml_mvtvm -- --test=device_ops")
    assert_result(outcome, "Success")


def test_device_ops_uses_the_flags_and_then_the_limits():
    configured = []

    class Watched(Device):
        def configure(self, **settings):
            configured.append(settings)
            super().configure(**settings)

    device = Watched()
    assert simulated(device, "device_ops", queue_pairs=3, queue_size=7).result is Result.SUCCESS
    assert configured == [
        {"queue_pairs": 3, "queue_size": 7},
        {"queue_pairs": device.info.max_queue_pairs, "queue_size": device.info.max_desc},
    ]


@pytest.mark.parametrize("flag", ["--queue_pairs", "--queue_size"])
def test_beyond_the_devices_limits(flag):
    outcome = mldev(f"test {flag} 4000000000")
    assert_result(outcome, "Failed")
    assert "Reconfigure Test: Failed" in outcome.out
    assert_result(mldev(f"{ORDERED} {flag} 4000000000"), "Unsupported", flag)


def test_model_ops_takes_exactly_eight_models():
    outcome = mldev("test --test model_ops --stats --models", ",".join(["tones.tflite"] * 8))
    assert_result(outcome, "Success")
    assert re.findall(r"Model Ops Sub-test (\w): Passed", outcome.out) == list("ABCD")
    for event in ("loaded", "started", "stopped", "unloaded"):
        assert f" {f'nb_models_{event}':<64} = 32\n" in outcome.out


def test_model_ops_ends_at_the_first_failure():
    outcome = mldev("test --test model_ops --models tones.tflite,in.bin")
    assert_result(outcome, "Failed", "in.bin")
    assert outcome.out.splitlines()[:-1] == ["Model Ops Sub-test A: Failed"]


@pytest.mark.parametrize("test", ["inference_ordered", "inference_interleave"])
def test_two_models_with_bursts_larger_than_the_queue(test, scores):
    np.arange(6, dtype=np.float32).tofile("two.bin")
    outcome = mldev(
        f"test --test={test} --filelist {FILES} --filelist two.tflite,two.bin,two.out "
        "--queue_pairs 3 --queue_size 12 --burst_size 16 --repetitions 101 --json"
    )
    assert (outcome.status, outcome.json["result"]) == (0, "Success")
    assert sum(measured["ops"] for measured in outcome.json["measurements"]) == 202
    assert Path("out.bin").read_bytes() == Path("ref.bin").read_bytes()
    assert Path("out.bin.q").read_bytes() == scores.tobytes()
    assert np.fromfile("two.out", np.float32).tolist() == [3, 5, 7, 4, 7, 10]


def test_exactly_eight_filelists():
    outcome = mldev("test --test inference_interleave" + f" --filelist {FILES}" * 8)
    assert_result(outcome, "Success")


@pytest.mark.parametrize(("repetitions", "queue_pairs"), [(1, 4), (23, 4)])
def test_every_repetition_runs_once(repetitions, queue_pairs):
    device = Device()
    simulated(device, repetitions=repetitions, queue_pairs=queue_pairs, burst_size=2)
    assert device.stats().dequeued_count == repetitions


def test_a_wrong_reference_fails_and_writes_no_output():
    change_reference(lambda values: values + (np.arange(8) == 2))
    assert_result(mldev(ORDERED), "Failed", "output 0, element 2")
    assert not list(Path().glob("out.*"))


def test_one_corrupt_result_among_many_is_caught_and_written_in_debug_mode():
    device = Device(faults=[faults.Corrupt(after=5, times=1)])
    report = simulated(device, repetitions=600, queue_size=8, debug=True)
    assert (report.result, report.measurements[0].wrong_results) == (Result.FAILED, 1)
    assert sorted(map(str, Path().glob("out.*"))) == ["out.bin.5", "out.bin.q.5"]


@pytest.mark.parametrize("fault", [faults.Fail, faults.Crash])
def test_a_device_fault_fails_the_test(fault):
    report = simulated(Device(faults=[fault(after=2, times=1)]), repetitions=9, queue_pairs=2)
    assert report.result is Result.FAILED
    assert report.messages


def test_throughput_is_ops_over_time_and_not_one_over_latency():
    device = Device(engines=4, timing=timing.Linear(0, 1e-3))
    (measured,) = simulated(device, repetitions=4, queue_size=4).measurements
    assert measured.seconds >= 1e-3
    assert measured.throughput == pytest.approx(4 / measured.seconds)
    assert measured.throughput > 2 / measured.average_latency


def test_no_elapsed_time_is_no_division_by_zero():
    assert simulated(Device()).result is Result.SUCCESS


def test_stats_and_debug():
    printed = mldev(f"{ORDERED} --stats --debug --repetitions 1K --queue_size 64").out
    assert "repetitions : 1024" in printed
    for title in ("Model Statistics: tones", "Device Statistics"):
        assert f"{'-' * 80}\n {title}\n{'-' * 80}\n" in printed
    assert re.search(r"\n Average Throughput \(inferences / second\) {24} = [1-9]\d*\n", printed)


@pytest.mark.parametrize(
    ("change", "tolerance", "result"),
    [
        (lambda values: values * 1.01, "0", "Failed"),
        (lambda values: values * 1.01, "0.9", "Failed"),
        (lambda values: values * 1.01, "1.1", "Success"),
        (lambda values: values * 0, "1000", "Failed"),
        (lambda values: values * np.nan, "1000", "Failed"),
        (lambda values: values + np.inf, "1000", "Failed"),
        (lambda values: np.where(values, values, -0.0), "0", "Failed"),
        (lambda values: np.where(values, values, -0.0), "1", "Success"),
    ],
)
def test_tolerance(change, tolerance, result):
    change_reference(change)
    assert_result(mldev(f"{ORDERED} --tolerance {tolerance}"), result)


def test_quantized_io(clips, scores):
    clips[0].tofile("in.bin")
    scores.tofile("ref.bin")
    assert_result(mldev(f"{ORDERED} --quantized_io"), "Success")
    assert Path("out.bin").read_bytes() == scores.tobytes()


@pytest.mark.parametrize(("name", "size"), [("in.bin", 512), ("ref.bin", 32)])
def test_a_file_of_the_wrong_size(name, size):
    Path(name).write_bytes(bytes(size + 1))
    assert_result(mldev(ORDERED), "Failed", name, f"expected {size} bytes", f"found {size + 1}")


def test_an_output_that_cannot_be_written_fails():
    assert_result(mldev(ORDERED.replace("out.bin", "no/out.bin")), "Failed", "no/out.bin")
    Path("out.bin.q").mkdir()
    assert_result(mldev(ORDERED), "Failed", "out.bin.q")


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_failures_leave_no_file_open():
    mldev(ORDERED)
    before = len(os.listdir("/proc/self/fd"))
    for old, new in [("out.bin", "no/out"), ("ref.bin", "in.bin"), ("tones.tflite", "in.bin")]:
        assert_result(mldev(ORDERED.replace(old, new)), "Failed")
    assert len(os.listdir("/proc/self/fd")) <= before


@pytest.mark.parametrize("flag", ["repetitions", "burst_size", "queue_pairs", "queue_size"])
@pytest.mark.parametrize("value", ["0", "-1", "1.5", "0x10", "1_0", "", "1KB", "9" * 30])
def test_bad_counts_are_refused_by_name(flag, value):
    mldev(ORDERED, f"--{flag}={value}").assert_refused(f"--{flag}", status=1)


@pytest.mark.parametrize(
    ("line", "flag"),
    [
        ("--test nonsense", "--test"),
        ("--burst_size 257", "--burst_size"),
        ("--queue_size 1K", "--queue_size"),
        ("--tolerance junk", "--tolerance"),
        ("--tolerance nan", "--tolerance"),
        ("--tolerance=-1", "--tolerance"),
        ("--dev_id=-1", "--dev_id"),
        ("--socket_id=-2", "--socket_id"),
        ("--batches 2", "--batches"),
        ("--test model_ops", "--models"),
        ("--test model_ops --models=", "--models"),
        ("--test model_ops --models missing.tflite", "missing.tflite"),
        ("--test model_ops --models " + ",".join(["tones.tflite"] * 9), "--models"),
        ("--test inference_ordered", "--filelist"),
        ("--test inference_ordered --filelist=", "--filelist"),
        ("--test inference_ordered --filelist tones.tflite,in.bin", "--filelist"),
        ("--test inference_ordered --filelist tones.tflite,missing.bin,out", "missing.bin"),
        (f"--test inference_ordered --filelist {FILES},surplus", "--filelist"),
        ("--test inference_ordered" + f" --filelist {FILES}" * 9, "--filelist"),
    ],
)
def test_bad_options_are_refused_by_name(line, flag):
    mldev(f"test {line}").assert_refused(flag, status=1)


def test_suffixes_are_powers_of_1024():
    counts = [parse_count("repetitions", text) for text in ("010", "2k", "1M", "1G", "3T")]
    assert counts == [10, 2048, 2**20, 2**30, 3 * 2**40]


def test_ad01_interleaved_on_four_queue_pairs(model_dir):
    from ai_edge_litert.interpreter import Interpreter

    path = model_dir / "core" / "ad01_int8.tflite"
    interpreter = Interpreter(str(path))
    ends = {"in.bin": ("input_0", interpreter.get_input_details())}
    ends["ref.bin"] = ("output_0", interpreter.get_output_details())
    with np.load(path.with_suffix(".npz")) as cases:
        for name, (key, (details,)) in ends.items():
            scale, zero_point = details["quantization"]
            (np.float32(scale) * (cases[key][0].astype(np.float32) - zero_point)).tofile(name)
    line = "test --test=inference_interleave --queue_pairs 4 --queue_size 8 --repetitions 64"
    files = f"--filelist={path},in.bin,out.bin,ref.bin"
    assert_result(mldev(line, files), "Success")
    change_reference(lambda values: values[::-1])
    assert_result(mldev(line, files), "Failed")
