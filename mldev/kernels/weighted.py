"""The number formats of layers that sum products: float, integer and hybrid.

A layer's geometry sees only `Arithmetic`, so it is written once for all of them.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from mldev.kernels import blocks, fixed_point
from mldev.kernels.hybrid import quantize_dynamically
from mldev.kernels.jit import multipliers
from mldev.kernels.jit.multipliers import Sums
from mldev.kernels.jit.view import View, apply
from mldev.kernels.layout import Function
from mldev.tensor import Array, TensorInfo

Rounding: TypeAlias = Literal["double", "wide", "float"]
"""TFLite's rules: its int32 rescale, its int64 rescale, and `round(sum * ratio)` in float64."""

Values: TypeAlias = Any
"""Weights or a bias: an array if they are known at load, and else a view."""


class Formats(NamedTuple):
    """The tensors around a layer, and its rules for rounding.

    A hybrid layer quantizes each slice of its input across the last `hybrid_rank` axes by itself.
    A layer may have more channels than the weights have scales, and the scales then repeat.
    """

    input: TensorInfo
    weights: TensorInfo
    output: TensorInfo
    activation: str | None = None
    rounding: Rounding = "double"
    keeps_infinity: bool = False
    hybrid_rank: int = 1
    hybrid_asymmetric: bool = True

    def centred(self, weights: Values) -> Values:
        """The weights, in their declared layout, as distances from their zero point."""
        if self.weights.dtype.kind == "f":
            return weights
        if self.input.dtype.kind == "f":
            # Early converters stored these signed weights under the type uint8.
            return weights.view(np.int8)
        zero_point = self.weights.per_channel(self.weights.zero_points)
        zero_point = zero_point.astype(f"i{2 * weights.dtype.itemsize}")
        if weights.dtype.kind == "i" and not zero_point.any():
            return weights
        return apply(lambda codes: codes - zero_point, weights)

    def arithmetic(self, layer: "Layer") -> "Arithmetic":
        if self.input.dtype.kind != "f":
            return _Integer(self, layer)
        return (Arithmetic if self.weights.dtype.kind == "f" else _Hybrid)(self, layer)


class Layer(NamedTuple):
    """A layer's operands. After the samples' axis, the centred `weights` have those of `channels`.

    `channels` is the shape of the output channels, with 1 where an axis does not tell them apart.
    A layer is `dense` if neighbouring channels multiply the same inputs.
    """

    x: View
    weights: Values
    bias: Values | None
    channels: tuple[int, ...]
    dense: bool = True


class Arithmetic:
    """What a float layer computes: `outputs(sums of inputs(margins) * weights)`."""

    def __init__(self, formats: Formats, layer: Layer) -> None:
        self.formats, self.layer = formats, layer
        self.bounds = fixed_point.activation_range(formats.activation, formats.output)

    def inputs(self, margins: blocks.Margins) -> View:
        """The data in the multiplier's type, in a frame that adds nothing to a sum."""
        return blocks.framed(self.layer.x, margins, 0)

    def weights(self) -> Values:
        """The weights in the multiplier's type."""
        return self.layer.weights

    def sums(self) -> Sums:
        return Sums(multipliers.FLOATS, self.bias(np.float32), self.clamp)

    def outputs(self, finished: View) -> View:
        """The layer's result, from the finished sums in the output's shape."""
        return finished

    def clamp(self, x: Array) -> Array:
        return x if self.formats.keeps_infinity else x.clip(*np.array(self.bounds, np.float32))

    def bias(self, dtype: DTypeLike) -> Values:
        shape, bias = (1, *self.layer.channels), self.layer.bias
        return np.zeros(shape, dtype) if bias is None else _as_type(bias.reshape(shape), dtype)

    def weight_scales(self, shape: Sequence[int]) -> Array:
        scales = np.array(self.formats.weights.scales or 1.0)
        return np.resize(scales, shape) if scales.size > 1 else scales


class _Hybrid(Arithmetic):
    def __init__(self, formats: Formats, layer: Layer) -> None:
        super().__init__(formats, layer)
        axes = tuple(range(layer.x.ndim))[-formats.hybrid_rank :]
        self._data = quantize_dynamically(layer.x, axes, formats.hybrid_asymmetric)
        self._multiplier = layer.x.stretch.cpu.short_multiplier

    def inputs(self, margins: blocks.Margins) -> View:
        x, *others = self._data.operands
        return blocks.framed(x, margins, 0, self._data.steps, *others)

    def weights(self) -> Values:
        return _as_type(self.layer.weights, np.int16)

    def sums(self) -> Sums:
        zeros = np.zeros((1, *self.layer.channels), np.int32)
        return Sums(self._multiplier, zeros, lambda sums: sums.astype(np.float32))

    def outputs(self, finished: View) -> View:
        weight_scales = self.weight_scales(finished.shape[-1:]).astype(np.float32)
        bias = self.bias(np.float32).reshape(1, -1)

        def to_real(sums: Array, scale: Array, bias: Array) -> Array:
            # LiteRT's two kernels multiply in these orders.
            if weight_scales.size == 1:
                return self.clamp(sums * (scale * weight_scales) + bias)
            return self.clamp(sums * weight_scales * scale + bias)

        result: View = apply(to_real, finished, self._data.scales, bias)
        return result


class _Integer(Arithmetic):
    """The multiplier takes `code - self._origin`, and `weight + self._excess`."""

    def __init__(self, formats: Formats, layer: Layer) -> None:
        super().__init__(formats, layer)
        # Sums of 8-bit data wrap in int32, as the reference's do.
        self._is_long = formats.input.dtype == np.int16 and formats.rounding != "double"
        cpu, self._origin = layer.x.stretch.cpu, formats.input.zero_point
        self._has_known_bytes = layer.x.itemsize == 1 and not isinstance(layer.weights, View)
        self._excess: int | None = None
        if cpu.byte_multiplier and (excess := self._excess_as_bytes()) is not None:
            self._multiplier = cpu.byte_multiplier
            self._origin = np.iinfo(formats.input.dtype).min - np.iinfo(self._multiplier.inputs).min
            # Most unsigned weights have an excess, and the rest share their kernels.
            self._excess = excess if excess or formats.weights.dtype.kind == "u" else None
        else:
            self._multiplier = cpu.short_multiplier if self._fits_shorts() else multipliers.LONGS
            if self._has_known_bytes:
                self._origin = 0  # The bias then stands in for a subtraction from each input.

    def _excess_as_bytes(self) -> int | None:
        """What brings every weight into int8, if the layer can be summed as bytes."""
        if not (self._has_known_bytes and self.layer.dense):
            return None
        lowest, highest = int(self.layer.weights.min()), int(self.layer.weights.max())
        excess = max(-128 - lowest, 0) + min(127 - highest, 0)
        return excess if highest - lowest <= 255 and -128 <= excess <= 127 else None

    def _fits_shorts(self) -> bool:
        """Whether the centred operands fit int16, and their sums int32."""
        x, weights = self.layer.x, self.layer.weights
        if weights.itemsize > 2 or (x.itemsize > 1 and self.formats.input.zero_point):
            return False
        if not self._is_long or isinstance(weights, View):
            return not self._is_long
        return bool(self._channel_sums(np.abs(weights.astype(np.int32))).max() < 2**16)

    def _channel_sums(self, weights: Array) -> Array:
        sums: Array = weights.sum(
            tuple(range(1 + len(self.layer.channels), weights.ndim)), np.int64
        )
        return sums

    def inputs(self, margins: blocks.Margins) -> View:
        x, dtype = self.layer.x, self._multiplier.inputs
        zero = self.formats.input.zero_point - self._origin
        origin = np.array(self._origin).astype(dtype)

        def convert(codes: Array) -> Array:
            return codes.astype(dtype) - origin if origin else codes.astype(dtype)

        return blocks.framed(x, margins, zero, convert if origin or x.dtype != dtype else None)

    def weights(self) -> Values:
        weights = _as_type(self.layer.weights, self._multiplier.weights)
        return weights + self._excess if self._excess else weights  # What wrapped, wraps back.

    def sums(self) -> Sums:
        multiplier, bias, rescale = self._multiplier, self.bias(self._multiplier.sums), self._rule()
        if zero := self.formats.input.zero_point - self._origin:
            at_zero = (zero * self._channel_sums(self.layer.weights)).astype(np.int32)
            bias = apply(np.subtract, bias, at_zero)
        if self._is_long and multiplier.sums == np.int32:
            return Sums(
                multiplier,
                np.zeros(bias.shape, np.int32),
                lambda sums, bias: rescale(sums + bias),
                (self.bias(np.int64),),
            )
        has_headroom = self._has_known_bytes and multiplier.inputs.itemsize > 1
        return Sums(multiplier, bias, rescale, excess=self._excess, has_headroom=has_headroom)

    def _rule(self) -> Function:
        """The function from a channel's total to its output."""
        formats, output = self.formats, self.formats.output
        if output.dtype == np.int32:
            return lambda totals: totals
        ratio = formats.input.scale * self.weight_scales(self.layer.channels) / output.scale
        encode = fixed_point.encoder(formats.activation, output)
        if formats.rounding == "float":
            return lambda totals: encode(fixed_point.rescale_in_floats(totals, ratio))
        parts = fixed_point.quantize_multiplier(ratio)
        if formats.rounding == "wide":
            wide = fixed_point.wide_output_rescaler(*parts)
            return lambda totals: encode(wide(totals))
        negatives = fixed_point.keeps_negatives(formats.activation, output)
        rescale = fixed_point.output_rescaler(*parts, negatives)
        return lambda totals: encode(rescale(totals.astype(np.int32)))


def _as_type(values: Values, dtype: DTypeLike) -> Values:
    return values if values.dtype == dtype else apply(lambda x: x.astype(dtype), values)
