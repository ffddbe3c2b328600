"""An SLO is met only by a load that the device can go on carrying."""

import random
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest

from mldev import faults, harness
from mldev.harness import ClosedLoop, Constant, OnOff, Poisson, Replay, Slo, Stream
from mldev.timing import Linear
from support.scenarios import run, simple

LAX = Slo(p99=1000)
KINDS = ["constant", "poisson", "onoff", "replay"]


def missed(scenario, stream=0):
    return [check.metric for check in run(scenario).streams[stream].slo if not check.met]


def drawn(kind, seed, load):
    """A lossless scenario at `load` times its capacity, and the setting that is its load."""
    rng = random.Random(f"{kind}{seed}")
    engines, batches, burst = rng.choice([1, 3]), rng.choice([1, 8]), rng.choice([1, 4])
    timing = Linear(rng.uniform(1e-3, 9e-3), rng.uniform(0, 1e-3), jitter=rng.choice([0, 0.5]))
    rate = load * engines * batches / timing.seconds(batches) / burst
    count = rng.choice([200, 1000])
    duration = count / rate
    if kind == "onoff":
        period, duty = duration / rng.uniform(0.8, 6), rng.uniform(0.2, 0.8)
        arrivals = OnOff(rate / duty, period * duty, period * (1 - duty))
    elif kind == "replay":  # Its rate rises or falls.
        times = np.sort([rng.random() for _ in range(count)]) ** rng.choice([0.5, 1, 2])
        arrivals, duration = Replay(times / times[-1] * duration * (1 - 1 / count)), None
    else:
        arrivals = {"constant": Constant, "poisson": Poisson}[kind](rate)
    settings = {"engines": engines, "max_batches": batches, "burst": burst, "seed": seed}
    return simple(arrivals, duration, timing, LAX, queue_size=100_000, **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_nine_tenths_of_capacity_is_never_an_overload(kind):
    assert [seed for seed in range(12) if missed(drawn(kind, seed, 0.9))] == []


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_no_pick_exceeds_capacity(kind, seed):
    at_capacity = drawn(kind, seed, 1.0)
    with ThreadPoolExecutor(1) as executor:
        pick = harness.plan(at_capacity, executor=executor).pick
    key = "speed" if kind == "replay" else "rate"
    capacity = getattr(at_capacity.streams[0].arrivals, key)
    assert 0.9 <= pick.settings[f"streams[0].arrivals.{key}"] / capacity <= 1.02


@pytest.mark.parametrize(("load", "terms"), [(0.9, []), (1.1, ["overload"])])
def test_a_few_large_bursts_are_judged_by_their_rate(load, terms):
    scenario = simple(Poisson(load * 1000 / 64), 3, slo=LAX, burst=64, queue_size=100_000)
    assert run(scenario).queue_pairs[0].left_over
    assert missed(scenario) == terms


@pytest.mark.parametrize(("load", "terms"), [(0.95, []), (1.05, ["overload"])])
@pytest.mark.parametrize("seed", range(2))
def test_heavy_jitter_hides_no_overload(seed, load, terms):
    settings = {"engines": 16, "max_batches": 32, "queue_size": 100_000, "seed": seed}
    rate, timing = load * 16 * 32 / 0.01, Linear(0.01, jitter=2)
    assert missed(simple(Poisson(rate), 1000 / rate, timing, LAX, **settings)) == terms


def test_an_overload_is_found_in_a_run_that_ends_empty_by_luck():
    scenario = simple(Poisson(1080 / 16), 0.5, slo=LAX, burst=16)
    reports = (run(attrs.evolve(scenario, seed=seed)) for seed in range(100))
    lucky = next(report for report in reports if not report.queue_pairs[0].left_over)
    assert [check.metric for check in lucky.streams[0].slo if not check.met] == ["overload"]


def test_the_term_says_how_much_is_left_unserved():
    (*_, term) = run(simple(Constant(1250), 0.2, slo=LAX)).streams[0].slo
    assert (term.metric, term.value) == ("overload", pytest.approx(0.2, abs=0.001))


@pytest.mark.parametrize(
    ("arrivals", "duration"),
    [
        (OnOff(2500, on=0.2, off=0.6), 0.2),
        (OnOff(2500, on=0.2, off=1e6), 0.1),
        (Replay(np.linspace(0.7, 1, 600)), None),
        (Replay(np.zeros(500)), None),
        (ClosedLoop(500), 1),
    ],
    ids=["ends in a burst", "one burst", "a log that ends in one", "an instant", "closed"],
)
def test_a_backlog_that_would_drain_is_no_overload(arrivals, duration):
    assert missed(simple(arrivals, duration, slo=LAX)) == []


@pytest.mark.parametrize(
    ("duration", "slo", "settings", "terms"),
    [
        (20, Slo(p99=0.2, max_loss=0.12), {"queue_size": 100}, []),
        (0.5, Slo(p99=0.2, max_loss=0.12), {"queue_size": 100}, []),
        (0.5, Slo(p99=0.07, max_loss=0.12), {"queue_size": 100}, ["overload"]),
        (2, Slo(p99=0.2, max_loss=0.07), {"queue_size": 100}, ["overload"]),
        (2, Slo(p99=20, max_loss=0.12), {"queue_size": 10_000}, []),
        (2, Slo(p99=8, max_loss=0.12), {"queue_size": 10_000}, ["overload"]),
    ],
)
def test_shedding_is_judged_as_it_would_settle(duration, slo, settings, terms):
    """One op in eleven must go, and the others wait a millisecond for each place in the queue."""
    assert missed(simple(Constant(1100), duration, slo=slo, **settings)) == terms


@pytest.mark.parametrize(("rate", "terms"), [(450, []), (560, ["overload"])])
def test_beside_a_flood_a_stream_is_held_to_its_own_share(rate, terms):
    scenario = simple(Poisson(rate), 1, slo=LAX, queue_pairs=2)
    flood = Stream(model="m", arrivals=Poisson(3000), queue_pair=1)
    assert missed(attrs.evolve(scenario, streams=[*scenario.streams, flood])) == terms


@pytest.mark.parametrize(("rate", "terms"), [(360, []), (440, ["overload"])])
def test_a_low_priority_stream_is_held_to_what_is_left(rate, terms):
    scenario = simple(Poisson(rate), 1, slo=LAX, queue_pairs=2, priorities=[0, 1])
    urgent = Stream(model="m", arrivals=Constant(600), queue_pair=1, slo=LAX)
    scenario = attrs.evolve(scenario, streams=[*scenario.streams, urgent])
    assert (missed(scenario), missed(scenario, 1)) == (terms, [])


@pytest.mark.parametrize(("rate", "terms"), [(450, []), (550, ["overload"])])
@pytest.mark.parametrize(
    "limit", [{"transfer_in": Linear(2e-3)}, {"pin": [1], "timing": Linear(2e-3)}]
)
def test_a_link_or_a_pin_can_overload_beside_idle_engines(limit, rate, terms):
    assert missed(simple(Constant(rate), 0.5, slo=LAX, engines=4, **limit)) == terms


@pytest.mark.parametrize(("length", "terms"), [(1800, []), (2200, ["overload"])])
def test_a_log_repeats_with_its_lengths(length, terms):
    log = Replay(np.arange(1000) / 1000, lengths=[*[0] * 995, *[length] * 5])
    assert missed(simple(log, None, Linear(per_unit=1e-4), LAX, queue_size=10_000)) == terms


def test_a_real_run_is_judged_by_the_times_that_it_took():
    assert missed(simple(Constant(200), 0.1, Linear(0.01), LAX, clock="real")) == ["overload"]


@pytest.mark.parametrize(("clock", "duration"), [("virtual", 60), ("real", 0.5)])
@pytest.mark.parametrize("fault", [faults.Crash(after=5), faults.Hang(after=5)])
def test_a_dead_device_misses_its_slo_under_a_closed_loop(fault, clock, duration):
    slo = Slo(max_loss=1)
    scenario = simple(ClosedLoop(2), duration, slo=slo, op_timeout=0.3, faults=[fault], clock=clock)
    assert missed(scenario) == ["outage"]


@pytest.mark.parametrize(("rate", "terms"), [(800, []), (1200, ["overload"])])
def test_engines_that_hung_carry_nothing_more(rate, terms):
    hang, slo = faults.Hang(after=400, times=1), Slo(max_loss=0.01)
    scenario = simple(Constant(rate), 1, slo=slo, engines=2, op_timeout=0.5, faults=[hang])
    assert missed(scenario) == terms
