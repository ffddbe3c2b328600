"""What a load test found. Times are seconds, and the JSON report has these same fields."""

import json
import os
from typing import Any

import attrs

from mldev.files.outputs import atomic_write

VERSION = 1

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999}

OVERLOAD = "overload"
"""The device cannot go on carrying the load. The value is the share of ops left unserved."""
OUTAGE = "outage"
"""The device crashed, or every engine that could serve the stream hung."""


@attrs.frozen(kw_only=True)
class Summary:
    """A distribution of times. Every field is None if no op succeeded."""

    mean: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    p999: float | None = None
    max: float | None = None


@attrs.frozen(kw_only=True)
class Figures:
    """The ops that arrived after the warm-up: `offered = completed + rejected + failed`.

    `confidence` has half of each figure's 95% interval, given two or more replications.
    """

    offered: int
    completed: int
    rejected: int
    failed: int
    errors: dict[str, int]
    loss: float
    throughput: float
    latency: Summary
    queue_wait: Summary
    service: Summary
    confidence: dict[str, float]


@attrs.frozen(kw_only=True)
class Check:
    """One term of an SLO. With nothing to measure, `value` is None and the term is missed.

    Every SLO implies the terms `OVERLOAD` and `OUTAGE`, which are listed only when missed.
    """

    metric: str
    limit: float
    value: float | None
    met: bool


@attrs.frozen(kw_only=True)
class StreamFigures(Figures):
    """`distribution` pairs fractions with latencies. The series have one value for each window."""

    name: str
    model: str
    queue_pair: int
    slo_met: bool | None
    slo: list[Check]
    distribution: list[tuple[float, float]] = attrs.field(repr=False)
    mean_latency_series: list[float | None] = attrs.field(repr=False)
    max_latency_series: list[float | None] = attrs.field(repr=False)


@attrs.frozen(kw_only=True)
class ModelFigures:
    """`batch_sizes` maps the number of batches in a run to the number of such runs."""

    name: str
    runs: int
    mean_batches: float | None
    batch_sizes: dict[int, int]


@attrs.frozen(kw_only=True)
class EngineFigures:
    """`hung` is from the replication in which most engines hung."""

    utilization: float
    hung: bool = False


@attrs.frozen(kw_only=True)
class QueueFigures:
    """Depth is the number of ops in flight: accepted, and not yet dequeued.

    `left_over` counts those in flight when arrivals stopped, and `drain` is how long they took.
    """

    mean_depth: float
    max_depth: int
    depth_series: list[float] = attrs.field(repr=False)
    growing: bool
    left_over: int = 0
    drain: float = 0.0


@attrs.frozen(kw_only=True)
class GeneratorFigures:
    """How long after their scheduled arrival ops were sent, on the real clock."""

    lag: Summary
    fell_behind: bool


@attrs.frozen(kw_only=True)
class OutputFigures:
    """Real outputs compared with those of the same input run alone."""

    checked: int
    wrong: int


@attrs.frozen(kw_only=True)
class Report:
    """The result of a scenario, with its replications pooled. `slo_met` is None with no SLO."""

    version: int = VERSION
    name: str
    clock: str
    duration: float
    warmup: float
    seed: int
    replications: int
    slo_met: bool | None
    total: Figures
    streams: list[StreamFigures]
    models: list[ModelFigures]
    utilization: float
    engines: list[EngineFigures]
    queue_pairs: list[QueueFigures]
    window: float
    generator: GeneratorFigures | None
    outputs: OutputFigures | None
    warnings: list[str]

    @property
    def passed(self) -> bool:
        """No SLO was missed, and no output was wrong."""
        return self.slo_met is not False and not (self.outputs and self.outputs.wrong)

    @property
    def offered_rate(self) -> float:
        """Ops a second."""
        return self.total.offered / ((self.duration - self.warmup) * self.replications)

    def to_dict(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as JSON."""
        save_json(self.to_dict(), path)


def save_json(document: dict[str, Any], path: str | os.PathLike[str]) -> None:
    with atomic_write(path) as stream:
        stream.write(json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")
