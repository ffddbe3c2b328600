"""Translates a file's operators into workloads for the native backend."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from mldev.errors import MLDevError, ModelError
from mldev.graph.assembler import Assembler, Assembly
from mldev.graph.graph import Graph
from mldev.loaders.options import NativeOptions, parse_options
from mldev.loaders.source import Source
from mldev.loaders.tflite.operator import Operator, Rounding, UnsupportedError
from mldev.loaders.tflite.operators import OPERATORS
from mldev.loaders.tflite.reader import FileOperator, ModelFile
from mldev.tensor import TensorInfo

_MAX_CORRECTED_BYTES = 1 << 24
_WAY_OUT = '. backend="litert" runs more: `pip install ".[litert]"` in a clone of mldev'
_NEEDS_SHAPES = ". Its dynamic axes are at placeholder sizes; set input_shapes (--input-shape)"


def load(source: Source, options: Mapping[str, Any] | None) -> Graph:
    settings = parse_options(NativeOptions, options)
    file = ModelFile(source.data)
    try:
        if any(operator.name not in OPERATORS for operator in file.operators):
            missing = sorted(file.all_operator_names() - OPERATORS.keys())
            raise UnsupportedError(f"the operators {', '.join(missing)}")
        assembly = _Translation(file, settings.rounding).run(_inputs(file, settings.input_shapes))
    except UnsupportedError as error:
        way_out = _WAY_OUT if source.format == "tflite" else ""
        if not settings.input_shapes and any(any(file.free_axes(i)) for i in file.inputs):
            way_out = _NEEDS_SHAPES + way_out
        raise ModelError(f"the native backend does not support {error}{way_out}") from error
    return Graph.from_assembly(assembly, source.name, file.version())


def _inputs(file: ModelFile, shapes: Sequence[Sequence[int]] | None) -> list[TensorInfo]:
    """The declared inputs, with the user's sizes for their dynamic axes."""
    infos = list(map(file.tensor_info, file.inputs))
    if shapes is None:
        return infos
    allowed = [
        tuple(None if axis in file.free_axes(index) else n for axis, n in enumerate(info.shape))
        for index, info in zip(file.inputs, infos, strict=True)
    ]
    if list(map(len, shapes)) != list(map(len, allowed)) or any(
        fixed not in (None, size)
        for fixed, size in zip(chain(*allowed), chain(*shapes), strict=True)
    ):
        raise ModelError(f"input_shapes: expected {allowed}, where None is any size, got {shapes}")
    return [info.replace(shape=shape) for info, shape in zip(infos, shapes, strict=True)]


class _Translation:
    def __init__(self, file: ModelFile, rounding: Rounding) -> None:
        self._file = file
        self._rounding = rounding
        self._assembler = Assembler()

    def run(self, inputs: Sequence[TensorInfo]) -> Assembly:
        refusals: dict[str, str] = {}  # The first for each kind of operator.
        try:
            for index, info in zip(self._file.inputs, inputs, strict=True):
                self._assembler.add_input(index, info)
            for guid, operator in enumerate(self._file.operators):
                try:
                    self._translate(operator, guid)
                except MLDevError as error:
                    refusals.setdefault(
                        operator.name, f"{operator.name} (operator {guid}): {error}"
                    )
                    self._skip(operator)
        except MLDevError:
            if not refusals:
                raise
        if refusals:
            raise UnsupportedError("; ".join(refusals.values()))
        for index in self._file.outputs:
            self._known(index)
        return self._assembler.finish(self._file.outputs)

    def _translate(self, operator: FileOperator, guid: int) -> None:
        inputs = tuple(None if index == -1 else self._known(index) for index in operator.inputs)
        declared = tuple(map(self._file.tensor_info, operator.outputs))
        if len(set(operator.outputs)) != len(declared) or not declared:
            raise ModelError(f"expected distinct output tensors, got {operator.outputs}")
        descriptor, positions = OPERATORS[operator.name](
            Operator(
                name=operator.name,
                inputs=inputs,
                outputs=declared,
                options=operator.options(),
                constants=tuple(map(self._assembler.constants.get, operator.inputs)),
                rounding=self._rounding,
            )
        )
        for position in positions:
            if position >= len(inputs) or inputs[position] is None:
                raise ModelError(f"input {position} is missing")
        taken = [operator.inputs[position] for position in positions]
        inferred = descriptor.infer_outputs([self._assembler.tensors[index] for index in taken])
        if len(inferred) != len(declared):
            raise ModelError(f"expected {len(inferred)} output(s), got {len(declared)}")
        outputs = {
            index: self._resolved(index, info, computed.shape)
            for index, info, computed in zip(operator.outputs, declared, inferred, strict=True)
        }
        name = declared[0].name or f"{operator.name}:{guid}"
        self._assembler.add_workload(descriptor, taken, outputs, name, guid)

    def _known(self, index: int) -> TensorInfo:
        """The info of a tensor that is about to be read. One not yet seen must be a constant."""
        if index not in self._assembler.tensors:
            info = self._file.tensor_info(index)
            value = self._file.constant(index, info)
            if value is None:
                raise ModelError(f"tensor {index} ({info.name!r}) is read before it is written")
            self._assembler.add_constant(index, info, value)
        return self._assembler.tensors[index]

    def _resolved(self, index: int, declared: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
        """Converters leave placeholders for shapes, and LiteRT recomputes them as this does.

        A size that the file calls fixed is kept, for `validate` to refuse, if it is a promise to
        the user or if the tensor would be so large that damage is the likelier cause.
        """
        if shape == declared.shape:
            return declared
        resolved, free = declared.replace(shape=shape), self._file.free_axes(index)
        contradicts = declared.rank not in (0, len(shape)) or any(
            size != shape[axis] for axis, size in enumerate(declared.shape) if axis not in free
        )
        matters = index in self._file.outputs or resolved.size > _MAX_CORRECTED_BYTES
        return declared if contradicts and matters else resolved

    def _skip(self, operator: FileOperator) -> None:
        """Stand in for a refused operator's outputs, so that later refusals are found too."""
        for index in operator.outputs:
            if index not in self._assembler.tensors:
                self._assembler.add_input(index, self._file.tensor_info(index))
