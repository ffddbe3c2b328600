"""The statistics of a function, over all the models that it is and has been."""

import contextlib
from collections.abc import Iterator

import attrs

from mldev.device.model import Model
from mldev.device.statistics import ModelStats, combined
from mldev.graph.locks import ProcessLock


class Tally:
    """Its counts only grow, as a metrics system expects. Any thread may use it."""

    def __init__(self) -> None:
        self.models: tuple[Model, ...] = ()
        self._past = combined([])
        self._lock = ProcessLock()

    @contextlib.contextmanager
    def counting(self, model: Model) -> Iterator[None]:
        with self._lock.current:
            self.models += (model,)
        try:
            yield
        finally:
            with self._lock.current:
                self.models = tuple(each for each in self.models if each is not model)
                last = attrs.evolve(model.stats(), waiting=0, queued=0, running=0, stuck=0)
                self._past = combined([self._past, last])

    def stats(self) -> ModelStats:
        with self._lock.current:
            return combined([self._past, *(model.stats() for model in self.models)])
