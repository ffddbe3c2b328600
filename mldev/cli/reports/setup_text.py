"""Saying what ran, so that a reader can tell whether it is what they meant."""

from collections.abc import Iterator
from typing import Any

from mldev.cli.output import format_rate, format_seconds
from mldev.harness import Report
from mldev.harness.report.figures import ModelFigures, StreamFigures
from mldev.harness.report.setup import DeviceSetup, LogFigures, Settings

_TIMES = {"fixed", "per_batch", "per_unit", "switch", "max_wait", "timeout", "on", "off", "think"}
_UNITS = {
    "d": "days",
    "h": "hours",
    "min": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
    None: "dates",
}
_LONGEST_LIST = 8


def describe_conditions(report: Report) -> str:
    parts = [f"{report.duration:g} s on the {report.clock} clock"]
    if report.warmup:
        parts.append(f"the first {report.warmup:g} s not counted")
    if report.replications > 1:
        parts.append(f"{report.replications} replications")
    return ", ".join([*parts, f"seed {report.seed}"])


def describe_setup(report: Report) -> Iterator[tuple[str, str]]:
    """The device, each model, each stream with its log, and each fault."""
    if report.device is None:
        return
    yield "device", _device(report.device)
    for model in report.models:
        yield f"model {model.name}", _model(model)
    for stream in report.streams:
        yield f"stream {stream.name}", _stream(stream, report.device)
        if stream.log:
            yield f"log of {stream.name}", _log(stream.log)
    for fault in report.faults:
        yield "fault", _of_a_kind(fault)


def _device(device: DeviceSetup) -> str:
    pairs = _counted(device.queue_pairs, "queue pair")
    parts = [_counted(device.engines, "engine"), f"{pairs} of {_counted(device.queue_size, 'op')}"]
    if set(device.weights) != {1}:
        parts.append(_setting("weights", device.weights))
    if any(device.priorities):
        parts.append(_setting("priorities", device.priorities))
    if device.op_timeout:
        parts.append(f"op_timeout {format_seconds(device.op_timeout)}")
    return ", ".join(parts)


def _model(model: ModelFigures) -> str:
    parts = [f"timing {_of_a_kind(model.timing)}" if model.timing else "timed by its own kernels"]
    for link, timing in ("transfer_in", model.transfer_in), ("transfer_out", model.transfer_out):
        if timing:
            parts.append(f"{link} {_of_a_kind(timing)}")
    return ", ".join([*parts, *(_setting(*item) for item in model.settings.items())])


def _stream(stream: StreamFigures, device: DeviceSetup) -> str:
    parts = [f"{_of_a_kind(stream.arrivals)} into {stream.model}"]
    if device.queue_pairs > 1:
        parts.append(f"queue pair {stream.queue_pair}")
    if any(device.priorities):
        parts.append(f"priority {stream.priority}")
    return ", ".join([*parts, *(_setting(*item) for item in stream.settings.items())])


def _log(log: LogFigures) -> str:
    size = _counted(log.rows, "row" if log.path else "time")
    if log.arrivals != log.rows:
        size += f" ({_counted(log.arrivals, 'arrival')})"
    parts = [f"{size} over {format_seconds(log.span)}"]
    if log.path:
        parts = [log.path, *parts, f"{log.column or 'times'} read as {_UNITS[log.unit]}"]
    if log.mean_rate and log.peak_rate:
        parts.append(
            f"mean {format_rate(log.mean_rate)}/s, "
            f"peak {format_rate(log.peak_rate)}/s in the busiest {log.peak_window:g} s"
        )
    if log.mean_length is not None:
        parts.append(f"mean length {format_rate(log.mean_length)}, longest {log.max_length:,}")
    if log.scattered:
        parts.append(f"{_counted(log.scattered, 'arrival')} scattered")
    return "; ".join(parts)


def _of_a_kind(settings: Settings) -> str:
    details = ", ".join(_setting(key, value) for key, value in settings.items() if key != "kind")
    return f"{settings['kind']} ({details})" if details else str(settings["kind"])


def _setting(key: str, value: Any) -> str:
    if key == "times" and isinstance(value, dict):  # A fault's is a count.
        rows = list(value.items())
        ends = dict([rows[0], rows[-1]])
        return " to ".join(f"{format_seconds(time)} at {count}" for count, time in ends.items())
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"{key} {min(value):,} to {max(value):,}"
    if isinstance(value, dict):
        return f"{key} " + " and ".join(f"{name} = {item}" for name, item in value.items())
    if key in _TIMES:
        return f"{key} {format_seconds(value)}"
    if isinstance(value, bool):
        return f"{key} {str(value).lower()}"
    return f"{key} {value:g}" if isinstance(value, float) else f"{key} {value}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
