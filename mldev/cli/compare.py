"""`mldev compare`."""

from pathlib import Path
from typing import Annotated

import attrs
import typer

from mldev import debugging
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
from mldev.cli.output import JsonFlag, print_json, print_line, print_table, shortened
from mldev.debugging import Comparison, Difference, Finding
from mldev.debugging.comparison import DEFAULT_FLOAT_TOLERANCE
from mldev.debugging.tracing import read_inputs
from mldev.samples import for_samples, require_separate_rows


def compare(
    model: ModelPath,
    inputs: InputPaths,
    dump: Annotated[
        Path,
        typer.Argument(
            metavar="DUMP", help="A .npz file, a folder of .npy or .bin files, or debug lines."
        ),
    ],
    steps: Annotated[int, typer.Option(min=0, help="How far an integer may be off.")] = 0,
    float_tolerance: Annotated[
        float,
        typer.Option(min=0, help="How far a float may be off, relative to its tensor's largest."),
    ] = DEFAULT_FLOAT_TOLERANCE,
    dequantized: Annotated[
        bool, typer.Option("--dequantized", help="The dump holds real values, not stored ones.")
    ] = False,
    quantize: Quantize = False,
    rounding: Rounding = None,
    shapes: InputShapes = None,
    batched: Batched = None,
    signature: Signature = None,
    state: State = None,
    json: JsonFlag = False,
) -> None:
    """Find the first wrong layer in a dump of tensors.

    Each layer also runs again on the dump's own inputs, which tells a wrong layer from one that
    inherits an error. The exit status is 1 if a tensor differs, or could not be checked.

    Example: mldev compare tones.tflite clips.npz from_the_card.npz
    """
    graph = open_graph(model, "native", rounding, shapes, batched=batched, signature=signature)
    graph = for_samples(graph, parse_state(state))
    if batched is None:
        require_separate_rows(graph, inputs, convert_floats=quantize)
    result = debugging.compare(
        graph,
        read_inputs(graph, inputs, convert_floats=quantize),
        dump,
        steps=steps,
        float_tolerance=float_tolerance,
        dequantized=dequantized,
        state="keep",
    )
    if json:
        first = result.first_difference
        summary = {
            "passed": result.passed,
            "first_difference": first and attrs.asdict(first),
            "wrong_layers": [finding.name for finding in result.wrong_layers],
        }
        print_json(summary | attrs.asdict(result))
    else:
        _print_findings(result)
        _print_conclusion(result)
    raise typer.Exit(0 if result.passed else 1)


def _print_findings(result: Comparison) -> None:
    rows = [
        [
            "" if finding.guid is None else finding.guid,
            finding.kind,
            shortened(finding.name, 32),
            finding.verdict,
            *(_brief(found) for found in (finding.difference, finding.own_difference)),
        ]
        for finding in result.findings
        if finding.guid is not None or finding.difference
    ]
    if rows:
        print_table([">Layer", "Kind", "Name", "Verdict", "From exact", "From own inputs"], rows)
        print_line()
    if result.unpaired:
        print_line(f"Could not pair {len(result.unpaired)} of the dump's tensors:", "yellow")
        for name, reason in result.unpaired:
            print_line(f"  {name}: {reason}")
    if result.missing and result.paired_layers:
        print_line(f"Not in the dump: {', '.join(map(shortened, result.missing))}", "yellow")


def _print_conclusion(result: Comparison) -> None:
    if not result.paired_layers:
        print_line("No layer's tensor was paired. `mldev trace -o` shows the names.", "red")
    elif result.passed:
        print_line(f"All {result.paired_layers} paired tensors match.", "green")
    elif result.unchecked:
        names = ", ".join(map(shortened, result.unchecked))
        print_line(f"Not checked, so a fault may hide there: {names}", "red")
    for finding in result.findings:
        if finding.difference and finding.guid is None:
            print_line(f"{finding.kind} {finding.name} differs in the dump.", "red")
    if (first := result.first_difference) and (found := first.difference):
        step = "" if result.step is None else f"step {result.step}, "
        print_line(f"First difference: {step}{_layer(first)}", "red")
        print_line(
            f"  {found.count:,} of {found.total:,} elements differ, by up to {found.largest:g}. "
            f"At {list(found.first)}: expected {found.expected:g}, got {found.actual:g}."
        )
        for layer, finding in {_layer(one): one for one in result.wrong_layers}.items():
            print_line(f"Wrong: {layer}", "red")  # Once, however many outputs it has.
            if finding.unchecked_layers:
                unchecked = ", ".join(map(shortened, finding.unchecked_layers))
                print_line(f"  or a layer before it that is not in the dump: {unchecked}")
        if not result.wrong_layers:
            print_line("Every layer is right for the inputs that it had.")


def _layer(finding: Finding) -> str:
    return f"layer {finding.guid} ({finding.kind}) {shortened(finding.name)}"


def _brief(found: Difference | None) -> str:
    return f"{found.count:,}/{found.total:,}, max {found.largest:.3g}" if found else ""
