"""The statistics of models as Prometheus metrics. It needs the extra `metrics`."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mldev.batching import Batched
from mldev.device.device import Device
from mldev.device.model import Model
from mldev.device.statistics import ModelStats, combined
from mldev.errors import ErrorCode, ValidationError

try:
    from prometheus_client import core, registry
except ModuleNotFoundError as error:
    error.add_note("mldev.metrics needs an extra: pip install 'mldev-sim[metrics]'")
    raise

__all__ = ["Collector"]

# By the field of ModelStats: the metric's name, and its help.
_GAUGES = {
    "waiting": ("mldev_waiting_callers", "Callers that have no room in the queue yet."),
    "queued": ("mldev_queued_ops", "Unfinished ops that are not on an engine."),
    "running": ("mldev_running_ops", "Ops that are on an engine."),
    "stuck": ("mldev_stuck_calls", "Abandoned calls of the model that have not returned."),
}
_COUNTERS = {
    "succeeded": ("mldev_succeeded_ops_total", "Ops that succeeded."),
    "dropped": ("mldev_dropped_ops_total", "Timeouts of ops that were too late to be run."),
}
_HISTOGRAMS = {
    "queue_wait": ("mldev_queue_wait_seconds", "From an op's acceptance to the start of its run."),
    "run_time": ("mldev_run_time_seconds", "The time of a run."),
    "batch_size": ("mldev_batch_size", "The batches in a run."),
}


class Collector(registry.Collector):
    """Gives `prometheus_client` the statistics of devices, models and batched functions.

    Register it with a registry, which any thread may then scrape. The label `model` is a model's
    name, and models of one name are added up.
    """

    def __init__(self, *sources: Device | Model | Batched[Any, Any]) -> None:
        for source in sources:
            if not isinstance(source, Device | Model | Batched):
                raise ValidationError(
                    f"expected a Device, a Model or a batched function, got {source!r}"
                )
        self._sources = sources

    def collect(self) -> Iterator[core.Metric]:
        """The metrics at this moment. A registry calls it for each scrape."""
        by_name = self._stats_by_name()
        for family, fields in (
            (core.GaugeMetricFamily, _GAUGES),
            (core.CounterMetricFamily, _COUNTERS),
        ):
            for field, (metric, text) in fields.items():
                numbers = family(metric, text, labels=["model"])
                for name, stats in by_name.items():
                    numbers.add_metric([name], getattr(stats, field))
                yield numbers
        yield _failures(by_name)
        for field in _HISTOGRAMS:
            yield _histograms(field, by_name)

    def _stats_by_name(self) -> dict[str, ModelStats]:
        counted = dict.fromkeys(
            each
            for source in self._sources
            for each in (source.models if isinstance(source, Device) else [source])
        )
        # A function counts its models itself, and a class's method those of its instances.
        for function in [each for each in counted if isinstance(each, Batched)]:
            for model in function.models:
                counted.pop(model, None)
            if function.__func__ in counted:
                del counted[function]
        parts = defaultdict(list)
        for each in counted:
            # A name from a file's name may hold bytes that are no UTF-8.
            parts[each.name.encode(errors="backslashreplace").decode()].append(each.stats())
        return {name: combined(stats) for name, stats in parts.items()}


def _failures(by_name: dict[str, ModelStats]) -> core.Metric:
    family = core.CounterMetricFamily(
        "mldev_failed_ops_total", "Ops that failed, by their error code.", labels=["model", "code"]
    )
    for name, stats in by_name.items():
        for code in ErrorCode:  # Zeros too: a rate misses the first event of a new series.
            family.add_metric([name, code.name], stats.failed.get(code, 0))
    return family


def _histograms(field: str, by_name: dict[str, ModelStats]) -> core.Metric:
    family = core.HistogramMetricFamily(*_HISTOGRAMS[field], labels=["model"])
    for name, stats in by_name.items():
        histogram = getattr(stats, field)
        buckets = [(str(bound), count) for bound, count in histogram.buckets.items()]
        family.add_metric([name], [*buckets, ("+Inf", histogram.count)], histogram.sum)
    return family
