"""Saying why an SLO was missed, from the run's own figures."""

from mldev.cli.output import format_rate, format_seconds
from mldev.cli.reports.text import causes, format_value, missed_terms
from mldev.harness import Report
from mldev.harness.report.figures import OUTAGE, OVERLOAD, Check, Offenders, StreamFigures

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
_MOST_SPELLS = 3
_BUSY = 1.1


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
    return f"They took {format_seconds(total)} on average: {', '.join(shares)}."


def _when(report: Report, found: Offenders) -> str:
    lasted = sum(end - start for start, end in found.spells)
    if len(found.spells) > _MOST_SPELLS and found.rate < _BUSY * report.offered_rate:
        # The load does not account for the gaps between them, so they are chance.
        lasted = found.spells[-1][1] - found.spells[0][0]
    if lasted >= _THROUGHOUT * (report.duration - report.warmup):
        return "They came throughout the run."
    spells = [f"from {format_rate(start)} to {format_rate(end)} s" for start, end in found.spells]
    when = " and ".join(spells)
    if len(spells) > _MOST_SPELLS:
        first, last = format_rate(found.spells[0][0]), format_rate(found.spells[-1][1])
        when = f"in {len(spells)} spells between {first} and {last} s"
    return (
        f"{found.share:.0%} of them came {when}. "
        f"The load was then {format_rate(found.rate)} ops/s, "
        f"against a mean of {format_rate(report.offered_rate)}."
    )
