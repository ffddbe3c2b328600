"""The kernel that sums products of inputs and weights, for every layer that has weights."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar, NamedTuple, TypeAlias

import attrs
import numpy as np

from mldev.kernels.jit.address import Address
from mldev.kernels.jit.calls import Arguments, Cursor, Kernel
from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.evaluation import Evaluator
from mldev.kernels.jit.flow import Variable, loop
from mldev.kernels.jit.multipliers import Multiplier
from mldev.kernels.jit.value import Value, intrinsic, join, multiply_add

_PAIR_PRODUCTS = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}
# By the steps taken at once. More rows in a tile are no quicker, and take longer to compile.
_MOST_ROWS = {1: 6, 2: 4}
_PANEL_ROWS = 60  # Tiles of every height fill it.
# A formula of more steps is not repeated for each row of a tile, which would be slow to compile.
_LONGEST_UNROLLED = 12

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


class _Panel(NamedTuple):
    """Neighbouring rows, whose inputs stay in the nearest cache from block to block."""

    first: Value
    size: Value


_Rows: TypeAlias = Iterator[tuple[Value, Value]]
"""Each row that the code has to finish, and its sums."""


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
    """A last operand has a number for each row, which is taken off its sums."""

    @property
    def registers(self) -> int:
        """How many hold the sums of one block."""
        return max(1, self.width * self.multiplier.sums.itemsize // self.cpu.vector_bytes)

    @property
    def height(self) -> int:
        """How many rows make a tile, and share each load of weights."""
        # The weights need registers too, and so do one input and one product.
        spare = self.cpu.vector_registers - self.registers - 2
        return min(_MOST_ROWS[self.at_once("step")], spare // self.registers)

    @property
    def order(self) -> list[int]:
        """The channel in each lane of the sums."""
        return list(range(self.width))

    def layouts(self) -> list[tuple[str, ...]]:
        target, weights = ("batch", "row", "block"), ("batch", "block", "step")
        columns = [("batch", "block")] * len(self.dtypes("operand"))
        return [target, self.axes, weights, *columns, *[("batch", "row")] * self.has_excess]

    def is_listed(self, axis: str, layout: Sequence[str]) -> bool:
        # The steps of weights are even, which saves a load in the innermost loop.
        return axis in self.listed and (axis != "step" or "row" in layout)

    def write(self, arguments: Arguments) -> None:
        batches, rows = arguments.lengths["batch"], arguments.lengths["row"]
        with loop(batches) as batch:
            operands = [
                one.at(batch=batch) if "batch" in one.steps else one for one in arguments.operands
            ]
            with loop(rows, _PANEL_ROWS) as first:
                panel = _Panel(first, (rows - first).at_most(_PANEL_ROWS))
                self._write_panel(arguments, operands, panel)

    def _write_panel(self, arguments: Arguments, operands: Sequence[Cursor], panel: _Panel) -> None:
        blocks, steps = arguments.lengths["block"], arguments.lengths["step"]
        if self.has_excess:
            *operands, excess = operands
        with loop(blocks) as blocks_done:
            block = blocks - 1 - blocks_done
            target, source, weights, *columns = (one.at(block=block) for one in operands)
            start, *constants = (
                column.load(dtype, self.width).pick(self.order)
                for column, dtype in zip(columns, self.dtypes("operand"), strict=True)
            )
            finish = self._finisher(arguments.formula, constants)
            rows = self._rows(panel, steps, source, weights, start)
            if len(self.formula) > _LONGEST_UNROLLED:
                rows = self._in_one_loop(rows, panel)
            for row, sums in rows:
                if self.has_excess:
                    sums = sums - excess.at(row=row).load(np.int32)
                result = finish(sums).pick(np.argsort(self.order).tolist())
                target.at(row=row).address.store(result)

    def _rows(
        self, panel: _Panel, steps: Value, source: Cursor, weights: Cursor, start: Value
    ) -> _Rows:
        """In a loop over whole tiles, and then in one over single rows."""
        done = Variable(Value.of(0))
        for height in dict.fromkeys([self.height, 1]):
            with loop(panel.size - (height - 1), height, start=done.value) as row:
                first = panel.first + row
                tile = self.sums(steps, source.along("row", first, height), weights, start)
                yield from ((first + index, sums) for index, sums in enumerate(tile))
                done.value = row + height

    def _in_one_loop(self, rows: _Rows, panel: _Panel) -> _Rows:
        """The same rows, after their sums have waited on the stack."""
        size = self.width * self.multiplier.sums.itemsize
        held = Address.on_stack(_PANEL_ROWS * size)
        for row, sums in rows:
            (held + (row - panel.first) * size).store(sums)
        with loop(panel.size) as row:
            yield panel.first + row, (held + row * size).load(self.multiplier.sums, self.width)

    def _finisher(self, formula: Evaluator, constants: Sequence[Value]) -> Callable[[Value], Value]:
        """The formula for one block. It takes a wide one in pieces, which fit the registers."""
        count = max(1, self.width * 2 // self.cpu.vector_bytes)
        columns = [constant.cut(count) for constant in constants]
        pieces = [
            formula.partial([column[i] for column in columns], self.width // count)
            for i in range(count)
        ]
        return lambda sums: join(list(map(operator.call, pieces, sums.cut(count))))

    def sums(
        self, steps: Value, pixels: Sequence[Cursor], weights: Cursor, start: Value
    ) -> list[Value]:
        """One block's sums for each pixel."""
        at_once, starts = self.at_once("step"), start.cut(self.registers)
        totals = [list(map(Variable, starts)) for _ in pixels]
        with loop(steps, at_once) as step:
            parts, offsets = self.weights(weights, step), pixels[0].offsets("step", step, at_once)
            for pixel, row in zip(pixels, totals, strict=True):
                inputs = self.inputs([pixel.address + offset for offset in offsets])
                for total, x, part in zip(row, inputs, parts, strict=True):
                    self.accumulate(total, x, part)
        return [join([total.value for total in row]) for row in totals]

    def accumulate(self, total: Variable, x: Value, weights: Value) -> None:
        total.value = _dot(self.cpu, self.multiplier, total.value, x, weights)

    def weights(self, block: Cursor, step: Value) -> list[Value]:
        """The registers of one step's weights."""
        lanes = self.width * self.multiplier.depth
        return block.at(step=step).load(self.multiplier.weights, lanes).cut(self.registers)

    def inputs(self, addresses: Sequence[Address]) -> list[Value]:
        """What each register of weights multiplies, from a pixel's address in each step."""
        multiplier, lanes = self.multiplier, self.width // self.registers
        word = addresses[0].load(f"u{multiplier.depth * multiplier.inputs.itemsize}")
        return [word.splat(lanes).view(multiplier.inputs)] * self.registers


@attrs.frozen
class PairedProducts(Products):
    """Two steps for one multiplication, by Winograd's `xa + yb = (x + b) * (y + a) - xy - ab`.

    `xy` is the same for all channels. `ab` is the same for all rows, and `initial` takes it off.
    """

    @property
    def height(self) -> int:
        return 1  # The sums fill the registers, and the weights are added straight from memory.

    def at_once(self, axis: str) -> int:
        return 2 if axis == "step" else 1

    def sums(
        self, steps: Value, pixels: Sequence[Cursor], weights: Cursor, start: Value
    ) -> list[Value]:
        totals = list(map(Variable, start.cut(self.registers)))
        excess = Variable(Value.of(0, start.dtype, self.width // self.registers))
        with loop(steps, 2) as step:
            x, y = (self.inputs([one.address])[0] for one in pixels[0].along("step", step, 2))
            firsts, seconds = self.weights(weights, step), self.weights(weights, step + 1)
            for total, a, b in zip(totals, firsts, seconds, strict=True):
                self.accumulate(total, x + b, y + a)
            self.accumulate(excess, x, y)
        return [join([total.value - excess.value for total in totals])]


@attrs.frozen
class ChannelProducts(Products):
    """The same, but a step is one tap of a window, and each channel multiplies its own input.

    The steps come `multiplier.depth` at a time, with their weights interleaved in `order`.
    """

    @property
    def registers(self) -> int:
        return max(self.multiplier.depth, super().registers)

    @property
    def order(self) -> list[int]:
        """x86 pairs lanes within each 16 bytes."""
        channels = np.arange(self.width).reshape(-1, self.multiplier.depth, NARROWEST_BLOCK)
        order: list[int] = channels.swapaxes(0, 1).ravel().tolist()
        return order

    def at_once(self, axis: str) -> int:
        return self.multiplier.depth if axis == "step" else 1

    def inputs(self, addresses: Sequence[Address]) -> list[Value]:
        taps = [address.load(self.multiplier.inputs, self.width) for address in addresses]
        lanes = np.add.outer(self.order, self.width * np.arange(len(taps)))
        return [taps[0].pick(part, taps[-1]) for part in lanes.reshape(self.registers, -1).tolist()]
