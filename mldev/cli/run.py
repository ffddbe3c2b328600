"""`mldev run`."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from mldev.cli.destinations import claim
from mldev.cli.options import (
    Backend,
    Batched,
    Engines,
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
from mldev.cli.output import (
    JsonFlag,
    format_rate,
    format_seconds,
    print_json,
    print_line,
    progress_bar,
)
from mldev.offline import run_samples
from mldev.samples import for_samples, open_samples, require_separate_rows


def run(
    model: ModelPath,
    inputs: InputPaths,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .npy file, or .npz for several outputs.")
    ],
    quantize: Quantize = False,
    dequantize: Annotated[
        bool, typer.Option("--dequantize", help="Write quantized outputs as float32.")
    ] = False,
    backend: Backend = None,
    rounding: Rounding = None,
    shapes: InputShapes = None,
    batched: Batched = None,
    signature: Signature = None,
    state: State = None,
    engines: Engines = 1,
    json: JsonFlag = False,
) -> None:
    """Run a model on files of samples.

    Samples are joined on axis 0, and there may be any number of them.

    Example: mldev run tones.tflite clips.npz -o scores.npy --dequantize
    """
    claim([output], [model, *inputs])
    graph = open_graph(model, backend, rounding, shapes, batched=batched, signature=signature)
    graph = for_samples(graph, parse_state(state))
    if batched is None:
        require_separate_rows(graph, inputs, convert_floats=quantize)
    with (
        open_samples(graph, inputs, convert_floats=quantize) as samples,
        progress_bar(graph.name, samples.groups * graph.batch_step) as advance,
    ):
        summary = asyncio.run(
            run_samples(
                graph,
                samples,
                output,
                dequantize_outputs=dequantize,
                engines=engines,
                advance=advance,
            )
        )
    throughput = summary.samples / summary.seconds
    if json:
        outputs = [
            {"name": o.name, "dtype": o.dtype.name, "shape": o.shape} for o in summary.outputs
        ]
        print_json(
            {
                "samples": summary.samples,
                "seconds": summary.seconds,
                "throughput": throughput,
                "outputs": outputs,
            }
        )
        return
    print_line(
        f"Ran {summary.samples:,} samples in {format_seconds(summary.seconds)}: "
        f"{format_rate(throughput)} samples/s."
    )
    print_line(f"Wrote {output}: " + ", ".join(f"{o.name} {o}" for o in summary.outputs))
