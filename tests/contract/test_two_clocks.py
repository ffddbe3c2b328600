"""The virtual runner against a real `Device` under `mldev.simulate`, event for event."""

import asyncio
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mldev
from mldev import faults, harness
from mldev.core.events import DepthEvent, RunEvent, TransferEvent
from mldev.harness.report.summary import summarize
from mldev.harness.runners.books import Books
from mldev.harness.runners.heap import VirtualRunner
from mldev.harness.runners.live import RealRunner
from mldev.harness.runners.models import GraphCache, load_models
from mldev.harness.scenario.reader import BUILT_IN
from mldev.timing import Linear, Table
from support.functions import accumulator, doubler, run_all, sample
from support.scenarios import EXAMPLES, simple


def events_of(timeline, end):
    # Ops of one instant may be collected in one call or several, so only its last depth counts.
    depths = {e[:2]: e for e in timeline.events if isinstance(e, DepthEvent)}
    others = [e for e in timeline.events if not isinstance(e, DepthEvent)]
    # A device closes with its last op, and does not wait for a run whose ops have all timed out.
    spans = RunEvent, TransferEvent
    others = [e._replace(ended=min(e.ended, end)) if isinstance(e, spans) else e for e in others]
    return sorted(map(repr, [*others, *depths.values()]))


def assert_same_on_both(scenario):
    loaded, outcomes = load_models(scenario, GraphCache()), []
    for runner, drive in (
        (VirtualRunner, lambda runner: runner.run()),
        (RealRunner, lambda runner: mldev.simulate(runner.run_async)),
    ):
        books, timeline = Books(scenario, lambda share: None), mldev.Timeline()
        report = summarize(
            scenario, [drive(runner(scenario, loaded, scenario.seed, books, timeline))]
        )
        total = report.total
        assert total.offered == total.completed + total.rejected + total.failed
        outcomes.append((events_of(timeline, books.recorder.end), report))
    assert outcomes[0][0] == outcomes[1][0]
    assert outcomes[0][1] == outcomes[1][1]
    return outcomes[0][1]


@pytest.mark.parametrize(
    "path", [BUILT_IN, *sorted(EXAMPLES.glob("scenarios/*.toml"))], ids=lambda p: p.stem
)
def test_examples(path):
    report = assert_same_on_both(harness.read_scenario(path, duration=0.3, warmup=0.02))
    assert report.total.completed > 100


def test_an_op_that_arrives_as_a_run_ends_finds_its_room():
    scenario = simple(harness.Constant(1000), 1.0, queue_size=1)
    assert assert_same_on_both(scenario).total.completed == 1000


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
    [
        Linear(1e-3),
        Linear(5e-4, 5e-4, switch=5e-4),
        Linear(1e-3, 1e-4, jitter=0.5),
        Linear(5e-4, per_unit=2.5e-4),
        Table({1: 5e-4, 4: 2e-3}, concurrent=False),
        lambda nb_batches: 5e-4 * nb_batches,
    ]
)
TRANSFERS = st.sampled_from([None, None, Linear(5e-4), Linear(0, per_unit=1e-4, jitter=0.3)])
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
    engines, size = pick(1, 2, 3), pick(1, 3, 8, 64)
    hangs = any(isinstance(rule, faults.Hang) for rule in rules)
    return harness.Scenario(
        duration=0.02,
        warmup=pick(0, 0.005),
        seed=pick(0, 1, 2),
        faults=rules,
        device=harness.DeviceSpec(
            engines=engines,
            queue_pairs=2,
            queue_size=size,
            weights=pick([], [3, 1]),
            priorities=pick([], [], [0, 1], [2, -1]),
            op_timeout=pick(0.003, 0.01) if hangs else pick(None, None, 0.003),
        ),
        models=[
            harness.ModelSpec(
                name=name,
                max_batches=pick(2, 4),
                merge=pick(True, True, False),
                max_wait=pick(0, 0, 0.001),
                timing=draw(TIMINGS),
                buckets=pick(None, None, [2, 4]),
                max_total_length=pick(None, None, 8),
                pin=pick(None, None, [0], [engines - 1]),
                transfer_in=draw(TRANSFERS),
                transfer_out=draw(TRANSFERS),
            )
            for name in "ab"
        ],
        streams=[
            harness.Stream(
                model=pick("a", "b"),
                arrivals=arrivals,
                queue_pair=pick(0, 1),
                burst=min(pick(1, 1, 3), size),
                batches=pick(1, 2),
                timeout=pick(None, None, 0.002, 0.005),
                length=pick(None, 3, [0, 2, 5]),
            )
            for arrivals in draw(st.lists(ARRIVALS, min_size=1, max_size=3))
        ],
    )


@given(scenarios())
@settings(max_examples=300)
def test_any_scenario(scenario):
    assert_same_on_both(scenario)


@st.composite
def streams_of_steps(draw):
    """Clients that each send a step as soon as their last has ended, and the model's options."""

    def pick(*values):
        return draw(st.sampled_from(values))

    options = {
        "max_batches": pick(2, 4),
        "merge": pick(True, True, False),
        "max_wait": pick(0, 0, 0.001),
        "timing": draw(TIMINGS),
        "buckets": pick(None, [2, 4]),
        "max_total_length": pick(None, 8),
        "pin": pick(None, [0], [1, 2]),
        "transfer_in": draw(TRANSFERS),
        "transfer_out": draw(TRANSFERS),
    }
    clients = [
        {"priority": pick(0, 0, 1), "length": pick(1, 3, 5), "timeout": pick(None, 0.003, 0.006)}
        for _ in range(pick(1, 3, 6))
    ]
    return options, clients


async def play(options, clients, stateful):
    """The timeline, and each client's answers. Without a session a client adds them up itself."""

    async def client(target, request):
        total, answers = 0, []
        for value in range(1, 9):
            try:
                (output,) = await target.infer(sample(value), **request)
            except mldev.OpError:
                continue
            total = output[0, 0] if stateful else total + output[0, 0] / 2
            answers.append((value, total))
        return answers

    graph, state = accumulator() if stateful else (doubler(), None)
    rules = [faults.Fail(probability=0.1), faults.Delay(2e-3, probability=0.1)]
    async with mldev.Device(engines=3, faults=rules, timeline=True) as device:
        model = await device.deploy(graph, name="m", state=state, **options)
        calls = [client(model.session() if stateful else model, request) for request in clients]
        answers = await asyncio.gather(*calls)
    return list(device.timeline.events), answers


@given(streams_of_steps())
@settings(max_examples=60)
def test_sessions_are_scheduled_as_closed_loops_of_one_client_each(drawn):
    """Scenarios have no sessions, so this ties them to the rules that the tests above cover."""
    with_sessions = mldev.simulate(play, *drawn, True)
    assert with_sessions == mldev.simulate(play, *drawn, False)
    assert with_sessions == mldev.simulate(play, *drawn, True)


@pytest.mark.parametrize("priorities", [(0, 0, 0), (0, 2, 1)])
def test_steps_that_are_sent_ahead_run_as_if_each_were_awaited(priorities):
    options = {"timing": Linear(1e-3, 3e-4, jitter=0.3), "merge": True, "buckets": [2, 4]}
    links = {"transfer_in": Linear(4e-4, per_unit=1e-4), "transfer_out": Linear(3e-4, jitter=1)}

    async def main(at_once):
        async def client(qp):
            with model.session() as session:
                steps = [mldev.Op(session, sample(k), length=k % 5) for k in range(20)]
                for first in range(0, len(steps), at_once):
                    await run_all(qp, steps[first : first + at_once])
            return [(op.started_at, op.completed_at, op.outputs[0][0, 0]) for op in steps]

        device, (graph, state) = mldev.Device(engines=2, queue_pairs=3), accumulator()
        for index, priority in enumerate(priorities):
            device.setup_queue_pair(index, size=20, priority=priority)
        async with device:
            model = await device.deploy(graph, state=state, pin=[1], **options, **links)
            return await asyncio.gather(*map(client, device.queue_pairs))

    ahead = mldev.simulate(main, 20)
    assert ahead == mldev.simulate(main, 1)
    assert [total for *_, total in ahead[0]] == list(itertools.accumulate(range(20)))
