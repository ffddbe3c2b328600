"""What `mldev load` says of a report."""

from collections.abc import Iterator

import attrs

from mldev.cli.reports.reasons import explain_misses
from mldev.cli.reports.setup_text import describe_conditions, describe_setup
from mldev.cli.reports.text import Table, Text, causes, format_value, missed_terms, slo_table
from mldev.harness import Report
from mldev.harness.report.figures import Figures, Summary

_METRICS = list(attrs.fields_dict(Summary))


def describe_report(report: Report) -> Text:
    verdict = ["No SLO is set." if report.slo_met is None else "Every SLO is met."]
    if misses := [f"{stream.name} {check.metric}" for stream, check in missed_terms(report)]:
        verdict = [f"An SLO is missed: {', '.join(misses[:8])}{', ...' if misses[8:] else '.'}"]
    if (outputs := report.outputs) and outputs.wrong:
        verdict.insert(
            0, f"{outputs.wrong:,} of {outputs.checked:,} outputs differ from solo runs."
        )
    elif outputs and outputs.checked:
        verdict.append(f"All {outputs.checked:,} outputs equal those of solo runs.")
    return Text(
        title=report.name,
        subtitle=describe_conditions(report),
        setup=list(describe_setup(report)),
        tables=[table for table in _report_tables(report) if table.rows],
        reasons=explain_misses(report),
        warnings=report.warnings,
        verdict=verdict,
        passed=report.passed,
    )


def _report_tables(report: Report) -> Iterator[Table]:
    named: list[tuple[str, Figures]] = [(stream.name, stream) for stream in report.streams]
    if len(named) > 1:
        named.append(("total", report.total))
    counts = ["offered", "completed", "rejected", "failed"]
    yield Table(
        "Ops",
        ["stream", *(f">{count}" for count in counts), ">ops/s"],
        [
            [
                name,
                *(f"{getattr(f, c):,}" for c in counts),
                format_value("throughput", f.throughput),
            ]
            for name, f in named
        ],
    )
    yield Table(
        "Failures",
        ["stream", "cause", ">ops"],
        [[s.name, cause, f"{ops:,}"] for s in report.streams for cause, ops in causes(s).items()],
    )
    yield Table(
        "Latency",
        ["stream", *(f">{metric}" for metric in _METRICS)],
        [[name, *(format_value(m, getattr(f.latency, m)) for m in _METRICS)] for name, f in named],
    )
    headline = ["throughput", "loss", "mean", "p50", "p99"]
    yield Table(
        "95% confidence, plus or minus",
        ["stream", *(f">{metric}" for metric in headline)],
        [
            [n, *(format_value(m, f.confidence.get(m)) for m in headline)]
            for n, f in named
            if f.confidence
        ],
    )
    yield Table(
        "Queue wait against service",
        ["stream", ">mean wait", ">p99 wait", ">mean service", ">p99 service"],
        [
            [
                name,
                *(
                    format_value("time", t)
                    for s in (f.queue_wait, f.service)
                    for t in (s.mean, s.p99)
                ),
            ]
            for name, f in named
        ],
    )
    yield Table(
        "Time on the links, which were busy "
        + " and ".join(f"{busy:.1%} {link}" for link, busy in report.links.items()),
        ["stream", ">mean", ">p99", ">max"],
        [
            [name, *(format_value("time", t) for t in (f.link.mean, f.link.p99, f.link.max))]
            for name, f in named
            if f.link.mean is not None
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
    yield slo_table(report, "SLOs")
