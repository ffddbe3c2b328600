"""The frozen snapshots of what a device and its models have counted."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import attrs

from mldev.core.models import ScheduledModel
from mldev.core.stats import SIZE_BOUNDS, TIME_BOUNDS, Counters, Tally
from mldev.errors import ErrorCode


@attrs.frozen(kw_only=True)
class Stats:
    """The counters of `rte_ml_dev_stats`.

    `dequeued_count` has only successes, and `dequeue_err_count` the other ops that were dequeued.
    `enqueue_err_count` has the ops of calls that raised. A full queue is no error.
    """

    enqueued_count: int
    dequeued_count: int
    enqueue_err_count: int
    dequeue_err_count: int


def total(counters: Iterable[Counters]) -> Stats:
    listed = list(counters)
    return Stats(
        enqueued_count=sum(each.enqueued for each in listed),
        dequeued_count=sum(each.succeeded for each in listed),
        enqueue_err_count=sum(each.refused for each in listed),
        dequeue_err_count=sum(each.failed for each in listed),
    )


@attrs.frozen(kw_only=True)
class Histogram:
    """`count` values that add up to `sum`. `buckets` maps a bound to the values at or below it."""

    count: int
    sum: float
    buckets: Mapping[float, int]

    @property
    def mean(self) -> float | None:
        """None while there are no values."""
        return self.sum / self.count if self.count else None


@attrs.frozen(kw_only=True)
class ModelStats:
    """A model's ops at one moment, and all that it has done since it was loaded.

    - `waiting`: callers of `infer` that have no room in its queue yet.
    - `queued`, `running`: unfinished ops that are not on an engine, and those that are.
    - `stuck`: calls of the model that nobody waits for any more, and that have not returned.
    - `succeeded`, `failed`: ended ops, the latter by their code.
    - `dropped`: the `TIMEOUT`s that an engine or a link passed over, as they would be late.
    - `queue_wait`: seconds from each op's acceptance to the start of its run.
    - `run_time`, `batch_size`: the seconds and the batches of each run.
    """

    waiting: int
    queued: int
    running: int
    stuck: int
    succeeded: int
    failed: Mapping[ErrorCode, int]
    dropped: int
    queue_wait: Histogram
    run_time: Histogram
    batch_size: Histogram


def model_stats(model: ScheduledModel, waiting: int) -> ModelStats:
    """It only reads, so any thread may call it."""
    counts, running = model.counts, model.running
    return ModelStats(
        waiting=waiting,
        queued=max(model.unfinished - running, 0),
        running=running,
        stuck=model.stuck,
        succeeded=counts.succeeded,
        failed=counts.failed.copy(),
        dropped=counts.dropped,
        queue_wait=_histogram(counts.queue_wait, 1e9),
        run_time=_histogram(counts.run_time, 1e9),
        batch_size=_histogram(counts.batch_size, 1),
    )


def _histogram(tally: Tally, unit: float) -> Histogram:
    *below, count = accumulate(tally.counts())
    bounds = (bound / unit for bound in tally.bounds)
    return Histogram(
        count=count, sum=tally.total / unit, buckets=dict(zip(bounds, below, strict=True))
    )


def combined(parts: Sequence[ModelStats]) -> ModelStats:
    """Those of several models as one. Those of none are all zero."""
    return ModelStats(
        waiting=sum(each.waiting for each in parts),
        queued=sum(each.queued for each in parts),
        running=sum(each.running for each in parts),
        stuck=sum(each.stuck for each in parts),
        succeeded=sum(each.succeeded for each in parts),
        failed=sum((Counter(each.failed) for each in parts), Counter[ErrorCode]()),
        dropped=sum(each.dropped for each in parts),
        queue_wait=_added([_NO_TIMES, *(each.queue_wait for each in parts)]),
        run_time=_added([_NO_TIMES, *(each.run_time for each in parts)]),
        batch_size=_added([_NO_SIZES, *(each.batch_size for each in parts)]),
    )


def _added(parts: Sequence[Histogram]) -> Histogram:
    return Histogram(
        count=sum(each.count for each in parts),
        sum=sum(each.sum for each in parts),
        buckets={bound: sum(each.buckets[bound] for each in parts) for bound in parts[0].buckets},
    )


_NO_TIMES, _NO_SIZES = _histogram(Tally(TIME_BOUNDS), 1e9), _histogram(Tally(SIZE_BOUNDS), 1)
