"""A device as the system under test of MLPerf LoadGen (`pip install mlcommons-loadgen`).

python examples/mlperf_loadgen_sut.py Server --qps 500 --latency 0.02
python examples/mlperf_loadgen_sut.py Offline --accuracy --logs results
"""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

import mlperf_loadgen as loadgen

import mldev
from mldev.demo import tone_samples, tones_model

SAMPLES = 256


async def answer(model, query, clips, failures):
    """LoadGen waits for ever for a query, so even a failed one gets an answer: an empty one."""
    response = loadgen.QuerySampleResponse(query.id, 0, 0)
    try:
        (scores,) = await model.infer(clips[query.index][None])
        # LoadGen copies from this address during the call below, while `scores` is still alive.
        response = loadgen.QuerySampleResponse(query.id, scores.ctypes.data, scores.nbytes)
    except mldev.MLDevError as error:
        failures.append(error)
    finally:
        loadgen.QuerySamplesComplete([response])


def make_settings(options):
    settings = loadgen.TestSettings()
    settings.scenario = getattr(loadgen.TestScenario, options.scenario)
    modes = loadgen.TestMode
    settings.mode = modes.AccuracyOnly if options.accuracy else modes.PerformanceOnly
    settings.server_target_qps = settings.offline_expected_qps = options.qps
    settings.server_target_latency_ns = round(options.latency * 1e9)
    settings.min_duration_ms = round(options.seconds * 1000)
    settings.min_query_count = 1
    return settings


async def main(options, logs):
    clips, _ = tone_samples(SAMPLES)
    loop, tasks, failures = asyncio.get_running_loop(), set(), []
    faults = [mldev.faults.Fail(probability=options.fail)] if options.fail else []
    timing = mldev.timing.Linear(1e-3, 100e-6)
    async with mldev.Device(engines=2, timing=timing, faults=faults) as device:
        model = await device.deploy(tones_model(), max_batches=16)

        def start(queries):
            for query in queries:
                task = loop.create_task(answer(model, query, clips, failures))
                tasks.add(task)
                task.add_done_callback(tasks.discard)

        # LoadGen crashes if a callback raises, so they only hand the work to the event loop.
        sut = loadgen.ConstructSUT(lambda qs: loop.call_soon_threadsafe(start, qs), lambda: None)
        library = loadgen.ConstructQSL(SAMPLES, SAMPLES, lambda _: None, lambda _: None)
        log_settings = loadgen.LogSettings()
        log_settings.log_output.outdir = str(logs)  # The default is the working directory.
        log_settings.enable_trace = False
        # The test blocks until every query is answered, so it cannot run on the loop's thread.
        await asyncio.to_thread(
            loadgen.StartTestWithLogSettings, sut, library, make_settings(options), log_settings
        )
        loadgen.DestroyQSL(library)
        loadgen.DestroySUT(sut)
        print((logs / "mlperf_log_summary.txt").read_text().split("Additional Stats")[0])
        print(f"{device.stats().dequeued_count} queries succeeded, {len(failures)} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenario", choices=["Server", "Offline"])
    parser.add_argument("--qps", type=float, help="Server's rate, or above what Offline can reach")
    parser.add_argument("--latency", type=float, default=0.02, help="Server's p99, in seconds")
    parser.add_argument("--seconds", type=float, default=3.0)
    parser.add_argument("--accuracy", action="store_true", help="log each sample's output")
    parser.add_argument("--fail", type=float, default=0.0, help="the share of ops to fail")
    parser.add_argument("--logs", type=Path, help="keep LoadGen's logs in this folder")
    arguments = parser.parse_args()
    # Two engines at 16 batches in 2.6 ms finish at most 12,308 samples a second.
    arguments.qps = arguments.qps or {"Server": 500, "Offline": 12_500}[arguments.scenario]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.logs or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        sys.exit(asyncio.run(main(arguments, folder)))
