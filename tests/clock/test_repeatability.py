"""One seed gives one timeline, and the examples of the testing guide work."""

import asyncio
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mldev
from mldev.clock.virtual import VirtualLoop
from mldev.faults import Corrupt, Crash, Delay, Fail, Hang
from mldev.timing import Linear

EXAMPLES = Path(__file__).parents[2] / "examples"
ROW = mldev.TensorInfo((1, 4), "float32")
X = np.ones((1, 4), np.float32)


def doubler():
    return mldev.Graph.from_function(lambda x: 2 * x, inputs=[ROW], outputs=[ROW])


async def record(seed, path):
    faults = [Fail(probability=0.05), Delay(0.3, probability=0.05), Corrupt(probability=0.05)]
    timing = Linear(0.01, 0.002, jitter=0.3, switch=0.004)
    async with mldev.Device(
        queue_pairs=2,
        engines=3,
        timing=timing,
        faults=faults,
        op_timeout=0.4,
        seed=seed,
        timeline=True,
    ) as device:
        models = [await device.deploy(doubler(), name=n, merge=True, max_batches=4) for n in "abc"]

        async def feed(pair):
            async for op in pair.map(mldev.Op(model, X) for model in models * 40):
                print(op.completed_at, op.error or op.outputs[0])

        callers = [model.infer(X) for model in models * 10]
        print(
            await asyncio.gather(*map(feed, device.queue_pairs), *callers, return_exceptions=True)
        )
    device.timeline.save(path)


def test_one_seed_gives_one_timeline_in_separate_processes(tmp_path):
    def run(seed, hash_seed):
        path = tmp_path / "timeline.json"
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        printed = subprocess.check_output([sys.executable, __file__, seed, path], env=environment)
        return printed, path.read_bytes()

    first, again, other = run("1", "1"), run("1", "2"), run("2", "1")
    assert first == again
    assert first[0] != other[0]
    assert first[1] != other[1]


def test_many_ops_at_one_instant_are_no_spin(monkeypatch):
    monkeypatch.setattr(VirtualLoop, "spin_limit", 200)

    async def main():
        async with mldev.Device(queue_size=2) as device:
            model = await device.deploy(doubler())
            async for _ in device.queue_pairs[0].map(mldev.Op(model, X) for _ in range(3000)):
                await asyncio.sleep(0)
        return device.stats().dequeued_count, asyncio.get_running_loop().time()

    assert mldev.simulate(main) == (3000, 0)


def test_the_retrying_client_outlasts_an_hour_of_faults(capsys, caplog):
    caplog.set_level("WARNING", "mldev")  # So that the example's own level is undone.
    runpy.run_path(EXAMPLES / "retrying_client.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.startswith("2880 right answers in 6")
    assert " 0 resets" not in printed


@pytest.mark.parametrize("fault", [Hang, Crash, Fail])
def test_the_retrying_client_recovers_and_knows_when_to_give_up(fault):
    client_class = runpy.run_path(EXAMPLES / "retrying_client.py")["RetryingClient"]

    async def main():
        async with mldev.Device(faults=[fault(times=2)]) as device:
            client = client_class(device, await device.deploy(doubler()))
            assert np.array_equal((await client.infer(X))[0], 2 * X)
            assert client.retries >= 2
            device.inject(fault())
            with pytest.raises((TimeoutError, mldev.MLDevError)):
                await client.infer(X)
            await device.reset()

    mldev.simulate(main)


def test_the_sweep_finds_the_bug_and_replays_it(capsys):
    example = runpy.run_path(EXAMPLES / "seed_sweep.py", run_name="example")
    example["main"]()
    buggy, replay, fixed = capsys.readouterr().out.splitlines()
    assert 0 < int(buggy.split()[3]) < 15
    assert str(example["EXPECTED"]) not in replay
    assert fixed == "fixed_client fails on 0 of 100 seeds."

    seed = replay.split()[1]
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", f"--mldev-seed={seed}"]
    printed = subprocess.run([*command, EXAMPLES / "seed_sweep.py"], capture_output=True).stdout
    assert b"1 failed, 1 passed" in printed


if __name__ == "__main__":
    mldev.simulate(record, int(sys.argv[1]), sys.argv[2])


@pytest.mark.parametrize("seconds", [5e9, 1e12])
def test_a_device_says_when_virtual_time_has_outrun_it(seconds):
    async def main():
        async with mldev.Device():
            await asyncio.sleep(seconds)

    with pytest.raises(mldev.StateError, match="146 years"):
        mldev.simulate(main)
