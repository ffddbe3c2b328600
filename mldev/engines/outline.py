"""What a device needs to know of a graph that only its child processes have loaded."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from mldev.engines.resident import image_of
from mldev.graph import Graph
from mldev.tensor import Array

_CODE = ("network", "run", "function", "state")  # And the private fields.


@attrs.frozen(eq=False)
class Outline:
    image: bytes
    facts: dict[str, Any] | None
    """The graph's fields but for its code. None for mldev's own kernels, which crash nobody."""
    stateful: bool

    @classmethod
    def of(cls, graph: Graph) -> "Outline":
        names = [name for name in attrs.fields_dict(Graph) if name not in _CODE and name[0] != "_"]
        facts = {name: getattr(graph, name) for name in names}
        image = bytes(image_of(graph))
        return cls(image, None if graph.backend == "native" else facts, graph.state is not None)

    def graph(self) -> Graph:
        """It loads its runtime into this process only if someone calls it here."""
        real: Callable[[], Graph] = functools.cache(functools.partial(pickle.loads, self.image))
        if (facts := self.facts) is None:
            return real()
        shell = Graph.from_function(
            lambda *arrays: tuple(real().run(arrays, 1)),
            facts["input_infos"],
            facts["output_infos"],
            name=facts["name"],
        )
        return attrs.evolve(
            shell,
            **facts,
            run=lambda inputs, groups: real().run(inputs, groups),
            state=_StateElsewhere(real) if self.stateful else None,
            rebuild=lambda weights: real().with_params(weights[0]),
            recipe=functools.partial(_remade, self.image),
        )


def _remade(image: bytes, batched: bool) -> Graph:
    graph: Graph = pickle.loads(image)
    return graph.with_options(batched=batched)


@attrs.frozen
class _StateElsewhere:
    real: Callable[[], Any]
    revocable: bool = True

    def step(self, inputs: Sequence[Array], groups: int, states: Sequence[Any]) -> Any:
        return self.real().state.step(inputs, groups, states)
