"""From what the replications recorded to a report, with its verdicts."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from mldev.faults import Corrupt
from mldev.harness.report import setup
from mldev.harness.report.figures import (
    OUTAGE,
    PERCENTILES,
    Check,
    EngineFigures,
    Figures,
    GeneratorFigures,
    ModelFigures,
    OutputFigures,
    QueueFigures,
    Report,
    StreamFigures,
    Summary,
)
from mldev.harness.report.histogram import Histogram, half_width
from mldev.harness.report.offenders import Load, offenders
from mldev.harness.report.recorder import WINDOWS, Depth, Recorder, Tally
from mldev.harness.scenario.arrivals import OnOff, Replay
from mldev.harness.scenario.fields import NS
from mldev.harness.scenario.specs import ModelSpec, Scenario, Slo, Stream
from mldev.tensor import Array

# Ten steps for each nine in a percentile, as far as 99.999%.
_FRACTIONS = [round(1 - 10 ** (-step / 10), 9) for step in range(51)]

# A generator is behind if its own lateness is a visible part of the latency that it reports.
_HARMLESS_LAG = 1e-3
_HARMLESS_SHARE_OF_LATENCY = 0.25

# A queue that rises by less than either of these may only be wandering.
_NOISE_OPS = 5
_NOISE_SHARE_OF_ARRIVALS = 0.005

_Samples = dict[str, list[float]]


def summarize(scenario: Scenario, replications: Iterable[Recorder]) -> Report:
    """Pool the replications, holding one at a time."""
    seconds = scenario.end - scenario.warmup
    pooled = Recorder(scenario)
    samples: list[_Samples] = [defaultdict(list) for _ in range(len(scenario.streams) + 1)]
    for recorder in replications:
        pooled.merge(recorder)
        if scenario.replications > 1:
            for values, tally in zip(samples, [*recorder.streams, _total(recorder)], strict=True):
                _add_sample(values, tally, seconds)
    seconds *= scenario.replications
    total = Figures(**_figures(_total(pooled), samples[-1], seconds))
    load = Load(scenario, pooled.streams)
    streams = [
        _stream_figures(
            scenario, name, index, pooled, _figures(tally, samples[index], seconds), load
        )
        for index, (name, tally) in enumerate(
            zip(scenario.stream_names, pooled.streams, strict=True)
        )
    ]
    verdicts = [stream.slo_met for stream in streams if stream.slo_met is not None]
    is_real = scenario.clock == "real"
    generator = _generator(pooled.lag, total.latency) if is_real else None
    utilization = np.array(pooled.busy, np.float64) / (seconds * NS)
    widths = np.diff(pooled.edges) * scenario.replications
    queues = [
        _queue_figures(depth, seconds, widths, pooled.end, _steady_ops(scenario, index))
        for index, depth in enumerate(pooled.depths)
    ]
    return Report(
        name=scenario.name,
        clock=scenario.clock,
        duration=scenario.end,
        warmup=scenario.warmup,
        seed=scenario.seed,
        replications=scenario.replications,
        slo_met=all(verdicts) if verdicts else None,
        total=total,
        streams=streams,
        models=[_model_figures(scenario, m, pooled.batch_sizes[m.name]) for m in scenario.models],
        utilization=float(utilization.mean()),
        engines=[
            EngineFigures(utilization=share, hung=index in pooled.hung)
            for index, share in enumerate(utilization.tolist())
        ],
        queue_pairs=queues,
        window=scenario.end / WINDOWS,
        generator=generator,
        outputs=OutputFigures(checked=pooled.checked, wrong=pooled.wrong) if is_real else None,
        warnings=list(_warnings(scenario, streams, queues, generator)),
        device=setup.device_setup(scenario.device),
        faults=[setup.fault_settings(fault) for fault in scenario.faults],
        links={
            link: busy / (seconds * NS)
            for link, busy in pooled.link_busy.items()
            if any(getattr(model, f"transfer_{link}") for model in scenario.models)
        },
    )


def _total(recorder: Recorder) -> Tally:
    total = Tally()
    for tally in recorder.streams:
        total.merge(tally)
    return total


def _summary(times: Histogram) -> Summary:
    if not times.count:
        return Summary()
    fractions = {**PERCENTILES, "max": 1.0}
    values = times.quantiles(list(fractions.values()))
    return Summary(mean=times.mean, **dict(zip(fractions, values, strict=True)))


def _loss(tally: Tally) -> float:
    return (tally.rejected + tally.errors.total()) / max(tally.offered, 1)


def _add_sample(samples: _Samples, tally: Tally, seconds: float) -> None:
    headline = {"throughput": tally.delivered / seconds, "loss": _loss(tally)}
    for metric, value in (headline | attrs.asdict(_summary(tally.latency))).items():
        if value is not None:
            samples[metric].append(value)


def _figures(tally: Tally, samples: _Samples, seconds: float) -> dict[str, Any]:
    return {
        "offered": tally.offered,
        "completed": tally.latency.count,
        "rejected": tally.rejected,
        "failed": tally.errors.total(),
        "errors": dict(sorted(tally.errors.items())),
        "loss": _loss(tally),
        "throughput": tally.delivered / seconds,
        "latency": _summary(tally.latency),
        "queue_wait": _summary(tally.queue_wait),
        "service": _summary(tally.service),
        "dropped": tally.dropped,
        "link": _summary(tally.link),
        "confidence": {name: half_width(each) for name, each in samples.items() if len(each) > 1},
    }


def _stream_figures(
    scenario: Scenario,
    name: str,
    index: int,
    recorder: Recorder,
    figures: dict[str, Any],
    load: Load,
) -> StreamFigures:
    stream, tally = scenario.streams[index], recorder.streams[index]
    seconds = scenario.end / WINDOWS * scenario.replications
    checks = [
        check if check.met else attrs.evolve(check, offenders=offenders(check, tally, load))
        for check in (slo_checks(stream.slo, Figures(**figures)) if stream.slo else ())
    ]
    if stream.slo and _is_down(scenario, stream, recorder):
        checks.append(Check(metric=OUTAGE, limit=0.0, value=None, met=False))
    # A fraction is shown only if at least one op lies beyond it.
    count = tally.latency.count
    fractions = list(itertools.takewhile(lambda below: (1 - below) * count >= 1, _FRACTIONS))

    def series(values: Array) -> list[float | None]:
        pairs = zip((values / NS).tolist(), tally.window_counts, strict=True)
        return [value if ops else None for value, ops in pairs]

    return StreamFigures(
        name=name,
        model=stream.model,
        queue_pair=stream.queue_pair,
        slo_met=all(check.met for check in checks) if checks else None,
        slo=checks,
        distribution=list(zip(fractions, tally.latency.quantiles(fractions), strict=True)),
        mean_latency_series=series(tally.window_sums / np.maximum(tally.window_counts, 1)),
        max_latency_series=series(tally.window_peaks),
        arrival_rate_series=(tally.window_arrivals / seconds).round(9).tolist(),
        priority=setup.priorities(scenario.device)[stream.queue_pair],
        settings=setup.stream_settings(stream),
        arrivals=setup.arrival_settings(stream.arrivals),
        log=setup.log_figures(stream.arrivals) if isinstance(stream.arrivals, Replay) else None,
        **figures,
    )


def _is_down(scenario: Scenario, stream: Stream, recorder: Recorder) -> bool:
    """A dead device stops a closed loop's callers too, so their losses would not show it."""
    pin = next(model.pin for model in scenario.models if model.name == stream.model)
    return recorder.crashed or recorder.hung.issuperset(pin or range(scenario.device.engines))


def slo_checks(slo: Slo, figures: Figures) -> list[Check]:
    """Hold `figures` to each term that `slo` states."""
    limits = slo.latency_limits
    terms = [(name, limit, getattr(figures.latency, name)) for name, limit in limits.items()]
    terms.append(("loss", slo.max_loss, figures.loss if figures.offered else None))
    return [
        Check(metric=metric, limit=limit, value=value, met=value is not None and value <= limit)
        for metric, limit, value in terms
    ]


def _model_figures(scenario: Scenario, model: ModelSpec, sizes: dict[int, int]) -> ModelFigures:
    runs = sum(sizes.values())
    batches = sum(size * count for size, count in sizes.items())
    return ModelFigures(
        name=model.name,
        runs=runs,
        mean_batches=batches / runs if runs else None,
        batch_sizes=dict(sorted(sizes.items())),
        settings=setup.model_settings(model),
        timing=setup.timing_settings(model.timing or scenario.device.timing),
        transfer_in=setup.timing_settings(model.transfer_in),
        transfer_out=setup.timing_settings(model.transfer_out),
    )


def _steady_ops(scenario: Scenario, queue_pair: int) -> float:
    """The ops that a queue pair expects in one run, or 0 if its load may be meant to rise."""
    ops, end = 0.0, scenario.end
    for stream in scenario.streams:
        if stream.queue_pair == queue_pair:
            arrivals = stream.arrivals
            has_long_cycle = isinstance(arrivals, OnOff) and arrivals.on + arrivals.off > end / 4
            if has_long_cycle or isinstance(arrivals, Replay):
                return 0.0
            ops += stream.burst * arrivals.expected_count(end)
    return ops


def _is_growing(depths: Array, steady_ops: float) -> bool:
    quarters = depths.reshape(4, -1).mean(axis=1)
    # The first quarter starts empty. The second and the last are half of the run apart.
    noise = max(_NOISE_OPS, quarters[1] / 2, _NOISE_SHARE_OF_ARRIVALS * steady_ops / 2)
    return bool(steady_ops and (np.diff(quarters) > 0).all() and quarters[3] - quarters[1] > noise)


def _queue_figures(
    depth: Depth, seconds: float, widths: Array, end: int, steady_ops: float
) -> QueueFigures:
    series = (depth.window_areas / np.maximum(widths, 1)).clip(0).round(6)
    return QueueFigures(
        mean_depth=depth.area / (seconds * NS),
        max_depth=depth.peak,
        depth_series=series.tolist(),
        growing=_is_growing(series, steady_ops),
        max_depth_series=depth.window_peaks.astype(int).tolist(),
        left_over=depth.left_over,
        drain=max(depth.last_left - end, 0) / NS,
    )


def _generator(lag: Histogram, latency: Summary) -> GeneratorFigures:
    summary = _summary(lag)
    harmless = max(_HARMLESS_LAG, _HARMLESS_SHARE_OF_LATENCY * (latency.p99 or 0.0))
    return GeneratorFigures(lag=summary, fell_behind=(summary.p99 or 0.0) > harmless)


def _lengths_do_nothing(scenario: Scenario, stream: Stream) -> bool:
    if stream.length is None and getattr(stream.arrivals, "lengths", None) is None:
        return False
    model = scenario.model_of(stream)
    return not (scenario.lengths_take_time(stream) or model.buckets or model.max_total_length)


def _warnings(
    scenario: Scenario,
    streams: list[StreamFigures],
    queues: list[QueueFigures],
    generator: GeneratorFigures | None,
) -> Iterable[str]:
    if generator and generator.fell_behind and generator.lag.p99:
        yield (
            f"The generator fell behind: 1% of ops were sent {generator.lag.p99 * 1e3:,.1f} ms "
            "late or more. Latency includes that time, so it overstates the device's."
        )
    for index, queue in enumerate(queues):
        if queue.growing:
            yield (
                f"Queue pair {index} was still filling at the end, so the device may not keep up "
                "and latency depends on the duration. Run for longer."
            )
    if scenario.clock == "virtual" and any(isinstance(f, Corrupt) for f in scenario.faults):
        yield "The virtual clock computes no outputs, so corrupted ops count as completed."
    for stream, figures in zip(scenario.streams, streams, strict=True):
        arrivals, is_whole_log = stream.arrivals, False
        if isinstance(arrivals, Replay):
            unplayed = arrivals.times.size - int(arrivals.expected_count(scenario.end))
            is_whole_log = not unplayed
            if unplayed:
                yield f"{figures.name}: {unplayed:,} replayed arrivals come after the duration."
        if _lengths_do_nothing(scenario, stream):
            yield f"{figures.name}: its ops' lengths take no time. Give the timing a per_unit."
        if not figures.offered:
            yield f"{figures.name}: no op arrived in the measured time."
        for check in figures.slo:
            beyond = figures.completed * (1 - PERCENTILES.get(check.metric, 0.0))
            if check.metric in PERCENTILES and 0 < beyond < 9.99:
                yield (
                    f"{figures.name}: {figures.completed:,} ops are too few for a steady "
                    f"{check.metric}. {'Use a longer log' if is_whole_log else 'Run for longer'}."
                )
