"""The options of `dpdk-test-mldev`. Each refusal names the flag."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import attrs

from mldev.arguments import one_of, whole_number
from mldev.errors import ValidationError
from mldev.graph import Graph
from mldev.loaders import load_graph

TESTS = ("device_ops", "model_ops", "inference_ordered", "inference_interleave")
MAX_MODELS = 8


@attrs.frozen
class FileList:
    """The files of one model's inference test, as in `--filelist`.

    `input` and `reference` are raw tensors. The first result is written to `output`.
    """

    model: Path = attrs.field(converter=Path)
    input: Path = attrs.field(converter=Path)
    output: Path = attrs.field(converter=Path)
    reference: Path | None = attrs.field(default=None, converter=attrs.converters.optional(Path))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `model,input,output[,reference]`."""
        fields = text.split(",")
        if len(fields) not in (3, 4) or not all(fields):
            raise ValidationError(
                f"--filelist: expected model,input,output[,reference], got {text!r}"
            )
        return cls(*fields)

    def outputs(self, op_number: int | None = None) -> tuple[Path, Path]:
        """Where a result goes, dequantized and as stored. A wrong one has its op's number."""
        suffix = "" if op_number is None else f".{op_number}"
        return Path(f"{self.output}{suffix}"), Path(f"{self.output}.q{suffix}")


def parse_models(text: str) -> tuple[Path, ...]:
    if not all(names := text.split(",")):
        raise ValidationError(f"--models: expected file names between commas, got {text!r}")
    return tuple(map(Path, names))


def parse_count(flag: str, text: str) -> int:
    """A decimal number, in which K, M, G and T are powers of 1,024."""
    match = re.fullmatch(r"(-?[0-9]{1,20})([KMGT]?)", text.upper())
    if not match or (match[2] and flag != "repetitions"):
        raise ValidationError(f"--{flag}: expected a whole decimal number, got {text!r}")
    return int(match[1]) << 10 * ["", *"KMGT"].index(match[2])


def _between(low: int, high: int) -> Callable[[object, "attrs.Attribute[int]", int], None]:
    def check(_: object, field: "attrs.Attribute[int]", value: int) -> None:
        whole_number(f"--{field.name}", value, low, high)

    return check


@attrs.frozen(kw_only=True)
class Options:
    """One command line of `mldev test`, with a field for each flag.

    `test` is "device_ops", "model_ops", "inference_ordered" or "inference_interleave".
    `model_ops` needs `models`, and the inference tests need `filelist`. A test ignores the options
    that it has no use for. `tolerance` is a percentage. The last four are those of `Device.load`.
    """

    test: str = "device_ops"
    dev_id: int = attrs.field(default=0, validator=_between(0, 2**15 - 1))
    socket_id: int = attrs.field(default=-1, validator=_between(-1, 2**15 - 1))
    models: Sequence[Path] = ()
    filelist: Sequence[FileList] = ()
    repetitions: int = attrs.field(default=1, validator=_between(1, 2**64 - 1))
    burst_size: int = attrs.field(default=1, validator=_between(1, 256))
    queue_pairs: int = attrs.field(default=1, validator=_between(1, 2**32 - 1))
    queue_size: int = attrs.field(default=1, validator=_between(1, 2**32 - 1))
    tolerance: float = 0.0
    quantized_io: bool = False
    stats: bool = False
    debug: bool = False
    backend: str | None = None
    backend_options: Mapping[str, Any] | None = None
    batched: bool | None = None
    signature: str | None = None

    def __attrs_post_init__(self) -> None:
        one_of("--test", self.test, TESTS)
        if not 0 <= self.tolerance < math.inf:
            raise ValidationError(
                f"--tolerance: expected a percentage of 0 or more, got {self.tolerance}"
            )
        if self.test == "model_ops":
            self._check_files("models", len(self.models), list(self.models))
        elif self.test != "device_ops":
            needed = [path for files in self.filelist for path in (files.model, files.input)]
            self._check_files("filelist", len(self.filelist), needed)

    def load(self, model: Path) -> Graph:
        """Every op has the same input and reference, so each starts from the initial state."""
        return load_graph(
            model,
            self.backend,
            self.backend_options,
            state="reset",
            batched=self.batched,
            signature=self.signature,
        )

    def files_read(self) -> list[Path]:
        """The models, inputs and references."""
        named = (path for f in self.filelist for path in (f.model, f.input, f.reference))
        return [*self.models, *filter(None, named)]

    def files_written(self) -> list[Path]:
        """The outputs, with those of debug mode whose names are in use already."""
        if not self.test.startswith("inference"):
            return []
        taken = [files.output for files in self.filelist]
        taken += [path for output in taken for path in output.parent.glob("*.[0-9]*") if self.debug]
        numbers = {int(p.suffix[1:]) for p in taken if self.debug and p.suffix[1:].isdecimal()}
        # A list that is given again writes the same results again, and loses nothing.
        distinct = {(f.model, f.input, f.output): f for f in self.filelist}.values()
        return [path for f in distinct for n in (None, *numbers) for path in f.outputs(n)]

    def _check_files(self, flag: str, count: int, paths: list[Path]) -> None:
        if not 1 <= count <= MAX_MODELS:
            raise ValidationError(f"--{flag}: {self.test} needs 1 to {MAX_MODELS}, got {count}")
        for path in paths:
            if not Path(path).is_file():
                raise ValidationError(f"--{flag}: there is no file {path}")
