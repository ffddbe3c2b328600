"""The verdicts and tables that the terminal and the HTML page both show."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from mldev.cli.output import format_rate, format_seconds, print_line, print_table
from mldev.harness import Plan, Point, Report
from mldev.harness.report.figures import OVERLOAD, Check, Figures, Summary

_METRICS = list(attrs.fields_dict(Summary))


class Table(NamedTuple):
    """A heading that starts with ">" is aligned right."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


class Text(NamedTuple):
    title: str
    subtitle: str
    tables: list[Table]
    warnings: list[str]
    verdict: list[str]
    passed: bool

    def print(self) -> None:
        print_line(f"{self.title}: {self.subtitle}")
        for table in self.tables:
            print_line()
            print_table(table.columns, table.rows, title=table.title)
        print_line()
        for warning in self.warnings:
            print_line(f"Warning: {warning}", "yellow")
        print_line(self.verdict[0], "bold green" if self.passed else "bold red")
        for line in self.verdict[1:]:
            print_line(line)


def describe_report(report: Report) -> Text:
    verdict = ["No SLO is set." if report.slo_met is None else "Every SLO is met."]
    if misses := _misses(report):
        verdict = [f"An SLO is missed: {', '.join(misses[:8])}{', ...' if misses[8:] else '.'}"]
    if (outputs := report.outputs) and outputs.wrong:
        verdict.insert(
            0, f"{outputs.wrong:,} of {outputs.checked:,} outputs differ from solo runs."
        )
    elif outputs and outputs.checked:
        verdict.append(f"All {outputs.checked:,} outputs equal those of solo runs.")
    tables = [table for table in _report_tables(report) if table.rows]
    return Text(report.name, _conditions(report), tables, report.warnings, verdict, report.passed)


def describe_plan(plan: Plan) -> Text:
    report = (plan.pick or plan.curve[0]).report
    tables = []
    if plan.configurations:
        names = list(plan.configurations[0].settings)
        rows = [
            [*map(_setting, point.settings.values()), *_outcome(point, plan)]
            for point in plan.configurations
        ]
        tables.append(Table("Configurations", [*(f">{n}" for n in names), *_OUTCOME], rows))
    rows = [[format_rate(point.rate), *_outcome(point, plan)] for point in plan.curve]
    tables.append(Table(curve_title(plan), [">offered/s", *_OUTCOME], rows))
    if plan.pick:
        tables.append(_slo_table(report, "SLOs at the pick"))
    verdict = list(_recommendation(plan))
    return Text(report.name, _conditions(report), tables, plan.warnings, verdict, bool(plan.pick))


def curve_title(plan: Plan) -> str:
    if not plan.configurations:
        return "Latency against load"
    return f"Latency against load, for the {'pick' if plan.pick else 'largest configuration'}"


def _conditions(report: Report) -> str:
    parts = [f"{report.duration:g} s on the {report.clock} clock"]
    if report.warmup:
        parts.append(f"the first {report.warmup:g} s not counted")
    if report.replications > 1:
        parts.append(f"{report.replications} replications")
    return ", ".join([*parts, f"seed {report.seed}"])


def _value(metric: str, value: float | None) -> str:
    if value is None:
        return "-"
    if metric in ("loss", OVERLOAD):
        return f"{value * 100:.3g}%"
    return format_rate(value) if metric == "throughput" else format_seconds(value)


def _report_tables(report: Report) -> Iterator[Table]:
    named: list[tuple[str, Figures]] = [(stream.name, stream) for stream in report.streams]
    if len(named) > 1:
        named.append(("total", report.total))
    counts = ["offered", "completed", "rejected", "failed"]
    yield Table(
        "Ops",
        ["stream", *(f">{count}" for count in counts), ">ops/s"],
        [
            [name, *(f"{getattr(f, c):,}" for c in counts), _value("throughput", f.throughput)]
            for name, f in named
        ],
    )
    yield Table(
        "Failures",
        ["stream", "cause", ">ops"],
        [[s.name, cause, f"{ops:,}"] for s in report.streams for cause, ops in s.errors.items()],
    )
    yield Table(
        "Latency",
        ["stream", *(f">{metric}" for metric in _METRICS)],
        [[name, *(_value(m, getattr(f.latency, m)) for m in _METRICS)] for name, f in named],
    )
    headline = ["throughput", "loss", "mean", "p50", "p99"]
    yield Table(
        "95% confidence, plus or minus",
        ["stream", *(f">{metric}" for metric in headline)],
        [
            [n, *(_value(m, f.confidence.get(m)) for m in headline)]
            for n, f in named
            if f.confidence
        ],
    )
    yield Table(
        "Queue wait against service",
        ["stream", ">mean wait", ">p99 wait", ">mean service", ">p99 service"],
        [
            [name, *(_value("time", t) for s in (f.queue_wait, f.service) for t in (s.mean, s.p99))]
            for name, f in named
        ],
    )
    yield Table(
        f"Runs, with the engines {report.utilization:.1%} busy",
        ["model", ">runs", ">mean batches", ">most batches"],
        [
            [
                m.name,
                f"{m.runs:,}",
                f"{m.mean_batches or 0:.2f}",
                str(max(m.batch_sizes, default=0)),
            ]
            for m in report.models
        ],
    )
    yield Table(
        "Ops in flight",
        ["queue pair", ">mean", ">most"],
        [
            [str(index), f"{queue.mean_depth:,.2f}", f"{queue.max_depth:,}"]
            for index, queue in enumerate(report.queue_pairs)
        ],
    )
    yield _slo_table(report, "SLOs")


def _slo_table(report: Report, title: str) -> Table:
    def row(name: str, check: Check) -> list[str]:
        values = (_value(check.metric, value) for value in (check.limit, check.value))
        return [name, check.metric, *values, "met" if check.met else "MISSED"]

    rows = [row(stream.name, check) for stream in report.streams for check in stream.slo]
    return Table(title, ["stream", "metric", ">limit", ">measured", "verdict"], rows)


def _misses(report: Report) -> list[str]:
    return [f"{s.name} {check.metric}" for s in report.streams for check in s.slo if not check.met]


_OUTCOME = [">ops/s", ">total p50", ">total p99", ">loss", ">busy", "SLOs"]


def _outcome(point: Point, plan: Plan) -> list[str]:
    report, total = point.report, point.report.total
    misses = _misses(report)
    if point is plan.pick:
        verdict = "met: the pick"
    elif any(point is other for other in plan.unconfirmed):
        verdict = "MISSED on a fresh seed"
    elif misses:
        verdict = f"MISSED {misses[0]}" + (f" +{len(misses) - 1}" if misses[1:] else "")
    elif not report.passed:
        verdict = "WRONG outputs"
    else:
        verdict = "met"
    return [
        format_rate(total.throughput),
        _value("p50", total.latency.p50),
        _value("p99", total.latency.p99),
        _value("loss", total.loss),
        f"{report.utilization:.0%}",
        verdict,
    ]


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
    seeds = ", ".join(str(report.seed) for report in plan.confirmations)
    if plan.deterministic:
        yield "The run is deterministic: other seeds give the very same figures."
    else:
        yield f"Confirmed on fresh seeds: {seeds}." if seeds else "Not confirmed on fresh seeds."
