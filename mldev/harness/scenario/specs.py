"""A load test as data. Every rule that needs no file is checked when a `Scenario` is made."""

# ruff: noqa: RUF009 - the helpers in `fields` return attrs fields, not shared defaults.

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from mldev import timing as timings
from mldev.device.catalog import MAX_BATCHES
from mldev.device.device import DEFAULT_QUEUE_SIZE
from mldev.device.info import Limits
from mldev.errors import ValidationError
from mldev.faults import Fault, Hang
from mldev.graph import Graph
from mldev.harness.report.figures import Summary
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrivals import Arrivals, ClosedLoop, Replay
from mldev.tensor import Array
from mldev.timing import Timing

VERSION = 1

_LIMITS = Limits()


def _timing_field() -> Any:
    def validate(_: object, __: object, timing: object) -> None:
        if timing is not None:
            timings.check(timing)

    return attrs.field(default=None, validator=validate)


@attrs.frozen(kw_only=True)
class DeviceSpec:
    """The arguments of `Device`. `weights` has one weight for each queue pair, if any."""

    engines: int = fields.count(1, _LIMITS.max_engines, 1)
    queue_pairs: int = fields.count(1, _LIMITS.max_queue_pairs, 1)
    queue_size: int = fields.count(1, _LIMITS.max_desc, DEFAULT_QUEUE_SIZE)
    weights: tuple[int, ...] = fields.several(int, "whole numbers", ())
    op_timeout: float | None = fields.seconds(None, positive=True)
    timing: Timing | None = _timing_field()

    def __attrs_post_init__(self) -> None:
        is_weight = [not isinstance(weight, bool) and weight >= 1 for weight in self.weights]
        if is_weight and (len(is_weight) != self.queue_pairs or not all(is_weight)):
            what = f"a weight of 1 or more for each of {self.queue_pairs} queue pairs"
            raise fields.expected("weights", what, list(self.weights))


@attrs.frozen(kw_only=True)
class ModelSpec:
    """The arguments of `Device.deploy`. A model with no `source` only takes time.

    On the real clock ops carry `inputs`, which holds an array of samples for each of the model's
    inputs, or else random values.
    """

    source: str | os.PathLike[str] | bytes | Graph | None = fields.instance(
        str | os.PathLike | bytes | Graph, "a path", None, repr=False
    )
    name: str = fields.instance(str, "text", attrs.Factory(lambda self: self._stem(), True))
    min_batches: int | None = fields.count(1, MAX_BATCHES, None)
    max_batches: int | None = fields.count(1, MAX_BATCHES, None)
    merge: bool | None = fields.instance(bool, "true or false", None)
    max_wait: float = fields.seconds(0.0)
    backend: str | None = fields.instance(str, "text", None)
    backend_options: Mapping[str, Any] | None = fields.instance(Mapping, "a table", None)
    timing: Timing | None = _timing_field()
    inputs: Sequence[Array] | None = fields.instance(
        list | tuple, "a list of arrays", None, repr=False, eq=False
    )
    check_outputs: bool = fields.instance(bool, "true or false", True)

    def _stem(self) -> str:
        if isinstance(self.source, Graph):
            return self.source.name
        return Path(self.source).stem if isinstance(self.source, str | os.PathLike) else ""

    def __attrs_post_init__(self) -> None:
        if not self.name:
            raise ValidationError("name: expected one, to which streams can refer")


@attrs.frozen(kw_only=True)
class Slo:
    """Upper bounds on latency, and on the share of ops that are rejected or fail."""

    mean: float | None = fields.seconds(None)
    p50: float | None = fields.seconds(None)
    p90: float | None = fields.seconds(None)
    p99: float | None = fields.seconds(None)
    p999: float | None = fields.seconds(None)
    max: float | None = fields.seconds(None)
    max_loss: float = fields.number(0, 1, default=0.0)

    @property
    def latency_limits(self) -> dict[str, float]:
        limits = {metric: getattr(self, metric) for metric in attrs.fields_dict(Summary)}
        return {metric: limit for metric, limit in limits.items() if limit is not None}


@attrs.frozen(kw_only=True)
class Stream:
    """Each arrival sends `burst` ops, of `batches` batches each (the model's least by default)."""

    model: str = fields.instance(str, "a model's name")
    arrivals: Arrivals = fields.instance(Arrivals, "arrivals such as Poisson(rate)")
    name: str | None = fields.instance(str, "text", None)
    queue_pair: int = fields.count(0, _LIMITS.max_queue_pairs - 1, 0)
    burst: int = fields.count(1, fields.MAX_BURST, 1)
    batches: int | None = fields.count(1, MAX_BATCHES, None)
    slo: Slo | None = fields.instance(Slo, "an Slo", None)


@attrs.frozen(kw_only=True)
class Scenario:
    """A device, its models and the streams that load it.

    Arrivals stop at `duration`, and those before `warmup` are left out of the figures.
    Replication k uses the seed `seed + k`.
    """

    version: int = fields.count(VERSION, VERSION, VERSION)
    name: str = fields.instance(str, "text", "scenario")
    clock: str = fields.choice(("virtual", "real"), "virtual")
    duration: float | None = fields.seconds(None, positive=True)
    warmup: float = fields.seconds(0.0)
    seed: int = fields.count(0, 2**64, 0)
    replications: int = fields.count(1, fields.MAX_REPLICATIONS, 1)
    device: DeviceSpec = fields.instance(DeviceSpec, "a DeviceSpec", DeviceSpec())
    models: tuple[ModelSpec, ...] = fields.several(ModelSpec, "ModelSpec")
    streams: tuple[Stream, ...] = fields.several(Stream, "Stream")
    faults: tuple[Fault, ...] = fields.several(Fault, "fault rules", ())

    def __attrs_post_init__(self) -> None:
        self._check_models()
        self._check_streams()
        self._check_faults()
        self._check_length()

    @property
    def end(self) -> float:
        """When arrivals stop. Replayed files need no `duration`: they are played to their end."""
        if self.duration is not None:
            return self.duration
        ends = [s.arrivals.end for s in self.streams if isinstance(s.arrivals, Replay)]
        if len(ends) < len(self.streams):
            raise ValidationError("duration: expected seconds; with none the run could never end")
        return max(ends)

    @property
    def stream_names(self) -> list[str]:
        """A stream with no name takes its model's, numbered if others have that too."""
        names = [stream.name or stream.model for stream in self.streams]
        uses = Counter(names)
        return [
            name if stream.name or uses[name] == 1 else f"{name}#{index}"
            for index, (name, stream) in enumerate(zip(names, self.streams, strict=True))
        ]

    @property
    def expected_ops(self) -> float:
        """Ops in all replications. A closed loop counts for its first round only."""
        end = self.end
        each = sum(stream.burst * stream.arrivals.expected_count(end) for stream in self.streams)
        return each * self.replications

    def _check_models(self) -> None:
        _check_names("models", [model.name for model in self.models])
        for index, model in enumerate(self.models):
            if self.clock == "virtual" and model.timing is None and self.device.timing is None:
                raise ValidationError(
                    f"models[{index}].timing: {model.name!r} would take no time on the virtual "
                    'clock; give it or the device a timing, or set clock = "real"'
                )

    def _check_streams(self) -> None:
        _check_names("streams", self.stream_names)
        loops = [s.arrivals for s in self.streams if isinstance(s.arrivals, ClosedLoop)]
        if (clients := sum(loop.clients for loop in loops)) > fields.MAX_CLIENTS:
            raise fields.expected("streams", f"at most {fields.MAX_CLIENTS:,} clients", clients)
        for index, stream in enumerate(self.streams):
            self._check_model_name(f"streams[{index}]", stream.model)
            if stream.queue_pair >= self.device.queue_pairs:
                raise ValidationError(
                    f"streams[{index}].queue_pair: there is no queue pair {stream.queue_pair}; "
                    f"they count from 0, and device.queue_pairs is {self.device.queue_pairs}"
                )
            if stream.burst > self.device.queue_size:
                what = f"at most the queue size, {self.device.queue_size}"
                raise fields.expected(f"streams[{index}].burst", what, stream.burst)

    def _check_faults(self) -> None:
        for index, fault in enumerate(self.faults):
            if fault.model is not None:
                self._check_model_name(f"faults[{index}]", fault.model)
            if isinstance(fault, Hang) and self.device.op_timeout is None:
                raise ValidationError(
                    f"faults[{index}]: a hung op could never end; set device.op_timeout"
                )

    def _check_model_name(self, place: str, name: object) -> None:
        names = [model.name for model in self.models]
        if name not in names:
            hint = fields.nearest(name, names)
            raise ValidationError(f"{place}.model: there is no model {name!r}; {hint}")

    def _check_length(self) -> None:
        end = self.end
        if end > fields.MAX_SECONDS:
            raise ValidationError(f"duration: the replay takes over {fields.MAX_SECONDS:,} s")
        if fields.to_ns(self.warmup) >= fields.to_ns(end):
            raise fields.expected("warmup", f"less than the duration, {end}", self.warmup)
        if self.expected_ops > fields.MAX_OPS:
            raise ValidationError(
                f"duration: about {self.expected_ops:.3g} ops are above the limit of "
                f"{fields.MAX_OPS:,}; lower the duration, the rates or the replications"
            )


def _check_names(place: str, names: list[str]) -> None:
    if not 1 <= len(names) <= fields.MAX_STREAMS:
        raise fields.expected(place, f"1 to {fields.MAX_STREAMS} of them", len(names))
    for index, name in enumerate(names):
        if (first := names.index(name)) < index:
            raise ValidationError(f"{place}[{index}].name: {place}[{first}] is {name!r} too")
