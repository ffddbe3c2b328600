"""Cuts a layer's output channels into blocks, and lays out its weights for the products kernels.

Weights are an array, which is laid out now, or a view, which the same code lays out in each run.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from mldev.kernels.jit.calls import Operand
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.formula import Trace
from mldev.kernels.jit.multipliers import Sums
from mldev.kernels.jit.products import NARROWEST_BLOCK, ChannelProducts, Products
from mldev.kernels.jit.view import Axis, View, merged

if TYPE_CHECKING:
    from mldev.kernels.jit.program import Program

# For a block of this many registers, the time that a channel takes.
_CHANNEL_COSTS = {2: 1.0, 1: 1.2, 0.5: 1.5}


def sum_products(
    program: "Program", sums: Sums, inputs: View, weights: Any, nb_batch_axes: int
) -> View:
    """`result[*batch, *row, output] = sum(inputs[*batch, *row, *k] * weights[*batch, output, *k])`

    The batch axes of the weights broadcast to those of the inputs.
    """
    multiplier, lead = sums.multiplier, weights.shape[: 1 + nb_batch_axes]
    outputs, *summed = weights.shape[len(lead) :]
    batch, rows = inputs.axes[:nb_batch_axes], inputs.axes[nb_batch_axes : -len(summed)]
    width = _block_width(program.cpu, outputs, NARROWEST_BLOCK)
    blocks = -(-outputs // width)

    # A step takes neighbours in memory, so each run of them is filled up with weights of zero.
    lines = [axis for (axis,) in merged([axis] for axis in inputs.axes[-len(summed) :])]
    run = lines.pop().length if lines and lines[-1].stride == inputs.itemsize else 1
    words = Axis(-(-run // multiplier.depth), multiplier.depth * inputs.itemsize)
    nb_lines = math.prod(summed) // run
    shape = (*lead, blocks * width, nb_lines, words.length * multiplier.depth)
    filled = _filled_up(weights.reshape(*lead, outputs, nb_lines, run), shape)
    by_block = filled.reshape(*lead, blocks, width, -1, multiplier.depth)
    order = (*range(len(lead) + 1), len(lead) + 2, len(lead) + 1, len(lead) + 3)
    packed = program.view(_words(by_block, order))
    *weights_batch, block, step = packed.broadcast_to(
        (*inputs.shape[: len(lead)], *packed.shape[len(lead) :])
    ).axes[: nb_batch_axes + 2]

    source = {"batch": batch, "row": rows, "block": [Axis(blocks, 0)], "step": [*lines, words]}
    factors = {"batch": weights_batch, "block": [block], "step": [step]}
    operands = [Operand(inputs, source), Operand(packed, factors)]
    if sums.excess:
        excess = np.full((1, nb_lines, run, 1), sums.excess, multiplier.weights)
        excess = _filled_up(excess, (1, *shape[-2:], 1)).reshape(1, -1, 1, multiplier.depth)
        view = program.view(excess.repeat(NARROWEST_BLOCK, 2))
        operands.append(Operand(view, {"step": view.axes[:1]}))
    return _call(program, Products, sums, width, outputs, operands)


def sum_channel_products(program: "Program", sums: Sums, windows: View, weights: Any) -> View:
    """`result[*pixel, channel] = sum(windows[*pixel, *tap, channel] * weights[*tap, channel])`"""
    channels, nb_tap_axes = weights.shape[-1], weights.ndim - 2
    *pixels, across = windows.axes[: -nb_tap_axes - 1]
    taps = windows.axes[-nb_tap_axes - 1 : -1]

    # Where channels would leave lanes idle, a few neighbouring pixels count as one.
    widest = program.cpu.vector_bytes // 2
    together = widest // math.gcd(widest, channels)
    if across.stride != channels * windows.itemsize or across.length % together:
        together = 1
    rows = [*pixels, Axis(across.length // together, across.stride * together)]
    repeated = program.view(_repeated(weights.reshape(1, -1, channels), together).copy())
    width = _block_width(program.cpu, channels * together, NARROWEST_BLOCK * sums.multiplier.depth)

    blocks = -(-channels * together // width)
    source = {"batch": [], "row": rows, "block": [_blocks(windows, blocks, width)], "step": taps}
    factors = {"batch": [], "block": [_blocks(repeated, blocks, width)], "step": repeated.axes[:1]}
    operands = [Operand(windows, source), Operand(repeated, factors)]
    result = _call(program, ChannelProducts, sums, width, channels, operands, together)
    return result.reshape(*windows.shape[: -nb_tap_axes - 1], channels)


def _call(
    program: "Program",
    kind: type[Products],
    sums: Sums,
    width: int,
    channels: int,
    operands: Sequence[Operand],
    repeats: int = 1,
) -> View:
    """Add the call, whose rows each hold the output `channels` `repeats` times."""
    source, weights, *excess = operands
    batch, rows = ([axis.length for axis in source.axes[name]] for name in ("batch", "row"))
    trace = Trace(sums.finish, [sums.multiplier.sums, *(one.dtype for one in sums.columns)])
    result = program.empty((1, *batch, *rows, channels * repeats), trace.dtype)
    blocks = source.axes["block"][0].length

    def by_block(view: View) -> Operand:
        groups = {"batch": view.axes[: len(batch)], "row": view.axes[len(batch) : -1]}
        return Operand(view, {**groups, "block": [_blocks(view, blocks, width)]})

    columns = [
        program.view(_repeated(column, repeats).copy()).broadcast_to(
            (1, *batch, channels * repeats)
        )
        for column in [sums.initial, *sums.columns, *(array[np.newaxis] for array in trace.arrays)]
    ]
    # A tile may hold rows of several samples only if they share their weights.
    is_shared = not batch and not any(one.buffer.sample_stride for one in (weights.view, *columns))
    program.add(
        kind(program.cpu, trace.formula, sums.multiplier, width, bool(excess)),
        [by_block(result), source, weights, *map(by_block, columns), *excess],
        "row" if is_shared else "batch",
        trace,
    )
    return result


def _block_width(cpu: Cpu, channels: int, least: int) -> int:
    costs = {int(count * cpu.vector_bytes) // 4: cost for count, cost in _CHANNEL_COSTS.items()}
    widths = [width for width in costs if width >= least]
    return min(widths, key=lambda width: -(-channels // width) * width * costs[width])


def _blocks(view: View, count: int, width: int) -> Axis:
    return Axis(count, width * view.itemsize)


def _filled_up(values: Any, shape: Sequence[int]) -> Any:
    """`values`, with zeros after them on each axis."""
    if values.shape == shape:
        return values
    result = np.empty_like(values, shape=shape)
    result[...] = 0
    result[tuple(map(slice, values.shape))] = values
    return result


def _words(values: Any, order: Sequence[int]) -> Any:
    """A transposed copy, in which the last axis stays last."""
    if isinstance(values, View):
        return values.transpose(order).copy()
    # NumPy is far quicker with that short axis as one item.
    words = np.ascontiguousarray(values).view(f"u{values.shape[-1] * values.itemsize}")
    return np.ascontiguousarray(words.transpose(order)).view(values.dtype)


def _repeated(values: Any, count: int) -> Any:
    """The last axis, `count` times in a row."""
    *lead, length = values.shape
    return np.broadcast_to(values[..., np.newaxis, :], (*lead, count, length)).reshape(*lead, -1)
