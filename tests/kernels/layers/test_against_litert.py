"""Each layer against LiteRT's reference kernels, over random shapes, options and scales."""

import numpy as np
import pytest

from mldev.errors import ErrorCode, OpError
from support import layers, tflite
from support.layers import DEPTHWISE_FORMATS, FORMATS, TYPES, check, pick, sizes
from support.tflite import Op, Tensor, constant

MODELS = 25


@pytest.mark.parametrize("number_format", FORMATS)
def test_convolution(rng, number_format):
    for _ in range(MODELS):
        check(rng, layers.convolution(rng, number_format))


@pytest.mark.parametrize("number_format", [name for name in FORMATS if name != "hybrid"])
def test_grouped_convolution(rng, number_format):
    for _ in range(MODELS):
        check(rng, layers.convolution(rng, number_format, groups=pick(rng, 2, 3), widest=3))


@pytest.mark.parametrize("number_format", DEPTHWISE_FORMATS)
def test_depthwise_convolution(rng, number_format):
    for _ in range(MODELS):
        check(rng, layers.convolution(rng, number_format, depthwise=True))


@pytest.mark.parametrize("number_format", ["float32", "int8 per channel", "uint8"])
@pytest.mark.parametrize("kind", [{}, {"depthwise": True}, {"groups": 2}], ids=str)
def test_large_images(rng, number_format, kind):
    for _ in range(3):
        check(rng, layers.convolution(rng, number_format, most=90, widest=8, **kind), count=5)


@pytest.mark.parametrize("number_format", FORMATS)
def test_transpose_convolution(rng, number_format):
    for _ in range(MODELS):
        check(rng, layers.transpose_convolution(rng, number_format))


@pytest.mark.parametrize("number_format", FORMATS)
def test_fully_connected(rng, number_format):
    for _ in range(MODELS):
        check(rng, layers.fully_connected(rng, number_format))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_sums_beyond_float32(rng, dtype):
    """Inputs and weights near their limits take the sums past 2**24, where float32 drops bits."""
    x, y = Tensor((1, 4000), dtype, 1.0), Tensor((1, 8), dtype, 1.0, 50)
    codes, sample = rng.integers(126, 128, (8, 4000)), rng.integers(126, 128, x.shape)
    bias = constant(np.arange(8) - codes @ sample[0], "int32", 1.0)
    model = tflite.build(Op("FULLY_CONNECTED", [x, constant(codes, dtype, 1.0), bias], [y]))
    (result,) = tflite.run_native(model, [[sample.astype(dtype)]])
    assert result.tolist() == [list(range(50, 58))]


def test_fully_connected_from_uint8_to_int16(rng):
    for _ in range(5):
        *tensors, y = layers.operands(rng, "uint8", ((2, 20), (30, 20), (2, 30)))
        wide = Tensor(y.shape, "int16", y.scale / 256)
        check(rng, Op("FULLY_CONNECTED", tensors, [wide], "FullyConnectedOptions"))


@pytest.mark.parametrize("number_format", ["float32", "int8 per channel", "uint8"])
@pytest.mark.parametrize(
    "layer", [layers.convolution, layers.fully_connected, layers.transpose_convolution]
)
def test_weights_that_are_inputs(rng, layer, number_format):
    for _ in range(10):
        op = layer(rng, number_format)
        op.inputs[1].data = None
        if layer is not layers.transpose_convolution and op.inputs[2] and pick(rng, False, True):
            op.inputs[2].data = None
        check(rng, op)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_pooling(rng, name, dtype):
    for _ in range(MODELS):
        check(rng, layers.pool(rng, name, dtype))


@pytest.mark.parametrize(
    "types",
    [
        "float32 float32 float32",
        "float32 int8 float32",
        "int8 int8 int8",
        "int8 int8 int32",
        "int16 int16 int16",
        "int16 int8 int16",
    ],
)
def test_batch_matmul(rng, types):
    left, right, result = types.split()
    # LiteRT's hybrid kernel mixes up the rows' scales once there are two batch axes.
    most_axes = 1 if (left, right) == ("float32", "int8") else 3
    for _ in range(MODELS):
        (rows, depth, columns), batch = (
            sizes(rng, 3, 12),
            sizes(rng, rng.integers(most_axes + 1), 3),
        )
        flips = pick(rng, False, True), pick(rng, False, True)
        x_batch = [pick(rng, 1, size) for size in batch]
        y_batch = [pick(rng, 1, size) for size in batch][rng.integers(len(batch) + 1) :]
        x = layers.activations(rng, (*x_batch, *[rows, depth][:: -1 if flips[0] else 1]), left)
        y = layers.activations(rng, (*y_batch, *[depth, columns][:: -1 if flips[1] else 1]), right)
        shape = (*np.broadcast_shapes(x_batch, y_batch), rows, columns)
        if left != right:
            y.zero_point = 0
        if result == "int32":  # LiteRT takes no others.
            x.zero_point = y.zero_point = 0
        if left == "float32" and right == "int8" and pick(rng, False, True):
            y.scale = [layers.random_scale(rng) for _ in range(columns)]
            y.axis = len(y.shape) - (2 if flips[1] else 1)
        if left != right or pick(rng, False, True):
            y.data = tflite.random_values(rng, y)
        scale = None if left == "float32" else x.scale * y.scale * 2 * np.iinfo(right).max
        z = (
            Tensor(shape, result)
            if result == "int32"
            else layers.activations(rng, shape, result, scale)
        )
        options = {
            "adjX": flips[0],
            "adjY": flips[1],
            "asymmetricQuantizeInputs": pick(rng, False, True),
        }
        check(rng, Op("BATCH_MATMUL", [x, y], [z], "BatchMatMulOptions", **options))


@pytest.mark.parametrize("infinity", [np.inf, -np.inf])
def test_infinite_results_are_clamped_where_litert_clamps_them(rng, infinity):
    x, other, y = (Tensor((1, 3, 3)) for _ in range(3))
    ops = [
        layers.convolution(rng, "float32"),
        layers.depthwise_convolution(rng, "float32"),
        layers.fully_connected(rng, "float32"),
        layers.pool(rng, "MAX_POOL_2D", "float32"),
        layers.pool(rng, "AVERAGE_POOL_2D", "float32"),
    ]
    for op in ops:
        op.fields["fusedActivationFunction"] = tflite.NONE
    ops += [Op("ADD_N", [x, other], [y]), Op("BATCH_MATMUL", [x, other], [y], "BatchMatMulOptions")]
    for op in ops:
        case = [tflite.random_values(rng, one) for one in op.inputs if one and one.data is None]
        case[0][..., 0] = infinity
        model = tflite.build(op)
        (actual,), (expected,) = tflite.run_native(model, [case]), tflite.reference(model, case)
        np.testing.assert_allclose(actual, expected, 1e-5, 1e-4, err_msg=op.name)


def test_infinite_inputs_reach_only_their_windows(rng):
    x, y = Tensor((1, 12, 40, 2)), Tensor((1, 12, 40, 2))
    weights, bias = constant(np.ones((1, 3, 3, 2)), "float32"), constant([0, 0], "float32")
    options = {"strideH": 1, "strideW": 1, "depthMultiplier": 1}
    op = Op("DEPTHWISE_CONV_2D", [x, weights, bias], [y], "DepthwiseConv2DOptions", **options)
    sample = tflite.random_values(rng, x)
    sample[0, 5, 5, 0] = np.inf
    (result,) = tflite.run_native(tflite.build(op), [[sample], [sample]])
    assert (~(result < 1e38)).sum() == 2 * 9


def test_an_infinite_input_meets_even_weights_of_zero():
    x, weights = Tensor((1, 8)), constant(np.eye(2, 8), "float32")
    op = Op("FULLY_CONNECTED", [x, weights, None], [Tensor((1, 2))], "FullyConnectedOptions")
    (result,) = tflite.run_native(tflite.build(op), [[np.float32([[*range(7), np.inf]])]])
    assert np.isnan(result).all()


def test_nan_spoils_only_what_it_spoils_in_literts_transpose_convolution(rng):
    op = layers.transpose_convolution(rng, "float32")
    op.fields["fusedActivationFunction"] = tflite.NONE
    model, sample = tflite.build(op), tflite.random_values(rng, op.inputs[2])
    sample.flat[sample.size // 2] = np.nan
    (actual,), (expected,) = tflite.run_native(model, [[sample]]), tflite.reference(model, [sample])
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-4)


def test_transpose_convolution_whose_shape_is_an_input(rng):
    op = layers.transpose_convolution(rng, "int8")
    shape, op.inputs[0].data = op.inputs[0].data, None
    model, sample = tflite.build(op), tflite.random_values(rng, op.inputs[2])
    tflite.assert_matches(model, [[shape, sample], [shape, ~sample]])
    with pytest.raises(OpError, match="expected the declared output shape") as raised:
        tflite.run_native(model, [[shape, sample], [shape + 1, sample]])
    assert raised.value.code is ErrorCode.INVALID_INPUT


@pytest.mark.parametrize("layer", [layers.convolution, layers.fully_connected])
@pytest.mark.parametrize("number_format", layers.HYBRID_FORMATS)
def test_hybrid_samples_have_ranges_of_their_own(rng, layer, number_format):
    op = layer(rng, number_format)
    sample = tflite.random_values(rng, op.inputs[0])
    cases = [[sample * factor] for factor in (1, 0, 1e-3)] + [[abs(sample)], [-abs(sample)]]
    tflite.assert_matches(tflite.build(op), cases)


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_inputs_near_a_tie_take_the_same_step(rng, asymmetric):
    """A few in a million are so near that the order of the float operations decides."""
    x, y = Tensor((40_000, 64)), Tensor((40_000, 64))
    inputs = [x, tflite.constant(np.eye(64), "int8", 1.0), None]
    options = {"asymmetricQuantizeInputs": asymmetric}
    check(rng, Op("FULLY_CONNECTED", inputs, [y], "FullyConnectedOptions", **options), count=1)


def test_hybrid_weights_stored_as_uint8(rng):
    for layer in (layers.convolution, layers.fully_connected):
        op = layer(rng, "hybrid")
        op.inputs[1].dtype = "uint8"
        check(rng, op)


def test_channels_that_training_left_dead(rng):
    """Converters give such channels tiny scales and huge biases."""
    for _ in range(MODELS):
        op = layers.convolution(rng, "int8 per channel")
        _, weights, bias = op.inputs
        shrink = 2.0 ** -rng.integers(8, 30)
        weights.scale[0] *= shrink
        bias.scale[0] *= shrink
        bias.data[0] = np.clip(bias.data[0] / shrink, -(2**30), 2**30)
        check(rng, op)


@pytest.mark.parametrize(
    "layer",
    [
        layers.convolution,
        layers.depthwise_convolution,
        layers.transpose_convolution,
        layers.fully_connected,
    ],
)
def test_a_zero_point_for_each_channel(rng, layer):
    """LiteRT takes only one, so each channel is held against a layer that has that channel's."""
    for _ in range(5):
        op = layer(rng, "uint8")
        _, weights, *_ = op.inputs
        data = [tensor for tensor in op.inputs if tensor is not None and tensor.data is None]
        biases = [one for one in op.inputs[2:] if one is not None and one.dtype == "int32"]
        count, cases = op.outputs[0].shape[-1], tflite.random_cases(rng, data, 1)
        scales = (weights.scale[0] * rng.uniform(0.5, 1, count)).astype("float32")
        zero_points, expected = rng.integers(0, 256, count), []
        for channel in range(count):
            weights.scale, weights.zero_point = scales[channel], zero_points[channel]
            for bias in biases:
                bias.scale = data[0].scale * weights.scale
            expected.append(tflite.reference(tflite.build(op), cases[0])[0][..., channel])

        weights.scale, weights.name = scales, "weights"
        model = tflite.describe(op)
        (written,) = [one for one in model.subgraphs[0].tensors if one.name == "weights"]
        written.quantization.zeroPoint = zero_points.tolist()
        (actual,) = tflite.run_native(tflite.pack(model), cases)
        tflite.assert_same(actual, np.stack(expected, -1))


@pytest.mark.parametrize("zero_point", [0, 1, 128, 254, 255])
def test_uint8_weights_with_any_zero_point(rng, zero_point):
    for layer in layers.convolution, layers.fully_connected:
        op = layer(rng, "uint8")
        op.inputs[1].zero_point = zero_point
        op.outputs[0].scale *= 4
        check(rng, op)


@pytest.mark.parametrize("depth", [515, 517])
def test_int16_sums_around_the_end_of_int32(rng, depth):
    x, y = Tensor((2, depth), "int16", 1.0), Tensor((2, 3), "int16", 2.0**17)
    weights = constant(np.full((3, depth), -127), "int8", 1.0)
    bias = constant([0, 2**20, -(2**33)], "int64", 1.0)
    op = Op("FULLY_CONNECTED", [x, weights, bias], [y], "FullyConnectedOptions")
    tflite.assert_matches(tflite.build(op), [[np.full(x.shape, -(2**15), np.int16)]])


@pytest.mark.parametrize("number_format", ["float32", "int8 per channel", "uint8", "int16"])
def test_many_channels(rng, number_format):
    """Several blocks of them, whole or not, and few enough for neighbouring pixels to join."""
    for _ in range(8):
        check(rng, layers.convolution(rng, number_format, most=8, widest=70))
        check(rng, layers.depthwise_convolution(rng, number_format, most=8, widest=70))


@pytest.mark.parametrize("layer", [layers.convolution, layers.depthwise_convolution])
def test_int16_results_beyond_int32(rng, layer):
    """LiteRT's wrap. At a coarser scale it shows which those are, and their signs."""
    for _ in range(5):
        op = layer(rng, "int16")
        (x, weights, _), (y,) = op.inputs, op.outputs
        op.fields["fusedActivationFunction"] = tflite.NONE
        y.scale = float(np.float32(x.scale * max(weights.scale) / 5000)) * 2**16
        coarse_model = tflite.build(op)
        y.scale /= 2**16

        def saturating(model, case, coarse_model=coarse_model):
            (fine,), (coarse,) = (tflite.reference(one, case) for one in (model, coarse_model))
            return [np.select([coarse > 2**14, coarse < -(2**14)], np.int16([32767, -32768]), fine)]

        check(rng, op, oracle=saturating)
