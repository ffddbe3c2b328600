"""Searching for the highest load, or the smallest configuration, that meets a scenario's SLOs.

The points tried depend only on earlier results, so every executor gives the same plan.
"""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import attrs

from mldev.errors import ValidationError
from mldev.harness.report.figures import Report
from mldev.harness.report.recorder import Recorder
from mldev.harness.report.stored import VERSION, Stored
from mldev.harness.report.summary import summarize
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrivals import ClosedLoop, Replay
from mldev.harness.scenario.reader import as_scenario
from mldev.harness.scenario.settings import resolve, with_settings
from mldev.harness.scenario.specs import Scenario
from mldev.harness.search.executors import local_processes
from mldev.harness.search.sweeps import sweep

_RESOLUTION = 1.0125
_CURVE = (0.25, 0.5, 0.75, 0.9, 1.0, 1.1, 1.25)
_STEPS_BACK = (1.0, 0.99, 0.98, 0.96, 0.92, 0.85, 0.7, 0.5, 0.25)
# Fewer ops than this can meet an SLO by luck.
_FEWEST_OPS = 100
# Past this loss the device is saturated, and more load would only be rejected too.
_SATURATED = 0.75
_HIGHEST_LOAD = 2.0**20
_FELL_BEHIND = "The generator fell behind at some points, so it may be the limit, not the device."


@attrs.frozen(kw_only=True)
class Point:
    """A run of the scenario with `settings` changed. `rate` is the ops offered each second.

    `problem` says why it could not run, if so. Its report then has no ops, and misses its SLOs.
    """

    settings: dict[str, Any]
    rate: float
    report: Report
    problem: str | None = None


@attrs.frozen(kw_only=True)
class Plan(Stored):
    """`pick` met the SLOs on the scenario's seeds and in every one of `confirmations`.

    It is None if nothing did. `unconfirmed` has the better points that failed on a fresh seed.
    `configurations` has those tried, smallest first, and `curve` has latency against load.
    `deterministic` says that the fresh seeds changed no figure, and so tested nothing new.
    """

    version: int = VERSION
    pick: Point | None
    confirmations: list[Report]
    deterministic: bool = False
    unconfirmed: list[Point]
    configurations: list[Point]
    curve: list[Point]
    warnings: list[str]


def plan(
    scenario: Scenario | str | os.PathLike[str],
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    streams: Collection[str] = (),
    confirm: int = 3,
    executor: Executor | None = None,
    keep: str | os.PathLike[str] | None = None,
    progress: Callable[[float], None] | None = None,
) -> Plan:
    """Find the highest load that meets the SLOs, or with `vary` the smallest configuration.

    `vary` maps fields (see `with_settings`) to the values to try. The smallest has the fewest
    engines, and then the least value of each field in the order given. Load is raised in the
    named `streams`, or in all. The pick must hold on `confirm` fresh seeds as well. The other
    arguments are those of `sweep`.
    """
    scenario = as_scenario(scenario)
    if not any(stream.slo for stream in scenario.streams):
        raise ValidationError("streams: a plan needs a target; give one an slo = { p99 = ... }")
    if not isinstance(confirm, int) or not 0 <= confirm <= fields.MAX_REPLICATIONS:
        raise fields.expected("confirm", f"0 to {fields.MAX_REPLICATIONS} seeds", confirm)
    for name in streams:
        if name not in scenario.stream_names:
            hint = fields.nearest(name, scenario.stream_names)
            raise ValidationError(f"there is no stream {name!r}; {hint}")
    scaled = [i for i, name in enumerate(scenario.stream_names) if name in streams or not streams]
    with local_processes() if executor is None else contextlib.nullcontext(executor) as pool:
        run_all = functools.partial(sweep, executor=pool, keep=keep, progress=progress)
        search = _Search(scenario, scaled, confirm, run_all)
        return search.smallest(vary) if vary else search.highest()


def combinations(scenario: Scenario, vary: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination of the values, smallest first."""
    if not all(isinstance(values, list | tuple | range) for values in vary.values()):
        raise fields.expected("vary", "a list of values for each field", vary)
    size = math.prod(len(values) for values in vary.values())
    if not 1 <= size <= fields.MAX_POINTS:
        raise fields.expected("vary", f"1 to {fields.MAX_POINTS:,} combinations", size)
    paths = {name: resolve(scenario, name) for name in vary}
    if len(set().union(*paths.values())) < sum(map(len, paths.values())):
        raise fields.expected("vary", "each field once", list(vary))
    names = sorted(vary, key=lambda name: paths[name] != [("device", "engines")])
    columns = [
        sorted(set(values)) if all(isinstance(v, int | float) for v in values) else values
        for values in (vary[name] for name in names)
    ]
    return [dict(zip(names, row, strict=True)) for row in itertools.product(*columns)]


@attrs.define
class _Search:
    scenario: Scenario
    scaled: list[int]
    confirm: int
    run_all: Callable[[Iterable[Scenario]], list[Report]]
    _loads: dict[str, Point] = attrs.Factory(dict)
    _warnings: list[str] = attrs.Factory(list)

    def smallest(self, vary: Mapping[str, Sequence[Any]]) -> Plan:
        points = self._run(combinations(self.scenario, vary))
        found = self._first_confirmed(points)
        # With no pick, the curve shows how far the largest configuration gets.
        if shown := found.pick or next((p for p in reversed(points) if not p.problem), None):
            self.scenario = with_settings(self.scenario, shown.settings)
            self._run_loads(_CURVE)
        return attrs.evolve(found, configurations=points, curve=self._curve())

    def highest(self) -> Plan:
        if problem := _missing_engine(self.scenario):
            raise ValidationError(problem)
        low, high = self._bracket()
        while low and high and high / low > _RESOLUTION:
            quarters = [low * (high / low) ** (step / 4) for step in (1, 2, 3)]
            for load, point in self._run_loads(quarters).items():
                if not point.report.passed:
                    high = load
                    break
                low = load
        loads = [low * step for step in _STEPS_BACK] if low else []
        found = self._first_confirmed(self._distinct_points(loads))
        if low:
            self._run_loads([low * share for share in _CURVE])
        return attrs.evolve(found, curve=self._curve())

    def _bracket(self) -> tuple[float | None, float | None]:
        """A multiple of the scenario's load that meets the SLOs, and a higher one that does not."""
        # Light loads can miss too, when ops sit out max_wait, so look both ways first.
        tried = self._run_loads([0.5, 1.0, 2.0])
        while tried[load := max(tried)].report.passed:
            room = load < _HIGHEST_LOAD and tried[load].report.total.loss < _SATURATED
            if not (higher := self._run_loads([load * 2] if room else [])):
                self._warnings.append("The SLOs still held at the highest load worth trying.")
                return load, None
            tried |= higher
        while not (met := [load for load, point in tried.items() if point.report.passed]):
            load = min(tried)
            streams = tried[load].report.streams
            room = sum(streams[index].offered for index in self.scaled) >= 2 * _FEWEST_OPS
            lower = self._run_loads([load / 2] if room else [])
            if not lower or lower[load / 2] is tried[load]:
                return None, load
            tried |= lower
        return max(met), 2 * max(met)

    def _settings_at(self, load: float) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for index in self.scaled:
            arrivals, place = self.scenario.streams[index].arrivals, f"streams[{index}].arrivals"
            if isinstance(arrivals, ClosedLoop):
                settings[f"{place}.clients"] = max(1, round(arrivals.clients * load))
            elif isinstance(arrivals, Replay):
                settings[f"{place}.speed"] = _rounded(arrivals.speed * load)
                # The same rows are played, in less time.
                for name in ("duration", "warmup"):
                    if seconds := getattr(self.scenario, name):
                        settings[name] = seconds * arrivals.speed / settings[f"{place}.speed"]
            else:
                settings[f"{place}.rate"] = _rounded(arrivals.rate * load)
        return settings

    def _run_loads(self, loads: Iterable[float]) -> dict[float, Point]:
        """Run the loads that are new. One that would break a limit on scenarios is left out."""
        allowed = {}
        for load in loads:
            with contextlib.suppress(ValidationError):
                with_settings(self.scenario, settings := self._settings_at(load))
                allowed[load] = settings
        new = {repr(each): each for each in allowed.values() if repr(each) not in self._loads}
        self._loads.update(zip(new, self._run(list(new.values())), strict=True))
        return {load: self._loads[repr(settings)] for load, settings in allowed.items()}

    def _distinct_points(self, loads: Iterable[float]) -> Iterator[Point]:
        for load in {repr(self._settings_at(load)): load for load in loads}.values():
            yield from self._run_loads([load]).values()

    def _run(self, rows: list[dict[str, Any]]) -> list[Point]:
        scenarios = [with_settings(self.scenario, settings) for settings in rows]
        ran = iter(self.run_all(each for each in scenarios if not _missing_engine(each)))
        points = []
        for settings, scenario in zip(rows, scenarios, strict=True):
            problem = _missing_engine(scenario)
            report = summarize(scenario, [Recorder(scenario)]) if problem else next(ran)
            points.append(
                Point(settings=settings, rate=report.offered_rate, report=report, problem=problem)
            )
        fell_behind = any(p.report.generator and p.report.generator.fell_behind for p in points)
        if fell_behind and _FELL_BEHIND not in self._warnings:
            self._warnings.append(_FELL_BEHIND)
        return points

    def _first_confirmed(self, candidates: Iterable[Point]) -> Plan:
        found = functools.partial(Plan, configurations=[], curve=[])
        unconfirmed: list[Point] = []
        for point in candidates:
            if not point.report.passed:
                continue
            base = with_settings(self.scenario, point.settings)
            # A scenario's replications take the seeds after its own, so these start past them.
            seeds = [base.seed + base.replications * (k + 1) for k in range(self.confirm)]
            reports = self.run_all(attrs.evolve(base, seed=seed) for seed in seeds)
            if all(report.passed for report in reports):
                warnings = self._warnings + point.report.warnings
                same = [attrs.evolve(each, seed=base.seed) == point.report for each in reports]
                return found(
                    pick=point,
                    confirmations=reports,
                    deterministic=bool(same) and all(same),
                    unconfirmed=unconfirmed,
                    warnings=warnings,
                )
            unconfirmed.append(point)
        return found(pick=None, confirmations=[], unconfirmed=unconfirmed, warnings=self._warnings)

    def _curve(self) -> list[Point]:
        return sorted(self._loads.values(), key=lambda point: point.rate)


def _missing_engine(scenario: Scenario) -> str | None:
    for model in scenario.models:
        if (engine := max(model.pin or [0])) >= scenario.device.engines:
            return f"{model.name} is pinned to engine {engine}, which the device lacks"
    return None


def _rounded(value: float) -> float:
    """Four digits, so that a recommended setting is the one that ran and can be typed."""
    return float(f"{value:.4g}")
