"""The LiteRT backend.

Each sample is a separate `invoke` from the model's initial state. Resizing the batch axis would
be unsafe, since nothing in a file says that its rows are independent.
"""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from mldev.errors import ModelError
from mldev.graph import Graph
from mldev.loaders.options import LiteRTOptions, parse_options
from mldev.loaders.runtime import blank_inputs, group_by_group, runtime_graph
from mldev.loaders.source import Source
from mldev.loaders.tflite.reader import ModelFile
from mldev.tensor import Array, TensorInfo

_RESOLVERS = {
    "xnnpack": OpResolverType.AUTO,
    "optimized": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
# These keep state that `reset_all_variables` leaves alone.
_NEED_FRESH_INTERPRETER = {
    *("VAR_HANDLE", "ASSIGN_VARIABLE"),
    *("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL"),
}


def load(source: Source, options: Mapping[str, Any] | None) -> Graph:
    file = ModelFile(source.data)
    file.check_tensor_sizes()
    try:
        runner = _Runner(source.data, file, parse_options(LiteRTOptions, options))
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"LiteRT refused it: {' '.join(str(error).split())}") from error
    return runtime_graph(
        group_by_group(runner.invoke, runner.inputs, runner.outputs),
        runner.inputs,
        runner.outputs,
        source=source,
        version=file.version(),
        backend="litert",
        independent_rows=True,
        reload=lambda changed: load(changed, options),
    )


class _Runner:
    """An interpreter is not thread-safe, so each engine's thread gets its own."""

    def __init__(self, data: bytes, file: ModelFile, options: LiteRTOptions) -> None:
        self._data = data
        self._options = options
        self._local = threading.local()
        operators = file.all_operator_names()
        self._reusable = not _NEED_FRESH_INTERPRETER & operators
        self._has_variables = file.has_variables()
        self._input_indices, self._output_indices = file.inputs, file.outputs

        interpreter = self._new_interpreter()
        self.inputs = [_tensor_info(one, free=True) for one in interpreter.get_input_details()]
        self._resizes = not all(info.is_static for info in self.inputs)
        # A free axis's placeholder of 1 may fit no window. But only this finds a missing kernel.
        must_allocate = not self._resizes or any(name.startswith("CUSTOM") for name in operators)
        with contextlib.nullcontext() if must_allocate else contextlib.suppress(RuntimeError):
            interpreter.allocate_tensors()
        if not self._resizes and any(file.free_axes(i) not in ([], [0]) for i in file.outputs):
            with contextlib.suppress(RuntimeError):  # A sound model may reject blank data.
                self._invoke_on(interpreter, blank_inputs(self.inputs))
        details = interpreter.get_output_details()
        self.outputs = [_tensor_info(one, free=self._resizes) for one in details]

    def invoke(self, *arrays: Array) -> list[Array]:
        # Taken out while in use: after a failure, or a sample that left state, it is dropped.
        slot = self._local.__dict__
        if (interpreter := slot.pop("interpreter", None)) is None:
            interpreter = self._new_interpreter()
            if not self._resizes:
                interpreter.allocate_tensors()
        outputs = self._invoke_on(interpreter, arrays)
        if self._reusable:
            slot["interpreter"] = interpreter
        return outputs

    def _invoke_on(self, interpreter: Any, arrays: Sequence[Array]) -> list[Array]:
        if self._resizes:
            for index, array in zip(self._input_indices, arrays, strict=True):
                interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()  # Quick if no shape changed.
        if self._has_variables:
            interpreter.reset_all_variables()
        for index, array in zip(self._input_indices, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return list(map(interpreter.get_tensor, self._output_indices))

    def _new_interpreter(self) -> Any:
        return Interpreter(
            model_content=self._data,
            num_threads=self._options.threads,
            experimental_op_resolver_type=_RESOLVERS[self._options.kernels],
        )


def _tensor_info(details: Mapping[str, Any], *, free: bool) -> TensorInfo:
    """With `free`, the axes after the first that the file's signature leaves open become None."""
    shape: list[int | None] = details["shape"].tolist()
    for axis in np.flatnonzero(details["shape_signature"] < 0) if free else ():
        if 0 < axis < len(shape):
            shape[axis] = None
    dtype = np.dtype(details["dtype"])
    scale, zero_point = details["quantization"] if dtype.kind in "iu" else (0, 0)
    text = dtype.kind in "SU"
    return TensorInfo(
        shape, object if text else dtype, scale or None, zero_point, name=details["name"]
    )
