"""A scenario's models, loaded and checked against its streams before anything runs."""

import functools
from typing import Any

import attrs
import numpy as np

from mldev import timing
from mldev.core.work import ModelSlot
from mldev.device.catalog import LoadSettings
from mldev.graph import Graph
from mldev.harness import fields
from mldev.harness.reader import placed
from mldev.harness.scenario import ModelSpec, Scenario
from mldev.loaders import load_graph
from mldev.tensor import TensorInfo


@attrs.frozen
class LoadedModel:
    spec: ModelSpec
    graph: Graph
    min_batches: int
    max_batches: int
    merge: bool
    timing: timing.Timing | None

    def slot(self, seed: int) -> ModelSlot:
        """What the scheduler needs of it."""
        sizes: dict[str, Any] = {"min_batches": self.min_batches, "max_batches": self.max_batches}
        name, graph = self.spec.name, self.graph
        slot = ModelSlot(
            name=name, merge=self.merge, max_wait=fields.to_ns(self.spec.max_wait), **sizes
        )
        if self.timing is not None:
            slot.timing = timing.bind(
                self.timing,
                name=name,
                batch_step=graph.batch_step,
                costs=graph.costs,
                seed=seed,
                **sizes,
            )
        return slot


@attrs.frozen
class Loaded:
    """The models by name, and the batches in each stream's ops."""

    models: dict[str, LoadedModel]
    batches: list[int]


class GraphCache:
    """Loads each file once for all the points of a sweep."""

    def __init__(self) -> None:
        self._graphs: dict[object, Graph] = {}

    def load(self, spec: ModelSpec) -> Graph:
        if spec.source is None:
            return _graph_that_only_takes_time()
        key = spec.source, spec.backend, repr(spec.backend_options)
        if key not in self._graphs:
            self._graphs[key] = load_graph(spec.source, spec.backend, spec.backend_options)
        return self._graphs[key]


@functools.cache
def _graph_that_only_takes_time() -> Graph:
    infos = [TensorInfo((1, 1), "uint8")]
    graph = Graph.from_function(np.copy, infos, infos, blocking=False, concurrent=True)
    return attrs.evolve(graph, independent_rows=True)


def load_models(scenario: Scenario, graphs: GraphCache) -> Loaded:
    models = {}
    for index, spec in enumerate(scenario.models):
        with placed(f"models[{index}]"):
            graph = graphs.load(spec)
            settings = LoadSettings(min_batches=spec.min_batches, max_batches=spec.max_batches)
            low, high = settings.batch_range(graph.batch_step)
            merge = graph.independent_rows if spec.merge is None else spec.merge
            own_timing = scenario.device.timing if spec.timing is None else spec.timing
            models[spec.name] = LoadedModel(spec, graph, low, high, merge, own_timing)
            models[spec.name].slot(scenario.seed)  # Refuses a timing that does not fit.
    batches = []
    for index, stream in enumerate(scenario.streams):
        model = models[stream.model]
        allowed = range(model.min_batches, model.max_batches + 1, model.graph.batch_step)
        batches.append(stream.batches or allowed.start)
        if batches[-1] not in allowed:
            steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
            what = f"{allowed[0]} to {allowed[-1]}{steps}, which {stream.model!r} takes"
            raise fields.expected(f"streams[{index}].batches", what, stream.batches)
    return Loaded(models, batches)
