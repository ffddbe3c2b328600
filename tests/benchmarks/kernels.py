"""The native kernels against LiteRT's, on one thread; then two engines, load time and memory.

mldev's time is the whole of `qp.map` with default settings. LiteRT's is `invoke` alone.
"""

import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import psutil
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from threadpoolctl import threadpool_limits

import mldev
from support.corpus import Expected, acceptable_to_litert, model_paths

TINY = ("ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "str_ww_ref_model", "vww_96_int8")
LARGE = "mobilenet_v2_1.0_224_quant"
PEERS = {
    "reference": OpResolverType.BUILTIN_REF,
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "XNNPACK": OpResolverType.AUTO,
}
SHORTEST_PEER_TIME = 25e-6
ROUNDS = 3


def litert(path, resolver, expected):
    interpreter = Interpreter(
        model_content=acceptable_to_litert(path),
        experimental_op_resolver_type=resolver,
        num_threads=1,
    )
    interpreter.allocate_tensors()
    for detail, value in zip(interpreter.get_input_details(), expected.inputs[0], strict=True):
        interpreter.set_tensor(detail["index"], value)
    return interpreter


async def time_invoke(interpreter, count):
    start = time.perf_counter()
    for _ in range(count):
        interpreter.invoke()
    return (time.perf_counter() - start) / count


async def time_map(device, model, expected, runs):
    count, cases = runs * model.info.max_batches, len(expected.inputs)
    ops = (mldev.Op(model, *expected.inputs[i % cases]) for i in range(count))
    start = time.perf_counter()
    outputs = [op.outputs async for op in device.queue_pairs[0].map(ops)]
    seconds = time.perf_counter() - start
    for i in range(0, count, 31):
        expected.check(i % cases, outputs[i])
    return seconds / count


async def time_infer(model, expected, count):
    start = time.perf_counter()
    for _ in range(count):
        outputs = await model.infer(*expected.inputs[0])
    seconds = time.perf_counter() - start
    expected.check(0, outputs)
    return seconds / count


async def fill_round(timer, count, seconds):
    """Warm up, and find the count that lasts about `seconds`."""
    while True:
        start = time.perf_counter()
        await timer(count)
        if time.perf_counter() - start > seconds * 0.7:
            return count
        count *= 2


async def best_times(timers, least=1, seconds=0.1):
    """Each timer's best seconds per sample over interleaved rounds of about equal length."""
    counts = {name: await fill_round(timer, least, seconds) for name, timer in timers.items()}
    rounds = [{name: await timers[name](counts[name]) for name in timers} for _ in range(ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in timers}


async def compare_with_litert(path):
    expected = Expected(path)
    async with mldev.Device() as device:
        model = await device.deploy(path)
        timers = {
            "map": partial(time_map, device, model, expected),
            "alone": partial(time_infer, model, expected),
        }
        for name, resolver in PEERS.items():
            timers[name] = partial(time_invoke, litert(path, resolver, expected))
        return await best_times(timers)


async def gain_from_two_engines(path):
    expected = Expected(path)
    async with mldev.Device() as one, mldev.Device(engines=2) as two:
        timers = {
            count: partial(time_map, device, await device.deploy(path), expected)
            for count, device in ((1, one), (2, two))
        }
        times = await best_times(timers, least=2, seconds=0.5)
    return times[1] / times[2]


async def load_and_run_merged(path):
    """Seconds to load, and the process's peak bytes during one run of 32 samples."""
    expected, process = Expected(path), psutil.Process()
    async with mldev.Device() as device:
        start = time.perf_counter()
        model = await device.deploy(path)
        seconds = time.perf_counter() - start
        run, peak = asyncio.ensure_future(time_map(device, model, expected, 1)), 0
        while not run.done():
            peak = max(peak, process.memory_info().rss)
            await asyncio.sleep(0.001)
        await run
    return seconds, peak


def measure_footprint(path):
    return asyncio.run(load_and_run_merged(path))


def print_group(title, paths):
    print(f"\n{title}: microseconds per sample, and reference / map")
    print(f"{'':36}", *(f"{name:>10}" for name in ("map", "alone", *PEERS, "ratio")))
    ratios = {name: [] for name in PEERS}
    for path in paths:
        times = asyncio.run(compare_with_litert(path))
        if times["reference"] < SHORTEST_PEER_TIME:
            continue
        for name in PEERS:
            ratios[name].append(times[name] / times["map"])
        cells = (f"{seconds * 1e6:10.1f}" for seconds in times.values())
        print(f"{path.stem:36}", *cells, f"{ratios['reference'][-1]:9.1f}x", flush=True)
    for name, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"against {name}: geometric mean {mean:.2f}x, lowest {min(values):.2f}x")


def main():
    paths = {path.stem: path for path in model_paths("core", "wide")}
    if not paths:
        print("Skipped: set MLDEV_MODEL_DIR to the corpus.")
        return
    with threadpool_limits(1):
        print_group("MLPerf Tiny, int8", [paths[name] for name in TINY])
        print_group("The other models", [path for name, path in paths.items() if name not in TINY])

    gains = {name: asyncio.run(gain_from_two_engines(paths[name])) for name in (*TINY, LARGE)}
    print("\nTwo engines against one:", *(f"\n  {name:34} {x:.2f}x" for name, x in gains.items()))
    print(f"  geometric mean {statistics.geometric_mean(gains.values()):.2f}x")

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        seconds, peak = fresh.submit(measure_footprint, paths[LARGE]).result()
    print(f"\n{LARGE}: loads in {seconds:.2f} s; 32 merged samples peak at {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
