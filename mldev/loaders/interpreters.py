"""LiteRT's interpreters. Each holds the state of one stream."""

from collections.abc import Sequence
from typing import Any

from ai_edge_litert import interpreter as litert

from mldev.errors import ErrorCode, OpError
from mldev.loaders.axes import Shape
from mldev.loaders.options import LiteRTOptions
from mldev.loaders.tflite.reader import ModelFile
from mldev.tensor import Array

_RESOLVERS = {
    "xnnpack": litert.OpResolverType.AUTO,
    "optimized": litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": litert.OpResolverType.BUILTIN_REF,
}
_RESOURCE_OPERATORS = {"VAR_HANDLE", "ASSIGN_VARIABLE"}
_RANDOM_OPERATORS = {"RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"}


class Interpreters:
    """Makes those of one file."""

    def __init__(self, data: bytes, file: ModelFile, options: LiteRTOptions) -> None:
        self._data, self._file, self._options = data, file, options
        self._has_variable_tensors = file.has_variables()
        self._variable_tensors = list(filter(file.is_variable, range(file.nb_tensors)))
        calls = [one.options() for one in file.operators if one.name == "CALL_ONCE"]
        self._initializers = [call.initSubgraphIndex for call in calls if call]
        operators = file.all_operator_names()
        has_resources = bool(operators & _RESOURCE_OPERATORS)
        self.have_state = self._has_variable_tensors or has_resources
        self.can_restart = not (
            operators & _RANDOM_OPERATORS
            or (has_resources and not self._initializers)
            or (self._has_variable_tensors and not file.is_main)  # LiteRT resets no others.
        )

    def new(self) -> "Subgraph | Signature":
        interpreter = litert.Interpreter(  # type: ignore[no-untyped-call, unused-ignore]
            model_content=self._data,
            num_threads=self._options.threads,
            experimental_op_resolver_type=_RESOLVERS[self._options.kernels],
        )
        kind = Subgraph if self._file.is_main else Signature
        return kind(interpreter, self._file, self._variable_tensors)

    def restart(self, used: "Subgraph | Signature") -> None:
        """Back to the initial state, in far less time than a new one takes."""
        if self._has_variable_tensors:
            used.interpreter.reset_all_variables()
        for subgraph in self._initializers:
            # No public call runs a subgraph that has no signature. These two are a signature's.
            used.interpreter._interpreter.AllocateTensors(subgraph)
            used.interpreter._interpreter.Invoke(subgraph)


class Subgraph:
    """Runs the main subgraph."""

    def __init__(self, interpreter: Any, file: ModelFile, variable_tensors: Sequence[int]) -> None:
        self.interpreter, self._variable_tensors = interpreter, variable_tensors
        self._inputs, self._outputs = file.inputs, file.outputs
        self._shapes: list[Shape] | None = None

    def allocate(self, shapes: list[Shape]) -> None:
        """LiteRT clears its variable tensors here, and a stream must outlast a change of length."""
        interpreter = self.interpreter
        kept = {i: interpreter.get_tensor(i) for i in self._variable_tensors if self._shapes}
        self._shapes = None
        for index, shape in zip(self._inputs, shapes, strict=True):
            interpreter.resize_tensor_input(index, shape)
        interpreter.allocate_tensors()
        for index, value in kept.items():
            interpreter.set_tensor(index, value)
        self._shapes = shapes

    def invoke(self, *arrays: Array) -> list[Array]:
        interpreter = self.interpreter
        if (shapes := [array.shape for array in arrays]) != self._shapes:
            self.allocate(shapes)
        for index, array in zip(self._inputs, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, self._outputs))

    def details(self) -> tuple[Sequence[Any], Sequence[Any]]:
        return self.interpreter.get_input_details(), self.interpreter.get_output_details()


class Signature:
    """LiteRT reaches the other subgraphs only by name, and allocates them as it invokes them."""

    def __init__(self, interpreter: Any, file: ModelFile, variable_tensors: Sequence[int]) -> None:
        self.interpreter, self._variable_tensors = interpreter, variable_tensors
        self._runner = interpreter.get_signature_runner(file.signature)
        self._inputs = file.signature_names("Inputs")
        self._outputs = file.signature_names("Outputs")
        self._shapes: list[Shape] | None = None

    def invoke(self, *arrays: Array) -> list[Array]:
        shapes = [array.shape for array in arrays]
        if self._variable_tensors and self._shapes not in (None, shapes):
            raise OpError(
                ErrorCode.INVALID_INPUT,
                f"LiteRT would clear this signature's state, as the shapes change from "
                f'{self._shapes} to {shapes}; use backend="native" with batched=False',
            )
        self._shapes = shapes
        results = self._runner(**dict(zip(self._inputs, arrays, strict=True)))
        return [results[name] for name in self._outputs]

    def details(self) -> tuple[Sequence[Any], Sequence[Any]]:
        inputs, outputs = self._runner.get_input_details(), self._runner.get_output_details()
        return [inputs[name] for name in self._inputs], [outputs[name] for name in self._outputs]
