"""Running a model at each size before a load test's clock starts, as a profile does."""

import itertools
import time

from mldev.core.op import Op
from mldev.device.device import Device
from mldev.device.info import Limits
from mldev.harness.runners.cases import Case
from mldev.harness.runners.models import LoadedModel
from mldev.harness.scenario.specs import Scenario

_MERGING = ("min_batches", "max_batches", "merge")


async def warm_up(model: LoadedModel, cases: list[Case], batches: int, scenario: Scenario) -> None:
    """A runtime may compile or allocate at its first run of each size, which a service does once.

    It has a device of its own, so that the test's faults, draws and figures are untouched. Small
    runs go first, and it takes little longer than the test will. Failures are the test's to report.
    """
    if model.spec.source is None:
        return
    rules, spec = model.rules(scenario.seed), scenario.device
    in_flight = spec.queue_size * spec.queue_pairs
    most = min(rules.max_batches // batches, in_flight, Limits().max_desc) if rules.merge else 1
    inputs = itertools.cycle(case.inputs for case in cases)
    timeouts = [spec.op_timeout, *(stream.timeout for stream in scenario.streams)]
    patience = max(filter(None, timeouts), default=None)
    async with Device(queue_size=most, op_timeout=patience) as device:
        options = {name: model.options[name] for name in _MERGING}
        deployed, queue_pair = await device.deploy(model.graph, **options), device.queue_pairs[0]
        deadline = time.perf_counter() + scenario.end
        for count in range(1, most + 1):
            await queue_pair.enqueue_burst(
                [Op(deployed, *next(inputs), copy=False) for _ in range(count)]
            )
            await queue_pair.dequeue_burst(count, min_ops=count)
            if time.perf_counter() > deadline:
                return
