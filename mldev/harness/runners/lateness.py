"""How late a host wakes to send an op, on the virtual clock.

Ops that come due meanwhile are sent with that op, and so merge with it. For a model whose runs
are as short as a wake-up, this changes the sizes of its runs as well as its latency.
"""

import numpy as np

from mldev.harness.scenario.fields import NS
from mldev.harness.scenario.specs import Scenario
from mldev.tensor import Array
from mldev.timing import Table


class Lateness:
    """Draws from the `host` times of each stream's table. A real host is late by itself."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        timings = {model.name: model.timing or scenario.device.timing for model in scenario.models}
        self._choices = {
            index: np.rint(np.multiply(timing.host, NS)).astype(np.int64)
            for index, stream in enumerate(scenario.streams)
            if isinstance(timing := timings[stream.model], Table)
            and timing.host
            and scenario.clock == "virtual"
        }
        self._rng = np.random.default_rng([seed, 0, 2])

    def wake_times(self, arrivals: Array, streams: Array) -> Array:
        """When the host wakes for each arrival, if nothing wakes it sooner."""
        wakes = arrivals.copy() if self._choices else arrivals
        for index, choices in self._choices.items():
            own = np.flatnonzero(streams == index)
            wakes[own] += self._rng.choice(choices, own.size)
        return wakes

    def draw(self, stream: int) -> int:
        """The nanoseconds by which one wake-up is late."""
        choices = self._choices.get(stream)
        return 0 if choices is None else int(choices[self._rng.integers(choices.size)])
