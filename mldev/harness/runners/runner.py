"""Running one scenario on either clock."""

import os
from collections.abc import Callable, Iterator

import attrs

from mldev.harness.report.figures import Report
from mldev.harness.report.overload import with_overloads
from mldev.harness.report.recorder import Recorder
from mldev.harness.report.summary import summarize
from mldev.harness.runners.books import Books
from mldev.harness.runners.heap import VirtualRunner
from mldev.harness.runners.live import RealRunner
from mldev.harness.runners.models import GraphCache, load_models
from mldev.harness.scenario.reader import as_scenario
from mldev.harness.scenario.specs import Scenario
from mldev.timeline import Timeline


def run(
    scenario: Scenario | str | os.PathLike[str],
    *,
    trace: str | os.PathLike[str] | None = None,
    progress: Callable[[float], None] | None = None,
) -> Report:
    """Run a `Scenario`, or the scenario file at a path, and return its report. It blocks.

    The first replication's timeline is saved at `trace`, for Perfetto. `progress` is called with
    the share of the work done since its last call. Bad input raises `ValidationError` or
    `ModelError` before any op is sent.
    """
    spec = as_scenario(scenario)
    loaded = load_models(spec, GraphCache())
    timeline = None if trace is None else Timeline()

    def advance(share: float) -> None:
        if progress is not None:
            progress(share / spec.replications)

    def replications() -> Iterator[Recorder]:
        for index in range(spec.replications):
            runner = VirtualRunner if spec.clock == "virtual" else RealRunner
            books = Books(spec, advance)
            yield runner(spec, loaded, spec.seed + index, books, None if index else timeline).run()

    report = with_overloads(spec, summarize(spec, replications()), run)
    if timeline is None or trace is None:
        return report
    timeline.save(trace)
    if timeline.dropped:
        kept = f"The trace holds only the last {len(timeline.events):,} events. Run for less time."
        report = attrs.evolve(report, warnings=[*report.warnings, kept])
    return report
