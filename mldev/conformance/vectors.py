"""One model's raw input, output and reference files, and the check of each of its results."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mldev.conformance.options import FileList, Options
from mldev.core.op import Op
from mldev.device.info import IOInfo
from mldev.device.model import Model
from mldev.errors import ValidationError
from mldev.files.arrays import file_size
from mldev.files.outputs import atomic_write
from mldev.tensor import Array

_MOST_FAILURES_WRITTEN = 256


class Vector:
    """Reads the input and the reference when made, judges ops, and writes the outputs."""

    def __init__(self, model: Model, files: FileList, options: Options) -> None:
        self.model = model
        self._files, self._options = files, options
        inputs = self._read(files.input, model.info.input_info)
        self.inputs = inputs if options.quantized_io else model.quantize(*inputs)
        self._reference = files.reference and self._read(files.reference, model.info.output_info)
        self._accepted: bytes | None = None
        self._first: Sequence[Array] | None = None
        self._failures: dict[int, Sequence[Array]] = {}
        self._count = 0
        self.failed_ops = self.wrong_results = 0
        self.first_problem: str | None = None

    def check(self, op: Op) -> None:
        number, self._count = self._count, self._count + 1
        if op.error is not None:
            self.failed_ops += 1
            problem = f"error_code = {op.error.code.name}, error_message = {op.error.message}"
        else:
            outputs = op.outputs
            # Every op has the same input, so most results repeat one that has passed.
            if (raw := _join(outputs)) == self._accepted:
                return
            if not (problem := self._first_miss(outputs)):
                self._accepted, self._first = raw, self._first or outputs
                return
            self.wrong_results += 1
            if self._options.debug and len(self._failures) < _MOST_FAILURES_WRITTEN:
                self._failures[number] = outputs
        self.first_problem = self.first_problem or f"op {number}: {problem}"

    def write_outputs(self) -> None:
        """Write the first result if all passed, and in debug mode the results that did not."""
        if self._first is not None and self.first_problem is None:
            self._write(self._first)
        for number, outputs in self._failures.items():
            self._write(outputs, number)

    def _write(self, outputs: Sequence[Array], op_number: int | None = None) -> None:
        forms = self._on_host(outputs), outputs
        for name, tensors in zip(self._files.outputs(op_number), forms, strict=True):
            with atomic_write(name) as stream:
                stream.write(_join(tensors))

    def _on_host(self, outputs: Sequence[Array]) -> Sequence[Array]:
        return outputs if self._options.quantized_io else self.model.dequantize(*outputs)

    def _read(self, path: Path, infos: Sequence[IOInfo]) -> Sequence[Array]:
        layout = []
        for info in infos:
            if None in info.shape or info.dtype.hasobject:
                raise ValidationError(
                    f"{path}: a raw file needs numbers in a fixed shape, "
                    f"and {info.name} is {info.dtype} {info.shape}"
                )
            layout.append(info.dtype if self._options.quantized_io else np.dtype(np.float32))
        sizes = [i.nb_elements * dtype.itemsize for i, dtype in zip(infos, layout, strict=True)]
        if (found := file_size(path)) != sum(sizes):
            tensors = ", ".join(f"{t} {i.shape}" for i, t in zip(infos, layout, strict=True))
            raise ValidationError(f"{path}: expected {sum(sizes)} bytes ({tensors}), found {found}")
        with path.open("rb") as stream:
            return [
                np.frombuffer(stream.read(size), dtype).reshape(info.shape)
                for info, dtype, size in zip(infos, layout, sizes, strict=True)
            ]

    def _first_miss(self, outputs: Sequence[Array]) -> str:
        if not self._reference:
            return ""
        for index, pair in enumerate(zip(self._on_host(outputs), self._reference, strict=True)):
            actual, expected = (tensor.ravel() for tensor in pair)
            with np.errstate(all="ignore"):
                wide, wide_expected = actual.astype(float), expected.astype(float)
                error = np.abs(wide - wide_expected)
                deviation = np.where(error == 0, 0, 100 * error / np.abs(wide_expected))
            if self._options.tolerance:
                passed = deviation <= self._options.tolerance
            else:
                passed = actual.view(f"u{actual.itemsize}") == expected.view(f"u{actual.itemsize}")
            if not passed.all():
                at = passed.argmin()
                return (
                    f"output {index}, element {at}: got {actual[at]!s}, "
                    f"reference {expected[at]!s}, deviation {deviation[at]:.6g}%"
                )
        return ""


def _join(tensors: Sequence[Array]) -> bytes:
    return b"".join([tensor.tobytes() for tensor in tensors])
