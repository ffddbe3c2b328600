"""The options that save a result, and the writing of those files."""

import csv
import importlib.util
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import attrs
import typer

from mldev.cli.output import print_json, printable
from mldev.cli.reports.text import describe_plan, describe_report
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


def check_writable(option: str, path: Path | None) -> None:
    """Refuse now what would otherwise fail after a long run."""
    if path is None:
        return
    if path.suffix.lower() == ".toml":
        raise ValidationError(f"{option} takes the file to write, and would overwrite {path}")
    is_stream = path.exists() and not path.is_file()
    if path.is_dir() or not os.access(path if is_stream else path.parent, os.W_OK):
        raise ValidationError(f"{option}: expected a file in a folder that is writable, got {path}")


@attrs.frozen
class Outputs:
    json: Path | None
    csv: Path | None
    page: Path | None

    def __attrs_post_init__(self) -> None:
        check_writable("--json", None if self.json == _STDOUT else self.json)
        check_writable("--csv", self.csv)
        check_writable("--report", self.page)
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
                yield point.settings | {"pick": point is result.pick} | row
        return
    for stream in result.streams:
        figures = {name: getattr(stream, name) for name in _FIGURES}
        latency = {f"latency_{name}": t for name, t in attrs.asdict(stream.latency).items()}
        yield {"stream": stream.name, "model": stream.model} | figures | latency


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
