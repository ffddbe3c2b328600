"""Running many scenarios on an executor, and keeping each report as it comes."""

import contextlib
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from importlib.metadata import version
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from mldev.errors import ValidationError
from mldev.harness.report.figures import Report
from mldev.harness.runners.models import GraphCache, load_models
from mldev.harness.runners.runner import run
from mldev.harness.scenario.reader import as_scenario
from mldev.harness.scenario.specs import Scenario
from mldev.harness.search.executors import local_processes

# Enough to keep a cluster busy, and few enough that their inputs are not all held at once.
_MAX_IN_FLIGHT = 256


def sweep(
    scenarios: Iterable[Scenario | str | os.PathLike[str]],
    *,
    executor: Executor | None = None,
    keep: str | os.PathLike[str] | None = None,
    progress: Callable[[float], None] | None = None,
) -> list[Report]:
    """Run every scenario, on local processes by default, and return the reports in order.

    Each report is saved in the folder `keep` as it finishes, and one found there is not run
    again. `progress(1)` is called for each. Real-clock points run one at a time, since they would
    disturb each other.
    """
    points = _self_contained(scenarios)
    keys = [_fingerprint(point) for point in points]
    store = _Store(None if keep is None else Path(keep), progress)
    waiting = {key: point for key, point in zip(keys, points, strict=True) if not store.load(key)}
    if waiting:
        with local_processes() if executor is None else contextlib.nullcontext(executor) as pool:
            _run_all(pool, waiting, store)
    return [store.reports[key] for key in keys]


class _Store:
    def __init__(self, folder: Path | None, progress: Callable[[float], None] | None) -> None:
        self.reports: dict[str, Report] = {}
        self._folder = folder
        self._progress = progress or (lambda amount: None)
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def load(self, key: str) -> bool:
        if self._folder is None or not (path := self._folder / f"{key}.json").exists():
            return False
        try:
            self.reports[key] = Report.load(path)
        except ValidationError:
            raise ValidationError(f"{path}: this kept report is damaged; delete it") from None
        self._progress(1)
        return True

    def save(self, key: str, report: Report) -> None:
        self.reports[key] = report
        if self._folder:
            report.save(self._folder / f"{key}.json", indent=None)
        self._progress(1)


def _run_all(executor: Executor, waiting: dict[str, Scenario], store: _Store) -> None:
    limit = 1 if any(point.clock == "real" for point in waiting.values()) else _MAX_IN_FLIGHT
    queue = list(reversed(waiting))
    running: dict[Future[Report], str] = {}
    try:
        while queue or running:
            while queue and len(running) < limit:
                key = queue.pop()
                running[executor.submit(run, waiting[key])] = key
            done, _ = wait(running, return_when=FIRST_COMPLETED)
            # Successes first, so that a failure beside them loses none.
            for future in sorted(done, key=lambda future: future.exception() is not None):
                store.save(running.pop(future), future.result())
    finally:
        # One by one: Dask's executor has no shutdown(cancel_futures=True).
        for future in running:
            future.cancel()


def _self_contained(scenarios: Iterable[Scenario | str | os.PathLike[str]]) -> list[Scenario]:
    """Check every point before any runs, and put its model files inside it."""
    graphs, read = GraphCache(), functools.cache(Path.read_bytes)
    points = []
    for scenario in map(as_scenario, scenarios):
        load_models(scenario, graphs)
        models = [
            attrs.evolve(model, source=read(Path(model.source)))
            if isinstance(model.source, str | os.PathLike)
            else model
            for model in scenario.models
        ]
        points.append(attrs.evolve(scenario, models=tuple(models)))
    return points


def _fingerprint(scenario: Scenario) -> str:
    def describe(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [str(value.dtype), value.shape, value.tobytes()]
        if isinstance(value, bytes):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, Mapping):
            return dict(value)
        if attrs.has(type(value)):
            return [type(value).__qualname__, attrs.asdict(value, recurse=False)]
        return [repr(value), id(value), _PROCESS_TOKEN]

    text = json.dumps([_mldev_version(), scenario], default=describe)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


# Nothing tells whether a user's function has changed, so its reports serve only this process.
_PROCESS_TOKEN = os.urandom(8).hex()


@functools.cache
def _mldev_version() -> str:
    return version("mldev-sim")
