"""One step of an SVDF layer, with TFLite's arithmetic."""

from collections.abc import Sequence

import attrs
import numpy as np

from mldev.kernels.concat import joined
from mldev.kernels.jit.view import apply, fold
from mldev.kernels.layout import Function
from mldev.kernels.recurrent import Multiplier, Step, Weights, float_activation, scaled_sums
from mldev.kernels.tables import saturate
from mldev.tensor import Array, TensorInfo


@attrs.frozen(kw_only=True, eq=False)
class Svdf:
    """Each filter projects the input to one number, and weighs its last few over time."""

    input: TensorInfo
    state: TensorInfo
    output: TensorInfo
    feature_weights: Weights
    time_weights: Weights
    bias: Array
    activation: str | None
    multiplier: Multiplier


def svdf_step(layer: Svdf) -> Step:
    is_float, time = layer.input.dtype.kind == "f", layer.time_weights
    project = layer.multiplier([layer.feature_weights])
    to_state, to_output = _float_stages(layer) if is_float else _integer_stages(layer)
    batches, units = layer.output.shape
    weights = (time.as_floats() if is_float else time.value.astype(np.int32)).reshape(units, -1)

    def step(x: Array, state: Array) -> Sequence[Array]:
        parts = [apply(to_state, project(x))[..., np.newaxis]]
        if time.info.shape[1] > 1:
            parts.insert(0, state.reshape(-1, batches, *time.info.shape)[..., 1:])
        history = joined(parts, 3)
        by_unit = history.reshape(-1, batches, *weights.shape)
        sums = fold(np.add, weights.dtype.type(0), [3], by_unit, terms=lambda one: one * weights)
        return apply(to_output, sums[..., 0]), history.reshape(-1, *layer.state.shape)

    return step


def _float_stages(layer: Svdf) -> tuple[Function, Function]:
    activate = float_activation(layer.activation)
    return lambda features: features, lambda sums: activate(sums + layer.bias)


def _integer_stages(layer: Svdf) -> tuple[Function, Function]:
    """TFLite applies no activation here: the output's range stands for it."""
    source, state, output = layer.input, layer.state, layer.output
    feature, time = layer.feature_weights, layer.time_weights
    source_scale, state_scale, output_scale = (np.float32(t.scale) for t in (source, state, output))
    state_zero, output_zero = np.int32(state.zero_point), np.int32(output.zero_point)
    features = scaled_sums(
        source_scale * feature.scale / state_scale, feature.value, source.zero_point, 0
    )
    by_unit = time.value.reshape(output.shape[1], -1)
    units = scaled_sums(
        state_scale * time.scale / output_scale, by_unit, state.zero_point, layer.bias
    )

    def to_state(sums: Array) -> Array:
        # TFLite Micro clamps before it adds an 8-bit state's zero point, so the sum may wrap.
        codes: Array = saturate(features(sums), state.dtype) + state_zero
        return codes.astype(state.dtype)

    return to_state, lambda sums: saturate(units(sums) + output_zero, output.dtype)
