"""Cuts a layer's output channels into blocks, and lays out its weights for the products kernels.

Weights are an array, which is laid out now, or a view, which the same code lays out in each run.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mldev.kernels.jit.calls import KernelCall, Operand, offsets
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.formula import Recording
from mldev.kernels.jit.multipliers import Sums
from mldev.kernels.jit.products import NARROWEST_BLOCK, ChannelProducts, PairedProducts, Products
from mldev.kernels.jit.view import Axis, View, apply, runs
from mldev.tensor import Array

# For a block of this many registers, the time that a channel takes.
_CHANNEL_COSTS = {2: 1.0, 1: 1.2, 0.5: 1.5}
_PAIRED_WIDTH = 64  # Narrower blocks gain nothing from pairs.


def products_call(sums: Sums, inputs: View, weights: Any, nb_batch_axes: int) -> KernelCall:
    """The call for `Stretch.sum_products`."""
    stretch, depth, lead = inputs.stretch, sums.multiplier.depth, 1 + nb_batch_axes
    outputs, *summed = weights.shape[lead:]

    # A step takes neighbours in memory, so the summed axes become lines of such runs.
    lines = runs(inputs.axes[-len(summed) :])
    run = lines.pop().length if lines and lines[-1].stride == inputs.itemsize else 1
    by_line = weights.reshape(*weights.shape[: lead + 1], -1, run)
    steps = [*lines, Axis(-(-run // depth), depth * inputs.itemsize)]
    # Among floats, a weight of zero still turns infinity into NaN.
    if weights.dtype.kind != "f" and not isinstance(weights, View) and not run % depth:
        by_line, steps = _without_zero_steps(by_line, steps, depth)
    kind, width = Products, _block_width(stretch.cpu, outputs, NARROWEST_BLOCK)
    if stretch.cpu.adds_faster and sums.has_headroom and _suits_pairs(*by_line.shape[-3:]):
        kind, width, sums = PairedProducts, _PAIRED_WIDTH, _less_pairs(sums, by_line)
    factors = stretch.view(_in_steps(by_line, width, depth))
    factors = factors.broadcast_to((*inputs.shape[:lead], *factors.shape[lead:]))
    *batch, block, step, _, _ = factors.axes

    source = {
        "batch": inputs.axes[:nb_batch_axes],
        "row": inputs.axes[nb_batch_axes : -len(summed)],
        "block": [Axis(block.length, 0)],
        "step": steps,
    }
    operands = [
        Operand(inputs, source),
        Operand(factors, {"batch": batch, "block": [block], "step": [step]}),
    ]
    if sums.excess is not None:
        excess = _excess(sums, inputs, summed, nb_batch_axes)
        groups = {"batch": excess.axes[:nb_batch_axes], "row": excess.axes[nb_batch_axes:]}
        operands.append(Operand(excess, groups))
    return _call(kind, sums, width, outputs, operands)


def _without_zero_steps(by_line: Array, steps: list[Axis], depth: int) -> tuple[Array, list[Axis]]:
    """Leave out inputs that no output reads, as pruning and weight decay leave many.

    An even number of steps is kept, so that they can still be paired.
    """
    by_step = by_line.reshape(*by_line.shape[:-2], -1, depth)
    is_zero = ~np.bitwise_or.reduce(by_step.reshape(-1, *by_step.shape[-2:])).any(-1)
    count = max(2, (int(np.count_nonzero(~is_zero)) + 1) // 2 * 2)
    if count >= len(is_zero):
        return by_line, steps
    kept = np.argsort(is_zero, kind="stable")[:count]
    return by_step[..., kept, :], [Axis(count, 1, offsets(steps)[kept])]


def _suits_pairs(outputs: int, lines: int, run: int) -> bool:
    """Pairs must fill their steps: what lies past a run could overflow when a weight is added."""
    has_few_idle_lanes = -outputs % _PAIRED_WIDTH <= outputs // 10
    return has_few_idle_lanes and not (run % 2 or lines * run % 4) and lines * run >= 32


def _less_pairs(sums: Sums, by_line: Array) -> Sums:
    """Sums that start lower by the products of weights that `PairedProducts` adds."""
    pairs = by_line.reshape(*by_line.shape[:-2], -1, 4)  # Two steps of two weights each.
    products = sum(
        np.einsum("...i,...i", pairs[..., i], pairs[..., i + 2], dtype=np.int32) for i in (0, 1)
    )
    return sums._replace(initial=apply(np.subtract, sums.initial, products))


def _excess(sums: Sums, inputs: View, summed: Sequence[int], nb_batch_axes: int) -> View:
    """What the excess of the weights adds to each sum of a row."""
    stretch, zero = inputs.stretch, np.zeros((1, 1), np.int32)
    if not sums.excess:
        return stretch.view(zero).broadcast_to(inputs.shape[: -len(summed)])
    weights = np.full((1, *[1] * nb_batch_axes, 1, *summed), sums.excess, sums.multiplier.weights)
    plain = Sums(sums.multiplier, zero, lambda sums: sums)
    return stretch.sum_products(plain, inputs, weights, nb_batch_axes)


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
    depth, length = sums.multiplier.depth, channels * together
    width = _block_width(stretch.cpu, length, NARROWEST_BLOCK * depth)

    by_tap = _repeated(weights.reshape(1, 1, -1, channels), together)
    factors = stretch.view(_in_taps(by_tap.transpose((0, 3, 1, 2)), width, depth))
    block, step, _ = factors.axes
    # A step that only fills up a pair reads the first tap again, with weights of zero.
    steps = Axis(step.length, 1, np.resize(offsets(runs(taps)), step.length))
    blocks = _blocks(windows, length, width)
    operands = [
        Operand(windows, {"batch": [], "row": rows, "block": [blocks], "step": [steps]}),
        Operand(factors, {"batch": [], "block": [block], "step": [step]}),
    ]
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
        stretch.view(_repeated(column, repeats)).broadcast_to((1, *batch, length))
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


def _in_taps(weights: Any, width: int, depth: int) -> Any:
    """(1, channels, 1, taps) as (1, blocks, taps, width), in the order of `ChannelProducts`."""
    steps = _in_steps(weights, width, depth)
    by_register = steps.reshape(*steps.shape[:3], -1, depth, NARROWEST_BLOCK * depth)
    return by_register.transpose((0, 1, 2, 4, 3, 5)).copy().reshape(*steps.shape[:2], -1, width)


def _repeated(values: Any, count: int) -> Any:
    """Packed values with the last axis `count` times in a row."""
    if count == 1 and not isinstance(values, View):
        return values
    *lead, length = values.shape
    spread = np.broadcast_to(values[..., np.newaxis, :], (*lead, count, length))
    return spread.copy().reshape(*lead, -1)
