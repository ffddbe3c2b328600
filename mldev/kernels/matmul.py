"""Fully connected layers and batched matrix products."""

import numpy as np

from mldev.kernels.jit.view import View
from mldev.kernels.weighted import Formats, Layer, Values


def matrix_product(formats: Formats, x: View, weights: Values, bias: Values | None) -> View:
    """`x @ weights.mT + bias`, for centred weights with the rank of `x`. Batch axes broadcast."""
    *batch, outputs, _ = weights.shape[1:]
    arithmetic = formats.arithmetic(Layer(x, weights, bias, (*[1] * len(batch), outputs)))
    rows = arithmetic.inputs([(0, 0)] * (x.ndim - 1))
    shape = (*np.broadcast_shapes(x.shape[:-2], weights.shape[:-2]), *x.shape[-2:])
    sums = x.stretch.sum_products(
        arithmetic.sums(), rows.broadcast_to(shape), arithmetic.weights(), len(batch)
    )
    return arithmetic.outputs(sums)
