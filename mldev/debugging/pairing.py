"""Which of a model's tensors each entry of a dump stands for."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from mldev.debugging.dumps import Entry
from mldev.debugging.tracing import as_identifier, trace_key
from mldev.graph.network import Network

# Arm NN's TFLite parser names a layer by its operator's index, and gives a fused activation a
# layer of its own, whose result is the operator's.
_ARM_NN_LAYER = re.compile(r"[A-Za-z0-9]+:0:(\d{1,9})(:RELU|:RELU6|:TANH)?")
_INDEX = re.compile(r"(?:tensor_?|t_?)?(\d{1,9})")
_NUMBERED_NAME = re.compile(r"\d+_(.+)")


def pair(
    network: Network, entries: Sequence[Entry], groups: int
) -> tuple[dict[int, Entry], list[tuple[str, str]]]:
    """Entries by tensor index, and the name of each other entry with the reason."""
    names = _Names(network)
    paired: dict[int, Entry] = {}
    unpaired: list[tuple[str, str]] = []
    # An entry after a fused activation goes first, so that it wins over the one before it.
    for entry in sorted(entries, key=_is_fused_activation, reverse=True):
        index, *others = next(filter(None, names.candidates(entry)), [None])
        if index is None:
            reason = "no tensor has this name or index"
        elif others:
            reason = f"{1 + len(others)} tensors have this name; use the index"
        elif index in paired:
            reason = f"tensor {index} is paired with {paired[index].name} already"
        elif network.tensors[index].dtype.kind == "c":
            reason = "complex tensors are checked through the layers that read them"
        elif not _fits(entry, shape := joined_shape(network, index, groups)):
            reason = f"expected shape {shape}, got {entry.shape}"
        else:
            paired[index] = entry
            continue
        unpaired.append((entry.name, reason))
    return paired, unpaired


def joined_shape(network: Network, index: int, groups: int) -> tuple[int, ...]:
    rows, *rest = network.tensors[index].shape or (1,)
    return (rows if index in network.constants else rows * groups, *rest)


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


def _is_fused_activation(entry: Entry) -> bool:
    match = _ARM_NN_LAYER.fullmatch(entry.name)
    return bool(match and match[2])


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
        if entry.guid is not None and entry.slot is not None:
            slot = slice(entry.slot, entry.slot + 1)
            if (workload := self._workloads.get(entry.guid)) and workload.name == name:
                yield workload.outputs[slot]
            yield self._by_layer.get((name, entry.slot), [])
            yield self._by_name.get(name, [])
            match = _ARM_NN_LAYER.fullmatch(name)
            if match and (workload := self._workloads.get(int(match[1]))):
                yield workload.outputs[slot]
            return
        yield self._by_name.get(name, [])
        yield self._by_key.get(folded, [])
        yield self._by_folded_name.get(folded, [])
        if (match := _INDEX.fullmatch(folded)) and int(match[1]) in self._known:
            yield [int(match[1])]
        if match := _NUMBERED_NAME.fullmatch(folded):
            yield self._by_folded_name.get(match[1], [])
