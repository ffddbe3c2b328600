"""Convolutions, plain, grouped and depthwise, as matrix products.

Images have the shape (samples, batch, height, width, channels), but the results lie in memory as
(channels, height, width, samples and batch). A channel is then one long run, whatever the size of
the image: BLAS can sum a depthwise window, and per-channel constants are scalars to NumPy's inner
loops. Other kernels need not know, and ufuncs keep the order.
"""

import itertools
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mldev.kernels.program import (
    BYTES_PER_OUTPUT,
    TILE_BYTES,
    Call,
    Program,
    even_slices,
    run_programs,
    scratch,
)
from mldev.kernels.weighted import Arithmetic, Layer
from mldev.kernels.window import Slide
from mldev.tensor import Array

# A depthwise window alone is a matrix of one row, which leaves BLAS waiting on memory. A banded
# matrix yields several output rows from the same loads, at the price of multiplying by zeros.
_BAND_ROWS = 4
_SPARSEST_BAND = 4
# Narrower products than this cannot fill BLAS's registers.
_FEWEST_COLUMNS = 64
_FEWEST_BAND_COLUMNS = 8
_TILE_COLUMNS = 256
# With this few outputs, packing the windows costs BLAS more than multiplying them. It skips the
# packing for small products, so those are cut into panels.
_PANEL_OUTPUTS = range(5, 65)
# A code and its float copy.
_BYTES_PER_GATHERED = 5


def convolution(
    arithmetic: Arithmetic, image: tuple[int, ...], down: Slide, across: Slide
) -> Layer:
    """`image` is the declared input shape. The weights are (outputs, height, width, inputs)."""
    builder = _Convolution(arithmetic, image, down, across)
    return run_programs(builder.program, arithmetic.output_dtype)


def _as_images(planes: Array, samples: int) -> Array:
    return planes.reshape(*planes.shape[:3], samples, -1).transpose(3, 4, 1, 2, 0)


class _Convolution:
    def __init__(self, arithmetic: Arithmetic, image: tuple[int, ...], down: Slide, across: Slide):
        self.arithmetic, self.down, self.across = arithmetic, down, across
        self.batch, self.channels = image[0], image[3]
        self.outputs, _, _, self.group_inputs = arithmetic.weights.shape
        self.groups = self.channels // self.group_inputs
        self.group_outputs = self.outputs // self.groups
        self.dtype = arithmetic.weights.dtype
        self.matrix = np.ascontiguousarray(arithmetic.weights).reshape(
            self.groups, self.group_outputs, -1
        )
        self.is_pointwise = down.is_identity and across.is_identity
        self.row_depth = across.taps * self.group_inputs
        # The band's zeros would turn one infinite float into NaN in the rows around it.
        self.is_banded = (
            self.group_outputs == 1
            and arithmetic.is_integer
            and not self.is_pointwise
            and max(down.stride, down.dilation) <= _SPARSEST_BAND
        )
        self.band_rows = min(_BAND_ROWS * -(-down.taps // 4), down.windows) if self.is_banded else 1
        self.band = self._band() if self.is_banded else self.matrix

    def _band(self) -> Array:
        down, rows = self.down, self.band_rows
        band = np.zeros((self.groups, rows, down.cells(rows), self.row_depth), self.dtype)
        window = self.matrix.reshape(self.groups, down.taps, self.row_depth)
        for row in range(rows):
            band[:, row, row * down.stride : down.cells(row + 1) : down.dilation] = window
        return band.reshape(self.groups, rows, -1)

    def program(self, samples: int) -> Program:
        down, across, epilogue = self.down, self.across, self.arithmetic.epilogue
        images = samples * self.batch
        by_rows = self._suits_rows(across.windows * images)
        tiles = self._tiles(images, down.stride if by_rows else down.taps)

        # With nothing to gather or to tile, the copy into place can be the cast as well.
        is_direct = self.is_pointwise and len(tiles) == 1
        shape = (self.channels, down.padded_size, across.padded_size, images)
        source = scratch("source", shape, self.dtype if is_direct else self.arithmetic.input_dtype)
        inside = source[:, down.inside, across.inside]
        fill = [partial(source.fill, self.arithmetic.padding)] if inside.size < source.size else []
        grouped = source.reshape(self.groups, -1, *shape[1:])
        result = scratch(
            "result", (self.outputs, down.windows, across.windows, images), epilogue.dtype
        )

        calls: list[Call] = []
        multiply = self._multiply_by_rows if by_rows else self._multiply_patches
        for groups, rows, pixels in tiles:
            planes = grouped[groups, :, rows.start * down.stride :, pixels.start * across.stride :]
            outputs = slice(groups.start * self.group_outputs, groups.stop * self.group_outputs)
            target = result[outputs, rows, pixels]
            sums = scratch("sums", target.shape, self.dtype)
            by_group = sums.reshape(len(planes), self.group_outputs, sums.shape[1], -1)
            calls += multiply(planes, groups, by_group)
            calls += epilogue.calls(sums, target, partial(_per_plane, outputs))
        return Program([_as_images(inside, samples)], calls, _as_images(result, samples), fill)

    def _suits_rows(self, columns: int) -> bool:
        """Whether to multiply row by row, which copies less but makes more, narrower products."""
        if self.is_banded:
            # The patches of a signal that only runs down are long runs, and cheap to copy.
            return columns >= _FEWEST_BAND_COLUMNS or not self.across.is_identity
        down = self.down
        return down.dilation == 1 and down.stride < down.taps and columns >= _FEWEST_COLUMNS

    def _tiles(self, images: int, gathered_rows: int) -> list[tuple[slice, ...]]:
        """Ranges of groups, output rows and pixels across, whose working memory fits a tile."""
        height, width, step = self.down.windows, self.across.windows, self.band_rows
        gathered_bytes = _BYTES_PER_GATHERED * gathered_rows * self.row_depth
        pixel_bytes = images * (gathered_bytes + BYTES_PER_OUTPUT * self.group_outputs)
        pixels = max(TILE_BYTES // pixel_bytes, -(-_TILE_COLUMNS // images))
        across, rows = min(width, pixels), min(height, max(step, pixels // width))
        bands = even_slices(-(-height // step), -(-rows // step))
        return list(
            itertools.product(
                even_slices(self.groups, TILE_BYTES // (pixel_bytes * across * rows)),
                [slice(band.start * step, min(band.stop * step, height)) for band in bands],
                even_slices(width, across),
            )
        )

    def _multiply_patches(self, planes: Array, groups: slice, sums: Array) -> list[Call]:
        """One product per group, of the weights and every window written out in full."""
        down, across = self.down, self.across
        group, channel, row, pixel, _ = planes.strides
        patches, calls = self._gather(
            planes,
            sums.shape[3],
            (len(planes), group),
            (down.taps, down.dilation * row),
            (across.taps, across.dilation * pixel),
            (self.group_inputs, channel),
            (sums.shape[2], down.stride * row),
        )
        flat = patches.reshape(len(planes), self.matrix.shape[2], -1)
        return calls + _products(self.matrix[groups], flat, sums.reshape(*sums.shape[:2], -1))

    def _multiply_by_rows(self, planes: Array, groups: slice, sums: Array) -> list[Call]:
        """Write out windows across only. Those down then overlap in memory, and need no copy."""
        down, across = self.down, self.across
        nb_groups, _, nb_rows, columns = sums.shape
        group, channel, row, pixel, _ = planes.strides
        lines, calls = self._gather(
            planes,
            columns,
            (nb_groups, group),
            (down.cells(nb_rows), row),
            (across.taps, across.dilation * pixel),
            (self.group_inputs, channel),
        )
        whole = nb_rows - nb_rows % self.band_rows
        for start, stop in ((0, whole), (whole, nb_rows)):
            if start == stop:
                continue
            rows = min(self.band_rows, stop - start)
            blocks, depth = (stop - start) // rows, down.cells(rows) * self.row_depth
            group, row, *_ = lines.strides
            windows = as_strided(
                lines[:, start * down.stride :],
                (nb_groups, blocks, depth, columns),
                (group, rows * down.stride * row, columns * lines.itemsize, lines.itemsize),
            )
            # A block is several rows of one channel, or one row of several channels.
            blocked = sums[:, :, start:stop].swapaxes(1, 2).reshape(nb_groups, blocks, -1, columns)
            weights = self.band[groups, np.newaxis, : blocked.shape[2], :depth]
            calls += _products(weights, windows, blocked)
        return calls

    def _gather(
        self, planes: Array, columns: int, *axes: tuple[int, int]
    ) -> tuple[Array, list[Call]]:
        """Floats that hold the given (size, stride) axes of `planes`, then a row of windows."""
        images, pixel = planes.shape[4], planes.strides[3]
        shape, strides = zip(*axes, (columns // images, self.across.stride * pixel), strict=True)
        view = as_strided(planes, (*shape, images), (*strides, planes.itemsize))
        if self.is_pointwise and planes.dtype == self.dtype:
            return view, []
        floats = scratch("floats", view.shape, self.dtype)
        if self.is_pointwise:
            return floats, [partial(floats.__setitem__, ..., view)]
        # Short runs copy quickest as narrow codes, with a pixel of all the images as one item.
        # The cast is then one long run.
        item = np.dtype((np.void, images * planes.itemsize))
        codes = floats if planes.dtype == self.dtype else scratch("codes", view.shape, planes.dtype)
        calls: list[Call] = [partial(codes.view(item).__setitem__, ..., view.view(item))]
        if codes is not floats:
            calls.append(partial(floats.__setitem__, ..., codes))
        return floats, calls


def _products(weights: Array, windows: Array, sums: Array) -> list[Call]:
    columns = sums.shape[-1]
    if weights.shape[-2] not in _PANEL_OUTPUTS or columns < 4 * _FEWEST_COLUMNS:
        return [partial(np.matmul, weights, windows, sums)]
    whole = columns - columns % _FEWEST_COLUMNS
    panels = [
        one[..., :whole].reshape(*one.shape[:-1], -1, _FEWEST_COLUMNS).swapaxes(-3, -2)
        for one in (windows, sums)
    ]
    rest = _products(weights, windows[..., whole:], sums[..., whole:]) if whole < columns else []
    return [partial(np.matmul, weights[..., np.newaxis, :, :], *panels), *rest]


def _per_plane(channels: slice, values: Array) -> Array:
    return values[channels, np.newaxis, np.newaxis, np.newaxis]
