"""`mldev load`: run one scenario."""

from pathlib import Path
from typing import Annotated

import typer

from mldev import harness
from mldev.cli.output import progress_bar
from mldev.cli.reports.files import CsvOption, JsonOption, Outputs, PageOption
from mldev.cli.scenario_options import (
    ClockOption,
    DurationOption,
    ReplicationsOption,
    ScenarioArgument,
    SeedOption,
    SetOption,
    WarmupOption,
    read_with_settings,
)
from mldev.harness.scenario.reader import BUILT_IN


def load(
    scenario: ScenarioArgument = None,
    clock: ClockOption = None,
    duration: DurationOption = None,
    warmup: WarmupOption = None,
    seed: SeedOption = None,
    replications: ReplicationsOption = None,
    settings: SetOption = None,
    json: JsonOption = None,
    csv: CsvOption = None,
    report: PageOption = None,
    trace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a timeline for Perfetto.")
    ] = None,
) -> None:
    """Put a device under load, and report throughput and latency.

    Exits with 1 if an SLO is missed or an output is wrong, and with 2 for bad input.

    Example: mldev load examples/scenarios/overload.toml --set engines=3 --report load.html
    """
    spec = read_with_settings(
        scenario,
        settings,
        clock=clock,
        duration=duration,
        warmup=warmup,
        seed=seed,
        replications=replications,
    )
    outputs = Outputs(json, csv, report, trace)
    outputs.claim([scenario or BUILT_IN, *spec.files])
    with progress_bar(spec.name, 1.0) as advance:
        result = harness.run(spec, trace=trace, progress=advance)
    outputs.deliver(result)
