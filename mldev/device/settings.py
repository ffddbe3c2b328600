"""The options of `Device.load`, and the scheduling rules that follow from them."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import pairwise
from typing import Any, TypedDict

import attrs
import numpy as np

from mldev.arguments import nanoseconds, whole_number
from mldev.core.limits import MAX_BUCKETS, MAX_ENGINES, MAX_LENGTH, NEVER
from mldev.core.rules import Rules
from mldev.device.info import IOLayout
from mldev.engines.placement import ExecutorOption, Maker
from mldev.errors import ValidationError
from mldev.graph import Graph
from mldev.graph.state import StateOption
from mldev.loaders import ModelSource, load_graph
from mldev.timing import ModelTraits, Timing
from mldev.timing import base as timing_models

DEFAULT_MAX_BATCHES = 32
MAX_BATCHES = 65_535  # nb_batches is a uint16 in rte_ml_op.

_TIMINGS = ("timing", "transfer_in", "transfer_out")
_OF_A_FILE = ("backend", "backend_options", "signature")


class LoaderOptions(TypedDict, total=False):
    backend: str | None
    backend_options: Mapping[str, Any] | None
    state: StateOption
    batched: bool | None
    signature: str | None


class LoadOptions(LoaderOptions, total=False):
    """The keywords of `Device.load`."""

    name: str | None
    version: str | None
    min_batches: int | None
    max_batches: int | None
    merge: bool | None
    max_wait: float
    buckets: Sequence[int] | None
    max_total_length: int | None
    pin: Sequence[int] | None
    layout: str
    executor: ExecutorOption
    timing: Timing | None
    transfer_in: Timing | None
    transfer_out: Timing | None


def _whole_numbers(name: str, values: Any, highest: int, most: int) -> tuple[int, ...]:
    is_list = isinstance(values, list | tuple | range) or np.ndim(values) == 1
    if not is_list or len(values[: most + 1]) > most:
        raise ValidationError(f"{name}: expected a list of up to {most} numbers, got {values!r}")
    return tuple(whole_number(name, value, 0, highest) for value in values)


def _as_buckets(buckets: Sequence[int] | None) -> tuple[int, ...]:
    lengths = () if buckets is None else _whole_numbers("buckets", buckets, MAX_LENGTH, MAX_BUCKETS)
    if any(shorter >= longer for shorter, longer in pairwise(lengths)):
        raise ValidationError(f"buckets: expected rising lengths, got {list(lengths)}")
    return lengths


def _as_pin(pin: Sequence[int] | None) -> tuple[int, ...] | None:
    if pin is None:
        return None
    if not (engines := _whole_numbers("pin", pin, MAX_ENGINES - 1, MAX_ENGINES)):
        raise ValidationError("pin: expected at least one engine, got []")
    return tuple(sorted(set(engines)))


def require_engines(name: str | None, pin: Sequence[int] | None, engines: int) -> None:
    if pin and pin[-1] >= engines:
        model = "the model" if name is None else f"model {name!r}"
        raise ValidationError(
            f"pin: {model} names engine {pin[-1]}, and the device would have only "
            f"{engines} engine(s), counted from 0"
        )


@attrs.frozen(kw_only=True)
class LoadSettings:
    """The arguments of `Device.load`. All but the loader's are checked first."""

    loader: Mapping[str, Any] = attrs.Factory(dict)
    name: str | None = None
    version: str | None = None
    min_batches: int | None = None
    max_batches: int | None = None
    merge: bool | None = None
    max_wait: float = 0.0
    buckets: tuple[int, ...] = attrs.field(default=None, converter=_as_buckets)
    max_total_length: int | None = None
    pin: tuple[int, ...] | None = attrs.field(default=None, converter=_as_pin)
    layout: str = "split"
    executor: ExecutorOption = None
    timing: Timing | None = None
    transfer_in: Timing | None = None
    transfer_out: Timing | None = None

    def __attrs_post_init__(self) -> None:
        for field, kind in (("name", str), ("version", str), ("merge", bool)):
            if not isinstance(value := getattr(self, field), kind | None):
                raise ValidationError(f"{field}: expected a {kind.__name__}, got {value!r}")
        highest = {
            "min_batches": MAX_BATCHES,
            "max_batches": MAX_BATCHES,
            "max_total_length": NEVER,
        }
        for field, limit in highest.items():
            if getattr(self, field) is not None:
                whole_number(field, getattr(self, field), 1, limit)
        nanoseconds("max_wait", self.max_wait)
        if self.layout not in tuple(IOLayout):
            raise ValidationError(f"layout: expected 'split' or 'packed', got {self.layout!r}")
        if not isinstance(self.executor, Executor | None) and self.executor != "process":
            hint = "; pass its get_executor()" if hasattr(self.executor, "get_executor") else ""
            raise ValidationError(
                'executor: expected "process", a concurrent.futures.Executor or None, '
                f"got {self.executor!r}{hint}"
            )
        for role in _TIMINGS:
            if getattr(self, role) is not None:
                timing_models.check(getattr(self, role), role)

    @property
    def packed(self) -> bool:
        return self.layout == IOLayout.PACKED

    def changed(self, options: LoadOptions, call: str) -> "LoadSettings":
        if unknown := options.keys() - LoadOptions.__optional_keys__:
            raise TypeError(f"{call}() got unexpected keyword arguments: {sorted(unknown)}")
        rest: dict[str, Any] = dict(options)
        loader = {key: rest.pop(key) for key in LoaderOptions.__optional_keys__ if key in rest}
        return attrs.evolve(self, loader={**self.loader, **loader}, **rest)

    def for_next_version(
        self, name: str, source: ModelSource, options: LoadOptions
    ) -> "LoadSettings":
        """All stays but the version, and options of the last file that `source` cannot have."""
        kept = dict(self.loader)
        if isinstance(source, Graph):
            kept = {key: value for key, value in kept.items() if key not in _OF_A_FILE}
        elif options.get("backend", kept.get("backend")) != kept.get("backend"):
            kept.pop("backend_options", None)
        return attrs.evolve(self, loader=kept, name=name, version=None).changed(options, "replace")

    def maker(self, source: ModelSource) -> Maker:
        if isinstance(source, os.PathLike):
            source = os.fspath(source)
        elif isinstance(source, memoryview) and self.executor == "process":
            source = source.tobytes()  # A view cannot be pickled.
        label = source if isinstance(source, str) else "the model's bytes"
        if isinstance(source, Graph):
            label = repr(source.name)
        reads_file = isinstance(source, str | bytes | bytearray)
        return Maker(partial(load_graph, source, **self.loader), label, reads_file)

    def batch_range(self, graph: Graph) -> tuple[int, int]:
        step = graph.batch_step
        if not graph.batched:
            if self.min_batches not in (None, 1):
                raise ValidationError(
                    f"min_batches: an op of an unbatched model is 1 batch, got {self.min_batches}"
                )
            return 1, 1
        lowest = int(self.min_batches or step)
        highest = int(self.max_batches or max(DEFAULT_MAX_BATCHES // step * step, lowest))
        for field, value in (("min_batches", lowest), ("max_batches", highest)):
            if value % step:
                raise ValidationError(
                    f"{field}: expected a multiple of the batch step, {step}, got {value}"
                )
        if lowest > highest:
            raise ValidationError(f"min_batches, {lowest}, is above max_batches, {highest}")
        return lowest, highest

    def rules(self, graph: Graph, seed: int, engines: int) -> Rules:
        """What the scheduler needs of `graph`, with the defaults filled in."""
        name, step = self.name or graph.name, graph.batch_step
        require_engines(name, self.pin, engines)
        lowest, highest = self.batch_range(graph)
        traits = ModelTraits(
            name=name, min_batches=lowest, max_batches=highest, batch_step=step, costs=graph.costs
        )
        timings: dict[str, Any] = {
            role: timing_models.bind(timing, traits, seed, role)
            for role in _TIMINGS
            if (timing := getattr(self, role)) is not None
        }
        revocable = graph.state is None or graph.state.revocable
        merge = graph.independent_rows if self.merge is None else self.merge
        return Rules(
            name=name,
            min_batches=lowest,
            max_batches=highest,
            merge=merge and revocable and graph.batched,
            max_wait=nanoseconds("max_wait", self.max_wait),
            buckets=self.buckets,
            max_total_length=self.max_total_length,
            pin=self.pin or (),
            stateful=graph.state is not None,
            revocable=revocable,
            **timings,
        )
