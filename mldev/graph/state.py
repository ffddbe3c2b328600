"""What a model remembers from one step of a stream to the next."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar

import attrs
import numpy as np

from mldev.descriptors.memcopy import fits
from mldev.errors import ErrorCode, OpError, ValidationError
from mldev.graph.boundary import joined_shape
from mldev.graph.function import Run
from mldev.tensor import Array, TensorInfo

StateOption: TypeAlias = Literal["reset"] | Mapping[str, str] | None
Stepped: TypeAlias = tuple[Sequence[Array], list[Any]]
"""A run's outputs, and the new state of each of its ops."""

_Output = TypeVar("_Output")


class GraphState(Protocol):
    """Runs steps of a stateful graph. The states are opaque, and the caller keeps them."""

    @property
    def revocable(self) -> bool:
        """A step leaves the given states untouched. If not, never merge it or run it again."""

    def step(self, inputs: Sequence[Array], groups: int, states: Sequence[Any]) -> Any:
        """Like `Graph.run`, but it gives `Stepped`, and is a coroutine where `run` is one.

        `states` has one value for each op of the run, or None for the initial state. Each op has
        `groups // len(states)` groups. A new state owns its memory.
        """


@attrs.frozen(eq=False)
class Feedback:
    """An output that is an input of the next step. Both are given by position."""

    input: int
    output: int
    info: TensorInfo
    initial: Array
    """The value of one group."""


def mapped_feedback(
    mapping: object, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> list[Feedback]:
    """Check a user's mapping of input names to output names."""
    if not isinstance(mapping, Mapping):
        raise ValidationError(
            f'state: expected "reset" or a mapping of input names to output names, got {mapping!r}'
        )
    loops = []
    for input_name, output_name in mapping.items():
        taker = _position(input_name, inputs, "input")
        giver = _position(output_name, outputs, "output")
        taken, given = inputs[taker], outputs[giver]
        if taken.replace(shape=()) != given.replace(shape=()) or not fits(given.shape, taken.shape):
            raise ValidationError(
                f"state: input {input_name!r} ({spell(taken)}) does not match "
                f"output {output_name!r} ({spell(given)})"
            )
        zeros = np.zeros([1 if size is None else size for size in taken.shape], taken.dtype)
        loops.append(Feedback(taker, giver, taken, zeros))
    return loops


def _position(name: object, infos: Sequence[TensorInfo], role: str) -> int:
    names = [info.name for info in infos]
    if name not in names:
        raise ValidationError(f"state: expected one of the {role}s {names}, got {name!r}")
    return names.index(name)


def spell(info: TensorInfo) -> str:
    return (
        f"{info}, scale {info.scale:g}, zero point {info.zero_point}" if info.scales else f"{info}"
    )


class TensorState:
    """State that is held in tensors, which it adds to a run's inputs and takes from its outputs.

    One op's state is a tuple: an array for each loop, and then its state in `inner`, which is
    whatever the graph already kept.
    """

    def __init__(
        self,
        loops: Sequence[Feedback],
        run: Run,
        inner: GraphState | None,
        *,
        is_async: bool,
    ) -> None:
        self.revocable = inner is None or inner.revocable
        self._loops = sorted(loops, key=lambda loop: loop.input)
        self._hidden_outputs = {loop.output for loop in loops}
        self._run, self._inner = run, inner
        self._is_async = is_async

    def step(self, inputs: Sequence[Array], groups: int, states: Sequence[Any]) -> Any:
        inputs, kept = self.unfold(inputs, groups, states)
        inner = self._inner
        result = self._run(inputs, groups) if inner is None else inner.step(inputs, groups, kept)

        def fold(result: Any) -> Stepped:
            outputs, moved = (result, kept) if inner is None else result
            parts = [
                self._cut(loop, outputs[loop.output], groups, len(kept)) for loop in self._loops
            ]
            return self.shown(outputs), list(zip(*parts, moved, strict=True))

        return self._then(result, fold)

    def run(self, inputs: Sequence[Array], groups: int) -> Any:
        """Run every group from the initial state."""
        return self._then(self._run(self.unfold(inputs, groups, [None])[0], groups), self.shown)

    def unfold(
        self, inputs: Sequence[Array], groups: int, states: Sequence[Any]
    ) -> tuple[list[Array], Sequence[Any]]:
        """The inputs with the state's tensors among them, and each op's inner state."""
        if any(state is None for state in states):
            each = groups // len(states)
            initial = (*(_joined([loop.initial] * each) for loop in self._loops), None)
            states = [initial if state is None else state for state in states]
        *columns, kept = zip(*states, strict=True)
        whole = list(inputs)
        for loop, column in zip(self._loops, columns, strict=True):
            whole.insert(loop.input, _joined(column))
        return whole, kept

    def shown(self, outputs: Sequence[_Output]) -> list[_Output]:
        """Those that are not state."""
        return [one for at, one in enumerate(outputs) if at not in self._hidden_outputs]

    def _cut(self, loop: Feedback, value: Array, groups: int, nb_ops: int) -> list[Array]:
        expected = joined_shape(loop.info.shape, groups)
        if not fits(value.shape, expected):
            raise OpError(
                ErrorCode.INVALID_OUTPUT,
                f"state {loop.info.name!r}: expected shape {expected}, got {value.shape}",
            )
        if nb_ops == 1:
            return [value.copy()]
        return [part.copy() for part in value.reshape(nb_ops, -1, *value.shape[1:])]

    def _then(self, result: Any, finish: Any) -> Any:
        async def awaited() -> Any:
            return finish(await result)

        return awaited() if self._is_async else finish(result)


def _joined(parts: Sequence[Array]) -> Array:
    whole = parts[0].view() if len(parts) == 1 else np.concatenate(parts)
    whole.flags.writeable = False
    return whole
