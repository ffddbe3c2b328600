"""Saying why an SLO was missed, from the run's own figures."""

import math

from mldev.cli.output import format_rate, format_seconds
from mldev.cli.reports.text import causes, format_value, missed_terms
from mldev.harness import Report
from mldev.harness.report.figures import (
    MOST_NAMED_SPELLS,
    OUTAGE,
    OVERLOAD,
    Check,
    Offenders,
    StreamFigures,
)

_MOST_REASONS = 8
_PLACES = {
    "link": "on the links",
    "queue": "in the queue",
    "run": "running",
    "order": "waiting for an earlier op of their queue pair",
    "host": "in the host",
}
_VISIBLE_SHARE = 0.005
# Ops that take this much of the measured time to arrive have no moment of their own.
_THROUGHOUT = 0.6
# A peak is named if the load over the whole of the spells would hide it.
_HIDDEN_PEAK = 1.2
# The wait for a fuller run is named if it can be this much of the latency.
_NOTABLE_SHARE = 0.2


def explain_misses(report: Report) -> list[str]:
    """A sentence or two for each of the first missed terms."""
    return [
        f"{stream.name} {check.metric}: {_reason(report, stream, check)}"
        for stream, check in missed_terms(report)[:_MOST_REASONS]
    ]


def _reason(report: Report, stream: StreamFigures, check: Check) -> str:
    if check.metric == OUTAGE:
        return "the device crashed, or every engine that could serve this stream hung."
    if check.metric == OVERLOAD:
        return (
            "the device cannot go on carrying this load. Were the arrivals to repeat, "
            f"{format_value(OVERLOAD, check.value)} of the ops would pile up or be lost."
        )
    if check.value is None:
        return "there was no op to measure."
    limit = format_value(check.metric, check.limit)
    if (found := check.offenders) is None:
        return f"it was {format_value(check.metric, check.value)}, above {limit}."
    ops = f"{found.ops:,} of {stream.offered:,} ops"
    if check.metric == "loss":
        lost = {"rejected by a full queue": stream.rejected} | causes(stream)
        how = "; ".join(f"{count:,} {cause}" for cause, count in lost.items() if count)
        return f"{ops} were lost ({how}). {_when(report, found)}"
    return f"{ops} took over {limit}. {_where(report, found)} {_when(report, found)}"


def _where(report: Report, found: Offenders) -> str:
    total = sum(found.time_spent.values())
    places = _PLACES
    if report.clock == "real":  # There, the two cannot be told apart.
        places = _PLACES | {"order": "waiting for an earlier op, or for the host"}
    shares = [
        f"{seconds / total:.0%} {places[part]}"
        for part, seconds in sorted(found.time_spent.items(), key=lambda item: -item[1])
        if seconds >= _VISIBLE_SHARE * total
    ]
    where = f"They took {format_seconds(total)} on average: {', '.join(shares)}."
    if found.batching_wait >= _NOTABLE_SHARE * total:
        wait = format_seconds(found.batching_wait)
        where += f" Up to {wait} of that was the wait for a fuller run, which max_wait allows."
    return where


def _when(report: Report, found: Offenders) -> str:
    spells = found.spells
    lasted = sum(end - start for start, end in spells)
    if lasted >= _THROUGHOUT * (report.duration - report.warmup):
        return "They were spread over the whole run."
    varies = any(stream.arrivals.get("kind") in ("onoff", "replay") for stream in report.streams)
    mostly_ran = 2 * found.time_spent.get("run", 0) > sum(found.time_spent.values())
    if mostly_ran and not (varies or report.faults or report.clock == "real"):
        return "The load was steady, so they could have come at any time."
    if len(spells) > MOST_NAMED_SPELLS:
        when = f"in {len(spells):,} spells {_span(spells[0][0], spells[-1][1])}"
    else:
        when = " and ".join(_span(*spell) for spell in spells)
    came = f"{found.share:.0%} of them came {when}."
    if not varies:
        return came
    mean = format_rate(report.offered_rate)
    came += f" The load was then {format_rate(found.rate)} ops/s, against a mean of {mean}."
    if found.peak_rate > _HIDDEN_PEAK * found.rate:
        came += f" It was {format_rate(found.peak_rate)} {_span(*found.peak)}."
    return came


def _span(start: float, end: float) -> str:
    if start == end:
        return f"at {_time(start, 0)} s"
    return f"from {_time(start, end - start)} to {_time(end, end - start)} s"


def _time(seconds: float, scale: float) -> str:
    """With the digits that tell apart times a tenth of `scale` apart. An instant has 3."""
    decimals = max(1 - math.floor(math.log10(scale)), 0) if scale else 3
    text = f"{seconds:,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text
