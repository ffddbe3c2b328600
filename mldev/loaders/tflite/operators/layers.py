"""Convolutions, matrix products and pooling."""

from functools import partial
from typing import Any, Literal

import numpy as np

from mldev.descriptors.convolution import (
    Convolution2dQueueDescriptor,
    DepthwiseConvolution2dQueueDescriptor,
    TransposeConvolution2dQueueDescriptor,
)
from mldev.descriptors.matmul import BatchMatMulQueueDescriptor, FullyConnectedQueueDescriptor
from mldev.descriptors.pooling import Pooling2dQueueDescriptor
from mldev.kernels.weighted import Rounding
from mldev.loaders.tflite.operator import Operator, Translator
from mldev.loaders.tflite.operators.binding import Translation, option

_PADDINGS = {0: "same", 1: "valid"}
_INT32 = 2  # In the schema's TensorType.


def _with_bias(operator: Operator, data: int, bias: int) -> list[int]:
    return [data, 1] if operator.input(bias) is None else [data, 1, bias]


def _window(operator: Operator) -> dict[str, Any]:
    options = operator.options
    if options is None:
        operator.unsupported("its options, with the strides, are missing")
    if options.padding not in _PADDINGS:
        operator.unsupported(f"unknown padding {options.padding}")
    return {
        "stride": (options.strideH, options.strideW),
        "padding": _PADDINGS[options.padding],
        "activation": operator.activation,
    }


def _fixed_point_rounding(operator: Operator, data: int, bias: int) -> Rounding:
    """The type of the sums picks the rule. For int16 it is the bias's, or else an option's."""
    data_info, bias_info = operator.input(data), operator.input(bias)
    if data_info is None or data_info.dtype != np.int16:
        return "double"
    if bias_info is not None:
        return "double" if bias_info.dtype == np.int32 else "wide"
    return "double" if option(operator, "quantizedBiasType") == _INT32 else "wide"


def _convolution(kind: type[Convolution2dQueueDescriptor], operator: Operator) -> Translation:
    # The depth multiplier follows from the shapes. LiteRT, too, ignores the option.
    descriptor = kind(
        **_window(operator),
        dilation=(operator.options.dilationHFactor, operator.options.dilationWFactor),
        rounding=_fixed_point_rounding(operator, 0, 2),
    )
    return descriptor, _with_bias(operator, 0, 2)


def _transpose_convolution(operator: Operator) -> Translation:
    constant, data, weights = operator.constant(0), operator.input(2), operator.input(1)
    shape = operator.outputs[0].shape if constant is None else tuple(constant.ravel().tolist())
    if data and weights and shape[:1] + shape[3:] != data.shape[:1] + weights.shape[:1]:
        operator.unsupported(
            f"output shape {shape} does not fit input {data.shape} and weights {weights.shape}"
        )
    descriptor = TransposeConvolution2dQueueDescriptor(
        **_window(operator),
        output_size=shape[1:3],
        shape_input=constant is None,
        rounding=_fixed_point_rounding(operator, 2, 3),
    )
    return descriptor, _with_bias(operator, 2, 3) + [0] * (constant is None)


def _fully_connected(operator: Operator) -> Translation:
    weights = operator.input(1)
    if option(operator, "weightsFormat"):
        operator.unsupported("shuffled weights")
    is_fixed_point = operator.rounding == "tflm" or (weights and weights.dtype == np.int16)
    descriptor = FullyConnectedQueueDescriptor(
        activation=operator.activation,
        keep_num_dims=option(operator, "keepNumDims", False),
        asymmetric_quantize_inputs=option(operator, "asymmetricQuantizeInputs", False),
        rounding=_fixed_point_rounding(operator, 0, 2) if is_fixed_point else "float",
    )
    return descriptor, _with_bias(operator, 0, 2)


def _batch_matmul(operator: Operator) -> Translation:
    descriptor = BatchMatMulQueueDescriptor(
        transpose_x=option(operator, "adjointLhs", False),
        transpose_y=option(operator, "adjointRhs", False),
        asymmetric_quantize_inputs=option(operator, "asymmetricQuantizeInputs", False),
    )
    return descriptor, [0, 1]


def _pool(pool_type: Literal["max", "average"], operator: Operator) -> Translation:
    descriptor = Pooling2dQueueDescriptor(
        **_window(operator),
        pool_type=pool_type,
        pool_size=(operator.options.filterHeight, operator.options.filterWidth),
    )
    return descriptor, [0]


OPERATORS: dict[str, Translator] = {
    "AVERAGE_POOL_2D": partial(_pool, "average"),
    "BATCH_MATMUL": _batch_matmul,
    "CONV_2D": partial(_convolution, Convolution2dQueueDescriptor),
    "DEPTHWISE_CONV_2D": partial(_convolution, DepthwiseConvolution2dQueueDescriptor),
    "FULLY_CONNECTED": _fully_connected,
    "MAX_POOL_2D": partial(_pool, "max"),
    "TRANSPOSE_CONV": _transpose_convolution,
}
