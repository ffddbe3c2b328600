"""Whether the device could go on carrying a load under which it has met an SLO.

A run ends, and with it the growth of its backlog. So a run that may hide an overload is played
again on the virtual clock, for longer, with its arrivals repeated. The scheduler itself then shows
what merging, priorities, links and timeouts make of the load.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import attrs
import numpy as np

from mldev.device.info import Limits
from mldev.faults import Delay
from mldev.graph import Graph
from mldev.harness.report.figures import OVERLOAD, Check, QueueFigures, Report
from mldev.harness.report.summary import slo_checks
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrivals import Arrivals, ClosedLoop, OnOff, Poisson, Replay
from mldev.harness.scenario.specs import ModelSpec, Scenario, Slo
from mldev.tensor import Array
from mldev.timing import Linear, Roofline, Table, Timing

# Work that is left over at the end bounds the overload. Below this share, it is harmless.
_HARMLESS_SHARE = 0.002
# In each half of the longer run.
_FEWEST_OPS = 16_000
# Ops that arrive or run together are one draw of chance, so more are needed, up to a point.
_FEWEST_DRAWS = 500
_MOST_OPS_IN_A_DRAW = 128
# Among more draws than this, chance evens out unaided.
_MOST_DRAWS = 1_000_000
# How much lighter than its mean a lucky run's work may be, times the root of its draws.
_LUCK = 10.0
# Ops by which a backlog must have risen, to tell it from rounding.
_LEAST_RISE = 1.0

_Run: TypeAlias = Callable[[Scenario], Report]


def with_overloads(scenario: Scenario, report: Report, run: _Run) -> Report:
    """`report`, with a missed `OVERLOAD` term for each stream whose SLO could not last."""
    suspects = [
        index for index in range(len(scenario.streams)) if _is_suspect(scenario, report, index)
    ]
    if not suspects or (longer := _repeated(scenario, report)) is None:
        return report
    steady, shedding = run(_without_shedding(_without_chance(longer))), None
    streams = list(report.streams)
    for index in suspects:
        stream, figures = scenario.streams[index], steady.streams[index]
        if not (figures.rejected or _rises(steady.queue_pairs[stream.queue_pair])):
            continue
        shedding = shedding or run(longer)
        served = figures.throughput * (steady.duration - steady.warmup)
        unserved = max(1 - served / max(figures.offered, 1), 0.0)
        if not _sheds_within_slo(scenario, index, shedding, unserved):
            term = Check(metric=OVERLOAD, limit=0.0, value=unserved, met=False)
            streams[index] = attrs.evolve(
                streams[index], slo=[*streams[index].slo, term], slo_met=False
            )
    is_met = all(stream.slo_met is not False for stream in streams)
    return attrs.evolve(report, streams=streams, slo_met=is_met)


def _is_suspect(scenario: Scenario, report: Report, index: int) -> bool:
    stream, figures = scenario.streams[index], report.streams[index]
    if not figures.slo_met or isinstance(stream.arrivals, ClosedLoop):
        return False
    queue = report.queue_pairs[stream.queue_pair]
    # In time and in ops: a few ops may be long, and many drain quickly once their rivals stop.
    left = max(queue.drain / report.duration, queue.left_over / figures.offered)
    return left > _HARMLESS_SHARE or _may_be_lucky(scenario, report)


def _may_be_lucky(scenario: Scenario, report: Report) -> bool:
    """Whether the run was so short and so busy that an overload could have left no backlog."""
    ops, together = report.total.offered, _ops_in_a_draw(scenario, report)
    busiest = max([*(engine.utilization for engine in report.engines), *report.links.values()])
    return ops < _enough_ops(together) and busiest * (1 + _LUCK * math.sqrt(together / ops)) >= 1


def _ops_in_a_draw(scenario: Scenario, report: Report) -> float:
    in_a_run = report.total.completed / max(sum(model.runs for model in report.models), 1)
    return max(in_a_run, *(stream.burst for stream in scenario.streams))


def _enough_ops(together: float) -> float:
    return max(_FEWEST_OPS, _FEWEST_DRAWS * min(together, _MOST_OPS_IN_A_DRAW))


def _rises(queue: QueueFigures) -> bool:
    """Whether the second half lies above the first throughout. One that drains comes back down."""
    first, second = np.reshape(queue.depth_series, (2, -1))
    return bool((second - first).min() >= _LEAST_RISE)


def _sheds_within_slo(scenario: Scenario, index: int, later: Report, unserved: float) -> bool:
    """Whether an overloaded stream's SLO holds once a full queue or a timeout stops the rise."""
    stream, figures = scenario.streams[index], later.streams[index]
    slo, queue = stream.slo or Slo(), later.queue_pairs[stream.queue_pair]
    has_shed = any(each.loss for each in later.streams if each.queue_pair == stream.queue_pair)
    if has_shed and not _rises(queue):
        return all(check.met for check in slo_checks(slo, figures))
    when_full = scenario.device.queue_size / queue.max_depth * (figures.latency.max or math.inf)
    wait = min(filter(None, (when_full, stream.timeout, scenario.device.op_timeout)))
    return unserved <= slo.max_loss and all(wait <= limit for limit in slo.latency_limits.values())


def _repeated(scenario: Scenario, report: Report) -> Scenario | None:
    """A scenario of two halves with like arrivals, of which only the second is counted."""
    if (period := _period(scenario)) is None:
        return None
    ops = report.offered_rate * period
    most = min(fields.MAX_SECONDS / period, fields.MAX_OPS / ops) // 2
    wanted = _enough_ops(_ops_in_a_draw(scenario, report))
    if (periods := int(min(math.ceil(wanted / ops), most))) < 1:
        return None
    half = periods * period
    alive = [index for index, engine in enumerate(report.engines) if not engine.hung]
    return attrs.evolve(
        scenario,
        clock="virtual",
        duration=2 * half,
        warmup=half,
        replications=1,
        device=attrs.evolve(scenario.device, engines=len(alive)),
        models=tuple(_as_it_ran(model, report, alive) for model in scenario.models),
        streams=tuple(
            attrs.evolve(
                stream, arrivals=_in_whole_periods(stream.arrivals, period, periods), slo=None
            )
            for stream in scenario.streams
        ),
        # Of the faults, only a slowing that has begun and never ends bears on capacity.
        faults=tuple(
            attrs.evolve(fault, after=0)
            for fault in scenario.faults
            if isinstance(fault, Delay) and fault.times is None and fault.after < ops
            if scenario.clock == "virtual"  # Measured times include it.
        ),
    )


def _period(scenario: Scenario) -> float | None:
    """The time after which the logs would start again. A lone instant has no rate to repeat."""
    if scenario.duration is not None:
        return scenario.duration
    logs = [s.arrivals for s in scenario.streams if isinstance(s.arrivals, Replay)]
    gaps = np.unique(np.concatenate([log.times / log.speed for log in logs])).size - 1
    return scenario.end * (1 + 1 / gaps) if gaps else None


@attrs.frozen(kw_only=True)
class _LongReplay(Replay):
    """A log that is repeated may pass the limit on rows."""

    times: Array = attrs.field()


def _in_whole_periods(arrivals: Arrivals, period: float, periods: int) -> Arrivals:
    """Arrivals for two halves of `periods` each, so that both halves start in the same phase."""
    if isinstance(arrivals, OnOff):
        cycles = periods * period / (arrivals.on + arrivals.off)
        shrink = cycles / math.ceil(cycles)
        return attrs.evolve(arrivals, on=arrivals.on * shrink, off=arrivals.off * shrink)
    if isinstance(arrivals, Replay) and (played := int(arrivals.expected_count(period))):
        starts = np.arange(2 * periods) * period
        times = np.add.outer(starts, arrivals.times[:played] / arrivals.speed).ravel()
        lengths = (
            None if arrivals.lengths is None else np.tile(arrivals.lengths[:played], starts.size)
        )
        return _LongReplay(times=times, lengths=lengths)
    return arrivals


def _as_it_ran(model: ModelSpec, report: Report, alive: list[int]) -> ModelSpec:
    """The model on the engines that did not hang and, after a real run, with the time it took."""
    if model.pin:
        pin = tuple(alive.index(engine) for engine in model.pin if engine in alive)
        model = attrs.evolve(model, pin=pin or None)
    if report.clock == "virtual":
        return model
    own = [stream for stream in report.streams if stream.model == model.name]
    seconds = sum((stream.service.mean or 0.0) * stream.completed for stream in own)
    mean = seconds / max(sum(stream.completed for stream in own), 1)
    overlaps = model.source.concurrent if isinstance(model.source, Graph) else True
    concurrent = getattr(model.timing, "concurrent", overlaps)
    return attrs.evolve(model, timing=Table({1: mean, 2**31: mean}, concurrent=concurrent))


def _without_chance(scenario: Scenario) -> Scenario:
    """Capacity follows from means alone, and chance would hide a slow rise of the backlog."""
    rng = np.random.default_rng(scenario.seed)
    return attrs.evolve(
        scenario,
        models=tuple(
            attrs.evolve(
                model,
                timing=_at_its_mean(model.timing or scenario.device.timing),
                transfer_in=_at_its_mean(model.transfer_in),
                transfer_out=_at_its_mean(model.transfer_out),
            )
            for model in scenario.models
        ),
        streams=tuple(
            attrs.evolve(stream, arrivals=_drawn_once(stream.arrivals, scenario.warmup, rng))
            for stream in scenario.streams
        ),
    )


def _at_its_mean(timing: Timing | None) -> Timing | None:
    if type(timing) is Table:
        return attrs.evolve(timing, jitter=0.0, spread={}, sequence=())
    if type(timing) is Linear or type(timing) is Roofline:
        return attrs.evolve(timing, jitter=0.0)
    return timing


def _drawn_once(arrivals: Arrivals, half: float, rng: np.random.Generator) -> Arrivals:
    """Random arrivals at exactly their mean rate, and the same in both halves."""
    if not isinstance(arrivals, Poisson | OnOff):
        return arrivals
    if not 1 <= (count := round(arrivals.expected_count(half))) <= _MOST_DRAWS:
        return arrivals
    on, off = (arrivals.on, arrivals.off) if isinstance(arrivals, OnOff) else (half, 0.0)
    cycles, phases = np.divmod(rng.random(count) * round(half / (on + off)), 1)
    times = cycles * (on + off) + phases * on
    return _LongReplay(times=np.concatenate([times, times + half]))


def _without_shedding(scenario: Scenario) -> Scenario:
    # Room for any burst that drains, and little enough that a flood cannot fill the memory.
    size = min(4 * max(scenario.device.queue_size, _FEWEST_OPS), Limits().max_desc)
    return attrs.evolve(
        scenario,
        device=attrs.evolve(scenario.device, queue_size=size, op_timeout=None),
        streams=tuple(attrs.evolve(stream, timeout=None) for stream in scenario.streams),
    )
