"""The form in which the terminal and the HTML page are both given a result."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from mldev.cli.output import format_rate, format_seconds, print_line, print_table
from mldev.harness import Report
from mldev.harness.report.figures import OUTAGE, OVERLOAD, Check, Figures, StreamFigures


class Table(NamedTuple):
    """A heading that starts with ">" is aligned right."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


@attrs.frozen(kw_only=True)
class Text:
    """`setup` pairs each part of what ran with its details. `reasons` explain the verdict."""

    title: str
    subtitle: str
    setup: list[tuple[str, str]]
    tables: list[Table]
    reasons: list[str]
    warnings: list[str]
    verdict: list[str]
    passed: bool

    def print(self) -> None:
        print_line(f"{self.title}: {self.subtitle}")
        for part, details in self.setup:
            print_line(f"  {part}: {details}")
        for table in self.tables:
            print_line()
            print_table(table.columns, table.rows, title=table.title)
        print_line()
        for reason in self.reasons:
            print_line(reason)
        for warning in self.warnings:
            print_line(f"Warning: {warning}", "yellow")
        print_line(self.verdict[0], "bold green" if self.passed else "bold red")
        for line in self.verdict[1:]:
            print_line(line)


def format_value(metric: str, value: float | None) -> str:
    """A figure in its metric's unit. Any that is not a share or a rate is a time."""
    if value is None:
        return "-"
    if metric in ("loss", OVERLOAD):
        return f"{value * 100:.3g}%"
    return format_rate(value) if metric == "throughput" else format_seconds(value)


def missed_terms(report: Report) -> list[tuple[StreamFigures, Check]]:
    return [(stream, check) for stream in report.streams for check in stream.slo if not check.met]


def causes(figures: Figures) -> dict[str, int]:
    """The failed ops by cause, with those that were dropped apart from other timeouts."""
    counts = figures.errors | {"TIMEOUT, dropped as too late": figures.dropped}
    counts["TIMEOUT"] = counts.get("TIMEOUT", 0) - figures.dropped
    return {cause: ops for cause, ops in sorted(counts.items()) if ops}


TERM_COLUMNS = ["stream", "term", ">limit", ">measured"]


def term_cells(stream: StreamFigures, check: Check) -> list[str]:
    """One term of an SLO, under `TERM_COLUMNS`."""
    limit, value = (format_value(check.metric, each) for each in (check.limit, check.value))
    if check.metric == OUTAGE:
        limit = value
    elif value == limit and not check.met:
        value = f">{value}"
    return [stream.name, check.metric, limit, value]


def slo_table(report: Report, title: str) -> Table:
    rows = [
        [*term_cells(stream, check), "met" if check.met else "MISSED"]
        for stream in report.streams
        for check in stream.slo
    ]
    return Table(title, [*TERM_COLUMNS, "verdict"], rows)
