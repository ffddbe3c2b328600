"""The native kernels against LiteRT's, on one thread; then two engines, load time and memory.

mldev's time is the whole of `qp.map` with default settings. LiteRT's is `invoke` alone.
`--avx2` keeps mldev to that instruction set. LiteRT still uses all that the processor has.
"""

import asyncio
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import psutil
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import mldev
from benchmarks.matmul import verdict
from mldev.loaders import load_graph
from support.corpus import Expected, acceptable_to_litert, model_paths

TINY = ("ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "str_ww_ref_model", "vww_96_int8")
LARGE = "mobilenet_v2_1.0_224_quant"
PEERS = {
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "XNNPACK": OpResolverType.AUTO,
}
# These take XNNPACK a few microseconds, which is less than an op's way through a queue pair.
TRIVIAL = ("embedding_f32", "split_concat", "two_towers_int8")
UNTUNED = ("basic_pitch", "coco_ssd_mobilenet_v1", "lyra_quantizer", "style_transfer")
ROUNDS = 3


class Repeatable(Expected):
    """A case for a model that has none stored. Every run must repeat the first one's result."""

    def __init__(self, path):
        graph = load_graph(path)
        case = [np.ones(info.shape, info.dtype) for info in graph.input_infos]
        self.inputs, self.outputs = [case], [graph.run(case, 1)]
        self.tolerances = [0] * len(graph.output_infos)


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
    """Warm up, and find the count that lasts about `seconds`. One long pause must not decide it."""

    async def is_long():
        start = time.perf_counter()
        await timer(count)
        return time.perf_counter() - start > seconds * 0.7

    while not (await is_long() and await is_long()):
        count *= 2
    return count


async def best_times(timers, least=1, seconds=0.1):
    """Each timer's best seconds per sample over interleaved rounds of about equal length."""
    counts = {name: await fill_round(timer, least, seconds) for name, timer in timers.items()}
    rounds = [{name: await timers[name](counts[name]) for name in timers} for _ in range(ROUNDS)]
    return {name: min(times[name] for times in rounds) for name in timers}


async def compare_with_litert(path):
    expected = (Repeatable if path.stem in UNTUNED else Expected)(path)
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


async def load_twice_and_run(path):
    """Seconds for each load, and the process's peak bytes during one run of 32 samples."""
    expected, process, seconds = Expected(path), psutil.Process(), []
    async with mldev.Device() as device:
        for name in "first", "next":
            start = time.perf_counter()
            model = await device.deploy(path, name=name)
            seconds.append(time.perf_counter() - start)
        run, peak = asyncio.ensure_future(time_map(device, model, expected, 1)), 0
        while not run.done():
            peak = max(peak, process.memory_info().rss)
            await asyncio.sleep(0.001)
        await run
    return *seconds, peak


def measure_footprint(path):
    return asyncio.run(load_twice_and_run(path))


def print_group(title, paths, **targets):
    """`targets` has the geometric mean to reach against a peer."""
    print(f"\n{title}: microseconds per sample, and XNNPACK / map")
    print(f"{'':36}", *(f"{name:>10}" for name in ("map", "alone", *PEERS, "ratio")))
    ratios = {name: [] for name in PEERS}
    for path in paths:
        times = asyncio.run(compare_with_litert(path))
        for name in PEERS:
            ratios[name].append(times[name] / times["map"])
        cells = (f"{seconds * 1e6:10.1f}" for seconds in times.values())
        print(f"{path.stem:36}", *cells, f"{ratios['XNNPACK'][-1]:9.1f}x", flush=True)
    for name, values in ratios.items():
        mean = statistics.geometric_mean(values)
        figure = verdict(mean, targets[name]) if name in targets else f"{mean:.2f}x"
        print(f"against {name}: geometric mean {figure}, lowest {min(values):.2f}x")


def is_float(path):
    """Whether its layers take floats, whatever its inputs are."""
    layers = [one for one in load_graph(path).workloads if one.descriptor.macs(one.info)]
    return layers[0].info.input_infos[0].dtype.kind == "f"


def main():
    paths = {path.stem: path for path in model_paths("core", "wide")}
    if not paths:
        print("Skipped: set MLDEV_MODEL_DIR to the corpus.")
        return
    from mldev.kernels.jit import cpu  # Not at the top, or a fresh process would start with it.

    if "--avx2" in sys.argv:
        narrow = cpu.Cpu("x86-64-v3", frozenset(["+avx2", "+fma"]))
        cpu.host = lambda: narrow
    print(f"Code for {cpu.host().name}, with vectors of {cpu.host().vector_bytes} bytes")

    others = [path for name, path in paths.items() if name not in TINY + TRIVIAL]
    floats = list(filter(is_float, others))
    print_group("MLPerf Tiny, int8", [paths[name] for name in TINY], XNNPACK=1.4, optimized=3.5)
    print_group("Other quantized models", [one for one in others if one not in floats], XNNPACK=1.3)
    print_group("Float models", floats, XNNPACK=0.8)
    print_group("Trivial models", [paths[name] for name in TRIVIAL])
    print_group("Untuned models", [one for one in model_paths("special") if one.stem in UNTUNED])

    print("\nTwo engines against one:")
    for name in (*TINY, LARGE):
        print(f"  {name:34} {asyncio.run(gain_from_two_engines(paths[name])):.2f}x")

    print("\nThe median of fresh processes: first load, next load, and peak with 32 merged samples")
    for name in (*TINY, LARGE):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as fresh:
            footprints = list(fresh.map(measure_footprint, [paths[name]] * 5))
        first, second, peak = np.median(footprints, axis=0)
        print(f"  {name:34} {first:5.3f} s {second:5.3f} s {peak / 1e6:5.0f} MB")


if __name__ == "__main__":
    main()
