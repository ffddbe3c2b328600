"""Translates a file's operators into workloads for the native backend."""

from collections.abc import Sequence

from mldev.errors import MLDevError, ModelError
from mldev.graph.assembler import Assembler, Assembly
from mldev.loaders.tflite.operator import Operator, Rounding, UnsupportedError
from mldev.loaders.tflite.operators import OPERATORS
from mldev.loaders.tflite.operators.recurrent import UPDATED_INPUTS
from mldev.loaders.tflite.reader import FileOperator, ModelFile
from mldev.loaders.tflite.variables import Name, Variables
from mldev.tensor import TensorInfo

VARIABLE_OPERATORS = ("VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE")
SUPPORTED = frozenset([*OPERATORS, *VARIABLE_OPERATORS])

_MAX_CORRECTED_BYTES = 1 << 24


def translate(
    file: ModelFile, shapes: Sequence[Sequence[int]], rounding: Rounding, *, resized: bool = False
) -> Assembly:
    """The file's subgraph, for inputs of these shapes.

    With `resized`, the shapes are an op's, and no size that the file declares is held against them.
    """
    return _Translation(file, rounding, resized).run(shapes)


class _Translation:
    def __init__(self, file: ModelFile, rounding: Rounding, resized: bool) -> None:
        self._file, self._rounding, self._resized = file, rounding, resized
        self._assembler = Assembler()
        self._variables = Variables(self._assembler, file.nb_tensors)
        self._handles: dict[int, Name] = {}
        self._may_initialize = True

    def run(self, shapes: Sequence[Sequence[int]]) -> Assembly:
        file = self._file
        if any(operator.name not in SUPPORTED for operator in file.operators):
            missing = file.all_operator_names() - SUPPORTED
            raise UnsupportedError(f"the operators {', '.join(sorted(missing))}")
        refusals: dict[str, str] = {}  # The first for each kind of operator.
        try:
            for index, shape in zip(file.inputs, shapes, strict=True):
                self._assembler.add_input(index, file.tensor_info(index).replace(shape=shape))
            for guid, operator in enumerate(file.operators):
                try:
                    if operator.name in VARIABLE_OPERATORS:
                        self._follow_variable(operator, guid)
                    else:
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
        outputs = [*map(self._known, file.outputs), *self._variables.outputs]
        return self._assembler.finish(outputs, self._variables.initial_values)

    def _translate(self, operator: FileOperator, guid: int) -> None:
        tensors = self._assembler.tensors
        sources = [-1 if index == -1 else self._known(index) for index in operator.inputs]
        declared = tuple(map(self._file.tensor_info, operator.outputs))
        if len(set(operator.outputs)) != len(declared) or not declared:
            raise ModelError(f"expected distinct output tensors, got {operator.outputs}")
        descriptor, positions = OPERATORS[operator.name](
            Operator(
                name=operator.name,
                inputs=tuple(map(tensors.get, sources)),
                outputs=declared,
                options=operator.options(),
                constants=tuple(map(self._assembler.constants.get, sources)),
                rounding=self._rounding,
                intermediates=tuple(map(self._file.tensor_info, operator.intermediates)),
            )
        )
        for position in positions:
            if position >= len(sources) or sources[position] == -1:
                raise ModelError(f"input {position} is missing")
        taken = [sources[position] for position in positions]
        updated = [operator.inputs[position] for position in UPDATED_INPUTS.get(operator.name, ())]
        if not all(map(self._file.is_variable, updated)):
            raise ModelError("expected its state to be in variable tensors")
        inferred = descriptor.infer_outputs([tensors[index] for index in taken])
        if (count := len(inferred) - len(updated)) != len(declared):
            raise ModelError(f"expected {count} output(s), got {len(declared)}")
        outputs = {
            index: self._resolved(index, info, computed.shape)
            for index, info, computed in zip(operator.outputs, declared, inferred, strict=False)
        }
        states = {self._variables.updated_index(i): self._file.tensor_info(i) for i in updated}
        name = declared[0].name or f"{operator.name}:{guid}"
        self._assembler.add_workload(descriptor, taken, outputs | states, name, guid)
        for variable, index in zip(updated, states, strict=True):
            self._variables.assign(variable, index)

    def _follow_variable(self, operator: FileOperator, guid: int) -> None:
        options = operator.options()
        match operator.name, operator.inputs, operator.outputs:
            case "VAR_HANDLE", [], [handle] if options:
                self._handles[handle] = options.container or b"", options.sharedName or b""
            case "READ_VARIABLE", [handle], [index] if handle in self._handles:
                info = self._file.tensor_info(index)
                self._variables.read(self._handles[handle], index, info, guid)
            case "ASSIGN_VARIABLE", [handle, index], [] if handle in self._handles:
                self._variables.assign(self._handles[handle], self._known(index))
            case "CALL_ONCE", [], [] if options and self._may_initialize:
                subgraph = self._file.subgraph(options.initSubgraphIndex)
                initializer = _Translation(subgraph, self._rounding, self._resized)
                self._may_initialize = initializer._may_initialize = False
                initializer.run([])
                self._variables.start_from(initializer._variables)
            case _:
                raise UnsupportedError("these operands, or a second initializer")

    def _known(self, index: int) -> int:
        """Where the value of a tensor that is about to be read is. A new one must be a constant."""
        if self._file.is_variable(index):
            return self._variables.tensor(index, self._file.tensor_info(index))
        if index not in self._assembler.tensors:
            info = self._file.tensor_info(index)
            value = self._file.constant(index, info)
            if value is None:
                raise ModelError(f"tensor {index} ({info.name!r}) is read before it is written")
            self._assembler.add_constant(index, info, value)
        return index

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
        return declared if contradicts and matters and not self._resized else resolved

    def _skip(self, operator: FileOperator) -> None:
        """Stand in for a refused operator's outputs, so that later refusals are found too."""
        for index in operator.outputs:
            if index not in self._assembler.tensors:
                self._assembler.add_input(index, self._file.tensor_info(index))
