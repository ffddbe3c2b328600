"""Makes a model's graph and the engine for it, in the place that its `executor` names."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Literal, TypeAlias

import attrs

from mldev.clock.nanoseconds import Clock
from mldev.engines.base import Engine
from mldev.engines.local import local_engine
from mldev.engines.pool import Pool
from mldev.engines.program import Program
from mldev.engines.remote import ExecutorEngine, ProcessEngine, ThreadPoolEngine
from mldev.engines.resident import image_of, pickled
from mldev.engines.threads import Threads, off_loop
from mldev.errors import ModelError, StateError, ValidationError
from mldev.graph import Graph

ExecutorOption: TypeAlias = Literal["process"] | Executor | None


@attrs.frozen
class Maker:
    make: Callable[[], Graph]
    label: str
    reads_file: bool
    """Then `make` may crash its process, and can be pickled."""


@attrs.frozen(kw_only=True)
class Placement:
    executor: ExecutorOption
    name: str | None
    engines: int
    """How many of the device's may run the model."""
    packed: bool
    clock: Clock
    threads: Threads
    guard: Callable[[Engine], contextlib.AbstractContextManager[None]]
    """Closes an engine if its block raises, or if the device closes meanwhile."""

    @contextlib.asynccontextmanager
    async def opened(self, maker: Maker) -> AsyncIterator[tuple[Graph, Engine]]:
        """A graph that is ready to run. Its engine is the block's to keep, unless that raises."""
        with contextlib.ExitStack() as stack:
            if self.executor == "process" and not self.clock.virtual:
                yield await self._in_children(maker, stack)
            else:
                graph = await off_loop(self.clock, maker.make)
                yield graph, await self._engine_for(graph, stack)

    async def _in_children(self, maker: Maker, stack: contextlib.ExitStack) -> tuple[Graph, Engine]:
        graph = None if maker.reads_file else await off_loop(self.clock, maker.make)
        dump = partial(image_of, graph) if graph else partial(pickled, maker.make, maker.label)
        image = await off_loop(self.clock, dump)
        pool = Pool(image, packed=self.packed, is_maker=graph is None)
        engine = ProcessEngine(pool, self.threads)
        stack.enter_context(self.guard(engine))
        engine.resize(self.engines)
        with _loading_elsewhere(maker.label):
            await off_loop(self.clock, pool.wait_until_loaded)
        if graph is None:
            assert pool.outline is not None
            graph = await off_loop(self.clock, pool.outline.graph)
        pool.call_it(self.name or graph.name)
        return graph, engine

    async def _engine_for(self, graph: Graph, stack: contextlib.ExitStack) -> Engine:
        executor, program = self.executor, Program(graph, packed=self.packed)
        if isinstance(executor, ThreadPoolExecutor) and not self.clock.virtual:
            return ThreadPoolEngine(executor, program, self.threads)
        if executor is not None and not isinstance(executor, ThreadPoolExecutor):
            # A test on the virtual clock is refused what its service would be.
            image = await off_loop(self.clock, partial(image_of, graph))
            if isinstance(executor, Executor) and not self.clock.virtual:
                engine = ExecutorEngine(executor, bytes(image), self.packed, self.threads)
                engine.resize(self.engines)
                wanted = Future[None]()
                stack.enter_context(self.guard(engine))
                stack.callback(wanted.cancel)
                with _loading_elsewhere(repr(graph.name)):
                    await off_loop(self.clock, partial(engine.load_in_workers, wanted))
                return engine
        return local_engine(program, self.clock, self.threads)


@contextlib.contextmanager
def _loading_elsewhere(label: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, StateError, ValidationError):
        raise
    except Exception as error:
        raise ModelError(f"cannot load {label}: {error}") from error
