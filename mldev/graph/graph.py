"""A validated model that is ready to run: what a device loads."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import attrs
import numpy as np

from mldev.descriptors.base import Cost, WorkloadInfo
from mldev.descriptors.precompiled import PreCompiledQueueDescriptor
from mldev.errors import ValidationError
from mldev.graph.assembler import Assembly
from mldev.graph.boundary import boundary_infos, require_infos
from mldev.graph.function import Run, function_run, is_async
from mldev.graph.native import NativeRunner, TraceRecord
from mldev.graph.network import Network, Workload
from mldev.tensor import Array, TensorInfo


def content_hash(parts: Iterable[bytes | memoryview]) -> str:
    """The version of a model that states none."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:8]


@attrs.frozen(kw_only=True, eq=False, repr=False)
class Graph:
    """Comes from `GraphBuilder.build`, `Graph.from_function` or `mldev.loaders.load_graph`.

    `run(inputs, groups)` takes read-only arrays that hold `groups` times the declared axis 0, and
    returns fresh ones joined in the same way. `execution` says where it may be called:

    - "native": only built-in kernels, on an engine's thread or inline.
    - "thread": user code or another runtime, which may block.
    - "inline": a function that is quick enough for the event loop.
    - "async": `run` returns a coroutine.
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
    costs: tuple[Cost, ...] | None = None
    """One for each workload, or None if any is unknown."""
    weights: tuple[Array, ...] = ()
    _rebuild: Callable[[Sequence[Array]], "Graph"] | None = None
    _trace: Callable[[Sequence[Array], int], list[TraceRecord]] | None = None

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
        input_infos = boundary_infos(require_infos(inputs, "inputs"), "input")
        output_infos = boundary_infos(require_infos(outputs, "outputs"), "output")
        name = getattr(fn, "__name__", type(fn).__name__) if name is None else name
        tensors = dict(enumerate(input_infos + output_infos))
        workload = Workload(
            descriptor=PreCompiledQueueDescriptor(fn),
            info=WorkloadInfo(input_infos, output_infos),
            inputs=tuple(range(len(input_infos))),
            outputs=tuple(range(len(input_infos), len(tensors))),
            name=name,
            guid=0,
        )
        return cls(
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
            run=function_run(fn, output_infos, concurrent),
            execution="async" if is_async(fn) else "thread" if blocking else "inline",
            concurrent=concurrent,
            independent_rows=False,
        )

    @classmethod
    def from_assembly(cls, assembly: Assembly, name: str, version: str) -> "Graph":
        """Prepare the kernels of a network, for `GraphBuilder` and the file loader."""
        network = assembly.network
        input_infos = boundary_infos([network.tensors[i] for i in network.inputs], "input")
        output_infos = boundary_infos([network.tensors[i] for i in network.outputs], "output")
        runner = NativeRunner(network)
        costs = [workload.descriptor.cost(workload.info) for workload in network.workloads]
        numeric = {i: value for i, value in assembly.weights.items() if not value.dtype.hasobject}

        def rebuild(weights: Sequence[Array]) -> Graph:
            replaced = dict(zip(numeric, weights, strict=True))
            return cls.from_assembly(assembly.with_weights(replaced), name, version)

        return cls(
            name=name,
            version=version,
            backend="native",
            network=network,
            input_infos=input_infos,
            output_infos=output_infos,
            run=runner.run,
            execution="thread" if runner.has_user_code else "native",
            concurrent=not runner.has_user_code,
            independent_rows=True,
            costs=None if None in costs else tuple(filter(None, costs)),
            weights=tuple(numeric.values()),
            rebuild=rebuild,
            trace=runner.trace,
        )

    @property
    def workloads(self) -> tuple[Workload, ...]:
        return self.network.workloads

    @property
    def batch_step(self) -> int:
        """The axis 0 that all inputs and outputs share, or else 1."""
        rows = {info.shape[0] for info in self.input_infos + self.output_infos}
        return rows.pop() if len(rows) == 1 else 1

    @functools.cached_property
    def uses_blas(self) -> bool:
        costs = (workload.descriptor.cost(workload.info) for workload in self.workloads)
        return any(cost is not None and cost.macs for cost in costs)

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

    def trace(self, inputs: Sequence[Array], groups: int) -> list[TraceRecord]:
        """Run, and return every tensor that a workload computes, in order."""
        if self._trace is None:
            raise ValidationError(
                f"only a native model can be traced, and {self.name!r} is a {self.backend} model"
            )
        return self._trace(inputs, groups)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, s)) for s in (self.input_infos, self.output_infos))
        return f"<Graph {self.name!r} ({self.backend}): {inputs} -> {outputs}>"
