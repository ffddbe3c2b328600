"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from mldev.graph import Graph
from mldev.loaders import load_graph
from mldev.samples import SampleState

ModelPath: TypeAlias = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite, .circle or .onnx file.")
]
InputPaths: TypeAlias = Annotated[
    list[Path],
    typer.Argument(metavar="INPUT...", help="One .npy file per input, or one .npz file for all."),
]
Backend: TypeAlias = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="native, litert or onnxruntime. The default suits the file."),
]
Rounding: TypeAlias = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Round as litert does (the default), or as tflm does."),
]
InputShapes: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        "--input-shape", metavar="1,H,W,3", help="Sizes for dynamic axes. Give one for each input."
    ),
]
Batched: TypeAlias = Annotated[
    bool | None,
    typer.Option(
        "--batched/--no-batched",
        help="Whether axis 0 counts samples. The default suits the file.",
        show_default=False,
    ),
]
Signature: TypeAlias = Annotated[
    str | None, typer.Option(metavar="NAME", help="Run this signature of a TFLite file.")
]
State: TypeAlias = Annotated[
    list[str] | None,
    typer.Option(
        metavar="keep|reset|IN=OUT",
        help="keep: the samples are one stream. reset: each starts afresh. "
        "IN=OUT: one stream, in which that output feeds that input.",
    ),
]
Quantize: TypeAlias = Annotated[
    bool, typer.Option("--quantize", help="Convert float inputs to the model's types.")
]
Engines: TypeAlias = Annotated[int, typer.Option(min=1, help="Runs that may go on at once.")]


def backend_options(rounding: str | None) -> dict[str, str] | None:
    return None if rounding is None else {"rounding": rounding}


def open_graph(
    model: Path,
    backend: str | None = None,
    rounding: str | None = None,
    shapes: list[str] | None = None,
    *,
    batched: bool | None = None,
    signature: str | None = None,
) -> Graph:
    options: dict[str, Any] = {**(backend_options(rounding) or {})}
    if shapes:
        options["input_shapes"] = [parse_numbers("--input-shape", shape) for shape in shapes]
    return load_graph(model, backend, options, batched=batched, signature=signature)


def parse_state(texts: list[str] | None) -> SampleState:
    match texts:
        case None | []:
            return None
        case ["keep"]:
            return "keep"
        case ["reset"]:
            return "reset"
    pairs = [text.partition("=") for text in texts]
    mapping = {name: output for name, _, output in pairs if name and output}
    if len(mapping) < len(texts):
        message = f"expected keep, reset, or INPUT=OUTPUT once for each input, got {texts}"
        raise typer.BadParameter(message, param_hint="--state")
    return mapping


def parse_numbers(option: str, text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",") if part]
    except ValueError:
        message = f"expected whole numbers between commas, got {text!r}"
        raise typer.BadParameter(message, param_hint=option) from None
