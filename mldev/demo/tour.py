"""What `mldev demo` runs: bursts over two queue pairs, then one op that must fail."""

import asyncio
import time

import attrs
import numpy as np

from mldev.core.op import Op
from mldev.demo.tones import tone_samples, tones_model
from mldev.device.device import Device
from mldev.device.model import Model
from mldev.device.queue_pair import QueuePair
from mldev.tensor import Array

QUEUE_PAIRS = 2
BURST_SIZE = 64
MAX_BATCHES = 32


@attrs.frozen(kw_only=True)
class TourResult:
    """Times are seconds. Latency runs from enqueue to completion."""

    samples: int
    correct: int
    accuracy: float
    throughput: float
    latency: dict[str, float]
    failed_op: dict[str, object]


async def tour(count: int, seed: int = 0) -> TourResult:
    """Classify `count` clips, one op each, and measure it."""
    clips, labels = tone_samples(count, seed)
    async with Device(queue_pairs=QUEUE_PAIRS, queue_size=BURST_SIZE) as device:
        model = await device.deploy(tones_model(), name="tones", max_batches=MAX_BATCHES)
        started = time.perf_counter()
        shares = zip(device.queue_pairs, np.array_split(clips, QUEUE_PAIRS), strict=True)
        parts = await asyncio.gather(*(_in_bursts(qp, model, share) for qp, share in shares))
        seconds = time.perf_counter() - started

        too_many = Op(model, tone_samples(MAX_BATCHES + 1)[0])
        await device.queue_pairs[0].enqueue_burst([too_many])
        await device.queue_pairs[0].dequeue_burst(1)

    ops = [op for part in parts for op in part]
    scores = np.concatenate([op.outputs[0] for op in ops])
    correct = int(np.count_nonzero(scores.argmax(axis=1) == labels))
    times = np.array([(op.enqueued_at, op.completed_at) for op in ops])
    p50, p99 = np.percentile(np.diff(times), [50, 99]).tolist()
    return TourResult(
        samples=count,
        correct=correct,
        accuracy=correct / count,
        throughput=count / seconds,
        latency={"p50": p50, "p99": p99},
        failed_op={
            "nb_batches": MAX_BATCHES + 1,
            "status": too_many.status.name,
            "error": str(too_many.error),
        },
    )


async def _in_bursts(queue_pair: QueuePair, model: Model, clips: Array) -> list[Op]:
    done: list[Op] = []
    for start in range(0, len(clips), BURST_SIZE):
        burst = [Op(model, clip) for clip in clips[start : start + BURST_SIZE, np.newaxis]]
        await queue_pair.enqueue_burst(burst)
        done += await queue_pair.dequeue_burst(len(burst), min_ops=len(burst))
    return done
