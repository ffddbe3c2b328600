"""A scenario's models, loaded and checked against its streams before anything runs."""

import functools

import attrs
import numpy as np

from mldev.core.work import ModelSlot
from mldev.device.catalog import LoadSettings
from mldev.graph import Graph
from mldev.harness.scenario import fields
from mldev.harness.scenario.reader import placed
from mldev.harness.scenario.specs import ModelSpec, Scenario
from mldev.loaders import load_graph
from mldev.tensor import TensorInfo


@attrs.frozen
class LoadedModel:
    spec: ModelSpec
    graph: Graph
    settings: LoadSettings

    def slot(self, seed: int) -> ModelSlot:
        return self.settings.slot(self.graph, seed)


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
            settings = LoadSettings(
                name=spec.name,
                min_batches=spec.min_batches,
                max_batches=spec.max_batches,
                merge=spec.merge,
                max_wait=spec.max_wait,
                timing=scenario.device.timing if spec.timing is None else spec.timing,
            )
            models[spec.name] = LoadedModel(spec, graphs.load(spec), settings)
            models[spec.name].slot(scenario.seed)  # Refuses a range or timing that does not fit.
    batches = []
    for index, stream in enumerate(scenario.streams):
        model = models[stream.model]
        lowest, highest = model.settings.batch_range(step := model.graph.batch_step)
        allowed = range(lowest, highest + 1, step)
        batches.append(stream.batches or allowed.start)
        if batches[-1] not in allowed:
            steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
            what = f"{allowed[0]} to {allowed[-1]}{steps}, which {stream.model!r} takes"
            raise fields.expected(f"streams[{index}].batches", what, stream.batches)
    return Loaded(models, batches)
