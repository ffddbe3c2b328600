"""Convolutions of (batch, height, width, channels) images: plain, grouped, depthwise, transposed.

Weights are centred, and are (outputs, height, width, inputs) after the axis of samples.
"""

from collections.abc import Iterator
from typing import cast

import numpy as np

from mldev.kernels import blocks, row_pairs
from mldev.kernels.jit.view import View
from mldev.kernels.weighted import Arithmetic, Formats, Layer, Values
from mldev.kernels.window import Slide, windows


def convolution(
    formats: Formats, x: View, weights: Values, bias: Values | None, down: Slide, across: Slide
) -> View:
    """Weights with fewer inputs than `x` has channels make groups."""
    (_, outputs, *taps, inputs), channels = weights.shape, x.shape[-1]
    groups = channels // inputs
    if groups > 1 and inputs == 1:
        # Each output channel gets a copy of its input channel.
        spread = x[..., np.newaxis].broadcast_to((*x.shape, outputs // channels))
        layer = Layer(spread.reshape(*x.shape[:-1], outputs), weights, bias, (outputs,), False)
        arithmetic, frame = _framed(formats, layer, down, across)
        patches = windows(frame, down, across)
        by_tap = arithmetic.weights()[..., 0].transpose((0, 2, 3, 1))
        return arithmetic.outputs(
            x.stretch.sum_channel_products(arithmetic.sums(), patches, by_tap)
        )

    shape = (groups, outputs // groups) if groups > 1 else (outputs,)
    layer = Layer(x, weights.reshape(1, *shape, *taps, inputs), bias, shape)
    arithmetic, frame = _framed(formats, layer, down, across)
    sums, patches, factors = arithmetic.sums(), windows(frame, down, across), arithmetic.weights()
    if groups == 1 and row_pairs.suits(sums, factors, down, across):
        return row_pairs.convolve(sums, frame, factors, down, across, formats.output.dtype)
    if groups == 1:
        return arithmetic.outputs(x.stretch.sum_products(sums, patches, factors, 0))
    by_group = patches.reshape(*patches.shape[:-1], groups, inputs)
    y = x.stretch.sum_products(sums, by_group.transpose((0, 6, 1, 2, 3, 4, 5, 7)), factors, 1)
    return arithmetic.outputs(y.transpose((0, 2, 3, 4, 1, 5)).reshape(*patches.shape[:4], -1))


def _framed(formats: Formats, layer: Layer, down: Slide, across: Slide) -> tuple[Arithmetic, View]:
    arithmetic = formats.arithmetic(layer)
    return arithmetic, arithmetic.inputs([(0, 0), down.margins, across.margins, (0, 0)])


def transpose_convolution(
    formats: Formats, x: View, weights: Values, bias: Values | None, down: Slide, across: Slide
) -> View:
    """`down` and `across` are the forward convolution's windows over this layer's output.

    No zeros are inserted and multiplied. The output at `i * stride + phase` is a convolution with
    every `stride`-th weight from `phase` on, reversed. Phases with equally many weights are
    computed at once as extra channels, and then interleaved.
    """
    (_, batch, height, width, inputs), outputs = x.shape, weights.shape[1]
    # Phases beyond the output's end would only take up memory.
    down, across = (one._replace(stride=min(one.stride, one.inside.stop)) for one in (down, across))
    rows, columns = _phase_windows(down, height), _phase_windows(across, width)
    # The phases past the last tap have no weights, so one of them stands for all.
    tall, wide = (min(one.stride, one.taps + 1) for one in (down, across))
    growth = [(0, rows.taps * tall - down.taps), (0, columns.taps * wide - across.taps)]
    whole = blocks.pad(weights, [(0, 0), *growth, (0, 0)], 0)
    split = whole.reshape(1, outputs, rows.taps, tall, columns.taps, wide, inputs)
    phases = split[:, :, ::-1, :, ::-1].transpose((0, 3, 5, 1, 2, 4, 6))
    shape = (1, batch, rows.windows, down.stride, columns.windows, across.stride, outputs)
    woven = None
    for tall_phases, in_rows in _like_phases(down, rows):
        for wide_phases, in_columns in _like_phases(across, columns):
            own = phases[:, tall_phases, wide_phases, :, -in_rows.taps :, -in_columns.taps :]
            stacked = own.reshape(1, -1, in_rows.taps, in_columns.taps, inputs)
            biases = bias
            if bias is not None:
                biases = np.broadcast_to(bias.reshape(1, 1, 1, outputs), own.shape[:4])
            by_phase = convolution(formats, x, stacked, biases, in_rows, in_columns).reshape(
                1, batch, rows.windows, columns.windows, *own.shape[1:4]
            )
            woven = x.stretch.empty(shape, by_phase.dtype) if woven is None else woven
            woven[:, :, :, tall_phases, :, wide_phases] = by_phase.transpose((0, 1, 2, 4, 3, 5, 6))
    image = cast(View, woven).reshape(1, batch, rows.windows * down.stride, -1, outputs)
    return image[:, :, down.inside, across.inside]


def _like_phases(forward: Slide, full: Slide) -> Iterator[tuple[slice, Slide]]:
    """The phases that have all the taps, and the rest, each with their windows.

    A weight of zero cannot stand for the missing tap, since it would turn infinity into NaN.
    """
    whole = forward.taps - (full.taps - 1) * forward.stride
    yield slice(whole), full
    if whole < forward.stride:
        fewer = full._replace(taps=full.taps - 1, before=full.before - 1)
        # With no tap left, the windows lie in the padding.
        yield slice(whole, None), fewer if fewer.taps else full._replace(before=full.windows)


def _phase_windows(forward: Slide, input_size: int) -> Slide:
    taps = -(-forward.taps // forward.stride)
    count = -(-(forward.before + forward.size) // forward.stride)
    return Slide(size=input_size, taps=taps, stride=1, dilation=1, before=taps - 1, windows=count)
