"""A transposed convolution as a plain one, so that no zeros are inserted and multiplied.

The output at `i * stride + phase` is a convolution with every `stride`-th weight from `phase` on,
reversed. All phases are computed at once as extra channels, and then interleaved.
"""

from functools import partial

import numpy as np

from mldev.kernels.convolution import convolution
from mldev.kernels.weighted import Formats, Layer
from mldev.kernels.window import Slide
from mldev.tensor import Array


def transpose_convolution(
    formats: Formats, weights: Array, bias: Array, down: Slide, across: Slide
) -> Layer:
    """`down` and `across` are the forward convolution's windows over this layer's output."""
    image, outputs = formats.input.shape, len(weights)
    # Phases beyond the output's end would only take up memory.
    down, across = (one._replace(stride=min(one.stride, one.inside.stop)) for one in (down, across))
    rows, columns = _phase_windows(down, image[1]), _phase_windows(across, image[2])
    growth = [
        (0, rows.taps * down.stride - down.taps),
        (0, columns.taps * across.stride - across.taps),
    ]
    whole = np.pad(weights, [(0, 0), *growth, (0, 0)], constant_values=formats.weights.zero_point)
    split = whole.reshape(outputs, rows.taps, down.stride, columns.taps, across.stride, -1)
    phases = split[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
    layer = formats.layer(
        partial(convolution, image=image, down=rows, across=columns),
        phases.reshape(-1, *phases.shape[3:]),
        np.tile(bias, down.stride * across.stride),
    )

    def run(x: Array) -> Array:
        planes = layer(x).transpose(4, 2, 3, 0, 1)
        by_phase = planes.reshape(down.stride, across.stride, outputs, *planes.shape[1:])
        image = by_phase.transpose(2, 3, 0, 4, 1, 5, 6).reshape(
            outputs, rows.windows * down.stride, columns.windows * across.stride, *x.shape[:2]
        )
        return image[:, down.inside, across.inside].transpose(3, 4, 1, 2, 0)

    return run


def _phase_windows(forward: Slide, input_size: int) -> Slide:
    taps = -(-forward.taps // forward.stride)
    count = -(-(forward.before + forward.size) // forward.stride)
    return Slide(size=input_size, taps=taps, stride=1, dilation=1, before=taps - 1, windows=count)
