"""The number formats of layers that sum products: float, integer and hybrid.

A layer's geometry sees only `Arithmetic`, so it is written once for all of them. Integers are
multiplied as floats, on BLAS, in a type in which every partial sum is exact.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import attrs
import numpy as np

from mldev.kernels.epilogue import Epilogue, FloatEpilogue
from mldev.kernels.fixed_point import activation_range
from mldev.kernels.hybrid import for_each_row, quantize_dynamically
from mldev.kernels.requantize import Requantization, Rounding, requantizer
from mldev.tensor import Array, TensorInfo

Layer: TypeAlias = Callable[..., Array]

HYBRID_MAGNITUDE = 255
"""No code is further than this from its zero point."""


@attrs.frozen(kw_only=True, eq=False)
class Arithmetic:
    """What a layer computes: `epilogue(sum(input * weights))`, cast to `output_dtype`.

    `weights` have the type to sum in, with the output channels first. `padding` stands for zero.
    """

    weights: Array
    input_dtype: np.dtype[Any]
    output_dtype: np.dtype[Any]
    epilogue: Epilogue
    padding: int = 0
    is_integer: bool = True


def exact_float_type(bound: float) -> np.dtype[Any]:
    """The narrower float type that holds every whole number up to `bound`."""
    return np.dtype(np.float32 if bound <= 2**24 else np.float64)


@attrs.frozen(kw_only=True, eq=False)
class Formats:
    """The tensors around a layer, and its rules for rounding.

    A hybrid layer quantizes each slice of its input across `hybrid_axes` by itself. A layer may
    have more channels than the weights have scales, and the scales then repeat.
    """

    input: TensorInfo
    weights: TensorInfo
    output: TensorInfo
    activation: str | None = None
    rounding: Rounding = "double"
    hybrid_axes: tuple[int, ...] = (-1,)
    hybrid_asymmetric: bool = True

    @property
    def is_hybrid(self) -> bool:
        return self.input.dtype.kind == "f" and self.weights.dtype.kind != "f"

    def layer(self, build: Callable[[Arithmetic], Layer], weights: Array, bias: Array) -> Layer:
        """Give `build` the arithmetic for `weights`, whose first axis is the output channels."""
        if self.is_hybrid:
            arithmetic = self._hybrid_arithmetic(weights)
            return self.hybrid(build(arithmetic), bias)
        if self.input.dtype.kind == "f":
            return build(self._float_arithmetic(weights, bias))
        return build(self._integer_arithmetic(weights, bias))

    def requantizer(self, bias: Array, bound: Array) -> Epilogue:
        low, high = activation_range(self.activation, self.output)
        ratio = self.input.scale * np.array(self.weights.scales) / self.output.scale
        return requantizer(
            Requantization(
                ratio=np.resize(ratio, len(bias)),
                bias=bias,
                bound=bound,
                rounding=self.rounding,
                zero_point=self.output.zero_point,
                low=int(low),
                high=int(high),
                dtype=self.output.dtype,
            )
        )

    def hybrid(self, sum_products: Layer, bias: Array) -> Layer:
        """Wrap a layer that gives the plain sums of integer products."""
        weight_scales = np.resize(np.array(self.weights.scales, np.float32), len(bias))
        is_per_tensor, has_bias = len(self.weights.scales) == 1, bias.any()
        low, high = activation_range(self.activation, self.output)

        def run(x: Array, *others: Array) -> Array:
            codes, scales = quantize_dynamically(x, self.hybrid_axes, self.hybrid_asymmetric)
            result = sum_products(codes, *others)
            scales = for_each_row(scales, result)
            if is_per_tensor:
                result *= scales * weight_scales[0]
            else:
                result *= weight_scales
                result *= scales
            if has_bias:
                result += bias
            return result if self.activation is None else result.clip(low, high, result)

        return run

    def _float_arithmetic(self, weights: Array, bias: Array) -> Arithmetic:
        bounds = activation_range(self.activation, self.output)
        return Arithmetic(
            weights=weights.astype(np.float32, copy=False),
            input_dtype=self.input.dtype,
            output_dtype=self.output.dtype,
            epilogue=FloatEpilogue(bias if bias.any() else None, *bounds),
            is_integer=False,
        )

    def _hybrid_arithmetic(self, weights: Array) -> Arithmetic:
        # Early converters stored these signed weights under the type uint8.
        signed = weights.view(np.int8).astype(np.float32)
        bound = HYBRID_MAGNITUDE * _per_channel_sum(np.abs(signed)).max()
        return Arithmetic(
            weights=signed.astype(exact_float_type(bound), copy=False),
            input_dtype=self.input.dtype,
            output_dtype=self.output.dtype,
            epilogue=FloatEpilogue(),
            is_integer=False,  # NaN in the input stays NaN.
        )

    def _integer_arithmetic(self, weights: Array, bias: Array) -> Arithmetic:
        centred = weights.astype(np.float32)
        centred -= self.weights.zero_point
        total, magnitude = _per_channel_sum(centred), _per_channel_sum(np.abs(centred))
        positive, negative = (magnitude + total) / 2, (magnitude - total) / 2
        # No sum over any subset of the products, in any order, can pass this.
        codes = np.iinfo(self.input.dtype)
        bound = np.maximum(
            codes.max * positive - codes.min * negative, codes.max * negative - codes.min * positive
        )
        # Raw codes are multiplied, so the input's zero point goes into the bias.
        folded = bias.astype(np.int64) - self.input.zero_point * total.astype(np.int64)
        return Arithmetic(
            weights=centred.astype(exact_float_type(bound.max()), copy=False),
            input_dtype=self.input.dtype,
            output_dtype=self.output.dtype,
            epilogue=self.requantizer(folded, bound),
            padding=self.input.zero_point,
        )


def _per_channel_sum(weights: Array) -> Array:
    sums: Array = weights.sum(tuple(range(1, weights.ndim)), np.float64)
    return sums
