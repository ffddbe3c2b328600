"""`mldev info`."""

import asyncio
import enum
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from mldev.cli.options import Backend, Batched, InputShapes, ModelPath, Signature, open_graph
from mldev.cli.output import JsonFlag, print_json, print_line, print_table, shortened
from mldev.debugging.comparison import workload_kind
from mldev.device.device import Device
from mldev.device.info import ModelInfo
from mldev.graph import Graph
from mldev.graph.network import Workload
from mldev.tensor import TensorInfo

_COSTS = ("macs", "weight_bytes", "activation_bytes")


def info(
    model: ModelPath,
    backend: Backend = None,
    shapes: InputShapes = None,
    batched: Batched = None,
    signature: Signature = None,
    json: JsonFlag = False,
) -> None:
    """Show a model's inputs, outputs, state, signatures and workloads.

    Shapes and costs are for the model's smallest batch.

    Example: mldev info tones.tflite
    """
    graph = open_graph(model, backend, shapes=shapes, batched=batched, signature=signature)
    details = asyncio.run(_model_info(graph))
    workloads = [_describe(workload) for workload in graph.workloads]
    known = graph.costs is not None
    total = {cost: sum(row[cost] for row in workloads) if known else None for cost in _COSTS}
    if json:
        document = attrs.asdict(details, value_serializer=_as_json)
        document |= {
            "backend": graph.backend,
            "batched": graph.batched,
            "signatures": graph.signatures,
            "state": [
                {"name": one.name, "dtype": one.dtype.name, "shape": one.shape, "size": one.size}
                for one in _state_infos(graph)
            ],
        }
        print_json(document | {"workloads": workloads, "total": total})
        return
    print_line(f"{details.name}, version {details.version}, on the {graph.backend} backend", "bold")
    print_line(
        f"Batches per op: {details.min_batches} to {details.max_batches}, in steps of "
        f"{details.batch_step}. Layout: {_as_json(None, None, details.io_layout)}. "
        f"Weights and biases: {details.wb_size:,} bytes."
    )
    for line in _notes(graph):
        print_line(line)
    print_line()
    print_table(
        ["", "Name", "Type", "Shape", ">Elements", ">Bytes", ">Scale", ">Zero point"],
        (
            [
                *(f"{role} {index}", io.name, io.dtype, io.shape),
                *(f"{io.nb_elements:,}", f"{io.size:,}", f"{io.scale:.8g}", io.zero_point),
            ]
            for role, infos in (("input", details.input_info), ("output", details.output_info))
            for index, io in enumerate(infos)
        ),
    )
    print_line()
    rows = [
        [
            *(row["guid"], row["kind"], shortened(row["name"], 28)),
            *(_shapes(row["inputs"]), _shapes(row["outputs"]), *_costs(row)),
        ]
        for row in workloads
    ]
    print_table(
        [">Layer", "Kind", "Name", "Inputs", "Outputs", ">MACs", ">Weight B", ">Activation B"],
        [*rows, ["", "Total", "", "", "", *_costs(total)]],
    )


def _state_infos(graph: Graph) -> list[TensorInfo]:
    """The variables of a native model. Another runtime does not show its own."""
    return [graph.network.tensors[i] for i in graph.network.inputs[len(graph.input_infos) :]]


def _notes(graph: Graph) -> Iterator[str]:
    if not graph.batched:
        yield "It has no batch axis: an op's tensors go to the model as they are."
    if graph.state is not None:
        infos = _state_infos(graph)
        size = f"{len(infos)} tensor(s), {sum(one.size for one in infos):,} bytes"
        yield f"State: {size if infos else 'an interpreter'} for each session."
    if graph.signatures:
        yield f"Signatures: {', '.join(graph.signatures)}."
    if graph.optional_infos:
        yield f"Inputs with a default: {', '.join(f'{i.name} {i}' for i in graph.optional_infos)}."


async def _model_info(graph: Graph) -> ModelInfo:
    async with Device() as device:
        return (await device.load(graph)).info


def _describe(workload: Workload) -> dict[str, Any]:
    tensors, cost = workload.info, workload.descriptor.cost(workload.info)
    computed = [t for i, t in enumerate(tensors.input_infos) if tensors.constant(i) is None]
    return {
        "guid": workload.guid,
        "kind": workload_kind(workload),
        "name": workload.name,
        "inputs": [tensor.shape for tensor in computed],
        "outputs": [tensor.shape for tensor in tensors.output_infos],
    } | {name: cost and getattr(cost, name) for name in _COSTS}


def _as_json(_instance: object, _field: object, value: object) -> object:
    if isinstance(value, enum.Enum):
        return value.name.lower()
    return value.name if isinstance(value, np.dtype) else value


def _shapes(shapes: list[tuple[int | None, ...]]) -> str:
    texts = ("x".join("?" if n is None else str(n) for n in shape) or "1" for shape in shapes)
    return ", ".join(texts)


def _costs(row: dict[str, Any]) -> list[str]:
    return ["?" if row[cost] is None else f"{row[cost]:,}" for cost in _COSTS]
