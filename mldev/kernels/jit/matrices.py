"""Cuts a layer's output channels into blocks, and lays out its weights for the products kernels.

Weights are an array, which is laid out now, or a view, which the same code lays out in each run.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mldev.kernels.jit.calls import KernelCall, Operand
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.formula import Recording
from mldev.kernels.jit.multipliers import Sums
from mldev.kernels.jit.products import NARROWEST_BLOCK, ChannelProducts, Products
from mldev.kernels.jit.view import Axis, Stretch, View, runs

# For a block of this many registers, the time that a channel takes.
_CHANNEL_COSTS = {2: 1.0, 1: 1.2, 0.5: 1.5}


def products_call(sums: Sums, inputs: View, weights: Any, nb_batch_axes: int) -> KernelCall:
    """The call for `Stretch.sum_products`."""
    stretch, depth, lead = inputs.stretch, sums.multiplier.depth, 1 + nb_batch_axes
    outputs, *summed = weights.shape[lead:]
    width = _block_width(stretch.cpu, outputs, NARROWEST_BLOCK)

    # A step takes neighbours in memory, so the summed axes become lines of such runs.
    lines = runs(inputs.axes[-len(summed) :])
    run = lines.pop().length if lines and lines[-1].stride == inputs.itemsize else 1
    by_line = weights.reshape(*weights.shape[: lead + 1], -1, run)
    factors = stretch.view(_in_steps(by_line, width, depth))
    factors = factors.broadcast_to((*inputs.shape[:lead], *factors.shape[lead:]))
    *batch, block, step, _, _ = factors.axes

    source = {
        "batch": inputs.axes[:nb_batch_axes],
        "row": inputs.axes[nb_batch_axes : -len(summed)],
        "block": [Axis(block.length, 0)],
        "step": [*lines, Axis(-(-run // depth), depth * inputs.itemsize)],
    }
    operands = [
        Operand(inputs, source),
        Operand(factors, {"batch": batch, "block": [block], "step": [step]}),
    ]
    if sums.excess:
        same = np.full((1, NARROWEST_BLOCK, *by_line.shape[-2:]), sums.excess, weights.dtype)
        excess = stretch.view(_in_steps(same, NARROWEST_BLOCK, depth))
        operands.append(Operand(excess, {"step": excess.axes[1:2]}))
    return _call(Products, sums, width, outputs, operands)


def channel_products_call(sums: Sums, windows: View, weights: Any) -> KernelCall:
    """The call for `Stretch.sum_channel_products`. A row of its target may be several pixels."""
    stretch, channels, nb_tap_axes = windows.stretch, weights.shape[-1], weights.ndim - 2
    *pixels, across = windows.axes[: -nb_tap_axes - 1]
    taps = windows.axes[-nb_tap_axes - 1 : -1]

    # Where channels would leave lanes idle, a few neighbouring pixels count as one.
    widest = _widths(stretch.cpu)[0]
    together = widest // math.gcd(widest, channels)
    if across.stride != channels * windows.itemsize or across.length % together:
        together = 1
    rows = [*pixels, Axis(across.length // together, across.stride * together)]
    factors = _repeated(stretch, weights.reshape(1, -1, channels), together)
    width = _block_width(stretch.cpu, channels * together, NARROWEST_BLOCK * sums.multiplier.depth)

    def by_tap(view: View, rows: Sequence[Axis], taps: Sequence[Axis]) -> Operand:
        block = _blocks(view, channels * together, width)
        return Operand(view, {"batch": [], "row": rows, "block": [block], "step": taps})

    operands = [by_tap(windows, rows, taps), by_tap(factors, [], factors.axes[:1])]
    return _call(ChannelProducts, sums, width, channels, operands, together)


def _call(
    kind: type[Products],
    sums: Sums,
    width: int,
    channels: int,
    operands: Sequence[Operand],
    repeats: int = 1,
) -> KernelCall:
    """The call whose rows each hold the output `channels` `repeats` times."""
    source, weights, *excess = operands
    stretch, length = source.view.stretch, channels * repeats
    batch, rows = ([axis.length for axis in source.axes[name]] for name in ("batch", "row"))
    recording = Recording(sums.finish, [sums.multiplier.sums, *(one.dtype for one in sums.columns)])
    target = stretch.empty((1, *batch, *rows, length), recording.dtype)
    columns = [
        _repeated(stretch, column, repeats).broadcast_to((1, *batch, length))
        for column in [
            sums.initial,
            *sums.columns,
            *(array[np.newaxis] for array in recording.arrays),
        ]
    ]

    def by_block(view: View) -> Operand:
        groups = {"batch": view.axes[: len(batch)], "row": view.axes[len(batch) : -1]}
        return Operand(view, {**groups, "block": [_blocks(view, length, width)]})

    # A tile may hold rows of several samples only if they share their weights.
    is_shared = not batch and not any(one.buffer.sample_stride for one in (weights.view, *columns))
    return KernelCall(
        kind(stretch.cpu, recording.formula, sums.multiplier, width, bool(excess)),
        [by_block(target), source, weights, *map(by_block, columns), *excess],
        "row" if is_shared else "batch",
        recording,
    )


def _widths(cpu: Cpu) -> list[int]:
    return [int(registers * cpu.vector_bytes) // 4 for registers in _CHANNEL_COSTS]


def _block_width(cpu: Cpu, channels: int, least: int) -> int:
    """The width at which the channels, and the idle lanes after them, take the least time."""
    costs = zip(_widths(cpu), _CHANNEL_COSTS.values(), strict=True)
    times = {width: -(-channels // width) * width * cost for width, cost in costs if width >= least}
    return min(times, key=times.__getitem__)


def _blocks(view: View, channels: int, width: int) -> Axis:
    return Axis(-(-channels // width), width * view.itemsize)


def _in_steps(weights: Any, width: int, depth: int) -> Any:
    """(..., outputs, lines, run) as (..., blocks, steps, width, depth), filled up with zeros."""
    *lead, outputs, lines, run = weights.shape
    shape = (*lead, outputs + -outputs % width, lines, run + -run % depth)
    if weights.shape != shape:
        given, weights = weights, np.empty_like(weights, shape=shape)
        weights[...] = 0
        weights[..., :outputs, :, :run] = given
    by_block = weights.reshape(*lead, shape[-3] // width, width, -1, depth)
    order = (*range(len(lead) + 1), len(lead) + 2, len(lead) + 1, len(lead) + 3)
    if isinstance(weights, View):
        return by_block.transpose(order).copy()
    # NumPy is far quicker with the short last axis as one item.
    words = np.ascontiguousarray(by_block).view(f"u{depth * weights.itemsize}")
    return np.ascontiguousarray(words.transpose(order)).view(weights.dtype)


def _repeated(stretch: Stretch, values: Any, count: int) -> View:
    """A packed copy with the last axis `count` times in a row."""
    *lead, length = values.shape
    spread = np.broadcast_to(values[..., np.newaxis, :], (*lead, count, length))
    return stretch.view(spread.copy().reshape(*lead, -1))
