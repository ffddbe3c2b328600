"""Compare a dump with the exact tensors, and tell wrong layers from those that inherit."""

import enum
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import attrs
import numpy as np

from mldev.debugging.differences import (
    Difference,
    as_type,
    difference,
    restore_digits,
    stored_values,
)
from mldev.debugging.dumps import Dump, Entry, open_dump
from mldev.debugging.pairing import pair
from mldev.debugging.tracing import trace_samples
from mldev.descriptors.reductions import ReduceQueueDescriptor
from mldev.errors import MLDevError, ValidationError
from mldev.graph.network import Network, Workload
from mldev.loaders import ModelSource, load_graph
from mldev.samples import SampleState, for_samples
from mldev.tensor import Array

DEFAULT_FLOAT_TOLERANCE = 1e-4


class Verdict(enum.StrEnum):
    """How a dump's tensor compares with the exact one."""

    EQUAL = "equal"
    WRONG = "wrong"
    """The dump's own inputs to the layer do not give the dump's output."""
    INHERITED = "inherited"
    """The output differs, but is right for the inputs that the dump gave the layer."""
    DIFFERS = "differs"
    """An input or a constant, which no layer computes."""


@attrs.frozen(kw_only=True)
class Finding:
    """One tensor of the model, and how the dump's entry compares.

    `difference` is from the exact tensor, and `own_difference` from the layer's result on the
    dump's inputs. `unchecked_layers` feed a wrong layer and are not in the dump, so the fault
    may be in one of them.
    """

    name: str
    kind: str
    guid: int | None
    slot_index: int
    tensor_index: int
    entry: str
    verdict: Verdict
    difference: Difference | None
    own_difference: Difference | None = None
    unchecked_layers: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class Comparison:
    """`findings` are in the order of execution, after those for inputs and constants.

    `unpaired` holds the name of each other entry, with the reason. `unchecked` names those of them
    that could hide a fault. `missing` names the layers with an output that is not in the dump.

    In a stream, a wrong state spoils every later step. So `step` is the first in which a layer
    differs, counted from 0, and the findings are that step's.
    """

    findings: tuple[Finding, ...]
    unpaired: tuple[tuple[str, str], ...]
    unchecked: tuple[str, ...]
    missing: tuple[str, ...]
    step: int | None = None

    @property
    def paired_layers(self) -> int:
        """How many computed tensors have an entry in the dump."""
        return sum(finding.guid is not None for finding in self.findings)

    @property
    def passed(self) -> bool:
        """Some layer was paired, nothing differs, and nothing that matters went unchecked."""
        differs = any(finding.difference for finding in self.findings)
        return bool(self.paired_layers) and not differs and not self.unchecked

    @property
    def first_difference(self) -> Finding | None:
        """The first layer that differs."""
        return next((f for f in self.findings if f.difference and f.guid is not None), None)

    @property
    def wrong_layers(self) -> list[Finding]:
        """The findings whose verdict is `WRONG`."""
        return [finding for finding in self.findings if finding.verdict is Verdict.WRONG]


def workload_kind(workload: Workload) -> str:
    """The descriptor's short name, such as "Convolution2d"."""
    return type(workload.descriptor).__name__.removesuffix("QueueDescriptor")


def compare(
    model: ModelSource,
    inputs: Sequence[Array],
    dump: Dump,
    *,
    steps: int = 0,
    float_tolerance: float = DEFAULT_FLOAT_TOLERANCE,
    dequantized: bool = False,
    state: SampleState = None,
) -> Comparison:
    """Compare `dump`, a path or a mapping of arrays, with a native run of `model` on `inputs`.

    Integers may be off by `steps`, and floats by `float_tolerance` times the largest magnitude
    in their sample's tensor. `dequantized` says that the dump holds real values for quantized
    tensors. A model with state needs `state="keep"`, if the samples are one stream, or "reset".
    """
    if not (steps >= 0 and 0 <= float_tolerance < math.inf):
        raise ValidationError(
            f"steps and float_tolerance: expected 0 or more, got {steps} and {float_tolerance}"
        )
    graph = for_samples(load_graph(model), state)
    with open_dump(dump) as entries:
        traced = trace_samples(graph, inputs)
        network, groups = traced.network, traced.groups
        joined = {record.tensor_index: record.value for record in traced.records}
        joined.update(zip(network.inputs, traced.inputs, strict=True))
        exact = {i: value.reshape(groups, *network.tensors[i].shape) for i, value in joined.items()}
        exact |= {index: value[np.newaxis] for index, value in network.constants.items()}
        pairing = pair(network, traced.outputs, entries, groups, dequantized)
        paired = pairing.by_tensor
        replay = partial(_Replay, network, exact, paired, steps, float_tolerance, dequantized)
        findings = tuple(replay(slice(None)).findings())
        step = None if graph.state is None else _first_step(network, findings)
        return Comparison(
            findings=findings if step is None else tuple(replay(slice(step, step + 1)).findings()),
            unpaired=tuple(pairing.unpaired),
            unchecked=tuple(pairing.unchecked),
            missing=tuple(w.name for w in network.workloads if set(w.outputs) - paired.keys()),
            step=step,
        )


def _first_step(network: Network, findings: Sequence[Finding]) -> int | None:
    steps = (
        found.difference.first[0] // math.prod(network.tensors[found.tensor_index].shape[:1])
        for found in findings
        if found.difference and found.guid is not None
    )
    return min(steps, default=None)


def _of_samples(values: Array, samples: slice) -> Array:
    """A constant has one sample, which stands for all."""
    return values[samples] if len(values) > 1 else values


class _Replay:
    """Walks the network with the dump's values, computing those that the dump lacks."""

    def __init__(
        self,
        network: Network,
        exact: Mapping[int, Array],
        paired: Mapping[int, Entry],
        steps: int,
        float_tolerance: float,
        dequantized: bool,
        samples: slice,
    ) -> None:
        self._network, self._paired, self._samples = network, paired, samples
        self._exact = {index: _of_samples(values, samples) for index, values in exact.items()}
        self._dequantized = dequantized
        self._difference = partial(difference, steps=steps, float_tolerance=float_tolerance)
        self._producers = {index: w for w in network.workloads for index in w.outputs}
        self._departed: dict[int, Array] = {}  # The dump's values, where they are not exact.
        self._differing: set[int] = set()  # Those of them that are beyond the tolerance.
        self._residues: set[int] = set()  # All rounding error, so no two runtimes agree on them.

    def findings(self) -> Iterator[Finding]:
        for kind, indices in ("Input", self._network.inputs), ("Constant", self._network.constants):
            for index in filter(self._paired.__contains__, indices):
                values = self._read(index)
                if kind == "Input":  # Other weights make the layer that has them wrong.
                    self._keep(index, values)
                if found := self._difference(*np.broadcast_arrays(values, self._exact[index])):
                    self._differing.add(index)
                yield Finding(
                    name=self._network.tensors[index].name,
                    kind=kind,
                    guid=None,
                    slot_index=0,
                    tensor_index=index,
                    entry=self._paired[index].name,
                    verdict=Verdict.DIFFERS if found else Verdict.EQUAL,
                    difference=found,
                )
        for workload in self._network.workloads:
            results = self._run_again(workload)
            for slot, index in enumerate(workload.outputs):
                if index in self._paired:
                    yield self._judge(workload, slot, results[slot] if results else None)
                elif results:
                    self._keep(index, results[slot])
                    if self._differing.intersection(workload.inputs):
                        self._differing.add(index)

    def _judge(self, workload: Workload, slot: int, result: Array | None) -> Finding:
        index = workload.outputs[slot]
        values = self._read(index)
        self._keep(index, values)
        found, own = self._difference(values, self._exact[index]), None
        if found and result is not None:
            terms = self._size_of_terms(workload)
            own = self._difference(self._restored(index, values, result), result, terms)
            is_residue = terms is not None or self._residues.intersection(workload.inputs)
            if is_residue and not own and self._differing.isdisjoint(workload.inputs):
                self._residues.add(index)
                found = None
        if found:
            self._differing.add(index)
        return Finding(
            name=workload.name,
            kind=workload_kind(workload),
            guid=workload.guid,
            slot_index=slot,
            tensor_index=index,
            entry=self._paired[index].name,
            verdict=Verdict.WRONG if own else Verdict.INHERITED if found else Verdict.EQUAL,
            difference=found,
            own_difference=own,
            unchecked_layers=self._unchecked_before(workload) if own else (),
        )

    def _size_of_terms(self, workload: Workload) -> Array | None:
        """What a float sum or mean would be if no terms cancelled. Its error grows with that."""
        layer = workload.descriptor
        if not isinstance(layer, ReduceQueueDescriptor) or layer.operation not in ("sum", "mean"):
            return None
        (index,) = workload.inputs
        terms = self._departed.get(index, self._exact[index])
        with np.errstate(all="ignore"):
            return layer.function(workload.info)(np.abs(terms)) if terms.dtype.kind == "f" else None

    def _run_again(self, workload: Workload) -> list[Array] | None:
        """None if the layer refuses the dump's inputs, as it would an index out of range."""
        if not self._departed.keys() & workload.inputs:
            return [self._exact[index] for index in workload.outputs]
        inputs = [self._departed.get(index, self._exact[index]) for index in workload.inputs]
        try:
            with np.errstate(all="ignore"):
                results = workload.descriptor.prepare(workload.info)(*inputs)
        except (MLDevError, IndexError):
            return None
        pairs = zip(results, workload.outputs, strict=True)
        return [np.broadcast_to(result, self._exact[index].shape) for result, index in pairs]

    def _read(self, index: int) -> Array:
        entry, exact = self._paired[index], self._exact[index]
        # A constant has one sample, and may have been dumped with each.
        values = entry.read().reshape(-1 if exact.size else len(exact), *exact.shape[1:])
        values = _of_samples(values, self._samples)
        values = stored_values(entry.name, values, self._network.tensors[index], self._dequantized)
        return self._restored(index, values, exact)

    def _restored(self, index: int, values: Array, expected: Array) -> Array:
        return restore_digits(values, expected) if self._paired[index].is_text else values

    def _keep(self, index: int, values: Array) -> None:
        exact = self._exact[index]
        if not np.array_equal(values, exact):
            self._departed[index] = as_type(values, exact.dtype)

    def _unchecked_before(self, workload: Workload) -> tuple[str, ...]:
        unchecked: set[Workload] = set()
        pending = list(workload.inputs)
        while pending:
            index = pending.pop()
            producer = self._producers.get(index)
            if producer and index not in self._paired and producer not in unchecked:
                unchecked.add(producer)
                pending += producer.inputs
        return tuple(layer.name for layer in sorted(unchecked, key=lambda layer: layer.guid))
