"""Layers that carry state from step to step: the LSTM and SVDF, with TFLite's arithmetic.

A state comes as an input and leaves as an output, so each sample has its own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import attrs
import numpy as np

from mldev.kernels.fixed_point import (
    ACTIVATION_BOUNDS,
    quantize_multiplier,
    rescale,
    rounding_shift,
)
from mldev.kernels.gates import ONE, logistic_table, saturate16, tanh_table
from mldev.kernels.layout import Function
from mldev.kernels.transcendental import inverse_sqrt
from mldev.tensor import Array, TensorInfo

GATES = ("input", "forget", "cell", "output")
_GATE_SCALE = 2.0**-12  # An integer gate is in Q3.


class Weights(NamedTuple):
    info: TensorInfo
    value: Array

    @property
    def scale(self) -> np.float32:
        return np.float32(self.info.scale)

    def as_floats(self) -> Array:
        """Old converters call a hybrid layer's signed codes uint8."""
        if self.info.dtype.kind == "f":
            return self.value
        floats: Array = self.value.view(np.int8) * self.scale
        return floats


Multiplier: TypeAlias = Callable[[Sequence[Weights]], Function]
"""Prepares the product of a last axis with these matrices, whose results it puts side by side."""


def _logistic(x: Array) -> Array:
    result: Array = 1 / (1 + np.exp(-x))
    return result


def _activation(name: str | None) -> Function:
    if name == "tanh":
        return np.tanh
    low, high = np.array(ACTIVATION_BOUNDS[name], np.float32)
    return lambda x: x.clip(low, high)


def _limited(x: Array, limit: float) -> Array:
    """A limit of 0 is none."""
    return np.minimum(np.maximum(x, -limit), limit) if limit > 0 else x


def _rescaler(ratio: Array | np.float32) -> Function:
    multiplier, exponent = quantize_multiplier(ratio)
    return lambda x: rescale(x, multiplier, exponent)


def _integer_product(
    multiplier: Multiplier, matrices: Sequence[Weights], zero_point: int, bias: Array | int = 0
) -> Function:
    """The sums of `(x - zero_point) * weights`, and the bias."""
    product = multiplier(matrices)
    offset = bias - zero_point * np.concatenate([one.value.sum(1, np.int64) for one in matrices])
    return lambda x: product(x) + offset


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

    def of_gates(self, pattern: str) -> list[Weights]:
        return [self.parts[pattern.format(gate)] for gate in self.gates]

    def by_gate(self, sums: Array) -> dict[str, Array]:
        cells = self.cell_state.shape[-1]
        return {
            gate: sums[..., at * cells : (at + 1) * cells] for at, gate in enumerate(self.gates)
        }


class _Cell(Protocol):
    def from_input(self, x: Array) -> Array:
        """The input's share of every gate, for all steps at once."""

    def step(self, driven: Array, output: Array, cell: Array) -> tuple[Array, Array]:
        """The next output and cell state."""


def sequence_lstm(lstm: Lstm) -> Callable[..., Sequence[Array]]:
    """Takes the input and the two states. Gives every step's output, and the last states."""
    unit: _Cell = _FloatCell(lstm) if lstm.input.dtype.kind == "f" else _IntegerCell(lstm)
    time_axis = 1 if lstm.time_major else 2

    def run(x: Array, output: Array, cell: Array, *weights: Array) -> Sequence[Array]:
        outputs = []
        for driven in np.moveaxis(unit.from_input(x), time_axis, 0):
            output, cell = unit.step(driven, output, cell)
            outputs.append(output)
        return np.stack(outputs, time_axis), output, cell

    return run


class _FloatCell:
    """Its products are hybrid if the weights are 8-bit."""

    def __init__(self, lstm: Lstm) -> None:
        self._lstm, parts = lstm, lstm.parts
        self.from_input = lstm.multiplier(lstm.of_gates("input_to_{}_weights"))
        self._from_output = lstm.multiplier(lstm.of_gates("recurrent_to_{}_weights"))
        projection = parts.get("projection_weights")
        self._project = projection and lstm.multiplier([projection])
        self._vectors = {name: one.as_floats() for name, one in parts.items() if one.info.rank == 1}
        self._squash = _activation(lstm.activation)

    def step(self, driven: Array, output: Array, cell: Array) -> tuple[Array, Array]:
        lstm = self._lstm
        sums = lstm.by_gate(driven + self._from_output(output))
        keep = _logistic(self._gate("forget", sums, cell))
        admit = _logistic(self._gate("input", sums, cell)) if "input" in sums else 1 - keep
        cell = keep * cell + admit * self._squash(self._gate("cell", sums, cell))
        cell = _limited(cell, lstm.cell_clip)
        output = _logistic(self._gate("output", sums, cell)) * self._squash(cell)
        if self._project:
            output = self._project(output) + self._vectors.get("projection_bias", 0)
            output = _limited(output, lstm.projection_clip)
        return output, cell

    def _gate(self, gate: str, sums: Mapping[str, Array], cell: Array) -> Array:
        x = sums[gate]
        if (peephole := self._vectors.get(f"cell_to_{gate}_weights")) is not None:
            x = x + peephole * cell
        if (gain := self._vectors.get(f"{gate}_layer_norm_weights")) is not None:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-8) * gain
        biased: Array = x + self._vectors[f"{gate}_gate_bias"]
        return biased


class _IntegerCell:
    """8-bit data and weights, with 16-bit gates and cell state. Scales combine in float32."""

    def __init__(self, lstm: Lstm) -> None:
        self._lstm, parts = lstm, lstm.parts
        self._normalized = "forget_layer_norm_weights" in parts
        self._gate_scales = {
            gate: np.float32(info.scale if self._normalized else _GATE_SCALE)
            for gate, info in zip(GATES, lstm.intermediates, strict=False)
        }
        biases = np.concatenate([one.value for one in lstm.of_gates("{}_gate_bias")])
        self.from_input = self._shares("input", lstm.input, 0 if self._normalized else biases)
        self._from_output = self._shares("recurrent", lstm.output_state, 0)
        self._cell_exponent = round(np.log2(lstm.cell_state.scale))
        self._cell_clip = _in_steps(lstm.cell_clip, lstm.cell_state)
        self._peepholes = {
            gate: self._peephole(gate, weights)
            for gate in lstm.gates
            if (weights := parts.get(f"cell_to_{gate}_weights"))
        }
        self._logistic, self._tanh = logistic_table().take, tanh_table(3).take
        self._tanh_of_cell = tanh_table(15 + self._cell_exponent).take
        self._to_output = self._output_stage(lstm.intermediates[4])

    def step(self, driven: Array, output: Array, cell: Array) -> tuple[Array, Array]:
        sums = self._lstm.by_gate(saturate16(saturate16(driven) + self._from_output(output)))
        keep = self._logistic(self._gate("forget", sums, cell))
        admit = self._logistic(self._gate("input", sums, cell)) if "input" in sums else ONE - keep
        candidate = self._tanh(self._gate("cell", sums, cell))
        kept = rounding_shift(_wide_product(keep, cell), 15)
        admitted = rounding_shift(_wide_product(admit, candidate), 30 + self._cell_exponent)
        cell = _limited(saturate16(kept + admitted), self._cell_clip).astype(np.int16)
        gate = self._logistic(self._gate("output", sums, cell))
        return self._to_output(_wide_product(gate, self._tanh_of_cell(cell))), cell

    def _shares(self, kind: str, source: TensorInfo, bias: Array | int) -> Function:
        """What `source` adds to each gate, on that gate's scale."""
        lstm = self._lstm
        matrices = lstm.of_gates(f"{kind}_to_{{}}_weights")
        sums = _integer_product(lstm.multiplier, matrices, source.zero_point, bias)
        ratios = [
            weights.scale * np.float32(source.scale) / self._gate_scales[gate]
            for gate, weights in zip(lstm.gates, matrices, strict=True)
        ]
        to_gates = _rescaler(np.repeat(ratios, lstm.cell_state.shape[-1]))
        return lambda x: to_gates(sums(x))

    def _peephole(self, gate: str, weights: Weights) -> Function:
        # TFLite reads the cells in rows of the output's size, which a projection shortens. With
        # time first, those rows run on from one batch into the next.
        lstm = self._lstm
        (batches, outputs), cells = lstm.output_state.shape, lstm.cell_state.shape[1]
        spread = np.zeros((batches if lstm.time_major else 1, cells), np.int64)
        spread.flat[: len(spread) * outputs] = weights.value[:outputs]
        ratio = 2.0**self._cell_exponent * weights.info.scale / float(self._gate_scales[gate])
        to_gate = _rescaler(np.float32(ratio))
        return lambda cell: to_gate(spread * cell)

    def _output_stage(self, hidden: TensorInfo) -> Function:
        lstm, state = self._lstm, self._lstm.output_state
        to_hidden = _rescaler(np.float32(2.0**-30 / hidden.scale))
        weights, bias = map(lstm.parts.get, ("projection_weights", "projection_bias"))
        if weights is None:
            return lambda x: _saturate8(to_hidden(x) + hidden.zero_point)
        # Before a projection, TFLite gives the zero point the other sign.
        offset = 0 if bias is None else bias.value
        sums = _integer_product(lstm.multiplier, [weights], -hidden.zero_point, offset)
        to_state = _rescaler(weights.scale * np.float32(hidden.scale) / np.float32(state.scale))
        limit = _in_steps(lstm.projection_clip, state)

        def project(x: Array) -> Array:
            codes = _saturate8(to_hidden(x) - hidden.zero_point)
            return _limited(_saturate8(to_state(sums(codes)) + state.zero_point), limit)

        return project

    def _gate(self, gate: str, sums: Mapping[str, Array], cell: Array) -> Array:
        x, parts = sums[gate], self._lstm.parts
        if gate in self._peepholes:
            x = saturate16(x + self._peepholes[gate](cell))
        if self._normalized:
            x = _normalize(x, parts[f"{gate}_layer_norm_weights"], parts[f"{gate}_gate_bias"].value)
        return x


def _wide_product(a: Array, b: Array) -> Array:
    product: Array = np.multiply(a, b, dtype=np.int64)
    return product


def _saturate8(x: Array) -> Array:
    clamped: Array = np.minimum(np.maximum(x, -128), 127)
    return clamped.astype(np.int8)


def _in_steps(limit: float, info: TensorInfo) -> int:
    return int(min(float(np.float32(limit) / np.float32(info.scale)), np.iinfo(info.dtype).max))


def _divide(x: Array, divisor: int) -> Array:
    """C's division, toward zero."""
    quotient: Array = np.sign(x) * (np.abs(x) // divisor)
    return quotient


def _normalize(x: Array, gain: Weights, bias: Array) -> Array:
    """An integer layer norm, with 10 more bits of resolution inside."""
    count = x.shape[-1]
    mean = _divide(x.sum(-1, keepdims=True) * 2**10, count)
    variance = _divide((x * x).sum(-1, keepdims=True) * (2**20 // count) - mean * mean, 2**20)
    variance[variance < 1] = max(1, int(10_000 * gain.scale))
    normal = rescale(x * 2**10 - mean, *inverse_sqrt(variance))
    weighted = rounding_shift((normal * gain.value + bias).astype(np.int32), 10)
    multiplier, exponent = quantize_multiplier(gain.scale)
    return saturate16(rescale(weighted, multiplier, exponent + 12))


@attrs.frozen(kw_only=True, eq=False)
class Svdf:
    """Each filter projects the input to one number, and weighs its last few over time."""

    input: TensorInfo
    state: TensorInfo
    output: TensorInfo
    feature_weights: Weights
    time_weights: Weights
    bias: Array | int
    activation: str | None
    multiplier: Multiplier


def svdf(layer: Svdf) -> Callable[..., Sequence[Array]]:
    """Takes the input and the state. Gives the output, and the next state."""
    is_float = layer.input.dtype.kind == "f"
    features, finish = _float_svdf(layer) if is_float else _integer_svdf(layer)
    (batches, units), (filters, memory) = layer.output.shape, layer.time_weights.info.shape
    weights = layer.time_weights.as_floats() if is_float else layer.time_weights.value
    weights = weights.astype(np.float32 if is_float else np.int64).reshape(units, -1)

    def run(x: Array, state: Array, *constants: Array) -> Sequence[Array]:
        history = np.empty((max(len(x), len(state)), batches, filters, memory), state.dtype)
        history[..., :-1] = state.reshape(-1, batches, filters, memory)[..., 1:]
        history[..., -1] = features(x)
        sums = (history.reshape(-1, batches, *weights.shape) * weights).sum(-1)
        return finish(sums), history.reshape(-1, *layer.state.shape)

    return run


def _float_svdf(layer: Svdf) -> tuple[Function, Function]:
    activate = _activation(layer.activation)
    return layer.multiplier([layer.feature_weights]), lambda sums: activate(sums + layer.bias)


def _integer_svdf(layer: Svdf) -> tuple[Function, Function]:
    """TFLite applies no activation here: the output's range stands for it."""
    source, state, output = layer.input, layer.state, layer.output
    source_scale, state_scale, output_scale = (np.float32(t.scale) for t in (source, state, output))
    sums = _integer_product(layer.multiplier, [layer.feature_weights], source.zero_point)
    to_state = _rescaler(source_scale * layer.feature_weights.scale / state_scale)
    to_output = _rescaler(state_scale * layer.time_weights.scale / output_scale)
    codes, by_unit = np.iinfo(state.dtype), layer.time_weights.value.reshape(output.shape[1], -1)
    offset = layer.bias - state.zero_point * by_unit.sum(1, np.int64)

    def features(x: Array) -> Array:
        # TFLite Micro clamps before it adds an 8-bit state's zero point, so the sum may wrap.
        clamped = to_state(sums(x)).clip(codes.min, codes.max)
        return np.asarray(clamped + state.zero_point).astype(state.dtype)

    return features, lambda total: _saturate8(to_output(total + offset) + output.zero_point)
