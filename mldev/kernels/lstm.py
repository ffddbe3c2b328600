"""One step of an LSTM, with TFLite's arithmetic."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

import attrs
import numpy as np

from mldev.kernels.fixed_point import quantize_multiplier, rescale, rescaler, rounding_shift
from mldev.kernels.gates import ONE, logistic_table, saturate16, tanh_table
from mldev.kernels.jit.view import apply, fold
from mldev.kernels.layout import Function
from mldev.kernels.recurrent import Multiplier, Step, Weights, float_activation, scaled_sums
from mldev.kernels.tables import saturate, table_of
from mldev.kernels.transcendental import inverse_sqrt
from mldev.tensor import Array, TensorInfo

GATES = ("input", "forget", "cell", "output")
_GATE_SCALE = 2.0**-12  # An integer gate is in Q3.
_INT8, _INT16 = np.dtype(np.int8), np.dtype(np.int16)


@attrs.frozen(kw_only=True, eq=False)
class Lstm:
    """An LSTM's parameters. `parts` has those of its weights that it uses, by name."""

    parts: Mapping[str, Weights]
    input: TensorInfo
    output_state: TensorInfo
    cell_state: TensorInfo
    intermediates: Sequence[TensorInfo]
    activation: str | None
    cell_clip: float
    projection_clip: float
    time_major: bool
    multiplier: Multiplier

    @property
    def gates(self) -> Sequence[str]:
        """With no weights of its own, the input gate is what the forget gate leaves."""
        return GATES if "input_to_input_weights" in self.parts else GATES[1:]

    @property
    def is_normalized(self) -> bool:
        return "forget_layer_norm_weights" in self.parts


class _Arithmetic(Protocol):
    """The stages of a step. All but `normalize` work element by element."""

    def gate(self, name: str, from_input: Array, from_output: Array, cell: Array) -> Array:
        """A gate before its activation, from its two products."""

    def normalize(self, name: str, gate: Array) -> Array: ...

    def next_cell(self, cell: Array, candidate: Array, forget: Array, *admit: Array) -> Array: ...

    def hidden(self, gate: Array, cell: Array) -> Array: ...

    def projected(self, product: Array) -> Array: ...


def lstm_step(lstm: Lstm) -> Step:
    """The step takes views, unless the layer is an integer one with a layer norm."""
    stages: _Arithmetic = _Float(lstm) if lstm.input.dtype.kind == "f" else _Integer(lstm)
    from_input, from_output = (
        lstm.multiplier([lstm.parts[f"{source}_to_{gate}_weights"] for gate in lstm.gates])
        for source in ("input", "recurrent")
    )
    projection = lstm.parts.get("projection_weights")
    project, cells = projection and lstm.multiplier([projection]), lstm.cell_state.shape[1]

    def step(x: Array, output: Array, cell: Array) -> Sequence[Array]:
        products = from_input(x), from_output(output)

        def gate(name: str, cell: Array) -> Array:
            first = lstm.gates.index(name) * cells
            own = (product[..., first : first + cells] for product in products)
            values: Array = apply(partial(stages.gate, name), *own, cell)
            return stages.normalize(name, values) if lstm.is_normalized else values

        cell = apply(stages.next_cell, cell, *(gate(name, cell) for name in lstm.gates[-2::-1]))
        output = apply(stages.hidden, gate("output", cell), cell)
        if project:
            output = apply(stages.projected, project(output))
        return output, cell

    return step


def _limited(x: Array, limit: float) -> Array:
    """A limit of 0 is none."""
    return x.clip(x.dtype.type(-limit), x.dtype.type(limit)) if limit > 0 else x


def _logistic(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


class _Float:
    def __init__(self, lstm: Lstm) -> None:
        self._lstm, self._squash = lstm, float_activation(lstm.activation)
        self._vectors = {name: w.as_floats() for name, w in lstm.parts.items() if w.info.rank == 1}

    def gate(self, name: str, from_input: Array, from_output: Array, cell: Array) -> Array:
        x: Array = from_input + from_output
        if (peephole := self._vectors.get(f"cell_to_{name}_weights")) is not None:
            x = x + cell * peephole
        return x if self._lstm.is_normalized else x + self._vectors[f"{name}_gate_bias"]

    def normalize(self, name: str, gate: Array) -> Array:
        gain, bias = self._vectors[f"{name}_layer_norm_weights"], self._vectors[f"{name}_gate_bias"]
        count, zero = np.float32(gate.shape[-1]), np.float32(0)
        centred = apply(lambda x, total: x - total / count, gate, fold(np.add, zero, [2], gate))
        squares = fold(np.add, zero, [2], centred, terms=np.square)
        normal: Array = apply(
            lambda x, squares: x / np.sqrt(squares / count + 1e-8) * gain + bias, centred, squares
        )
        return normal

    def next_cell(self, cell: Array, candidate: Array, forget: Array, *admit: Array) -> Array:
        kept = _logistic(forget)
        admitted = _logistic(*admit) if admit else 1 - kept
        return _limited(kept * cell + admitted * self._squash(candidate), self._lstm.cell_clip)

    def hidden(self, gate: Array, cell: Array) -> Array:
        hidden: Array = _logistic(gate) * self._squash(cell)
        return hidden

    def projected(self, product: Array) -> Array:
        biased = product + self._vectors.get("projection_bias", 0)
        return _limited(biased, self._lstm.projection_clip)


class _Integer:
    """8-bit data and weights, with 16-bit gates and cell state. Scales combine in float32."""

    def __init__(self, lstm: Lstm) -> None:
        self._lstm, self._hidden = lstm, lstm.intermediates[4]
        self._cell_exponent = round(np.log2(lstm.cell_state.scale))
        self._logistic, self._tanh = table_of(logistic_table()), table_of(tanh_table(3))
        self._tanh_of_cell = table_of(tanh_table(15 + self._cell_exponent))
        self._to_hidden = rescaler(*quantize_multiplier(np.float32(2.0**-30 / self._hidden.scale)))
        self._terms = {name: self._gate_terms(name) for name in lstm.gates}

    def gate(self, name: str, from_input: Array, from_output: Array, cell: Array) -> Array:
        first, *others = self._terms[name]
        x = saturate16(first(from_input))
        for term, source in zip(others, (from_output, cell), strict=False):
            x = saturate16(x + term(source))
        return x.astype(np.int16)

    def normalize(self, name: str, gate: Array) -> Array:
        """It works with 10 more bits of resolution."""
        gain, bias = (self._lstm.parts[f"{name}_{n}"] for n in ("layer_norm_weights", "gate_bias"))
        x, count = gate.astype(np.int64), gate.shape[-1]
        mean = _divide(x.sum(-1, keepdims=True) * 2**10, count)
        variance = _divide((x * x).sum(-1, keepdims=True) * (2**20 // count) - mean * mean, 2**20)
        variance[variance < 1] = max(1, int(10_000 * gain.scale))
        normal = rescale(x * 2**10 - mean, *inverse_sqrt(variance))
        weighted = rounding_shift((normal * gain.value + bias.value).astype(np.int32), 10)
        multiplier, exponent = quantize_multiplier(gain.scale)
        return saturate(rescale(weighted, multiplier, exponent + 12), _INT16)

    def next_cell(self, cell: Array, candidate: Array, forget: Array, *admit: Array) -> Array:
        keep = self._logistic(forget).astype(np.int32)
        take = self._logistic(*admit).astype(np.int32) if admit else ONE - keep
        kept = rounding_shift(keep * cell, 15)
        taken = rounding_shift(take * self._tanh(candidate), 30 + self._cell_exponent)
        limit = _in_steps(self._lstm.cell_clip, self._lstm.cell_state)
        return _limited(saturate(kept + taken, _INT16), limit)

    def hidden(self, gate: Array, cell: Array) -> Array:
        steps = self._to_hidden(self._logistic(gate).astype(np.int32) * self._tanh_of_cell(cell))
        return saturate(steps + np.int32(self._hidden_zero_point), _INT8)

    def projected(self, product: Array) -> Array:
        lstm, state = self._lstm, self._lstm.output_state
        weights, bias = lstm.parts["projection_weights"], lstm.parts.get("projection_bias")
        ratio = weights.scale * np.float32(self._hidden.scale) / np.float32(state.scale)
        scale = scaled_sums(
            ratio, weights.value, self._hidden_zero_point, bias.value if bias else 0
        )
        codes = saturate(scale(product) + np.int32(state.zero_point), _INT8)
        return _limited(codes, _in_steps(lstm.projection_clip, state))

    @property
    def _hidden_zero_point(self) -> int:
        """Before a projection, TFLite gives it the other sign."""
        return self._hidden.zero_point * (-1 if "projection_weights" in self._lstm.parts else 1)

    def _gate_terms(self, name: str) -> list[Function]:
        """What the two products and any peephole add to a gate, on that gate's scale."""
        lstm = self._lstm
        scale = lstm.intermediates[GATES.index(name)].scale if lstm.is_normalized else _GATE_SCALE
        bias = 0 if lstm.is_normalized else lstm.parts[f"{name}_gate_bias"].value
        terms = []
        for kind, source, own_bias in (
            ("input", lstm.input, bias),
            ("recurrent", lstm.output_state, 0),
        ):
            weights = lstm.parts[f"{kind}_to_{name}_weights"]
            ratio = weights.scale * np.float32(source.scale) / np.float32(scale)
            terms.append(scaled_sums(ratio, weights.value, source.zero_point, own_bias))
        if peephole := lstm.parts.get(f"cell_to_{name}_weights"):
            terms.append(self._peephole(peephole, scale))
        return terms

    def _peephole(self, weights: Weights, gate_scale: float) -> Function:
        # TFLite reads the cells in rows of the output's size, which a projection shortens. With
        # time first, those rows run on from one batch into the next.
        lstm = self._lstm
        (batches, outputs), cells = lstm.output_state.shape, lstm.cell_state.shape[1]
        spread = np.zeros((batches if lstm.time_major else 1, cells), np.int32)
        spread.flat[: len(spread) * outputs] = weights.value[:outputs]
        ratio = np.float32(2.0**self._cell_exponent * weights.info.scale / gate_scale)
        scale = rescaler(*quantize_multiplier(ratio))
        return lambda cell: scale(cell * spread)


def _in_steps(limit: float, info: TensorInfo) -> int:
    return int(min(float(np.float32(limit) / np.float32(info.scale)), np.iinfo(info.dtype).max))


def _divide(x: Array, divisor: int) -> Array:
    """C's division, toward zero."""
    quotient: Array = np.sign(x) * (np.abs(x) // divisor)
    return quotient
