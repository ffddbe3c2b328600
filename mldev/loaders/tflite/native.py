"""The native backend's graph of a .tflite or .circle file."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from mldev.errors import ErrorCode, MLDevError, ModelError, OpError
from mldev.graph.assembler import Assembly
from mldev.graph.graph import Graph
from mldev.graph.rows import rows_are_independent
from mldev.loaders.axes import Shape, doubled, has_free_rows, is_batched, pinned
from mldev.loaders.options import NativeOptions, parse_options
from mldev.loaders.source import Source
from mldev.loaders.tflite.advice import refuse_compiled, suggest_litert
from mldev.loaders.tflite.operator import UnsupportedError
from mldev.loaders.tflite.reader import ModelFile
from mldev.loaders.tflite.translation import SUPPORTED, translate
from mldev.tensor import Array, TensorInfo

_NEEDS_SHAPES = ". Its dynamic axes are at placeholder sizes; set input_shapes (--input-shape)"
_KEPT_SHAPES = 8


def load(
    source: Source, options: Mapping[str, Any] | None, signature: str | None, batched: bool | None
) -> Graph:
    return _Recipe(source, parse_options(NativeOptions, options), signature)(batched)


@attrs.frozen(eq=False)
class _Recipe:
    source: Source
    settings: NativeOptions
    signature: str | None
    weights: Mapping[int, Array] = attrs.field(factory=dict)
    """Those that replace the file's, by tensor index."""

    def __call__(self, batched: bool | None) -> Graph:
        file = ModelFile(self.source.data, self.signature)
        refuse_compiled(file)
        allowed, given = list(map(file.allowed_shape, file.inputs)), self.settings.input_shapes
        batched = is_batched(allowed) if batched is None else batched
        shapes = list(map(file.shape, file.inputs)) if given is None else pinned(allowed, given)
        has_placeholders = given is None and shapes != allowed
        try:
            assembly = self._assemble(file, shapes)
        except UnsupportedError as error:
            advice = self._advice(file, has_placeholders)
            raise ModelError(f"the native backend does not support {error}{advice}") from error
        graph = Graph.from_assembly(assembly, self.source.name, file.version(), batched)
        if has_placeholders and (not batched or self._needs_whole_ops(file, assembly, shapes)):
            graph = self._resizing(file, graph)

        def rebuild(weights: Sequence[Array]) -> Graph:
            replaced = dict(zip(assembly.weights, weights, strict=True))
            return attrs.evolve(self, weights=replaced)(batched)

        return attrs.evolve(
            graph,
            input_infos=file.named(graph.input_infos, "Inputs"),
            output_infos=file.named(graph.output_infos, "Outputs"),
            input_aliases=file.input_aliases(),
            signatures=tuple(file.signatures),
            recipe=self,
            rebuild=rebuild,
        )

    def _assemble(
        self, file: ModelFile, shapes: Sequence[Shape], resized: bool = False
    ) -> Assembly:
        assembly = translate(file, shapes, self.settings.rounding, resized=resized)
        return assembly.with_weights(self.weights) if self.weights else assembly

    def _advice(self, file: ModelFile, has_placeholders: bool) -> str:
        advice = suggest_litert(file) if self.source.format == "tflite" else ""
        shapes_may_help = has_placeholders and all(one.name in SUPPORTED for one in file.operators)
        return _NEEDS_SHAPES + advice if shapes_may_help else advice

    def _needs_whole_ops(self, file: ModelFile, one: Assembly, shapes: Sequence[Shape]) -> bool:
        """Whether the file takes more rows in one call, and they may then affect each other."""
        if not has_free_rows(list(map(file.allowed_shape, file.inputs))):
            return False
        try:
            two = self._assemble(file, doubled(shapes), resized=True)
        except MLDevError:
            return False
        return not rows_are_independent(one.network, two.network)

    def _resizing(self, file: ModelFile, graph: Graph) -> Graph:
        """A graph that is assembled anew for the shapes that an op brings."""
        own_shapes = tuple(info.shape for info in graph.input_infos)

        @functools.lru_cache(_KEPT_SHAPES)
        def for_shapes(shapes: tuple[Shape, ...]) -> Graph:
            if shapes == own_shapes:
                return graph
            try:
                assembly = self._assemble(file, shapes, resized=True)
            except MLDevError as error:
                message = f"it cannot take inputs of shapes {list(shapes)}: {error}"
                raise OpError(ErrorCode.INVALID_INPUT, message) from error
            return Graph.from_assembly(assembly, graph.name, graph.version, graph.batched)

        def fitted(inputs: Sequence[Array]) -> Graph:
            return for_shapes(tuple(array.shape for array in inputs))

        def freed(infos: Sequence[TensorInfo], indices: Sequence[int]) -> tuple[TensorInfo, ...]:
            return tuple(
                info if graph.batched else info.replace(shape=file.allowed_shape(index, info.shape))
                for info, index in zip(infos, indices, strict=True)
            )

        return attrs.evolve(
            graph,
            input_infos=freed(graph.input_infos, file.inputs),
            output_infos=freed(graph.output_infos, file.outputs),
            run=lambda inputs, _: fitted(inputs).run(inputs, 1),
            lower=lambda inputs, _, state: fitted(inputs).native_call(inputs, 1, state),
            state=graph.state and _ResizingState(fitted),
            execution="thread",  # A new shape takes as long as a load.
            independent_rows=False,
        )


@attrs.frozen
class _ResizingState:
    fitted: Callable[[Sequence[Array]], Any]
    revocable: bool = True

    def step(self, inputs: Sequence[Array], groups: int, states: Sequence[Any]) -> Any:
        """An op's rows share its state, so each op is one group of the fitted graph."""
        ops = len(states)
        first = inputs if ops == 1 else [array[: len(array) // ops] for array in inputs]
        return self.fitted(first).state.step(inputs, ops, states)
