"""cker's two concatenation kernels."""

from collections.abc import Sequence

import attrs
import numpy as np

from mldev.errors import ValidationError
from mldev.kernels.fixed_point import round_away
from mldev.tensor import Array


@attrs.frozen
class ConcatenationParams:
    """`axis` may be negative, and `inputs_count` defaults to the number of inputs given.

    Only `concatenation_with_scaling` reads the scales and zero points.
    """

    axis: int = 0
    input_zeropoint: Sequence[int] = ()
    input_scale: Sequence[float] = ()
    inputs_count: int | None = None
    output_zeropoint: int = 0
    output_scale: float = 1.0


def joined_shape(shapes: Sequence[tuple[int, ...]], axis: int) -> tuple[int, ...]:
    """The shape of the concatenation. Raises `ValidationError` if there is none."""
    if not shapes:
        raise ValidationError("expected at least 1 input, got 0")
    first = shapes[0]
    if not isinstance(axis, int | np.integer) or not -len(first) <= axis < len(first):
        raise ValidationError(f"axis {axis!r} is out of range for rank {len(first)}")
    axis %= len(first)
    before, after = first[:axis], first[axis + 1 :]
    for index, shape in enumerate(shapes):
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise ValidationError(
                f"input {index}: expected shape {first} but for axis {axis}, got {shape}"
            )
    return (*before, sum(shape[axis] for shape in shapes), *after)


def joined(parts: Sequence[Array], axis: int) -> Array:
    """`np.concatenate` for arrays or views. A part with one sample serves for all."""
    shape = [max(map(len, parts)), *parts[0].shape[1:]]
    shape[axis] = sum(part.shape[axis] for part in parts)
    result, start = np.empty_like(parts[0], shape=shape), 0
    for part in parts:
        result[*[slice(None)] * axis, start : start + part.shape[axis]] = part
        start += part.shape[axis]
    return result


def concatenation(params: ConcatenationParams, inputs: Sequence[Array]) -> Array:
    """Join arrays of any one type, ignoring quantization."""
    return np.concatenate(_checked(params, inputs), params.axis)


def concatenation_with_scaling(params: ConcatenationParams, inputs: Sequence[Array]) -> Array:
    """Join uint8 or int8 arrays, bringing each to the output's scale and zero point."""
    arrays = _checked(params, inputs)
    if arrays[0].dtype not in (np.uint8, np.int8):
        raise ValidationError(f"expected uint8 or int8 inputs, got {arrays[0].dtype}")
    for field in ("input_scale", "input_zeropoint"):
        if (count := len(getattr(params, field))) != len(arrays):
            raise ValidationError(f"{field}: expected {len(arrays)} values, got {count}")
    scales = (*params.input_scale, params.output_scale)
    if not all(0 < scale < np.inf for scale in scales):
        raise ValidationError(f"expected finite scales above 0, got {scales}")
    rescaled = [
        rescale_codes(array, scale, zero_point, params.output_scale, params.output_zeropoint)
        for array, scale, zero_point in zip(
            arrays, params.input_scale, params.input_zeropoint, strict=True
        )
    ]
    return np.concatenate(rescaled, params.axis)


def rescale_codes(
    codes: Array, scale: float, zero_point: int, output_scale: float, output_zero_point: int
) -> Array:
    """cker's rescaling. Every step rounds to float32, and another order gives other ties."""
    if np.float32(scale) == np.float32(output_scale) and zero_point == output_zero_point:
        return codes
    factor = np.float32(scale) * (np.float32(1) / np.float32(output_scale))
    bias = np.float32(-int(zero_point)) * factor
    steps = round_away(codes.astype(np.float32) * factor + bias)
    bounds = np.iinfo(codes.dtype)
    clamped: Array = np.clip(steps + np.float32(output_zero_point), bounds.min, bounds.max)
    return clamped.astype(codes.dtype)


def _checked(params: ConcatenationParams, inputs: Sequence[Array]) -> list[Array]:
    arrays = [np.asarray(array) for array in inputs]
    if params.inputs_count not in (None, len(arrays)):
        raise ValidationError(f"inputs_count is {params.inputs_count}, got {len(arrays)} inputs")
    joined_shape([array.shape for array in arrays], params.axis)
    for index, array in enumerate(arrays):
        if array.dtype != arrays[0].dtype:
            raise ValidationError(
                f"input {index}: expected type {arrays[0].dtype}, got {array.dtype}"
            )
    return arrays
