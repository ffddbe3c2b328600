"""`mldev profile`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from mldev.cli.destinations import check_writable, claim
from mldev.cli.options import (
    Backend,
    Batched,
    Engines,
    InputShapes,
    ModelPath,
    Quantize,
    Rounding,
    Signature,
    open_graph,
    parse_numbers,
)
from mldev.cli.output import (
    JsonFlag,
    format_rate,
    format_seconds,
    print_json,
    print_line,
    print_table,
    progress_bar,
)
from mldev.harness.runners.profile import profile as measure
from mldev.samples import open_samples
from mldev.timing import Table


def profile(
    model: ModelPath,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[INPUT...]", help="Typical samples. The default is random data."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Save the table to this JSON file.")
    ] = None,
    max_batches: Annotated[
        int | None, typer.Option(help="Time the batch counts up to this. The default is 32.")
    ] = None,
    batches: Annotated[
        str | None, typer.Option(metavar="N,N,...", help="Time these batch counts instead.")
    ] = None,
    seconds: Annotated[
        float | None, typer.Option(help="Time to spend on each batch count.")
    ] = None,
    quantize: Quantize = False,
    backend: Backend = None,
    rounding: Rounding = None,
    shapes: InputShapes = None,
    batched: Batched = None,
    signature: Signature = None,
    engines: Engines = 1,
    json: JsonFlag = False,
) -> None:
    """Time a model at each batch size.

    The saved table is a timing model, for mldev.timing.Table.load and for scenario files.

    Example: mldev profile tones.tflite -o tones.json
    """
    check_writable("--output", output)
    claim([output], [model, *(inputs or ())])
    counts = None if batches is None else parse_numbers("--batches", batches)
    graph = open_graph(model, backend, rounding, shapes, batched=batched, signature=signature)
    arrays = None
    if inputs:
        with open_samples(graph, inputs, convert_floats=quantize) as samples:
            arrays = next(samples.read(32))
    with progress_bar(graph.name, 1.0) as advance:
        table = measure(
            graph,
            max_batches=max_batches,
            batches=counts,
            inputs=arrays,
            seconds=seconds,
            engines=engines,
            progress=advance,
        )
    if output is not None:
        table.save(output)
    if json:
        print_json(table.to_dict())
        return
    print_table(
        [">batches", ">mean", ">p50", ">p99", ">samples/s an engine"],
        [_row(table, count) for count in table.times],
        title=f"{graph.name} on the {graph.backend} backend",
    )
    print_line(f"Wrote {output}." if output else "Pass -o TABLE.json to save the table.")


def _row(table: Table, count: int) -> list[object]:
    mean, usual, stalls = table.times[count], table.spread[count], table.stalls.get(count, ())
    added, chances = np.array([(0, 1 - sum(stall.chance for stall in stalls)), *stalls]).T
    runs, weights = np.add.outer(added, usual).ravel(), chances.repeat(len(usual))
    times = (mean, *np.quantile(runs, [0.5, 0.99], weights=weights, method="inverted_cdf"))
    return [count, *map(format_seconds, times), format_rate(count / mean)]
