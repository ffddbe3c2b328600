"""The kernel that sums products of inputs and weights, for every layer that has weights."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from mldev.kernels.jit.calls import Arguments, Cursor, Kernel
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.flow import Variable, loop
from mldev.kernels.jit.multipliers import Multiplier
from mldev.kernels.jit.value import Value, intrinsic, join, multiply_add, where

_PAIR_PRODUCTS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
# More rows are no quicker, and take longer to compile.
_MOST_ROWS = 6

NARROWEST_BLOCK = 4
"""The channels in the smallest register."""


def _dot(cpu: Cpu, multiplier: Multiplier, total: Value, x: Value, weights: Value) -> Value:
    """Add to each lane of a register the sum of its `multiplier.depth` products."""
    lanes, bits = total.lanes, 8 * total.lanes * total.dtype.itemsize
    if multiplier.depth == 4 and cpu.is_x86:
        words = x.view(np.int32), weights.view(np.int32)
        return intrinsic(f"x86.avx512.vpdpbusd.{bits}", np.int32, lanes, total, *words)
    if multiplier.depth == 4:
        return intrinsic("aarch64.neon.sdot.v4i32.v16i8", np.int32, lanes, total, x, weights)
    if multiplier.depth == 2:  # With VNNI, LLVM joins the sum to it.
        products = intrinsic(f"x86.{_PAIR_PRODUCTS[bits]}", np.int32, lanes, x, weights)
    elif total.dtype.kind == "f":
        return multiply_add(x, weights, total)
    else:
        products = x.astype(total.dtype) * weights.astype(total.dtype)
    result: Value = total + products
    return result


@attrs.frozen
class Products(Kernel):
    """`target[batch, row, block] = formula(initial[batch, block] + sums, *columns[batch, block])`

    `sums` adds `source[batch, row, step] * weights[batch, block, step]` step by step, so a row's
    result does not depend on the other rows. A block is `width` output channels. In a step, each
    of them multiplies the same `multiplier.depth` inputs.

    The last block of a row is stored whole, and may spill into the next row or the slack. Going
    through the blocks backwards and the rows forwards overwrites every spill.
    """

    axes: ClassVar = ("batch", "row", "block", "step")
    listed: ClassVar = ("batch", "row", "step")

    multiplier: Multiplier
    width: int
    has_excess: bool
    """A last operand has weights of the narrowest block, whose sums are taken off every other's."""

    @property
    def registers(self) -> int:
        """How many hold the sums of one block."""
        return max(1, self.width * self.multiplier.sums.itemsize // self.cpu.vector_bytes)

    @property
    def height(self) -> int:
        """How many rows share each load of weights."""
        # The weights need registers too, and so do one input and one product.
        spare = self.cpu.vector_registers - self.registers - 2
        return min(_MOST_ROWS, spare // self.registers)

    def layouts(self) -> list[tuple[str, ...]]:
        target, weights = ("batch", "row", "block"), ("batch", "block", "step")
        columns = [("batch", "block")] * len(self.dtypes("operand"))
        return [target, self.axes, weights, *columns, *[("step",)] * self.has_excess]

    def write(self, arguments: Arguments) -> None:
        batches, rows = arguments.lengths["batch"], arguments.lengths["row"]
        with loop(batches) as batch:
            operands = [
                one.at(batch=batch) if "batch" in one.steps else one for one in arguments.operands
            ]
            done = Variable(Value.of(0))
            for height in (self.height, 1):
                with loop(rows - (height - 1), height, start=done.value) as row:
                    self._write_rows(arguments, operands, [row + i for i in range(height)])
                    done.value = row + height

    def _write_rows(
        self, arguments: Arguments, operands: Sequence[Cursor], rows: Sequence[Value]
    ) -> None:
        target, source, weights, initial, *columns = operands
        blocks, (sums_type, *column_types) = arguments.lengths["block"], self.dtypes("operand")
        steps, pixels = arguments.lengths["step"], [source.at(row=row) for row in rows]
        if self.has_excess:
            narrow = attrs.evolve(self, width=NARROWEST_BLOCK)
            zeros = Value.of(0, sums_type, NARROWEST_BLOCK)
            excesses = [sums.pick([0]) for sums in narrow.sums(steps, pixels, columns.pop(), zeros)]
        with loop(blocks) as blocks_done:
            block = blocks - 1 - blocks_done
            start = initial.at(block=block).load(sums_type, self.width)
            inputs = [pixel.at(block=block) for pixel in pixels]
            all_sums = self.sums(steps, inputs, weights.at(block=block), start)
            if self.has_excess:
                all_sums = list(map(operator.sub, all_sums, excesses))
            constants = [
                column.at(block=block).load(dtype, self.width)
                for column, dtype in zip(columns, column_types, strict=True)
            ]
            results = arguments.evaluate_each(all_sums, constants, self.width)
            for row, result in zip(rows, results, strict=True):
                target.at(block=block, row=row).address.store(result)

    def sums(
        self, steps: Value, pixels: Sequence[Cursor], weights: Cursor, start: Value
    ) -> list[Value]:
        """One block's sums for each pixel."""
        multiplier, lanes = self.multiplier, self.width // self.registers
        word: Any = f"u{multiplier.depth * multiplier.inputs.itemsize}"
        totals = [[Variable(part) for part in start.cut(self.registers)] for _ in pixels]
        with loop(steps) as step:
            factors = weights.at(step=step).load(multiplier.weights, self.width * multiplier.depth)
            parts, offset = factors.cut(self.registers), pixels[0].offset("step", step)
            for pixel, row in zip(pixels, totals, strict=True):
                x = (pixel.address + offset).load(word).splat(lanes).view(multiplier.inputs)
                for total, part in zip(row, parts, strict=True):
                    total.value = _dot(self.cpu, multiplier, total.value, x, part)
        return [join([total.value for total in row]) for row in totals]


@attrs.frozen
class ChannelProducts(Products):
    """The same, but a step is one tap of a window, and each channel multiplies its own input."""

    @property
    def registers(self) -> int:
        return max(self.multiplier.depth, super().registers)

    def sums(
        self, steps: Value, pixels: Sequence[Cursor], weights: Cursor, start: Value
    ) -> list[Value]:
        multiplier, order = self.multiplier, self._order()
        totals = [
            [Variable(part) for part in start.pick(order).cut(self.registers)] for _ in pixels
        ]
        with loop(steps, multiplier.depth) as step:
            # An odd last tap is paired with itself, and with weights of zero.
            taps = [(steps - 1).at_most(step + i) for i in range(multiplier.depth)]
            factors = [weights.at(step=tap).load(multiplier.weights, self.width) for tap in taps]
            factors[1:] = [where(step + 1 < steps, second, 0) for second in factors[1:]]
            parts = self._interleaved(factors)
            offsets = [pixels[0].offset("step", tap) for tap in taps]
            for pixel, row in zip(pixels, totals, strict=True):
                xs = [(pixel.address + at).load(multiplier.inputs, self.width) for at in offsets]
                for total, x, part in zip(row, self._interleaved(xs), parts, strict=True):
                    total.value = _dot(self.cpu, multiplier, total.value, x, part)
        natural = np.argsort(order).tolist()
        return [join([total.value for total in row]).pick(natural) for row in totals]

    def _order(self) -> list[int]:
        """The channel in each lane of the sums. x86 pairs lanes within each 16 bytes."""
        channels = np.arange(self.width).reshape(-1, self.multiplier.depth, 4)
        order: list[int] = channels.swapaxes(0, 1).ravel().tolist()
        return order

    def _interleaved(self, taps: Sequence[Value]) -> list[Value]:
        """For each register, its channels' values at one tap or at two."""
        lanes = np.add.outer(self._order(), self.width * np.arange(len(taps)))
        parts = lanes.reshape(self.registers, -1).tolist()
        return [taps[0].pick(part, taps[-1]) for part in parts]
