"""`device_ops` and `model_ops`: the control calls, in the orders that DPDK tries."""

import asyncio

from mldev.conformance.options import Options
from mldev.conformance.report import Report
from mldev.device.device import Device
from mldev.device.model import Model

# Each model goes through one stage before any model begins the next.
_SUB_TESTS = {
    "A": ["load start stop unload"],
    "B": ["load", "start", "stop", "unload"],
    "C": ["load", "start stop", "unload"],
    "D": ["load start", "stop unload"],
}


async def device_ops(device: Device, options: Options, report: Report) -> None:
    with report.step("Model Device Reconfigure Test"):
        device.configure(queue_pairs=options.queue_pairs, queue_size=options.queue_size)
        async with device:
            await device.stop()
            limits = device.info
            device.configure(queue_pairs=limits.max_queue_pairs, queue_size=limits.max_desc)
            await device.start()


async def model_ops(device: Device, options: Options, report: Report) -> None:
    models: dict[int, Model] = {}
    async with device:
        for letter, stages in _SUB_TESTS.items():
            with report.step(f"Model Ops Sub-test {letter}"):
                for stage in stages:
                    for index, path in enumerate(options.models):
                        for call in stage.split():
                            if call == "load":
                                graph = await asyncio.to_thread(options.load, path)
                                models[index] = await device.load(graph)
                            else:
                                await getattr(models[index], call)()
        if options.stats:
            report.statistics.append(("Device Statistics", dict(device.xstats())))
