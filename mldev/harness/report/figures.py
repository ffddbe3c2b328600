"""What a load test found. Times are seconds, and the JSON report has these same fields.

A field with a default may be missing from a stored report.
"""

import attrs

from mldev.harness.report.setup import DeviceSetup, LogFigures, Settings
from mldev.harness.report.stored import VERSION, Stored

PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "p999": 0.999}

PARTS = ("link", "queue", "run", "order", "host")
"""Where an op's latency goes. "order" is the wait for an earlier op of its queue pair."""

MOST_NAMED_SPELLS = 3
"""More are kept only if the load accounts for them, and even then they are only counted."""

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

    `dropped` counts the failed ops that an engine or a link passed over as too late.
    `link` is the time that ops spent on the links or waiting for them, if their model has any.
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
    dropped: int = 0
    link: Summary = Summary()


@attrs.frozen(kw_only=True)
class Offenders:
    """The ops behind a missed term: those that were slower than its limit, or were lost.

    `share` of them arrived in `spells`, each a start and an end, while the device was offered
    `rate` ops a second. The largest spell built up during `peak`, under a load of `peak_rate`.
    `time_spent` has the slow ops' mean seconds in each of `PARTS`. Of those in the queue, up to
    `batching_wait` were a wait for a fuller run.
    """

    ops: int
    share: float
    spells: list[tuple[float, float]]
    rate: float
    time_spent: dict[str, float]
    peak: tuple[float, float] = (0.0, 0.0)
    peak_rate: float = 0.0
    batching_wait: float = 0.0


@attrs.frozen(kw_only=True)
class Check:
    """One term of an SLO. With nothing to measure, `value` is None and the term is missed.

    Every SLO implies the terms `OVERLOAD` and `OUTAGE`, which are listed only when missed.
    """

    metric: str
    limit: float
    value: float | None
    met: bool
    offenders: Offenders | None = None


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
    arrival_rate_series: list[float] = attrs.field(factory=list, repr=False)
    priority: int = 0
    settings: Settings = attrs.Factory(dict)
    arrivals: Settings = attrs.Factory(dict)
    log: LogFigures | None = None


@attrs.frozen(kw_only=True)
class ModelFigures:
    """`batch_sizes` maps the number of batches in a run to the number of such runs."""

    name: str
    runs: int
    mean_batches: float | None
    batch_sizes: dict[int, int]
    settings: Settings = attrs.Factory(dict)
    timing: Settings | None = None
    transfer_in: Settings | None = None
    transfer_out: Settings | None = None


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
    max_depth_series: list[int] = attrs.field(factory=list, repr=False)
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
class Report(Stored):
    """The result of a scenario, with its replications pooled. `slo_met` is None with no SLO.

    `links` has the share of the time that each link in use was busy, under "in" and "out".
    """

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
    device: DeviceSetup | None = None
    links: dict[str, float] = attrs.Factory(dict)
    faults: list[Settings] = attrs.Factory(list)

    @property
    def passed(self) -> bool:
        """No SLO was missed, and no output was wrong."""
        return self.slo_met is not False and not (self.outputs and self.outputs.wrong)

    @property
    def offered_rate(self) -> float:
        """Ops a second."""
        return self.total.offered / ((self.duration - self.warmup) * self.replications)
