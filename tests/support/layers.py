"""Random models of one layer, in each number format."""

import math

import numpy as np

from support import tflite
from support.tflite import Op, Tensor, constant

INTEGER_FORMATS = ("int8", "int8 per channel", "uint8", "int16", "int16 with int32 sums")
HYBRID_FORMATS = ("hybrid", "hybrid per channel")
FORMATS = ("float32", *INTEGER_FORMATS, *HYBRID_FORMATS)
TYPES = ["float32", "int8", "uint8", "int16"]
# Depthwise options cannot ask for int32 sums, and LiteRT wants a scale for each hybrid channel.
DEPTHWISE_FORMATS = [name for name in FORMATS if name not in ("int16 with int32 sums", "hybrid")]

_INT32 = 2


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def sizes(rng, count, most):
    return [int(size) for size in rng.integers(1, most, count, endpoint=True)]


def random_scale(rng):
    """Powers of two make ties common, which is where rounding rules differ."""
    return float(np.float32(pick(rng, 2.0 ** -rng.integers(3, 8), rng.uniform(0.005, 0.1))))


def activations(rng, shape, dtype, scale=None):
    if dtype == "float32":
        return Tensor(shape)
    limits = np.iinfo(dtype)
    zero_point = pick(rng, limits.min, rng.integers(limits.min, limits.max))
    return Tensor(shape, dtype, scale or random_scale(rng), 0 if dtype == "int16" else zero_point)


def operands(rng, number_format, shapes, axis=0, x=None):
    """The input, weights, bias and output. The output's scale keeps most values unclamped."""
    input_shape, weight_shape, output_shape = shapes
    channels = weight_shape[axis]
    dtype = "float32" if "hybrid" in number_format else number_format.split()[0]
    x = x or activations(rng, input_shape, dtype)
    if number_format == "float32":
        # Long sums stay small too, so that an activation does not leave only their rounding errors.
        spread = min(0.3, 50 * channels / math.prod(weight_shape))
        weights = constant(rng.normal(0, spread, weight_shape), "float32")
    else:
        is_per_channel = "per channel" in number_format or dtype == "int16"
        scales = [random_scale(rng) for _ in range(channels if is_per_channel else 1)]
        zero_point = int(rng.integers(100, 156)) if dtype == "uint8" else 0
        low, high = (0, 255) if dtype == "uint8" else (-127, 127)
        codes = rng.integers(low, high, weight_shape, endpoint=True)
        weights = constant(codes, "uint8" if dtype == "uint8" else "int8", scales, zero_point, axis)
    if dtype == "float32":
        return x, weights, constant(rng.normal(0, 1, channels), dtype), Tensor(output_shape)

    bias_scales = [float(np.float32(x.scale * scale)) for scale in weights.scale]
    bias_type = "int64" if number_format == "int16" else "int32"
    bias = constant(rng.integers(-5000, 5000, channels), bias_type, bias_scales)
    growth = 100 * math.sqrt(weights.data.size / channels)
    scale = x.scale * max(weights.scale) * 2.0 ** round(math.log2(growth) + rng.uniform(-3, 1))
    scale *= pick(rng, 1, rng.uniform(0.7, 1.4))
    return x, weights, bias, activations(rng, output_shape, dtype, float(np.float32(scale)))


def _common_options(rng, number_format):
    return {
        "fusedActivationFunction": pick(rng, tflite.NONE, *tflite.ACTIVATIONS),
        "quantizedBiasType": _INT32 if "int32 sums" in number_format else 0,
    }


def window(rng, taps, dilation=(1, 1), most=14):
    """An input size, the output size, and the options for random strides and padding."""
    stride, padding = pick(rng, [1, 1], sizes(rng, 2, 3)), pick(rng, tflite.SAME, tflite.VALID)
    spans = [(size - 1) * step + 1 for size, step in zip(taps, dilation, strict=True)]
    outer = np.array(sizes(rng, 2, most))
    size = outer if padding == tflite.SAME else outer + spans - 1
    options = {"strideH": stride[0], "strideW": stride[1], "padding": padding}
    return size.tolist(), (-(-outer // stride)).tolist(), options


def convolution(rng, number_format, *, depthwise=False, groups=1, most=14, widest=6):
    taps, (batch,) = pick(rng, [1, 1], [3, 3], sizes(rng, 2, 5)), sizes(rng, 1, 2)
    dilation = pick(rng, [1, 1], [1, 1], sizes(rng, 2, 3), sizes(rng, 2, 6))
    size, output_size, options = window(rng, taps, dilation, most)
    options |= _common_options(rng, number_format)
    options |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    inputs, outputs = (groups * size for size in sizes(rng, 2, widest))
    name, table = "CONV_2D", "Conv2DOptions"
    weight_shape = (outputs, *taps, inputs // groups)
    if depthwise:
        name, table = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions"
        options["depthMultiplier"] = pick(rng, 1, 1, 2, 3)
        outputs = inputs * options["depthMultiplier"]
        weight_shape = (1, *taps, outputs)
        del options["quantizedBiasType"]
    shapes = (batch, *size, inputs), weight_shape, (batch, *output_size, outputs)
    *tensors, y = operands(rng, number_format, shapes, 3 if depthwise else 0)
    return Op(name, tensors, [y], table, **options)


def depthwise_convolution(rng, number_format, **settings):
    return convolution(rng, number_format, depthwise=True, **settings)


def transpose_convolution(rng, number_format):
    taps, (batch,), (inputs, outputs) = sizes(rng, 2, 5), sizes(rng, 1, 2), sizes(rng, 2, 5)
    output_size, size, options = window(rng, taps)
    shapes = (batch, *size, inputs), (outputs, *taps, inputs), (batch, *output_size, outputs)
    x, weights, bias, y = operands(rng, number_format, shapes)
    tensors = [constant(y.shape, "int32"), weights, x, *pick(rng, [], [bias])]
    options |= _common_options(rng, number_format)
    return Op("TRANSPOSE_CONV", tensors, [y], "TransposeConvOptions", version=4, **options)


def fully_connected(rng, number_format, most=40):
    (depth, outputs), rows = sizes(rng, 2, most), sizes(rng, rng.integers(1, 4), 3)
    keep = pick(rng, False, True)
    output_shape = (*rows, outputs) if keep else (math.prod(rows), outputs)
    input_shape = (*rows, depth) if keep else pick(rng, (*rows, depth), (depth, *rows))
    x, weights, bias, y = operands(
        rng, number_format, (input_shape, (outputs, depth), output_shape)
    )
    return Op(
        "FULLY_CONNECTED",
        [x, weights, pick(rng, bias, bias, None)],
        [y],
        "FullyConnectedOptions",
        keepNumDims=keep,
        asymmetricQuantizeInputs=pick(rng, False, True),
        **_common_options(rng, number_format),
    )


def separable_layers(rng, number_format, channels):
    """Pointwise, depthwise and pointwise again, each reading the one before."""
    image, x, ops = (1, *sizes(rng, 2, 12)), None, []
    shape = (*image, channels)
    pointwise = "CONV_2D", "Conv2DOptions", (channels, 1, 1, channels), 0
    depthwise = "DEPTHWISE_CONV_2D", "DepthwiseConv2DOptions", (1, 3, 3, channels), 3
    for name, table, weight_shape, axis in pointwise, depthwise, pointwise:
        *tensors, x = operands(rng, number_format, (shape, weight_shape, shape), axis, x)
        options = {"strideH": 1, "strideW": 1, "padding": tflite.SAME}
        activation = pick(rng, tflite.NONE, tflite.NONE, *tflite.ACTIVATIONS)
        ops.append(Op(name, tensors, [x], table, fusedActivationFunction=activation, **options))
    return ops


def pool(rng, name, dtype):
    taps, (batch, channels) = pick(rng, sizes(rng, 2, 4), sizes(rng, 2, 16)), sizes(rng, 2, 3)
    size, output_size, options = window(rng, taps)
    x = activations(rng, (batch, *size, channels), dtype)
    y = Tensor((batch, *output_size, channels), dtype, x.scale, x.zero_point)
    options["fusedActivationFunction"] = pick(rng, *tflite.ACTIVATIONS)
    return Op(name, [x], [y], "Pool2DOptions", filterHeight=taps[0], filterWidth=taps[1], **options)


def check(rng, op, count=3, **settings):
    """The layer agrees with the oracle on random inputs, alone and merged."""
    inputs = [tensor for tensor in op.inputs if tensor is not None and tensor.data is None]
    tflite.assert_matches(tflite.build(op), tflite.random_cases(rng, inputs, count), **settings)


def any_size_convolution():
    """A file whose height and width are dynamic, and hold placeholders too small for its window."""
    x, y = Tensor((1, 1, 1, 1)), Tensor((1, 1, 1, 1))
    inputs = [x, constant(np.ones((1, 3, 3, 1)), "float32"), constant([0], "float32")]
    options = {"strideH": 1, "strideW": 1, "padding": tflite.VALID}
    model = tflite.describe(Op("CONV_2D", inputs, [y], "Conv2DOptions", **options))
    for index in 0, -1:
        model.subgraphs[0].tensors[index].shapeSignature = [-1, -1, -1, 1]
    return tflite.pack(model)
