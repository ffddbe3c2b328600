import random
import re

import numpy as np
import pytest
from fuzz.scenarios import SAMPLES, run_or_refuse

from mldev import MLDevError, ValidationError, faults, harness
from mldev.demo import tone_samples, tones_model
from mldev.timing import Linear, Table
from support.scenarios import TOML, run, simple, write

IN_PYTHON = harness.Scenario(
    duration=0.5,
    seed=1,
    device=harness.DeviceSpec(engines=2, queue_pairs=2, queue_size=256),
    models=[harness.ModelSpec(name="kws", max_batches=8, timing=Linear(200e-6, 50e-6))],
    streams=[
        harness.Stream(model="kws", arrivals=harness.Poisson(4000), slo=harness.Slo(p99=0.005))
    ],
)
TIMING = 'timing = { kind = "linear", fixed = 200e-6, per_batch = 50e-6 }'
POISSON, REPLAY = '"poisson", rate = 4000', '"replay", times = [0, 0.1]'


@pytest.mark.parametrize(
    "text",
    [
        TOML,
        "\ufeff" + TOML.replace("\n", "\r\n"),
        "version = 1\n" + TOML,
        TOML.replace("= 2\n", "= 2.0\n"),
    ],
    ids=["plain", "windows", "versioned", "whole floats"],
)
def test_a_file_equals_the_scenario_in_python(tmp_path, text):
    assert harness.read_scenario(write(tmp_path, text)) == IN_PYTHON


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "tones.tflite").write_bytes(tones_model())
    np.save(tmp_path / "clips.npy", tone_samples(3)[0])
    Table({1: 1e-3, 8: 2e-3}).save(tmp_path / "table.json")
    write(tmp_path, "time\n0\n0.01\n", "log.csv")
    text = """
        clock = "real"
        [device]
        timing = { kind = "table", times = { 1 = 1e-3, 32 = 2e-3 } }
        [[models]]
        source = "tones.tflite"
        inputs = "clips.npy"
        max_batches = 8
        timing = { kind = "table", path = "table.json" }
        [[streams]]
        model = "tones"
        arrivals = { kind = "replay", path = "log.csv" }
        [[faults]]
        kind = "delay"
        seconds = 0.001
    """
    scenario = harness.read_scenario(write(tmp_path, text))
    assert scenario.device.timing == Table({1: 1e-3, 32: 2e-3})
    assert scenario.faults == (faults.Delay(0.001),)
    names = ["tones.tflite", "clips.npy", "table.json", "log.csv"]
    assert scenario.files == [tmp_path / name for name in names]
    report = run(scenario)
    assert report.outputs.checked == 2
    assert report.total.service.p50 >= 2e-3


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("duration", "duraton", "duraton: unknown key; did you mean 'duration'?"),
        ("engines", "Engines", "device.Engines: unknown key; did you mean 'engines'?"),
        ("rate", "rat", "streams[0].arrivals.rat: unknown key; did you mean 'rate'?"),
        (POISSON, '"replay", time = [0], lengths = [1]', "streams[0].arrivals.time: unknown key"),
        ("max_batches = 8", "inputs = [1]", "models[0].inputs: expected a path, got 1"),
        (TIMING, 'timing = { kind = "table", times = 1 }', "models[0].timing.times: expected a t"),
        ("seed = 1", 'faults = ["fail"]', "faults[0]: expected a table"),
        ("p99", "p98", "streams[0].slo.p98: unknown key; did you mean 'p9"),
        ("per_batch", "perbatch", "models[0].timing.perbatch: unknown key; did you mean 'per_b"),
        ("poisson", "poison", "streams[0].arrivals.kind: unknown kind 'poison'; did you mean 'poi"),
        ('kind = "linear",', "", "models[0].timing.kind: this key is missing; expected one of"),
        (", rate = 4000", "", "streams[0].arrivals.rate: this key is missing"),
        ("4000", '"4000"', "streams[0].arrivals.rate: expected a number"),
        ("4000", "nan", "streams[0].arrivals.rate: expected a number"),
        ("4000", "0", "streams[0].arrivals.rate: expected a number"),
        ("engines = 2", "engines = true", "device.engines: expected a whole number"),
        ("engines = 2", "engines = 2.5", "device.engines: expected a whole number"),
        ("engines = 2", "engines = 1000000", "device.engines: expected a whole number from 1 to"),
        ("engines = 2", "weights = [1]", "device.weights: expected one for each of 2 queue"),
        ("engines = 2", "weights = [0, 1]", "device.weights: expected a whole number from 1"),
        ("engines = 2", "priorities = [1]", "device.priorities: expected one for each of 2"),
        ("engines = 2", "priorities = [0, 101]", "device.priorities: expected a whole number fr"),
        ("max_batches = 8", "buckets = [8, 8]", "models[0].buckets: expected rising lengths"),
        ("max_batches = 8", "buckets = 8", "models[0].buckets: expected a list of whole numbers"),
        ("max_batches = 8", "max_total_length = 0", "models[0].max_total_length: expected a wh"),
        ("max_batches = 8", "pin = []", "models[0].pin: expected at least one engine"),
        ("max_batches = 8", "pin = [-1]", "models[0].pin: expected a whole number from 0"),
        ("max_batches = 8", "transfer_in = 1e-3", "models[0].transfer_in: expected a table"),
        ("max_batches = 8", "batched = 1", "models[0].batched: expected true or false"),
        ("per_batch = 50e-6", "per_unit = -1", "models[0].timing.per_unit: expected seconds"),
        ("queue_pair = 0", "timeout = 0", "streams[0].timeout: expected a number"),
        ("queue_pair = 0", "length = []", "streams[0].length: expected a whole number, or a list"),
        ("queue_pair = 0", "length = [1, 2.5]", "streams[0].length: expected a whole number from"),
        ("queue_pair = 0", "length = -1", "streams[0].length: expected a whole number from 0"),
        (POISSON, REPLAY + ", lengths = [1]", "streams[0].arrivals.lengths: expected one for each"),
        (POISSON, REPLAY + ", lengths = [1, -2]", "streams[0].arrivals.lengths: expected a list"),
        (POISSON, REPLAY + ", log = 1", "streams[0].arrivals.log: unknown key"),
        (POISSON + " }", REPLAY + ", lengths = [1, 2] }\nlength = 3", "streams[0].length: the re"),
        ("200e-6", "-1", "models[0].timing.fixed: expected seconds"),
        ('"virtual"', '"wall"', "clock: expected 'virtual' or 'real', got 'wall'"),
        ("[[streams]]", "[streams]", "streams: expected a list; head each one with [[streams]]"),
        ("{ p99 = 0.005 }", "0.005", "streams[0].slo: expected a table"),
        ('model = "kws"', 'model = "kwz"', "streams[0].model: there is no model 'kwz'; did you"),
        ("queue_pair = 0", "queue_pair = 2", "streams[0].queue_pair: there is no queue pair 2"),
        ("queue_pair = 0", "burst = 300", "streams[0].burst: expected at most the queue size"),
        ("max_batches = 8", 'source = "no.tflite"', "models[0].source: there is no file"),
        ("max_batches = 8", 'inputs = "scenario.toml"', "models[0].inputs: "),
        ("[[streams]]", '[[models]]\nname = "kws"\n[[streams]]', "models[1].name: models[0] is"),
        (TIMING, "", "models[0].timing: 'kws' would take no time on the virtual clock"),
        ("duration = 0.5", "", "duration: expected seconds; with none the run could never end"),
        ("duration = 0.5", "duration = inf", "duration: expected a number"),
        ("duration = 0.5", "duration = 1e7", "duration: about 4e+10 ops are above the limit"),
        ("seed = 1", "warmup = 0.5", "warmup: expected less than the duration"),
        ("seed = 1", 'faults = [{ kind = "hang" }]', "faults[0]: a hung op could never end"),
        ("seed = 1", 'faults = [{ kind = "fail", model = "x" }]', "faults[0].model: there is no"),
        ("seed = 1", 'faults = [{ kind = "fail", probability = 2 }]', "faults[0].probability: "),
        ("seed = 1", "version = 2\nnew_key = 1", "version: expected 1, which this mldev reads"),
        ("seed = 1", "seed = = 1", "not valid TOML: Invalid value (at line 3"),
        pytest.param("seed = 1", "a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("seed", "a." * 20_000 + "a", "a dotted key is above the limit", id="dotted"),
        pytest.param("seed = 1", "#" * (1 << 20), "the file is above the limit", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, old, new, message):
    assert old in TOML
    path = write(tmp_path, TOML.replace(old, new, 1))
    with pytest.raises(ValidationError, match=re.escape(f"{path}: {message}")):
        harness.run(path)


def test_unequal_requests_and_cards_read_alike_from_a_file_and_from_settings(tmp_path):
    text = TOML.replace("[device]", "[device]\npriorities = [1, -1]")
    text = text.replace("[[streams]]", "[[streams]]\ntimeout = 0.2\nlength = [5, 50]")
    text = text.replace("50e-6 }", "50e-6, per_unit = 1e-6 }").replace(
        "[[models]]",
        """[[models]]
        buckets = [8, 64]
        max_total_length = 256
        pin = [5]
        batched = true
        signature = "encode"
        transfer_in = { kind = "linear", fixed = 6e-4 }
        transfer_out = { kind = "linear", per_unit = 2e-6 }""",
    )
    settings = {"priorities": [1, -1], "timeout": 0.2, "length": [5, 50], "buckets": [8, 64]}
    settings |= {"max_total_length": 256, "pin": [5], "batched": True, "signature": "encode"}
    settings |= {"per_unit": 1e-6, "transfer_in.fixed": 6e-4, "transfer_out.per_unit": 2e-6}
    scenario = harness.read_scenario(write(tmp_path, text))
    assert scenario == harness.with_settings(IN_PYTHON, settings)
    assert (scenario.models[0].pin, scenario.models[0].transfer_in) == ((5,), Linear(6e-4))


def test_inputs_may_be_paths_in_python_and_in_settings(tmp_path):
    np.save(path := tmp_path / "x.npy", np.arange(3))
    for inputs in path, str(path), [path]:
        scenario = harness.with_settings(IN_PYTHON, {"inputs": inputs})
        np.testing.assert_array_equal(scenario.models[0].inputs, [[0, 1, 2]])
        assert scenario.files == [path]


def test_a_damaged_model_is_named_with_its_place(tmp_path):
    with pytest.raises(MLDevError, match=r"models\[0\].source: cannot load"):
        harness.run(write(tmp_path, TOML.replace("max_batches = 8", 'source = "scenario.toml"')))


def test_settings_reach_any_field():
    changed = harness.with_settings(
        IN_PYTHON,
        {
            "engines": 3,
            "rate": 10,
            "models.kws.timing.fixed": 1.0,
            "streams[0].slo.p50": 0.001,
            "queue_pairs": 1,
            "weights": [5],
        },
    )
    assert changed.device == harness.DeviceSpec(engines=3, queue_size=256, weights=[5])
    assert changed.models[0].timing == Linear(1.0, 50e-6)
    assert changed.streams[0].arrivals == harness.Poisson(10)
    assert changed.streams[0].slo == harness.Slo(p50=0.001, p99=0.005)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"engine": 2}, "engine: the scenario has no such field; did you mean 'engines'?"),
        ({"streams.1.burst": 2}, "no such field; did you mean 'streams[0].burst'?"),
        ({"max_wait": -1}, "models[0].max_wait: expected a number"),
        ({"device.timing": 5}, "device.timing: expected a timing model"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ValidationError, match=re.escape(message)):
        simple(harness.Constant(1), 1, **settings)


@pytest.mark.parametrize("sample", range(len(SAMPLES)))
def test_a_damaged_file_runs_or_is_refused(tmp_path, sample):
    assert run_or_refuse(tmp_path, SAMPLES[sample])
    rng, outcomes = random.Random(sample), set()
    words = [b"", b"-1", b"1e400", b"nan", b"true", b'"x"', b"[]", b"{}", b"9" * 30, b"\xff", b"0"]
    for _ in range(150):
        tokens = re.findall(rb'"[^"\n]*"|[\w.+-]+|[\s\S]', SAMPLES[sample])
        for _ in range(rng.randint(1, 2)):
            tokens[rng.randrange(1, len(tokens))] = rng.choice(rng.choice([words, tokens]))
        outcomes.add(run_or_refuse(tmp_path, b"".join(tokens)))
    assert outcomes == {True, False}


def test_inputs_come_from_any_whole_npy_file_that_needs_no_unpickling(tmp_path):
    path, samples = tmp_path / "x.npy", np.asfortranarray(np.arange(6.0).reshape(2, 3))
    np.save(path, samples)
    np.testing.assert_array_equal(harness.ModelSpec(name="m", inputs=path).inputs, [samples])
    (short := tmp_path / "short.npy").write_bytes(path.read_bytes()[:-1])
    np.save(objects := tmp_path / "objects.npy", np.array([{}]))
    for bad, message in (short, "expected 48 bytes"), (objects, "never unpickled"):
        with pytest.raises(ValidationError, match=f"inputs: .*{message}"):
            harness.ModelSpec(name="m", inputs=bad)
