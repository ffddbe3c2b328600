"""Makers of random operators that compute. Each takes a `Draw` and returns an `Op`."""

import numpy as np

from support.operators.draw import QUANTIZED, TYPES
from support.tflite import ACTIVATIONS, Op, constant, tensor_type


def lowest(draw):
    return int(np.iinfo(draw.dtype).min) if draw.quantized else 0


def not_negative(tensor, values):
    return np.maximum(values, tensor.zero_point) if tensor.scale else np.abs(values)


def not_zero(tensor, values):
    """Neither a real zero nor a stored one."""
    return np.where(np.isin(values, [0, tensor.zero_point]), 1 + (tensor.zero_point == 1), values)


def unary(draw):
    values = not_negative if draw.name in ("SQRT", "RSQRT", "LOG") else None
    x = draw.tensor([*draw.shape(0, 3, 3), draw.choice([8, 300])], values=values)
    if draw.name == "LEAKY_RELU":
        alpha = draw.choice([0.0, 0.01, 0.2, 0.3, 1.7, -0.6])
        return Op(draw.name, [x], [draw.tensor()], "LeakyReluOptions", alpha=alpha)
    if draw.name == "GELU":
        return Op(draw.name, [x], [draw.tensor()], "GeluOptions", approximate=draw.chance())
    return Op(draw.name, [x], [draw.tensor()])


def fixed_output(draw, scale, zero_point):
    if not draw.quantized:
        return draw.tensor()
    wide = draw.dtype == "int16"
    return draw.tensor((), (2**-15, 0) if wide else (scale, lowest(draw) + zero_point))


def sigmoid(draw):
    power_of_two = draw.dtype == "int16" and draw.chance(0.3)
    x = draw.tensor([3, 300], (2.0 ** draw.integer(-13, -10), 0) if power_of_two else None)
    y = fixed_output(draw, *((1 / 256, 0) if draw.name == "LOGISTIC" else (1 / 128, 128)))
    return Op(draw.name, [x], [y])


def along_rows(draw):
    x = draw.tensor([*draw.shape(0, 3), draw.choice([1, 2, 10, 33, 200])])
    if draw.name == "LOG_SOFTMAX":
        return Op(draw.name, [x], [fixed_output(draw, 1 / 16, 255)])
    if draw.name == "L2_NORMALIZATION":
        return Op(draw.name, [x], [fixed_output(draw, 1 / 128, 128)], "L2NormOptions")
    y = fixed_output(draw, 1 / 256, 0)
    if draw.dtype in ("int8", "uint8") and draw.chance(0.25):
        y = draw.tensor((), (2**-16, -32768), "int16")
    return Op(draw.name, [x], [y], "SoftmaxOptions", beta=draw.choice([1.0, 1.0, 0.3, 2.5, 20.0]))


def operand_pair(draw, values=None):
    # Small and large tensors take different routes.
    shape, fixed = [*draw.shape(0, 3), draw.choice([3, 300])], draw.integer(0, 3)
    shapes = [shape, draw.broadcastable(shape)]
    if draw.name == "ATAN2":  # LiteRT does not broadcast it.
        shapes = [shape, shape]
    elif draw.name != "PRELU" and draw.chance(0.3):
        shapes = [draw.broadcastable(shape), draw.broadcastable(shape)]
    narrow = "int8" if (draw.name, draw.dtype) == ("PRELU", "int16") else None
    return [
        draw.tensor(shapes[0], fixed=fixed == 0 and draw.name != "PRELU"),
        draw.tensor(shapes[1], dtype=narrow, fixed=fixed == 1, values=values),
    ]


def fused_binary(draw):
    inputs = operand_pair(draw, not_zero if draw.name == "DIV" else None)
    fields = {"fusedActivationFunction": draw.choice(ACTIVATIONS) * draw.chance()}
    output = draw.tensor()
    if draw.name in ("ADD", "SUB") and draw.dtype == "int16" and draw.chance(0.3):
        scales = [2.0**-10, 2.0 ** draw.integer(-14, -10)][:: draw.choice([1, -1])]
        inputs = [draw.tensor([4, 50], (scale, 0)) for scale in scales]
        output, fields["potScaleInt16"] = draw.tensor((), (2.0**-10, 0)), draw.chance()
    return Op(draw.name, inputs, [output], f"{draw.name.title()}Options", **fields)


def binary(draw):
    values = {
        "FLOOR_DIV": not_zero,
        "FLOOR_MOD": not_zero,
        "POW": lambda _, exponents: np.round(np.abs(exponents) % 3, draw.integer(0, 1)),
    }
    return Op(draw.name, operand_pair(draw, values.get(draw.name)), [draw.tensor()])


def comparison(draw):
    inputs = operand_pair(draw, lambda _, values: values // draw.choice([1, 100]))
    return Op(draw.name, inputs, [draw.tensor(dtype="bool")])


def add_n(draw):
    shape = draw.shape()
    return Op("ADD_N", [draw.tensor(shape) for _ in range(draw.integer(2, 4))], [draw.tensor()])


def reduce(draw):
    product = draw.name == "REDUCE_PROD"
    x = draw.tensor(draw.shape(1, 3, 2) if product else draw.shape(1, 5, 7))
    axes = [draw.axis(len(x.shape)) for _ in range(draw.integer(1, 3))]
    y = draw.like(x) if draw.name in ("REDUCE_MAX", "REDUCE_MIN") else draw.tensor()
    if draw.quantized and (product or draw.name == "SUM"):
        y.scale *= 8
    return Op(draw.name, [x, draw.operand(axes)], [y], "ReducerOptions", keepDims=draw.chance())


def arg_extreme(draw):
    x, dtype = draw.tensor(draw.shape(largest=20)), draw.choice(["int32", "int64"])
    inputs = [x, draw.operand(draw.axis(len(x.shape)), draw.choice(["int32", "int64"]))]
    options = f"{draw.name.title().replace('_', '')}Options"
    return Op(draw.name, inputs, [draw.tensor(dtype=dtype)], options, outputType=tensor_type(dtype))


def cumulative_sum(draw):
    x = draw.tensor(draw.shape())
    fields = {"exclusive": draw.chance(), "reverse": draw.chance()}
    inputs = [x, draw.operand(draw.axis(len(x.shape)))]
    return Op("CUMSUM", inputs, [draw.tensor()], "CumsumOptions", **fields)


def top_k(draw):
    x = draw.tensor([*draw.shape(0, 2), 40], values=lambda _, values: values // 2)
    inputs = [x, draw.operand(draw.integer(1, 40))]
    return Op("TOPK_V2", inputs, [draw.like(x), draw.tensor(dtype="int32")])


def per_axis(draw, tensor):
    if tensor.scale and draw.chance(0.3):
        tensor.axis = draw.integer(0, len(tensor.shape) - 1)
        tensor.scale *= draw.rng.uniform(0.5, 2, tensor.shape[tensor.axis])
    return tensor


def quantize(draw):
    shape = [*draw.shape(), 30]
    targets = {"int16": ["int8", "int16", "int32"], "int32": ["int8", "int16"]}
    target = draw.choice(targets.get(draw.dtype, QUANTIZED))
    y = draw.tensor(shape, (1e-5, 0) if target == "int32" else None, target)
    x = draw.tensor(shape, (0.01, 0) if draw.dtype == "int32" else None)
    return Op("QUANTIZE", [x], [per_axis(draw, y) if draw.dtype == "float32" else y])


def dequantize(draw):
    x = draw.tensor(draw.shape())
    y = draw.tensor(dtype="float32")
    return Op("DEQUANTIZE", [x if draw.dtype == "int16" else per_axis(draw, x)], [y])


def cast(draw):
    gain = draw.choice([1, 100, 1e10]) if draw.dtype == "float32" else 1
    x = draw.tensor(draw.shape(), values=lambda _, values: values * gain)
    return Op("CAST", [x], [draw.tensor(dtype=draw.choice(TYPES))])


def resize(draw):
    x = draw.tensor(draw.shape(4, 4, 9))
    size = draw.operand([draw.integer(1, 25), draw.integer(1, 25)])
    corners, centres = draw.chance(0.4), draw.chance()
    centres &= not (corners and draw.name == "RESIZE_BILINEAR")
    options = f"{draw.name.title().replace('_', '')}Options"
    fields = {"alignCorners": corners, "halfPixelCenters": centres}
    return Op(draw.name, [x, size], [draw.like(x)], options, **fields)


def counting(draw):
    step = draw.choice([1, 3, -2]) * (0.3 if draw.dtype == "float32" else 1)
    start = draw.integer(-5, 5)
    bounds = [start, start + np.sign(step) * draw.integer(1, 20), step]
    return Op(
        "RANGE", [constant(np.array(bound).astype(draw.dtype)) for bound in bounds], [draw.tensor()]
    )


def segment_products(draw):
    sizes = draw.shape()
    segments = constant([draw.integer(-1, 2) for _ in sizes], "int32")
    inputs = [constant(sizes, draw.dtype), segments, constant(3, "int32")]
    return Op(draw.name, inputs, [draw.tensor()])


MAKERS = {
    name: maker
    for maker, names in {
        unary: "ABS NEG SIGN SQUARE SQRT RSQRT EXP LOG SIN COS FLOOR CEIL ROUND LOGICAL_NOT RELU "
        "RELU6 RELU_N1_TO_1 RELU_0_TO_1 LEAKY_RELU ELU GELU HARD_SWISH",
        sigmoid: "LOGISTIC TANH",
        along_rows: "SOFTMAX LOG_SOFTMAX L2_NORMALIZATION",
        fused_binary: "ADD SUB MUL DIV",
        binary: "MAXIMUM MINIMUM SQUARED_DIFFERENCE FLOOR_DIV FLOOR_MOD POW ATAN2 PRELU "
        "LOGICAL_AND LOGICAL_OR",
        comparison: "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL",
        add_n: "ADD_N",
        reduce: "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
        arg_extreme: "ARG_MAX ARG_MIN",
        cumulative_sum: "CUMSUM",
        top_k: "TOPK_V2",
        quantize: "QUANTIZE",
        dequantize: "DEQUANTIZE",
        cast: "CAST",
        resize: "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
        counting: "RANGE",
        segment_products: "UNSORTED_SEGMENT_PROD",
    }.items()
    for name in names.split()
}
