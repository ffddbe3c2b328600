"""A virtual load test against the same system in SimPy, and its time and memory at 20 M ops.

Poisson arrivals go to a queue of 256, and two engines take runs of up to 8.
"""

import random
import resource
import time

import numpy as np
import simpy

from mldev import harness
from mldev.timing import Linear

ENGINES, MAX_BATCHES, QUEUE_SIZE = 2, 8, 256
FIXED, PER_BATCH = 200e-6, 50e-6
CAPACITY = ENGINES * MAX_BATCHES / (FIXED + PER_BATCH * MAX_BATCHES)
LOADS = (0.15, 0.5, 0.85)
OPS = 2_000_000
ROUNDS = 3


def with_mldev(rate, ops):
    scenario = harness.Scenario(
        duration=ops / rate,
        device=harness.DeviceSpec(engines=ENGINES, queue_size=QUEUE_SIZE),
        models=[
            harness.ModelSpec(name="m", max_batches=MAX_BATCHES, timing=Linear(FIXED, PER_BATCH))
        ],
        streams=[harness.Stream(model="m", arrivals=harness.Poisson(rate))],
    )
    total = harness.run(scenario).total
    return total.completed, total.latency.mean, total.latency.p99


def with_store(rate, ops):
    """One process for each engine, which takes its company straight from the store's list."""
    env = simpy.Environment()
    store, latencies = simpy.Store(env), []

    def source():
        gap, timeout, end = random.Random(1).expovariate, env.timeout, ops / rate
        while True:
            yield timeout(gap(rate))
            if (now := env.now) >= end:
                return
            if len(store.items) < QUEUE_SIZE:
                store.put(now)

    def engine():
        items = store.items
        while True:
            run = [(yield store.get()), *items[: MAX_BATCHES - 1]]
            del items[: MAX_BATCHES - 1]
            yield env.timeout(FIXED + PER_BATCH * len(run))
            now = env.now
            latencies.extend([now - arrival for arrival in run])

    for process in (source, *[engine] * ENGINES):
        env.process(process())
    env.run()
    return _figures(latencies)


def with_resource(rate, ops):
    """One process for each op. The one that gets an engine takes those behind it along."""
    env = simpy.Environment()
    engines, latencies = simpy.Resource(env, ENGINES), []

    def op():
        request = engines.request()
        request.arrival = env.now
        if (yield request) == "taken along":
            return
        run = [request, *engines.queue[: MAX_BATCHES - 1]]
        del engines.queue[: MAX_BATCHES - 1]
        for company in run[1:]:
            company.succeed("taken along")
        yield env.timeout(FIXED + PER_BATCH * len(run))
        now = env.now
        latencies.extend([now - each.arrival for each in run])
        engines.release(request)

    def source():
        gap, timeout, end = random.Random(1).expovariate, env.timeout, ops / rate
        while True:
            yield timeout(gap(rate))
            if env.now >= end:
                return
            if len(engines.queue) < QUEUE_SIZE:
                env.process(op())

    env.process(source())
    env.run()
    return _figures(latencies)


def _figures(latencies):
    values = np.array(latencies)
    return values.size, values.mean(), np.quantile(values, 0.99)


def _timed(simulate, rate, ops):
    start = time.process_time()
    figures = simulate(rate, ops)
    return time.process_time() - start, figures


def compare(ops=OPS, rounds=ROUNDS):
    print(f"{ops:,} ops, CPU seconds, best of {rounds} interleaved. Targets: 6x and 8x Store")
    for load in LOADS:
        runs = {simulate: [] for simulate in (with_mldev, with_store, with_resource)}
        for _ in range(rounds):
            for simulate, results in runs.items():
                results.append(_timed(simulate, load * CAPACITY, ops))
        (ours, figures), (store, by_store), (pool, by_resource) = map(min, runs.values())
        np.testing.assert_allclose([by_store, by_resource], [figures, figures], rtol=0.05)
        print(
            f"{load:4.0%} load: mldev {ours:5.2f}   Store {store:5.2f} ({store / ours:.2f}x)   "
            f"Resource {pool:5.2f} ({pool / ours:.2f}x)"
        )


def scale(ops=OPS):
    rate = 0.85 * CAPACITY
    short, _ = _timed(with_mldev, rate, ops)
    long, (completed, _, _) = _timed(with_mldev, rate, 10 * ops)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{completed:,} ops: {long:.1f} s, {long / short:.1f}x a tenth of them; peak {peak:.0f} MB"
    )


def main():
    scale()  # First, while the peak of memory is its own.
    compare()


if __name__ == "__main__":
    main()
