"""The event heap against a real `Device` under `mldev.simulate`, event for event."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mldev
from mldev import faults, harness
from mldev.timeline import DepthEvent, RunEvent
from mldev.harness.report.summary import summarize
from mldev.harness.runners.heap import HeapDriver
from mldev.harness.runners.live import LiveDriver
from mldev.harness.runners.models import GraphCache, load_models
from mldev.harness.runners.client import Traffic
from mldev.harness.scenario.reader import BUILT_IN
from mldev.timing import Linear
from support.scenarios import EXAMPLES


class SendsLast(LiveDriver):
    """An op that arrives in the very nanosecond that a run ends comes after it, as on the heap."""

    async def _sleep_until(self, due):
        await super()._sleep_until(due)
        for _ in range(12):
            await asyncio.sleep(0)


def events_of(timeline, end):
    # Ops of one instant may be collected in one call or several, so only its last depth counts.
    depths = {e[:2]: e for e in timeline.events if isinstance(e, DepthEvent)}
    others = [e for e in timeline.events if not isinstance(e, DepthEvent)]
    # A device closes with its last op, and does not wait for a run whose ops have all timed out.
    others = [e._replace(ended=min(e.ended, end)) if isinstance(e, RunEvent) else e for e in others]
    return sorted(map(repr, [*others, *depths.values()]))


def assert_same_on_both(scenario):
    loaded, outcomes = load_models(scenario, GraphCache()), []
    for drive in (
        lambda *arguments: HeapDriver(*arguments).run(),
        lambda *arguments: mldev.simulate(SendsLast(*arguments).run),
    ):
        traffic, timeline = Traffic(scenario, scenario.seed, lambda share: None), mldev.Timeline()
        drive(loaded, traffic, timeline)
        report = summarize(scenario, [traffic.close()])
        total = report.total
        assert total.offered == total.completed + total.rejected + total.failed
        outcomes.append((events_of(timeline, traffic.recorder.end), report))
    assert outcomes[0][0] == outcomes[1][0]
    assert outcomes[0][1] == outcomes[1][1]
    return outcomes[0][1]


@pytest.mark.parametrize(
    "path", [BUILT_IN, *sorted(EXAMPLES.glob("scenarios/*.toml"))], ids=lambda p: p.stem
)
def test_examples(path):
    report = assert_same_on_both(harness.read_scenario(path, duration=0.15, warmup=0.02))
    assert report.total.completed > 100


# Round numbers, so that arrivals, run ends, waits and timeouts often fall in the same instant.
ARRIVALS = st.sampled_from(
    [
        harness.Constant(1000),
        harness.Constant(2000),
        harness.Poisson(1500),
        harness.OnOff(5000, on=0.004, off=0.006),
        harness.Replay([0, 0, 0.001, 0.002, 0.002, 0.002, 0.011]),
        harness.ClosedLoop(3),
        harness.ClosedLoop(6, think=0.001),
    ]
)
TIMINGS = st.sampled_from(
    [Linear(1e-3), Linear(5e-4, 5e-4, switch=5e-4), Linear(1e-3, 1e-4, jitter=0.5)]
)
FAULTS = st.sampled_from(
    [
        faults.Fail(probability=0.2),
        faults.Delay(2e-3, model="a", probability=0.3),
        faults.Hang(after=9, times=1),
        faults.Crash(after=25),
    ]
)


@st.composite
def scenarios(draw):
    def pick(*values):
        return draw(st.sampled_from(values))

    rules = draw(st.lists(FAULTS, max_size=2))
    hangs = any(isinstance(rule, faults.Hang) for rule in rules)
    return harness.Scenario(
        duration=0.02,
        warmup=pick(0, 0.005),
        seed=pick(0, 1, 2),
        faults=rules,
        device=harness.DeviceSpec(
            engines=pick(1, 2, 3),
            queue_pairs=2,
            queue_size=pick(3, 8, 64),
            weights=pick([], [3, 1]),
            op_timeout=pick(0.003, 0.01) if hangs else pick(None, None, 0.003),
        ),
        models=[
            harness.ModelSpec(
                name=name,
                max_batches=pick(2, 4),
                merge=pick(True, True, False),
                max_wait=pick(0, 0, 0.001),
                timing=draw(TIMINGS),
            )
            for name in "ab"
        ],
        streams=[
            harness.Stream(
                model=pick("a", "b"),
                arrivals=arrivals,
                queue_pair=pick(0, 1),
                burst=pick(1, 1, 3),
                batches=pick(1, 2),
            )
            for arrivals in draw(st.lists(ARRIVALS, min_size=1, max_size=3))
        ],
    )


@given(scenarios())
@settings(max_examples=100)
def test_any_scenario(scenario):
    assert_same_on_both(scenario)
