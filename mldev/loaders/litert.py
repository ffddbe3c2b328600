"""The LiteRT backend.

Each sample is a separate `invoke` wherever that gives the same result, so no tensor is resized for
a merged run. Only a file whose rows may affect each other gets an op's tensors in one call.
"""

import contextlib
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from mldev.errors import ErrorCode, MLDevError, ModelError, OpError
from mldev.graph import Graph
from mldev.graph.function import Run
from mldev.graph.rows import rows_are_independent
from mldev.graph.state import Stepped
from mldev.loaders.axes import Shape, doubled, has_free_rows, is_batched, pinned
from mldev.loaders.interpreters import Interpreters, Subgraph
from mldev.loaders.options import LiteRTOptions, parse_options
from mldev.loaders.runtime import (
    blank_inputs,
    finishing_before_exit,
    runtime_graph,
    runtime_run,
)
from mldev.loaders.source import Source
from mldev.loaders.tflite.advice import refuse_compiled
from mldev.loaders.tflite.reader import ModelFile
from mldev.loaders.tflite.translation import translate
from mldev.tensor import Array, TensorInfo

_PLAUSIBLE_SIZE = 96
"""For a free height or length, whose placeholder of 1 may fit no window."""


@finishing_before_exit
def load(
    source: Source, options: Mapping[str, Any] | None, signature: str | None, batched: bool | None
) -> Graph:
    settings, file = parse_options(LiteRTOptions, options), ModelFile(source.data, signature)
    refuse_compiled(file)
    file.check_tensor_sizes()
    if file.has_8_bit_svdf_state():
        raise ModelError('LiteRT crashes on an SVDF whose state is int8; use backend="native"')
    allowed = list(map(file.allowed_shape, file.inputs))
    batched = is_batched(allowed) if batched is None else batched
    if settings.input_shapes is not None:
        shapes, whole = pinned(allowed, settings.input_shapes), False
    else:
        whole = not batched or (has_free_rows(allowed) and _may_mix_rows(file))
        shapes = (
            allowed
            if whole
            else [file.shape(i)[:1] + file.allowed_shape(i)[1:] for i in file.inputs]
        )
    try:
        runner = _Runner(source.data, file, settings, shapes)
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"LiteRT refused it: {' '.join(str(error).split())}") from error
    whole = whole and not (batched and runner.takes_one_row_only())
    return runtime_graph(
        runner.invoke,
        runner.inputs,
        runner.outputs,
        source=source,
        load=lambda changed, batched: load(changed, options, signature, batched),
        batched=batched,
        whole=whole,
        version=file.version(),
        backend="litert",
        independent_rows=batched and not whole,
        state=_InterpreterState(runner, batched, whole) if runner.interpreters.have_state else None,
        input_aliases=file.input_aliases(),
        signatures=tuple(file.signatures),
    )


def _plausible(shape: Shape) -> Shape:
    return tuple(size or (_PLAUSIBLE_SIZE if axis else 1) for axis, size in enumerate(shape))


def _may_mix_rows(file: ModelFile) -> bool:
    shapes = [_plausible(file.allowed_shape(index)) for index in file.inputs]
    try:
        one, two = (translate(file, s, "litert", resized=True) for s in (shapes, doubled(shapes)))
    except MLDevError:
        return True
    return not rows_are_independent(one.network, two.network)


class _Runner:
    """An interpreter is not thread-safe, so each engine's thread gets its own."""

    def __init__(
        self, data: bytes, file: ModelFile, options: LiteRTOptions, shapes: Sequence[Shape]
    ) -> None:
        self.interpreters, self._local = Interpreters(data, file, options), threading.local()

        trial = self.interpreters.new()
        inputs = [_info(one, shape) for one, shape in zip(trial.details()[0], shapes, strict=True)]
        self.inputs = file.named(inputs, "Inputs")
        is_static = all(info.is_static for info in inputs)
        # A free axis's placeholder of 1 may fit no window. But only this finds a missing kernel.
        must_allocate = is_static or any(
            name.startswith("CUSTOM") for name in file.all_operator_names()
        )
        blank = blank_inputs(inputs)
        if isinstance(trial, Subgraph):
            with contextlib.nullcontext() if must_allocate else contextlib.suppress(RuntimeError):
                trial.allocate([array.shape for array in blank])
        declared = list(map(file.allowed_shape, file.outputs))
        if not file.is_main or any(not shape or None in shape[1:] for shape in declared):
            # A sound model may reject blank data.
            with contextlib.suppress(RuntimeError, ValueError):
                trial.invoke(*blank)
        outputs = []
        for index, details in zip(file.outputs, trial.details()[1], strict=True):
            found: Any = tuple(size or None for size in details["shape"].tolist())
            free = found if is_static else file.allowed_shape(index, found)
            rows = free[:1] if any(None in shape[:1] for shape in shapes) else found[:1]
            outputs.append(_info(details, rows + free[1:]))
        self.outputs = file.named(outputs, "Outputs")

    def invoke(self, *arrays: Array) -> list[Array]:
        """From the initial state."""
        # Taken out while in use: after a failure it is dropped.
        slot = self._local.__dict__
        if (interpreter := slot.pop("interpreter", None)) is None:
            interpreter = self.interpreters.new()
        else:
            self.interpreters.restart(interpreter)
        outputs: list[Array] = interpreter.invoke(*arrays)
        if self.interpreters.can_restart:
            slot["interpreter"] = interpreter
        return outputs

    def takes_one_row_only(self) -> bool:
        """A file may call its axis 0 free, and yet reshape to a size that it has fixed."""
        one = [_plausible(info.shape) for info in self.inputs]
        return self._takes(one) and not self._takes(doubled(one))

    def _takes(self, shapes: Sequence[Shape]) -> bool:
        infos = [info.replace(shape=shape) for info, shape in zip(self.inputs, shapes, strict=True)]
        try:
            self.interpreters.new().invoke(*blank_inputs(infos))
        except (RuntimeError, ValueError):
            return False
        return True


@attrs.frozen
class _InterpreterState:
    """LiteRT shows no resource variable, so a state is a run with interpreters of its own."""

    runner: _Runner
    batched: bool
    whole: bool
    revocable: bool = False

    def step(self, inputs: Sequence[Array], groups: int, states: Sequence[Any]) -> Stepped:
        (state,) = states
        runner, run = state = state or (self.runner, self._new_run(groups))
        if runner is not self.runner:
            raise OpError(
                ErrorCode.INVALID_INPUT,
                "LiteRT cannot carry a state over to new params; session.reset() starts afresh",
            )
        return run(inputs, groups), [state]

    def _new_run(self, groups: int) -> Run:
        runner, streams = self.runner, 1 if self.whole else groups
        turns = itertools.cycle([runner.interpreters.new() for _ in range(streams)])
        return runtime_run(
            lambda *arrays: next(turns).invoke(*arrays),
            runner.inputs,
            runner.outputs,
            batched=self.batched,
            whole=self.whole,
        )


def _info(details: Mapping[str, Any], shape: Shape) -> TensorInfo:
    dtype = np.dtype(details["dtype"])
    scale, zero_point = details["quantization"] if dtype.kind in "iu" else (0, 0)
    text = dtype.kind in "SU"
    return TensorInfo(
        shape, object if text else dtype, scale or None, zero_point, name=details["name"]
    )
