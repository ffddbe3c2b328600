"""A load test as data. Every rule that needs no file is checked when a `Scenario` is made."""

# ruff: noqa: RUF009 - the helpers in `fields` return attrs fields, not shared defaults.

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from mldev.core.limits import MAX_LENGTH, MAX_PRIORITY
from mldev.device.device import DEFAULT_QUEUE_SIZE
from mldev.device.info import Limits
from mldev.device.settings import MAX_BATCHES, LoadSettings
from mldev.errors import ValidationError
from mldev.faults import Fault, Hang
from mldev.files.arrays import map_array
from mldev.graph import Graph
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrival_files import ArrivalFile
from mldev.harness.scenario.arrivals import Arrivals, ClosedLoop, Replay
from mldev.tensor import Array
from mldev.timing import Table, Timing
from mldev.timing import base as timings

VERSION = 1

_LIMITS = Limits()


def _timing_field() -> Any:
    def convert(timing: Timing, name: str) -> Timing:
        timings.check(timing, name)
        return timing

    return fields.converted(convert, None)


def _as_samples(inputs: Any, name: str) -> list[Array]:
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if not isinstance(inputs, list | tuple):
        raise fields.expected(name, "a list of arrays or of paths to .npy files", inputs)
    try:
        return [map_array(Path(x)) if isinstance(x, str | os.PathLike) else x for x in inputs]
    except (ValidationError, OSError) as error:
        raise ValidationError(f"{name}: {error}") from None


def _as_length(length: Any, name: str) -> int | tuple[int, ...]:
    if np.isscalar(length):
        return fields.as_count(length, name, 0, MAX_LENGTH)
    if not (choices := fields.as_counts(length, name, 0, MAX_LENGTH)):
        raise fields.expected(name, "a whole number, or a list of some", length)
    return choices


@attrs.frozen(kw_only=True)
class DeviceSpec:
    """The arguments of `Device`. `weights` and `priorities` have one for each queue pair."""

    engines: int = fields.count(1, _LIMITS.max_engines, 1)
    queue_pairs: int = fields.count(1, _LIMITS.max_queue_pairs, 1)
    queue_size: int = fields.count(1, _LIMITS.max_desc, DEFAULT_QUEUE_SIZE)
    weights: tuple[int, ...] = fields.counts(1, 2**63)
    priorities: tuple[int, ...] = fields.counts(-MAX_PRIORITY, MAX_PRIORITY)
    op_timeout: float | None = fields.seconds(None, positive=True)
    timing: Timing | None = _timing_field()

    def __attrs_post_init__(self) -> None:
        for name, values in ("weights", self.weights), ("priorities", self.priorities):
            if len(values) not in (0, self.queue_pairs):
                what = f"one for each of {self.queue_pairs} queue pairs"
                raise fields.expected(name, what, list(values))


@attrs.frozen(kw_only=True)
class ModelSpec:
    """The arguments of `Device.deploy`. A model with no `source` only takes time.

    On the real clock ops carry `inputs`, or else random values. It holds an array of samples for
    each of the model's inputs, or the path of a `.npy` file.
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
    buckets: tuple[int, ...] | None = fields.counts(0, MAX_LENGTH, None)
    max_total_length: int | None = fields.count(1, 2**62, None)
    # Not held to `device.engines`, which a plan varies. A run refuses an engine that is missing.
    pin: tuple[int, ...] | None = fields.counts(0, _LIMITS.max_engines - 1, None)
    transfer_in: Timing | None = _timing_field()
    transfer_out: Timing | None = _timing_field()
    batched: bool | None = fields.instance(bool, "true or false", None)
    signature: str | None = fields.instance(str, "text", None)
    inputs: Sequence[Array] | None = fields.converted(_as_samples, None, repr=False, eq=False)
    check_outputs: bool = fields.instance(bool, "true or false", True)

    def _stem(self) -> str:
        if isinstance(self.source, Graph):
            return self.source.name
        return Path(self.source).stem if isinstance(self.source, str | os.PathLike) else ""

    def __attrs_post_init__(self) -> None:
        if not self.name:
            raise ValidationError("name: expected one, to which streams can refer")
        LoadSettings(buckets=self.buckets, pin=self.pin)  # It refuses what `load` would.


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
        """The bounds on latency that are set, by metric."""
        return attrs.asdict(
            self, filter=lambda field, limit: field.name != "max_loss" and limit is not None
        )


@attrs.frozen(kw_only=True)
class Stream:
    """Each arrival sends `burst` ops, of `batches` batches each (the model's least by default).

    `timeout` is that of each op. `length` is a number, or a list from which each arrival draws
    evenly. Without it, ops have the lengths of their `Replay`, or else 1.
    """

    model: str = fields.instance(str, "a model's name")
    # An `ArrivalFile` waits here, where settings can change it, until a `Scenario` reads it.
    arrivals: Arrivals = fields.instance(Arrivals | ArrivalFile, "arrivals such as Poisson(rate)")
    name: str | None = fields.instance(str, "text", None)
    queue_pair: int = fields.count(0, _LIMITS.max_queue_pairs - 1, 0)
    burst: int = fields.count(1, fields.MAX_BURST, 1)
    batches: int | None = fields.count(1, MAX_BATCHES, None)
    slo: Slo | None = fields.instance(Slo, "an Slo", None)
    timeout: float | None = fields.seconds(None, positive=True)
    length: int | tuple[int, ...] | None = fields.converted(_as_length, None)

    def __attrs_post_init__(self) -> None:
        has_lengths = isinstance(self.arrivals, Replay) and self.arrivals.lengths is not None
        if has_lengths and self.length is not None:
            raise ValidationError("length: the replay has lengths of its own; give only one")


def _as_streams(streams: Any, name: str) -> tuple[Stream, ...]:
    read, arrivals = list(fields.as_tuple(streams, name, Stream, "Stream")), 0
    for index, stream in enumerate(read):
        if isinstance(stream.arrivals, ArrivalFile):
            with fields.placed(f"{name}[{index}].arrivals"):
                replay = stream.arrivals.read()
                if (arrivals := arrivals + replay.times.size) > fields.MAX_ARRIVALS:
                    raise ValidationError(f"path: above {fields.MAX_ARRIVALS:,} rows in all files")
            with fields.placed(f"{name}[{index}]"):
                read[index] = attrs.evolve(stream, arrivals=replay)
    return tuple(read)


def name_streams(streams: Sequence[Stream]) -> list[str]:
    names = [stream.name or stream.model for stream in streams]
    uses = Counter(names)
    return [
        name if stream.name or uses[name] == 1 else f"{name}#{index}"
        for index, (name, stream) in enumerate(zip(names, streams, strict=True))
    ]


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
    streams: tuple[Stream, ...] = fields.converted(_as_streams, attrs.NOTHING)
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
        return name_streams(self.streams)

    @property
    def expected_ops(self) -> float:
        """Ops in all replications. A closed loop counts for its first round only."""
        end = self.end
        each = sum(stream.burst * stream.arrivals.expected_count(end) for stream in self.streams)
        return each * self.replications

    @property
    def files(self) -> list[Path]:
        """The files that models, samples, timing tables and logs were or will be read from."""
        paths: list[Any] = [model.source for model in self.models]
        used = [self.device.timing]
        for model in self.models:
            paths += [each.filename for each in model.inputs or () if isinstance(each, np.memmap)]
            used += [model.timing, model.transfer_in, model.transfer_out]
        paths += [timing.path for timing in used if isinstance(timing, Table)]
        replays = [s.arrivals for s in self.streams if isinstance(s.arrivals, Replay)]
        paths += [replay.log.path for replay in replays if replay.log]
        return [Path(path) for path in paths if isinstance(path, str | os.PathLike)]

    def model_of(self, stream: Stream) -> ModelSpec:
        """The model that a stream calls."""
        return next(model for model in self.models if model.name == stream.model)

    def lengths_take_time(self, stream: Stream) -> bool:
        """Whether any timing that its ops meet has a `per_unit`."""
        model = self.model_of(stream)
        timings = model.timing or self.device.timing, model.transfer_in, model.transfer_out
        return any(getattr(timing, "per_unit", 0) for timing in timings)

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
            arrivals = stream.arrivals
            is_unsized = isinstance(arrivals, Replay) and arrivals.log and arrivals.lengths is None
            if is_unsized and stream.length is None and self.lengths_take_time(stream):
                raise ValidationError(
                    f"streams[{index}]: the timing has a per_unit, but the log's ops have no "
                    "lengths; set length_column, or give the stream a length"
                )

    def _check_faults(self) -> None:
        # A hung engine holds up the ops of every model.
        endless = self.device.op_timeout is None and any(s.timeout is None for s in self.streams)
        for index, fault in enumerate(self.faults):
            if fault.model is not None:
                self._check_model_name(f"faults[{index}]", fault.model)
            if isinstance(fault, Hang) and endless:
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
