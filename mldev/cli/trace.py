"""`mldev trace`."""

from pathlib import Path
from typing import Annotated

import typer

from mldev import debugging
from mldev.cli.destinations import claim
from mldev.cli.options import (
    Batched,
    InputPaths,
    InputShapes,
    ModelPath,
    Quantize,
    Rounding,
    Signature,
    State,
    open_graph,
    parse_state,
)
from mldev.cli.output import JsonFlag, print_json, print_line, print_table
from mldev.debugging.tracing import read_inputs, trace_key, trace_samples
from mldev.samples import for_samples, require_separate_rows


def trace(
    model: ModelPath,
    inputs: InputPaths,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .npz file, or any other name for debug lines."),
    ] = None,
    quantize: Quantize = False,
    rounding: Rounding = None,
    shapes: InputShapes = None,
    batched: Batched = None,
    signature: Signature = None,
    state: State = None,
    json: JsonFlag = False,
) -> None:
    """Write every tensor that a model computes.

    With no output file, Arm NN's debug lines go to standard output.

    Example: mldev trace tones.tflite clips.npz -o exact.npz
    """
    if json and output is None:
        raise typer.BadParameter("it lists what a file holds, so give -o", param_hint="--json")
    claim([output], [model, *inputs])
    graph = open_graph(model, "native", rounding, shapes, batched=batched, signature=signature)
    graph = for_samples(graph, parse_state(state))
    if batched is None:
        require_separate_rows(graph, inputs, convert_floats=quantize)
    traced = trace_samples(graph, read_inputs(graph, inputs, convert_floats=quantize))
    records, groups = traced.records, traced.groups
    if output is None:
        for line in debugging.debug_lines(records, groups):
            print(line)
        return
    debugging.save_trace(output, records, groups)
    tensors = [
        {
            "guid": record.guid,
            "layer_name": record.layer_name,
            "slot_index": record.slot_index,
            "tensor_index": record.tensor_index,
            "key": trace_key(record.tensor_index, record.layer_name),
            "dtype": record.value.dtype.name,
            "shape": record.value.shape,
        }
        for record in records
    ]
    if json:
        print_json({"samples": groups * graph.batch_step, "tensors": tensors})
        return
    rows = ([tensor[field] for field in ("guid", "key", "dtype", "shape")] for tensor in tensors)
    print_table([">Layer", "Key", "Type", "Shape"], rows)
    print_line(f"Wrote {len(tensors)} tensors to {output}.")
