"""Which of a model's tensors each entry of a dump stands for."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from mldev.debugging.dumps import Entry
from mldev.debugging.tracing import as_identifier, trace_key
from mldev.graph.network import Network

# Arm NN's TFLite parser names a layer by its kind, perhaps a function, the subgraph and the
# operator's index: "Conv2D:0:3" or "Resize:BILINEAR:0:3". It may make several layers of one
# operator: a fused activation follows it, and a reshape adapts its inputs or outputs.
_ARM_NN_LAYER = re.compile(r"[A-Za-z]\w*(?::[A-Z]\w*)?:0:(\d{1,9})(:RELU|:RELU6|:TANH)?")
_ARM_NN_ADAPTER = "Reshape_for:"
_ARM_NN_CONSTANT = "Constant:"
_INDEX = re.compile(r"(?:tensor_?|t_?)?(\d{1,9})")
_NUMBERED_NAME = re.compile(r"\d+_(.+)")


@attrs.frozen
class Pairing:
    """`unpaired` has the name of each entry that is not in `by_tensor`, with the reason.

    `unchecked` names those of them that could hide a fault.
    """

    by_tensor: dict[int, Entry] = attrs.Factory(dict)
    unpaired: list[tuple[str, str]] = attrs.Factory(list)
    unchecked: list[str] = attrs.Factory(list)


def pair(
    network: Network,
    outputs: Sequence[int],
    entries: Sequence[Entry],
    groups: int,
    dequantized: bool,
) -> Pairing:
    """Find each entry's tensor. `dequantized` says that raw files of quantized ones hold floats."""
    names, found = _Names(network), Pairing()
    strangers: list[str] = []
    complex_entries: dict[int, str] = {}
    readable = [entry for entry in entries if not entry.is_unread]
    for entry in sorted(readable, key=_place_in_operator, reverse=True):
        index, *others = next(filter(None, names.candidates(entry)), [None])
        if entry.name.startswith(_ARM_NN_ADAPTER):
            reason = "a step inside an operator"
        elif index is None:
            reason = "no tensor has this name or index"
            strangers.append(entry.name)
        elif others:
            reason = f"{1 + len(others)} tensors have this name; use the index"
            found.unchecked.append(entry.name)
        elif network.tensors[index].dtype.kind == "c":
            reason = "complex tensors are checked through the layers that read them"
            complex_entries[index] = entry.name
        elif (first := found.by_tensor.get(index)) and _is_earlier_step(entry, first):
            reason = f"a step inside the operator that ends with {first.name}"
        elif isinstance(typed := _as_tensor(entry, network, index, groups, dequantized), str):
            reason = typed
            found.unchecked.append(entry.name)
        elif first:
            reason = f"tensor {index} is paired with {first.name} already"
            if not np.array_equal(first.read().ravel(), typed.read().ravel(), equal_nan=True):
                reason += ", which holds other values"
                found.unchecked.append(entry.name)
        else:
            found.by_tensor[index] = typed
            continue
        found.unpaired.append((entry.name, reason))
    wanted = {i for layer in network.workloads for i in layer.outputs} - found.by_tensor.keys()
    for entry in entries:
        if entry.is_unread and wanted.intersection(next(filter(None, names.candidates(entry)), [])):
            found.unpaired.append((entry.name, "expected a .npy file, or a raw one named .bin"))
            found.unchecked.append(entry.name)
    if not found.by_tensor.keys() >= set(outputs):
        found.unchecked.extend(strangers)  # Any of them may be the output, under another name.
    checked = _feeding(network, set(found.by_tensor))
    found.unchecked.extend(name for index, name in complex_entries.items() if index not in checked)
    return found


def _feeding(network: Network, tensors: set[int]) -> set[int]:
    """`tensors`, and all that they are computed from."""
    for workload in reversed(network.workloads):
        if not tensors.isdisjoint(workload.outputs):
            tensors.update(workload.inputs)
    return tensors


def _as_tensor(
    entry: Entry, network: Network, index: int, groups: int, dequantized: bool
) -> Entry | str:
    """The entry with the tensor's type if it is raw, or why it cannot be that tensor."""
    info = network.tensors[index]
    rows, *rest = info.shape or (1,)
    # A constant is dumped once, or with every sample.
    counts = [1, groups] if index in network.constants else [groups]
    shapes = [(rows * count, *rest) for count in counts]
    if not entry.is_raw:
        fits = any(_fits(entry, shape) for shape in shapes)
        return entry if fits else f"expected shape {shapes[0]}, got {entry.shape}"
    dtype = np.dtype(np.float32) if dequantized and info.is_quantized else info.dtype
    sizes = [math.prod(shape) * dtype.itemsize for shape in shapes]
    if entry.shape[0] not in sizes:
        return f"expected {sizes[0]:,} bytes for {dtype} {shapes[0]}, got {entry.shape[0]:,}"
    return attrs.evolve(entry, read=lambda: entry.read().view(dtype))


def _fits(entry: Entry, shape: tuple[int, ...]) -> bool:
    """Samples may be flat or on an axis of their own. Axes in another order would mislead."""
    if math.prod(entry.shape) != math.prod(shape):
        return False
    came, wanted = ([size for size in sizes if size != 1] for sizes in (entry.shape, shape))
    return _is_merged(came, wanted) or _is_merged(wanted, came)


def _is_merged(coarse: list[int], fine: list[int]) -> bool:
    """Whether joining neighbouring axes of `fine` gives `coarse`."""
    products = [{math.prod(sizes[: n + 1]) for n in range(len(sizes))} for sizes in (coarse, fine)]
    return products[0] <= products[1]


def _place_in_operator(entry: Entry) -> tuple[bool, int]:
    """Orders Arm NN's layers of one operator. The last one's result is the operator's."""
    match = _ARM_NN_LAYER.fullmatch(entry.name)
    return (bool(match[2]), entry.guid or 0) if match else (False, 0)


def _is_earlier_step(entry: Entry, last: Entry) -> bool:
    is_arm_nns = all(_ARM_NN_LAYER.fullmatch(each.name) for each in (entry, last))
    return is_arm_nns and _place_in_operator(entry) < _place_in_operator(last)


def _folded(name: str) -> str:
    return as_identifier(name).casefold()


class _Names:
    def __init__(self, network: Network) -> None:
        self._workloads = {workload.guid: workload for workload in network.workloads}
        self._by_layer: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        self._by_key: dict[str, list[int]] = {}
        self._known = {*network.inputs, *network.constants}
        for workload in network.workloads:
            for slot, index in enumerate(workload.outputs):
                self._by_layer[workload.name, slot].append(index)
                self._by_key[_folded(trace_key(index, workload.name))] = [index]
                self._known.add(index)
        self._by_name: defaultdict[str, list[int]] = defaultdict(list)
        self._by_folded_name: defaultdict[str, list[int]] = defaultdict(list)
        for index in sorted(self._known):
            if name := network.tensors[index].name:
                self._by_name[name].append(index)
                self._by_folded_name[_folded(name)].append(index)

    def candidates(self, entry: Entry) -> Iterator[Sequence[int | None]]:
        """The tensors that the entry could be, by the surest rule first."""
        name, folded = entry.name, _folded(entry.name)
        slot = slice(entry.slot or 0, (entry.slot or 0) + 1)
        if entry.guid is not None and entry.slot is not None:
            if (workload := self._workloads.get(entry.guid)) and workload.name == name:
                yield workload.outputs[slot]
            yield self._by_layer.get((name, entry.slot), [])
        yield self._by_name.get(name, [])
        yield self._by_name.get(name.removeprefix(_ARM_NN_CONSTANT), [])
        match = _ARM_NN_LAYER.fullmatch(name)
        if match and (workload := self._workloads.get(int(match[1]))):
            yield workload.outputs[slot]
        if entry.is_text:
            return
        yield self._by_key.get(folded, [])
        yield self._by_folded_name.get(folded, [])
        if (match := _INDEX.fullmatch(folded)) and int(match[1]) in self._known:
            yield [int(match[1])]
        if match := _NUMBERED_NAME.fullmatch(folded):
            yield self._by_folded_name.get(match[1], [])
