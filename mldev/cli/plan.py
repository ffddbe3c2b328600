"""`mldev plan`: search for the highest load or the smallest configuration."""

import contextlib
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Annotated, Any

import typer

from mldev import harness
from mldev.cli.output import print_error, progress_bar
from mldev.cli.reports.files import CsvOption, JsonOption, Outputs, PageOption
from mldev.cli.scenario_options import (
    DurationOption,
    ReplicationsOption,
    ScenarioArgument,
    SeedOption,
    SetOption,
    parse_setting,
    read_with_settings,
)
from mldev.errors import MLDevError, ValidationError
from mldev.harness.scenario.reader import BUILT_IN
from mldev.harness.search.capacity import combinations


def plan(
    scenario: ScenarioArgument = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=VALUES", help="Values to try: engines=1..4, max_batches=1,8."),
    ] = None,
    stream: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Raise the load of this stream only.")
    ] = None,
    confirm: Annotated[int, typer.Option(help="Fresh seeds on which the pick must hold.")] = 3,
    duration: DurationOption = None,
    seed: SeedOption = None,
    replications: ReplicationsOption = None,
    settings: SetOption = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Local processes. Default: one a core.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's cluster.")
    ] = None,
    keep: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Save finished points here, and reuse them."),
    ] = None,
    json: JsonOption = None,
    csv: CsvOption = None,
    report: PageOption = None,
) -> None:
    """Find the highest load or smallest device for an SLO.

    Without --vary it raises the load. With --vary it tries each configuration.

    Exits with 1 if nothing qualifies, and with 2 for bad input.

    Example: mldev plan --vary engines=1..4 --vary max_batches=1,4,16 --report plan.html
    """
    spec = read_with_settings(
        scenario,
        settings,
        duration=duration,
        seed=seed,
        replications=replications,
    )
    grid = dict(map(_parse_vary, vary or ()))
    if len(grid) < len(vary or ()):
        raise ValidationError("--vary: give each field once, with commas between its values")
    if scheduler is not None and workers:
        raise ValidationError("--workers counts local processes; leave it out with --scheduler")
    points = [harness.with_settings(spec, row) for row in combinations(spec, grid)]
    files = {file for point in (spec, *points) for file in point.files}
    outputs = Outputs(json, csv, report)
    outputs.claim([scenario or BUILT_IN, *files, *filter(None, [keep])])
    pool = harness.local_processes(workers) if scheduler is None else _quiet_cluster(scheduler)
    with _kept(keep) as folder, pool as executor, progress_bar(spec.name, None) as advance:
        result = harness.plan(
            spec,
            vary=grid,
            streams=stream or (),
            confirm=confirm,
            executor=executor,
            keep=folder,
            progress=advance,
        )
    outputs.deliver(result)


def _parse_vary(text: str) -> tuple[str, Sequence[Any]]:
    name, values = parse_setting("--vary", text)
    span = re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", str(values[0])) if len(values) == 1 else None
    return name, range(int(span[1]), int(span[2]) + 1) if span else values


@contextlib.contextmanager
def _quiet_cluster(address: str) -> Iterator[Executor]:
    """Dask logs many lines about a failure that the command reports in one."""
    logging.disable()
    try:
        with harness.dask_cluster(address) as executor:
            yield executor
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _kept(keep: Path | None) -> Iterator[Path]:
    """The folder for finished points. A temporary one stays only if the search breaks off."""
    folder = keep or Path(tempfile.mkdtemp(prefix="mldev-plan-"))
    finished = 0
    try:
        yield folder
    except BaseException as error:
        if not (finished := len(list(folder.glob("*.json")))):
            raise
        advice = f"the finished points are kept ({finished}); to go on, add --keep {folder}"
        if isinstance(error, MLDevError):
            raise MLDevError(f"{error}; {advice}") from error
        print_error(advice)
        raise
    finally:
        if keep is None and not finished:
            shutil.rmtree(folder)
