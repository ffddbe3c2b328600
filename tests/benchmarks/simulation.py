"""A virtual load test against the same system in SimPy, and its time and memory at 10 M ops.

Poisson arrivals go to a queue of 256, and two engines take runs of up to 8.
"""

import random
import resource
import time

import attrs
import numpy as np
import simpy

from benchmarks.matmul import verdict
from mldev import harness
from mldev.timing import Linear

ENGINES, MAX_BATCHES, QUEUE_SIZE = 2, 8, 256
FIXED, PER_BATCH = 200e-6, 50e-6
CAPACITY = ENGINES * MAX_BATCHES / (FIXED + PER_BATCH * MAX_BATCHES)
MODEL = harness.ModelSpec(name="m", max_batches=MAX_BATCHES, timing=Linear(FIXED, PER_BATCH))
TARGETS = {0.15: 6, 0.5: 8, 0.85: 8}  # Against a Store, by load.
OPS = 1_000_000
ROUNDS = 3


def with_mldev(rate, ops):
    scenario = harness.Scenario(
        duration=ops / rate,
        device=harness.DeviceSpec(engines=ENGINES, queue_size=QUEUE_SIZE),
        models=[MODEL],
        streams=[harness.Stream(model="m", arrivals=harness.Poisson(rate))],
    )
    total = harness.run(scenario).total
    return total.completed, total.latency.mean, total.latency.p99


def with_64_engines(rate, ops):
    """64 streams on 64 queue pairs, at the same load for each engine."""
    rate *= 64 / ENGINES
    scenario = harness.Scenario(
        duration=ops / rate,
        device=harness.DeviceSpec(engines=64, queue_pairs=64, queue_size=QUEUE_SIZE),
        models=[MODEL],
        streams=[
            harness.Stream(model="m", arrivals=harness.Poisson(rate / 64), queue_pair=index)
            for index in range(64)
        ],
    )
    return _completed(scenario)


def with_everything(rate, ops):
    """Two priorities, timeouts, drawn lengths, buckets, `max_wait`, a pin and both links."""
    link = Linear(10e-6, per_unit=0.1e-6)
    model = attrs.evolve(
        MODEL,
        timing=Linear(FIXED, PER_BATCH / 2, per_unit=PER_BATCH / 64, switch=FIXED),
        max_wait=100e-6,
        buckets=[16, 64],
        max_total_length=384,
        pin=[0, 1],
        transfer_in=link,
        transfer_out=link,
    )
    shared = {"model": "m", "timeout": 0.02, "length": [8, 12, 16, 48]}
    scenario = harness.Scenario(
        duration=ops / rate,
        device=harness.DeviceSpec(
            engines=ENGINES, queue_pairs=2, queue_size=QUEUE_SIZE, priorities=[0, 1]
        ),
        models=[model],
        streams=[
            harness.Stream(arrivals=harness.Poisson(share * rate), queue_pair=index, **shared)
            for index, share in enumerate([0.9, 0.1])
        ],
    )
    return _completed(scenario)


def _completed(scenario):
    total = harness.run(scenario).total
    assert total.completed > 0.99 * total.offered
    return total.completed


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
    print(f"{ops:,} ops, in CPU seconds, the best of {rounds} interleaved rounds")
    for load, target in TARGETS.items():
        contenders = [with_mldev, with_store, with_resource, with_64_engines]
        contenders += [with_everything] * (load == 0.5)
        runs = {simulate: [] for simulate in contenders}
        for _ in range(rounds):
            for simulate, results in runs.items():
                results.append(_timed(simulate, load * CAPACITY, ops))
        (ours, figures), (store, by_store), (pool, by_resource), *rest = map(min, runs.values())
        np.testing.assert_allclose([by_store, by_resource], [figures, figures], rtol=0.05)
        print(f"{load:.0%} load: {ours:.2f} s")
        print(f"  against a Store: {verdict(store / ours, target)}; a Resource: {pool / ours:.2f}x")
        print(f"  rate with 64 engines and queue pairs: {verdict(ours / rest[0][0], 0.5)}")
        for seconds, _ in rest[1:]:
            print(f"  with everything in use, against a Store: {verdict(store / seconds, 4)}")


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
