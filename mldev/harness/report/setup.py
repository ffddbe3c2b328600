"""What was run, in a form that a report can keep. Names are those of a scenario's keys."""

import bisect
import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from mldev.arguments import NOT_A_KEY
from mldev.faults import Fault
from mldev.harness.scenario.arrivals import Arrivals, ClosedLoop, Replay
from mldev.harness.scenario.specs import DeviceSpec, ModelSpec, Stream
from mldev.tensor import Array
from mldev.timing import Linear, Roofline, Table, Timing

Settings: TypeAlias = dict[str, Any]

_PEAK_WINDOWS = (1.0, 60.0, 3600.0, 86400.0)
_ARRIVALS_IN_A_PEAK_WINDOW = 2
# Rounding must not bring an arrival that is one whole window later inside it.
_ROUNDING = 5e-7


@attrs.frozen(kw_only=True)
class DeviceSetup:
    """The device that ran. `weights` and `priorities` have one for each queue pair."""

    engines: int
    queue_pairs: int
    queue_size: int
    weights: list[int]
    priorities: list[int]
    op_timeout: float | None


@attrs.frozen(kw_only=True)
class LogFigures:
    """A replayed log as it was recorded, whatever its speed. `path` is None for a list of times.

    `unit` is that in which the times of `column` were read, or None if they were dates.
    `peak_rate` is that of the busiest `peak_window` seconds, wherever they start. It is never below
    `mean_rate`. A log of one instant has no rates.
    """

    path: str | None = None
    column: str = ""
    unit: str | None = "s"
    scattered: int = 0
    rows: int
    arrivals: int
    span: float
    mean_rate: float | None
    peak_rate: float | None
    peak_window: float
    mean_length: float | None
    max_length: int | None


def device_setup(device: DeviceSpec) -> DeviceSetup:
    return DeviceSetup(
        engines=device.engines,
        queue_pairs=device.queue_pairs,
        queue_size=device.queue_size,
        weights=list(device.weights or [1] * device.queue_pairs),
        priorities=priorities(device),
        op_timeout=device.op_timeout,
    )


def priorities(device: DeviceSpec) -> list[int]:
    return list(device.priorities or [0] * device.queue_pairs)


def model_settings(model: ModelSpec) -> Settings:
    return _changed(
        model,
        "min_batches",
        "max_batches",
        "merge",
        "max_wait",
        "buckets",
        "max_total_length",
        "pin",
    )


def stream_settings(stream: Stream) -> Settings:
    return _changed(stream, "burst", "batches", "timeout", "length")


def arrival_settings(arrivals: Arrivals) -> Settings:
    if isinstance(arrivals, Replay):
        where = _changed(arrivals.log.file, "where") if arrivals.log else {}
        return {"kind": "replay"} | _changed(arrivals, "speed") | where
    kind = "closed" if isinstance(arrivals, ClosedLoop) else type(arrivals).__name__.lower()
    return {"kind": kind} | _changed(arrivals, *attrs.fields_dict(type(arrivals)))


def fault_settings(fault: Fault) -> Settings:
    kind = type(fault)
    return {"kind": kind.__name__.lower()} | _changed(fault, *attrs.fields_dict(kind))


def timing_settings(timing: Timing | None) -> Settings | None:
    """A user's own model is known only by its name."""
    if timing is None:
        return None
    if (kind := type(timing)) not in (Linear, Roofline, Table):
        return {"kind": "custom", "name": getattr(timing, "__name__", kind.__name__)}
    fields = sorted(attrs.fields(kind), key=lambda field: field.inherited)
    shown = [field.name for field in fields if field.repr or field.metadata == NOT_A_KEY]
    # Of measured samples, a report says only that there were some.
    sampled = {name: True for name in ("spread", "host") if getattr(timing, name, None)}
    return {"kind": kind.__name__.lower()} | _changed(timing, *shown) | sampled


def log_figures(replay: Replay) -> LogFigures:
    times, lengths, log = replay.times, replay.lengths, replay.log
    span = float(times[-1] - times[0])
    peak_rate, window = _peak(times, span) if span else (None, 0.0)
    found = LogFigures(
        rows=times.size,
        arrivals=times.size,
        span=span,
        mean_rate=times.size / span if span else None,
        peak_rate=peak_rate,
        peak_window=window,
        mean_length=None if lengths is None else float(lengths.mean()),
        max_length=None if lengths is None else int(lengths.max()),
    )
    if log is None:
        return found
    return attrs.evolve(
        found,
        path=log.path,
        column=log.column,
        unit=log.unit,
        scattered=int(log.scattered),
        rows=log.rows,
    )


def _peak(times: Array, span: float) -> tuple[float, float]:
    """The rate in the busiest window, and that window's length."""
    # In a window that is too short for the log, a lone arrival would look like a peak.
    needed = _ARRIVALS_IN_A_PEAK_WINDOW * span / times.size
    window = next((each for each in _PEAK_WINDOWS if each >= needed), math.inf)

    def least_time(gaps: int) -> float:
        return float((times[gaps:] - times[: times.size - gaps]).min())

    most = bisect.bisect_left(range(times.size), window - _ROUNDING, key=least_time)
    # A short or even log is nowhere busier than it is as a whole.
    return max((most / window, window), (times.size / span, span))


def _changed(spec: Any, *names: str) -> Settings:
    """Those of the named fields that are not at their defaults."""
    fields = attrs.fields_dict(type(spec))
    values = {name: getattr(spec, name) for name in names}
    return {
        name: _as_json(value) for name, value in values.items() if value != fields[name].default
    }


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value) if math.isfinite(value) else str(value)
    return value
