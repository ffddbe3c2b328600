"""A validated model that is ready to run: what a device loads."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from mldev.descriptors.base import Cost, WorkloadInfo
from mldev.descriptors.precompiled import PreCompiledQueueDescriptor
from mldev.errors import ErrorCode, OpError, ValidationError
from mldev.graph.assembler import Assembly
from mldev.graph.boundary import boundary_infos, require_infos
from mldev.graph.function import Function, Run, is_async
from mldev.graph.native import NativeRunner, TraceRecord
from mldev.graph.network import Network, Workload
from mldev.graph.state import Feedback, GraphState, StateOption, TensorState, mapped_feedback
from mldev.tensor import Array, TensorInfo


def content_hash(parts: Iterable[bytes | memoryview]) -> str:
    """The version of a model that states none."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:8]


@attrs.frozen(eq=False)
class NativeCall:
    """A run as its network sees it, with the state's tensors among the inputs."""

    network: Network
    inputs: Sequence[Array]
    outputs: Sequence[int]
    """The indices of those outputs that are not state."""
    trace: Callable[[], list[TraceRecord]]


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Graph:
    """Comes from `GraphBuilder.build`, `Graph.from_function` or `mldev.loaders.load_graph`.

    `run(inputs, groups)` takes read-only arrays that hold `groups` times the declared axis 0, and
    returns fresh ones joined in the same way. `execution` says where it may be called:

    - "native": only built-in kernels, on an engine's thread or inline.
    - "thread": user code or another runtime, which may block.
    - "inline": a function that is quick enough for the event loop.
    - "async": `run` returns a coroutine.

    `run` starts every group from the initial state, and `state` goes on from an earlier step.
    cloudpickle stores what a graph was made from, and makes it again.
    """

    name: str
    version: str
    backend: str
    network: Network
    input_infos: tuple[TensorInfo, ...]
    output_infos: tuple[TensorInfo, ...]
    run: Run
    execution: Literal["native", "thread", "inline", "async"]
    concurrent: bool
    """Calls of `run` may overlap."""
    independent_rows: bool
    """No result depends on the other samples of its run, so merging is on by default."""
    batched: bool = True
    """If False, an op is one batch. The infos keep their free axes and scalars, its tensors go to
    `run(inputs, 1)` as they are, and the outputs may have any shape."""
    state: GraphState | None = None
    """None for a model that keeps nothing from step to step."""
    optional_infos: tuple[TensorInfo, ...] = ()
    """Inputs that have a default. To give some, add a value or None for each to a lone op's."""
    input_aliases: Mapping[str, str] = attrs.field(factory=dict)
    """Other names for the inputs."""
    unranked_inputs: frozenset[str] = frozenset()
    """The inputs of an unbatched graph that take any rank."""
    signatures: tuple[str, ...] = ()
    """Those that the file has."""
    costs: tuple[Cost, ...] | None = None
    """One for each workload, or None if any is unknown."""
    weights: tuple[Array, ...] = ()
    function: Callable[..., Any] | None = attrs.field(default=None, repr=False)
    """That which `from_function` was given."""
    _rebuild: Callable[[Sequence[Array]], "Graph"] | None = None
    _lower: Callable[[Sequence[Array], int, Any], NativeCall] | None = None
    _recipe: Callable[[bool], "Graph"]
    """Makes the graph again, batched or not. It can be pickled, which kernels and locks cannot."""

    @classmethod
    def from_function(
        cls,
        fn: Callable[..., Any],
        inputs: Sequence[TensorInfo],
        outputs: Sequence[TensorInfo],
        *,
        blocking: bool = True,
        concurrent: bool = False,
        name: str | None = None,
        version: str | None = None,
    ) -> "Graph":
        """Wrap a function of whole batches. It gets read-only arrays, and returns one or a tuple.

        `blocking=False` promises that it is quick enough for the event loop, and an `async def`
        is awaited there. Its calls never overlap unless `concurrent=True`. For a tensor of dtype
        `object`, a list serves as the array.
        """
        if not callable(fn):
            raise ValidationError(f"fn: expected a function, got {fn!r}")
        return _function_graph(
            Function(fn, concurrent),
            require_infos(inputs, "inputs"),
            require_infos(outputs, "outputs"),
            blocking,
            getattr(fn, "__name__", type(fn).__name__) if name is None else name,
            version,
        )

    @classmethod
    def from_assembly(
        cls, assembly: Assembly, name: str, version: str, batched: bool = True
    ) -> "Graph":
        """Prepare the kernels of a network, for `GraphBuilder` and the file loader."""
        return _NativeRecipe(assembly, name, version)(batched)

    def with_options(self, *, state: StateOption = None, batched: bool | None = None) -> "Graph":
        """This graph under the `state` and `batched` of `load`. None leaves either as it is."""
        graph = self if batched in (None, self.batched) else self._remade(bool(batched))
        if state is None:
            return graph
        if isinstance(state, str) and state == "reset":
            derived = attrs.evolve(graph, state=None)
        else:
            derived = graph._feeding(mapped_feedback(state, graph.input_infos, graph.output_infos))
            state = dict(state)
        rebuild = graph._rebuild
        return attrs.evolve(
            derived,
            recipe=lambda batched: graph.with_options(state=state, batched=batched),
            rebuild=rebuild and (lambda weights: rebuild(weights).with_options(state=state)),
        )

    @property
    def workloads(self) -> tuple[Workload, ...]:
        """In the order in which they run."""
        return self.network.workloads

    @property
    def batch_step(self) -> int:
        """The axis 0 that all inputs and outputs share, or else 1."""
        if not self.batched:
            return 1
        rows = {info.shape[0] for info in self.input_infos + self.output_infos}
        return rows.pop() if len(rows) == 1 else 1

    @property
    def wb_size(self) -> int:
        """Bytes of weights and biases."""
        return sum(value.nbytes for value in self.weights)

    def params(self) -> bytes:
        """The weights and biases, unpadded, in the order of their tensor indices."""
        return b"".join(value.tobytes() for value in self.weights)

    def with_params(self, buffer: bytes | bytearray | memoryview | Array) -> "Graph":
        """A graph like this one with other weights, laid out as `params` gives them."""
        try:
            data = memoryview(buffer).tobytes()  # type: ignore[arg-type]
        except (TypeError, ValueError) as error:
            raise ValidationError(f"params: expected bytes, got {type(buffer).__name__}") from error
        if len(data) != self.wb_size:
            raise ValidationError(f"params: expected {self.wb_size} bytes, got {len(data)}")
        if self._rebuild is None:
            return self
        weights, offset = [], 0
        for old in self.weights:
            new = np.frombuffer(data, old.dtype, old.size, offset).reshape(old.shape)
            weights.append(np.require(new, requirements="A"))
            offset += old.nbytes
        return self._rebuild(weights)

    def check_rows(self, outputs: Sequence[Array], groups: int) -> None:
        """Raise `OpError` unless a merged run's outputs can be cut into its groups.

        Another runtime's outputs are trusted over their declared shapes, up to this point.
        """
        for output, info in zip(outputs, self.output_infos, strict=True):
            if output.shape[:1] != (rows := info.shape[0] * groups,):
                raise OpError(
                    ErrorCode.INVALID_OUTPUT,
                    f"output {info.name!r}: expected {rows} row(s), got shape {output.shape}",
                )

    def trace(self, inputs: Sequence[Array], groups: int) -> list[TraceRecord]:
        """Run, and return every tensor that a workload computes, in order."""
        return self.native_call(inputs, groups).trace()

    def native_call(self, inputs: Sequence[Array], groups: int, state: Any = None) -> NativeCall:
        """What a step from one op's `state` would ask of the native backend."""
        if self._lower is None:
            raise ValidationError(
                f"only a native model can be traced, and {self.name!r} is a {self.backend} model"
            )
        return self._lower(inputs, groups, state)

    def _remade(self, batched: bool) -> "Graph":
        return _follow(self._recipe, batched, self.name, self.version)

    def _feeding(self, loops: Sequence[Feedback]) -> "Graph":
        """Keep the tensors of `loops` as state, out of the inputs and outputs."""
        if not loops:
            return self
        is_async = self.execution == "async"
        state = TensorState(loops, self.run, self.state, is_async=is_async)

        def lower(inputs: Sequence[Array], groups: int, held: Any) -> NativeCall:
            whole, (inner,) = state.unfold(inputs, groups, [held])
            call = self.native_call(whole, groups, inner)
            return attrs.evolve(call, outputs=state.shown(call.outputs))

        return attrs.evolve(
            self,
            input_infos=_without(self.input_infos, {loop.input for loop in loops}, "input"),
            output_infos=_without(self.output_infos, {loop.output for loop in loops}, "output"),
            run=state.run,
            state=state,
            lower=lower,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow, (self._recipe, self.batched, self.name, self.version)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, s)) for s in (self.input_infos, self.output_infos))
        return f"<Graph {self.name!r} ({self.backend}): {inputs} -> {outputs}>"


def _follow(recipe: Callable[[bool], Graph], batched: bool, name: str, version: str) -> Graph:
    return attrs.evolve(recipe(batched), name=name, version=version)


def _without(infos: Sequence[TensorInfo], hidden: set[int], role: str) -> tuple[TensorInfo, ...]:
    if len(hidden) == len(infos):
        raise ValidationError(f"state: a graph needs at least one {role} that is not state")
    return tuple(info for position, info in enumerate(infos) if position not in hidden)


def _function_graph(
    function: Function,
    inputs: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
    blocking: bool,
    name: str,
    version: str | None,
    batched: bool = True,
) -> Graph:
    input_infos = boundary_infos(inputs, "input", batched)
    output_infos = boundary_infos(outputs, "output", batched)
    tensors = dict(enumerate(input_infos + output_infos))
    workload = Workload(
        descriptor=PreCompiledQueueDescriptor(function.call),
        info=WorkloadInfo(input_infos, output_infos),
        inputs=tuple(range(len(input_infos))),
        outputs=tuple(range(len(input_infos), len(tensors))),
        name=name,
        guid=0,
    )
    return Graph(
        name=name,
        version=version or content_hash([repr((name, tensors)).encode()]),
        backend="function",
        network=Network(
            tensors=tensors,
            constants={},
            workloads=(workload,),
            inputs=workload.inputs,
            outputs=workload.outputs,
        ),
        input_infos=input_infos,
        output_infos=output_infos,
        run=function.runner(output_infos, batched),
        execution="async" if is_async(function.call) else "thread" if blocking else "inline",
        concurrent=function.concurrent,
        independent_rows=False,
        batched=batched,
        function=function.call,
        recipe=functools.partial(
            _function_graph, function, inputs, outputs, blocking, name, version
        ),
    )


class _NativeRecipe:
    """Makes the graphs of one assembly. They share its kernels, and the lock of any user code."""

    def __init__(self, assembly: Assembly, name: str, version: str) -> None:
        self._assembly, self._name, self._version = assembly, name, version
        self._runner = NativeRunner(assembly.network)

    def __reduce__(self) -> tuple[Any, ...]:
        return _NativeRecipe, (self._assembly, self._name, self._version)

    def __call__(self, batched: bool) -> Graph:
        assembly, runner, network = self._assembly, self._runner, self._assembly.network
        inputs = boundary_infos([network.tensors[i] for i in network.inputs], "input", batched)
        outputs = boundary_infos([network.tensors[i] for i in network.outputs], "output", batched)
        costs = [workload.descriptor.cost(workload.info) for workload in network.workloads]
        numeric = {i: value for i, value in assembly.weights.items() if not value.dtype.hasobject}

        def run_unbatched(arrays: Sequence[Array], groups: int) -> list[Array]:
            results = zip(runner.run(arrays, groups), outputs, strict=True)
            return [result.reshape(info.shape) for result, info in results]

        def lower(arrays: Sequence[Array], groups: int, state: None) -> NativeCall:
            trace = functools.partial(runner.trace, arrays, groups)
            return NativeCall(network, arrays, network.outputs, trace)

        def rebuild(weights: Sequence[Array]) -> Graph:
            replaced = assembly.with_weights(dict(zip(numeric, weights, strict=True)))
            return Graph.from_assembly(replaced, self._name, self._version, batched)

        graph = Graph(
            name=self._name,
            version=self._version,
            backend="native",
            network=network,
            input_infos=inputs,
            output_infos=outputs,
            run=runner.run if batched else run_unbatched,
            execution="thread" if runner.has_user_code else "native",
            concurrent=not runner.has_user_code,
            independent_rows=batched,
            batched=batched,
            costs=None if None in costs else tuple(filter(None, costs)),
            weights=tuple(numeric.values()),
            rebuild=rebuild,
            lower=lower,
            recipe=self,
        )
        return graph._feeding(
            [
                Feedback(
                    len(inputs) + at, len(outputs) + at, inputs[at], one.reshape(inputs[at].shape)
                )
                for at, one in enumerate(assembly.variables, -len(assembly.variables))
            ]
        )
