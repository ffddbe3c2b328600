import itertools
import json
import time

import numpy as np
import pytest

import mldev
from mldev.cli import invoke
from mldev.demo import tone_samples, tones_model
from mldev.harness import profile
from mldev.timing import Table


def graph(function, shape=(1, 4), dtype="float32"):
    info = mldev.TensorInfo(shape, dtype)
    return mldev.Graph.from_function(function, inputs=[info], outputs=[info])


def test_a_profile_holds_the_time_of_a_function_and_can_time_it():
    slow = graph(lambda x: time.sleep(0.001 * len(x)) or x, shape=(2, 4))
    done = []
    table = profile(slow, max_batches=6, seconds=0, progress=done.append)
    assert list(table.times) == [2, 4, 6]
    assert all(min(table.spread[n]) >= 0.001 * n for n in table.times)
    assert sum(done) == pytest.approx(1)

    async def main():
        async with mldev.Device(timing=Table(table.times)) as device:
            op = mldev.Op(await device.deploy(slow, max_batches=6), np.ones((4, 4), np.float32))
            await device.queue_pairs[0].enqueue_burst([op])
        return op.completed_at - op.started_at

    assert mldev.simulate(main) == pytest.approx(table.times[4], abs=1e-9)


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_profile_says_whether_runs_overlap(concurrent):
    info = mldev.TensorInfo((1,), "float32")
    function = mldev.Graph.from_function(np.copy, [info], [info], concurrent=concurrent)
    assert profile(function, max_batches=1, seconds=0, engines=2).concurrent is concurrent


def test_a_profile_keeps_slow_spells_and_what_the_host_adds():
    calls = itertools.count()
    table = profile(
        graph(lambda x: time.sleep(0.02 * (next(calls) > 6)) or x), batches=[1], seconds=0
    )
    # One run warms up, and six of the twelve that count are quick.
    assert np.median(table.sequence[:6]) < 0.5 < np.median(table.sequence[6:])
    assert min(table.host) > 0


def test_a_stall_that_one_count_meets_is_shared_with_the_others():
    calls = itertools.count()
    stalling = graph(lambda x: time.sleep(0.3 if next(calls) == 4 else 0.001) or x)
    table = profile(stalling, batches=[1, 2], seconds=0)
    assert [table.stalls[count][-1].seconds > 0.25 for count in (1, 2)] == [True, True]


def test_every_small_size_is_timed_and_large_ones_closely():
    counts = list(profile(graph(np.negative), max_batches=300, seconds=0).times)
    assert counts[:32] == list(range(1, 33))
    assert counts[-1] == 300
    assert len(counts) < 64
    assert (np.diff(counts[31:]) <= np.array(counts[31:-1]) / 8).all()


def test_text_is_timed_on_the_users_samples():
    seen = set()
    text = graph(lambda x: seen.add(tuple(x)) or x, (1,), "object")
    with pytest.raises(mldev.ValidationError, match="give typical samples"):
        profile(text)
    profile(text, batches=[3, 1], inputs=[["a", "b"]], seconds=0, engines=2)
    assert seen == {("a",), ("a", "b", "a")}


def test_a_failing_model_gives_its_error_and_no_table():
    with pytest.raises(mldev.OpError, match="ZeroDivisionError"):
        profile(graph(lambda x: 1 / 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "multiples"),
        ({"batches": [3]}, "multiples of the batch step 2"),
        ({"batches": [2], "max_batches": 2}, "both"),
        ({"max_batches": 1}, "max_batches: expected 2 or more"),
        ({"max_batches": 2**40}, "above the limit"),
        ({"seconds": float("nan")}, "seconds"),
        ({"inputs": np.ones((2, 4))}, "a list of 1 arrays"),
        ({"inputs": [np.ones(4)]}, "joined on axis 0"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(mldev.ValidationError, match=message):
        profile(graph(np.negative, (2, 4)), **options)


def test_the_command_prints_and_saves_a_table(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tones.tflite").write_bytes(tones_model())
    np.save("clips.npy", tone_samples(3)[0])
    command = ["profile", "tones.tflite", "--seconds=0"]

    assert invoke([*command, "-o", "t.json", "--max-batches=4"]) == 0
    assert "p99" in capsys.readouterr().out
    table = Table.load("t.json")
    assert (list(table.times), table.about["backend"]) == ([1, 2, 3, 4], "native")

    assert invoke([*command, "clips.npy", "--batches=1,5", "--json"]) == 0
    assert [row["batches"] for row in json.loads(capsys.readouterr().out)["rows"]] == [1, 5]

    for bad in "--batches=a", "--output=missing/t.json", "--output=tones.tflite":
        assert invoke([*command, bad]) == 2
        assert bad.split("=")[1] in capsys.readouterr().err
