"""What `mldev plan` says of a plan."""

import json
import math
from collections.abc import Container, Iterator
from typing import Any

from mldev.cli.output import format_rate
from mldev.cli.reports.reasons import explain_misses
from mldev.cli.reports.setup_text import describe_conditions, describe_setup
from mldev.cli.reports.text import TERM_COLUMNS, Table, Text, missed_terms, slo_table, term_cells
from mldev.harness import Plan, Point, Report
from mldev.harness.report.figures import Check, StreamFigures

_OUTCOME = ["SLOs", *TERM_COLUMNS, ">ops/s", ">busy"]


def describe_plan(plan: Plan) -> Text:
    tables = []
    if plan.configurations:
        names = list(plan.configurations[0].settings)
        rows = [
            [*map(_setting, point.settings.values()), *_outcome(point, plan)]
            for point in plan.configurations
        ]
        tables.append(Table("Configurations", [*(f">{n}" for n in names), *_OUTCOME], rows))
    if plan.curve:
        rows = [[format_rate(point.rate), *_outcome(point, plan)] for point in plan.curve]
        tables.append(Table(curve_title(plan), [">offered/s", *_OUTCOME], rows))
    if plan.pick:
        tables.append(slo_table(plan.pick.report, "SLOs at the pick"))
    miss = _nearest_miss(plan)
    problems = dict.fromkeys(point.problem for point in plan.configurations if point.problem)
    reasons = [f"Some configurations cannot run: {problem}." for problem in problems]
    report = (plan.pick or miss or (plan.configurations or plan.curve)[-1]).report
    return Text(
        title=report.name,
        subtitle=describe_conditions(report),
        setup=list(describe_setup(report)),
        tables=tables,
        reasons=reasons + (_reasons(plan, miss) if miss else []),
        warnings=plan.warnings,
        verdict=list(_recommendation(plan)),
        passed=bool(plan.pick),
    )


def curve_title(plan: Plan) -> str:
    if not plan.configurations:
        return "Latency against load"
    return f"Latency against load, for the {'pick' if plan.pick else 'largest configuration'}"


def share_of_limit(check: Check | None) -> float:
    """How much of its limit a term used. Above 1, it is missed."""
    if check is None or check.value is None:
        return math.inf
    return check.value / check.limit if check.limit else 0.0 if check.met else math.inf


def deciding_term(
    report: Report, metrics: Container[str] | None = None
) -> tuple[StreamFigures, Check | None]:
    """The term that is furthest over its limit, or else nearest to it."""
    terms = [
        (stream, check)
        for stream in report.streams
        for check in stream.slo
        if metrics is None or check.metric in metrics
    ]
    return max(terms, key=lambda term: share_of_limit(term[1]), default=(report.streams[0], None))


def _outcome(point: Point, plan: Plan) -> list[str]:
    report, (stream, check) = point.report, deciding_term(point.report)
    if point.problem or check is None:
        return ["cannot run" if point.problem else "none set", *["-"] * (len(_OUTCOME) - 1)]
    if point == plan.pick:
        verdict = "met: the pick"
    elif point in plan.unconfirmed:
        verdict = "MISSED on a fresh seed"
    elif misses := len(missed_terms(report)):
        verdict = "MISSED" if misses == 1 else f"MISSED {misses} terms"
    else:
        verdict = "met" if report.passed else "WRONG outputs"
    figures = format_rate(report.total.throughput), f"{report.utilization:.0%}"
    return [verdict, *term_cells(stream, check), *figures]


def _nearest_miss(plan: Plan) -> Point | None:
    """The point that a reader would ask about: the best that is smaller, or the next load up."""
    if not plan.configurations:
        above = (p for p in plan.curve if not plan.pick or p.rate > plan.pick.rate)
        return next((point for point in above if missed_terms(point.report)), None)
    smaller = plan.configurations[: plan.configurations.index(plan.pick) if plan.pick else None]
    missed = [point for point in smaller if missed_terms(point.report) and not point.problem]
    return min(
        reversed(missed), key=lambda p: share_of_limit(deciding_term(p.report)[1]), default=None
    )


def _reasons(plan: Plan, miss: Point) -> list[str]:
    if plan.configurations:
        place = "With " + ", ".join(f"{key} = {_setting(v)}" for key, v in miss.settings.items())
    else:
        place = f"At {format_rate(miss.rate)} ops/s"
    return [f"{place}, {reason}" for reason in explain_misses(miss.report)]


def _setting(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _recommendation(plan: Plan) -> Iterator[str]:
    if plan.pick is None:
        tried = "configuration" if plan.configurations else "load"
        yield f"Nothing qualifies: no {tried} that was tried meets the SLOs."
        return
    if plan.configurations:
        yield "The smallest configuration that meets the SLOs:"
    else:
        yield f"The highest load that meets the SLOs is {format_rate(plan.pick.rate)} ops/s:"
    for name, value in plan.pick.settings.items():
        yield f"  {name} = {_setting(value)}"
    if not plan.configurations:
        yield from _notes_on_chance(plan.pick, plan)
    seeds = ", ".join(str(report.seed) for report in plan.confirmations)
    if plan.deterministic:
        yield "The run is deterministic: other seeds give the very same figures."
    else:
        yield f"Confirmed on fresh seeds: {seeds}." if seeds else "Not confirmed on fresh seeds."


def _notes_on_chance(pick: Point, plan: Plan) -> Iterator[str]:
    if not plan.deterministic and any(name.endswith(".rate") for name in pick.settings):
        yield "A rate is the mean that is asked for. Loads in ops/s are what came in these runs."
    passes = [point.report.passed for point in plan.curve if point.rate > pick.rate]
    if passes != sorted(passes, reverse=True):
        yield "A higher load passed where a lower one missed. A longer run would settle the limit."
