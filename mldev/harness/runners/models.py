"""A scenario's models, loaded and checked against its streams before anything runs."""

import functools
from typing import Any

import attrs
import numpy as np

from mldev.core.rules import Rules
from mldev.device.settings import LoadSettings
from mldev.graph import Graph
from mldev.harness.scenario import fields
from mldev.harness.scenario.specs import ModelSpec, Scenario
from mldev.loaders import load_graph
from mldev.tensor import TensorInfo


@attrs.frozen
class LoadedModel:
    spec: ModelSpec
    graph: Graph
    options: dict[str, Any]
    """Those for `Device.load`."""
    engines: int

    @property
    def settings(self) -> LoadSettings:
        return LoadSettings(**self.options)

    def rules(self, seed: int) -> Rules:
        return self.settings.rules(self.graph, seed, self.engines)


@attrs.frozen
class Loaded:
    """The models by name, the batches in each stream's ops, and each queue pair's share."""

    models: dict[str, LoadedModel]
    batches: list[int]
    queue_pairs: list[tuple[int, int]]
    """Weights and priorities."""


class GraphCache:
    """Loads each file once for all the points of a sweep."""

    def __init__(self) -> None:
        self._graphs: dict[object, Graph] = {}

    def load(self, spec: ModelSpec) -> Graph:
        if spec.source is None:
            return _graph_that_only_takes_time()
        key = spec.source, spec.backend, repr(spec.backend_options), spec.batched, spec.signature
        if key not in self._graphs:
            self._graphs[key] = load_graph(
                spec.source,
                spec.backend,
                spec.backend_options,
                state="reset",  # A step takes as long from the initial state as from any other.
                batched=spec.batched,
                signature=spec.signature,
            )
        return self._graphs[key]


@functools.cache
def _graph_that_only_takes_time() -> Graph:
    infos = [TensorInfo((1, 1), "uint8")]
    graph = Graph.from_function(np.copy, infos, infos, blocking=False, concurrent=True)
    return attrs.evolve(graph, independent_rows=True)


def load_models(scenario: Scenario, graphs: GraphCache) -> Loaded:
    models, device = {}, scenario.device
    shared = attrs.fields_dict(LoadSettings).keys() & attrs.fields_dict(ModelSpec).keys()
    for index, spec in enumerate(scenario.models):
        with fields.placed(f"models[{index}]"):
            options = {name: getattr(spec, name) for name in shared}
            options["timing"] = device.timing if spec.timing is None else spec.timing
            model = LoadedModel(spec, graphs.load(spec), options, device.engines)
            model.rules(scenario.seed)  # Refuses a range, a pin or a timing that does not fit.
            models[spec.name] = model
    batches = []
    for index, stream in enumerate(scenario.streams):
        model = models[stream.model]
        lowest, highest = model.settings.batch_range(model.graph)
        allowed = range(lowest, highest + 1, model.graph.batch_step)
        batches.append(stream.batches or allowed.start)
        if batches[-1] not in allowed:
            steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
            what = f"{allowed[0]} to {allowed[-1]}{steps}, which {stream.model!r} takes"
            raise fields.expected(f"streams[{index}].batches", what, stream.batches)
    weights = device.weights or [1] * device.queue_pairs
    priorities = device.priorities or [0] * device.queue_pairs
    return Loaded(models, batches, list(zip(weights, priorities, strict=True)))
