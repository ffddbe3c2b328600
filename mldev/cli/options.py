"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from mldev.graph import Graph
from mldev.loaders import load_graph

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
Quantize: TypeAlias = Annotated[
    bool, typer.Option("--quantize", help="Convert float inputs to the model's types.")
]
Engines: TypeAlias = Annotated[int, typer.Option(min=1, help="Runs that may go on at once.")]


def backend_options(rounding: str | None) -> dict[str, str] | None:
    return None if rounding is None else {"rounding": rounding}


def open_graph(model: Path, backend: str | None = None, rounding: str | None = None) -> Graph:
    return load_graph(model, backend, backend_options(rounding))
