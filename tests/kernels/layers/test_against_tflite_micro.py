"""`rounding="tflm"` against TFLite Micro's own kernels."""

import numpy as np
import pytest

from support import layers, tflite
from support.tflite import micro


@pytest.mark.parametrize("number_format", ["int8", "int8 per channel", "int16"])
@pytest.mark.parametrize(
    "layer",
    [
        layers.fully_connected,
        layers.convolution,
        layers.depthwise_convolution,
        layers.transpose_convolution,
    ],
)
def test_layers(rng, layer, number_format):
    for _ in range(20):
        layers.check(rng, layer(rng, number_format), oracle=micro, rounding="tflm")


def test_the_two_roundings_differ(rng):
    *tensors, y = layers.operands(rng, "int8", ((200, 4), (50, 4), (200, 50)))
    model = tflite.build(tflite.Op("FULLY_CONNECTED", tensors, [y], "FullyConnectedOptions"))
    cases = tflite.random_cases(rng, tensors[:1], 1)
    (default,) = tflite.run_native(model, cases)
    assert not np.array_equal(default, micro(model, cases[0])[0])
    tflite.assert_matches(model, cases, oracle=micro, rounding="tflm")
