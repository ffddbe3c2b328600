"""The virtual clock against formulas and recursions that know nothing of mldev."""

import math

import numpy as np
import pytest

from mldev import harness
from mldev.harness import ClosedLoop, Poisson, Replay
from mldev.timing import Linear
from support.scenarios import run, simple

SERVICE = 1e-3
EXPONENTIAL = Linear(SERVICE, jitter="exponential")


@pytest.mark.parametrize(("load", "ops"), [(0.35, 30_000), (0.65, 120_000), (0.85, 700_000)])
def test_mean_latency_of_md1(load, ops):
    rate = load / SERVICE
    report = run(simple(Poisson(rate), ops / rate))
    expected = SERVICE * (1 + load / (2 * (1 - load)))
    assert report.total.latency.mean == pytest.approx(expected, rel=0.02)
    assert report.utilization == pytest.approx(load, rel=0.02)


def test_wait_of_mmc():
    engines, offered = 3, 1.8
    rate = offered / SERVICE
    total = run(simple(Poisson(rate), 300_000 / rate, EXPONENTIAL, engines=engines)).total
    queued = offered**engines / math.factorial(engines) * engines / (engines - offered)
    erlang_c = queued / (queued + sum(offered**k / math.factorial(k) for k in range(engines)))
    wait = erlang_c * SERVICE / (engines - offered)
    # Not latency: a queue pair also holds a finished op back until those before it are done.
    assert total.queue_wait.mean + total.service.mean == pytest.approx(wait + SERVICE, rel=0.02)
    assert total.queue_wait.mean == pytest.approx(wait, rel=0.05)


@pytest.mark.parametrize(("load", "size"), [(0.9, 4), (1.5, 10)])
def test_loss_and_depth_of_mm1k(load, size):
    rate = load / SERVICE
    report = run(simple(Poisson(rate), 150_000 / rate, EXPONENTIAL, queue_size=size))
    states = load ** np.arange(size + 1)
    states /= states.sum()
    assert report.total.loss == pytest.approx(states[-1], rel=0.03)
    assert report.queue_pairs[0].mean_depth == pytest.approx(states @ range(size + 1), rel=0.02)
    assert report.queue_pairs[0].max_depth == size


def test_closed_loop_obeys_the_response_time_law():
    total = run(simple(ClosedLoop(5, think=3e-3), 10, EXPONENTIAL)).total
    assert total.throughput * (total.latency.mean + 3e-3) == pytest.approx(5, rel=0.01)


def test_every_figure_follows_lindleys_recursion():
    arrivals = np.cumsum(np.random.default_rng(3).exponential(1.2e-3, 20_000)).round(9)
    free, latencies = 0.0, []
    for arrival in arrivals:
        free = max(free, arrival) + SERVICE
        latencies.append(free - arrival)
    latencies, ends = np.array(latencies), arrivals + latencies
    report = run(simple(Replay(arrivals), 30, warmup=2))
    stream, measured = report.streams[0], latencies[arrivals >= 2]

    assert stream.completed == measured.size
    assert (stream.latency.mean, stream.latency.max) == pytest.approx(
        (measured.mean(), measured.max())
    )
    for fraction, latency in stream.distribution:
        assert latency == pytest.approx(
            np.quantile(measured, fraction, method="inverted_cdf"), 0.004
        )
    assert stream.queue_wait.mean == pytest.approx(measured.mean() - SERVICE)
    assert stream.service.p999 == SERVICE
    assert stream.throughput == pytest.approx(np.count_nonzero(ends >= 2) / 28)

    def mean_depth(start, end):
        return (ends.clip(start, end) - arrivals.clip(start, end)).sum() / (end - start)

    queue = report.queue_pairs[0]
    assert queue.mean_depth == pytest.approx(mean_depth(2, 30))
    assert queue.max_depth == math.ceil(measured.max() / SERVICE)
    windows = [(0.3 * k, 0.3 * k + 0.3) for k in range(100)]
    assert queue.depth_series == pytest.approx([mean_depth(*w) for w in windows], abs=1e-5)
    in_tenth = latencies[(arrivals >= 3.0) & (arrivals < 3.3)]
    assert stream.mean_latency_series[10] == pytest.approx(in_tenth.mean())
    assert stream.max_latency_series[10] == pytest.approx(in_tenth.max())
    assert stream.max_latency_series[-1] is None


def test_waits_of_two_priorities_follow_cobhams_formula():
    rates, services = np.array([250, 200]), np.array([1e-3, 2e-3])
    scenario = harness.Scenario(
        duration=600,
        device=harness.DeviceSpec(queue_pairs=2, priorities=[1, 0]),
        models=[
            harness.ModelSpec(name=name, max_batches=1, timing=Linear(service))
            for name, service in zip("ab", services, strict=True)
        ],
        streams=[
            harness.Stream(model=name, queue_pair=index, arrivals=Poisson(rates[index]))
            for index, name in enumerate("ab")
        ],
    )
    residual, (urgent, both) = rates @ services**2 / 2, np.cumsum(rates * services)
    expected = residual / (1 - urgent), residual / ((1 - urgent) * (1 - both))
    waits = [stream.queue_wait.mean for stream in run(scenario).streams]
    assert waits == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("buckets", "counted"), [(None, [2, 10, 60]), ([16, 32], [16, 16, 60])])
def test_the_wait_of_drawn_lengths_follows_pollaczek_khinchine(buckets, counted):
    services = 2e-4 + 5e-5 * np.array(counted)
    rate, timing = 0.5 / services.mean(), Linear(2e-4, per_unit=5e-5)
    scenario = simple(Poisson(rate), 250_000 / rate, timing, length=[2, 10, 60], buckets=buckets)
    expected = rate * (services**2).mean() / (2 * (1 - 0.5))
    total = run(scenario).total
    assert total.queue_wait.mean == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    ("stages", "engines"),
    [((6e-4, 1e-3, 2e-4), 1), ((1.2e-3, 1e-3, 1.3e-3), 1), ((6e-4, 2.5e-3, 9e-4), 2)],
)
def test_a_card_with_links_is_three_queues_in_a_row(stages, engines):
    arrivals = leaving = np.cumsum(np.random.default_rng(5).exponential(1 / 700, 7000)).round(9)
    for service, servers in zip(stages, (1, engines, 1), strict=True):
        free = [0.0] * servers
        for ready in leaving:
            free.append(max(free[-servers], ready) + service)
        leaving = np.array(free[servers:])
    inbound, compute, outbound = map(Linear, stages)
    links = {"transfer_in": inbound, "transfer_out": outbound}
    total = run(simple(Replay(arrivals), 11, compute, engines=engines, **links)).total
    latencies = leaving - arrivals
    assert total.completed == arrivals.size
    assert total.latency.mean == pytest.approx(latencies.mean())
    assert total.latency.max == pytest.approx(latencies.max())
    assert total.latency.p99 == pytest.approx(np.quantile(latencies, 0.99), rel=0.005)
