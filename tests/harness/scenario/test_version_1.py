"""The files in `version_1` are as the first release wrote or read them."""

from pathlib import Path

from mldev import faults, harness
from mldev.timing import Linear, Table
from support.scenarios import run

FOLDER = Path(__file__).with_name("version_1")


def test_a_profile_opens_whole():
    table = Table.load(FOLDER / "profile.json")
    assert table == Table({1: 2e-3, 2: 4e-3}, spread={1: [1e-3, 3e-3]})
    assert (table.about["model"], table.about["runs"]) == ("tones", 3)


def test_a_scenario_opens_whole():
    scenario = harness.read_scenario(FOLDER / "scenario.toml")
    assert scenario.device == harness.DeviceSpec(
        engines=2,
        queue_pairs=2,
        queue_size=64,
        weights=[3, 1],
        op_timeout=0.5,
        timing=Table({1: 0.002, 32: 0.02}, spread={1: [1, 3]}),
    )
    assert [model.timing for model in scenario.models] == [
        Linear(1e-3, 1e-4, jitter=1.0, switch=2e-4),
        Table({1: 2e-3, 2: 4e-3}, jitter=0.1),
        Table({1: 2.5e-3, 8: 6e-3}),
        None,
    ]
    assert [stream.arrivals for stream in scenario.streams] == [
        harness.Poisson(40),
        harness.OnOff(50, 0.5, 0.25),
        harness.Constant(10),
        harness.Replay([1, 2, 4.25], speed=2),
        harness.Replay([1, 1, 3]),
        harness.ClosedLoop(2, 1.5),
    ]
    assert scenario.faults == (
        faults.Fail(model="linear", after=10, times=3, probability=0.5),
        faults.Delay(0.01, times=1),
    )


def test_a_seed_gives_the_arrivals_that_it_gave():
    report = run(FOLDER / "scenario.toml")
    assert [stream.offered for stream in report.streams] == [540, 213, 70, 6, 6, 8]
    assert report.slo_met
