"""The options that save a result, and the writing of those files."""

import csv
import importlib.util
import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import attrs
import typer

from mldev.cli.destinations import check_writable, claim
from mldev.cli.output import print_json, printable
from mldev.cli.reports.load_text import describe_report
from mldev.cli.reports.plan_text import describe_plan
from mldev.errors import MLDevError, ValidationError
from mldev.files.outputs import atomic_write
from mldev.harness import Plan, Report

JsonOption: TypeAlias = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write JSON, or print it with '-'.")
]
CsvOption: TypeAlias = Annotated[
    Path | None, typer.Option("--csv", metavar="FILE", help="Write each stream's figures as CSV.")
]
PageOption: TypeAlias = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Write an HTML page with plots.")
]

_STDOUT = Path("-")
_FIGURES = ("offered", "completed", "rejected", "failed", "loss", "throughput", "slo_met")


@attrs.frozen
class Outputs:
    """The files that `load` or `plan` was asked for. The run itself writes the `trace`."""

    json: Path | None
    csv: Path | None
    page: Path | None
    trace: Path | None = None

    def claim(self, inputs: Iterable[Path]) -> None:
        """Refuse now what would lose a file, or fail after a long run."""
        json = None if self.json == _STDOUT else self.json
        paths = {"--json": json, "--csv": self.csv, "--report": self.page, "--trace": self.trace}
        for option, path in paths.items():
            if path == _STDOUT:
                raise ValidationError(f"{option}: expected a file; to print it, give /dev/stdout")
            if path and path.suffix.lower() == ".toml":
                raise ValidationError(
                    f"{option} takes the file to write, and would overwrite {path}"
                )
            check_writable(option, path)
        claim(paths.values(), inputs)
        if self.page and not importlib.util.find_spec("matplotlib"):
            raise MLDevError('--report needs pip install ".[plot]" in a clone of mldev')

    def deliver(self, result: Report | Plan) -> None:
        """Write the files, print the result, and exit with 1 if its verdict is bad."""
        text = describe_report(result) if isinstance(result, Report) else describe_plan(result)
        if self.json and self.json != _STDOUT:
            result.save(self.json)
        if self.csv:
            _write(self.csv, _as_csv(list(_rows(result))))
        if self.page:
            from mldev.cli.reports.page import render_page
            from mldev.cli.reports.plots import plot_plan, plot_report

            plots = plot_report(result) if isinstance(result, Report) else plot_plan(result)
            _write(self.page, render_page(text, plots))
        if self.json == _STDOUT:
            print_json(result.to_dict())
        else:
            text.print()
        if not text.passed:
            raise typer.Exit(1)


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as stream:
        stream.write(text.encode())


def _rows(result: Report | Plan) -> Iterator[dict[str, Any]]:
    if isinstance(result, Plan):
        for point in result.configurations or result.curve:
            for row in _rows(point.report):
                yield point.settings | {"pick": point == result.pick} | row
        return
    for stream in result.streams:
        figures = {name: getattr(stream, name) for name in _FIGURES}
        latency = {f"latency_{name}": t for name, t in attrs.asdict(stream.latency).items()}
        missed = " ".join(check.metric for check in stream.slo if not check.met)
        yield (
            {"stream": stream.name, "model": stream.model} | figures | latency | {"missed": missed}
        )


def _as_csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    lines = [rows[0], *(row.values() for row in rows)]
    csv.writer(text).writerows(map(_as_cell, line) for line in lines)
    return text.getvalue()


def _as_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    # A spreadsheet would run a cell that starts like a formula.
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
