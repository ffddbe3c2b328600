"""Loads, stores and calls in generated code."""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from mldev.kernels.jit import writer
from mldev.kernels.jit.value import Value, intrinsic, type_suffix, where
from mldev.kernels.jit.view import SLACK

_POINTER, _BYTE = ir.PointerType(), ir.IntType(8)


class Address:
    """A place in memory. Adding a number moves it by that many bytes."""

    def __init__(self, code: Any) -> None:
        self.code = code

    @classmethod
    def of(cls, number: Value) -> "Address":
        return cls(writer.builder().inttoptr(number.code, _POINTER))

    @classmethod
    def on_stack(cls, size: int) -> "Address":
        """The start of so many bytes, which last until the function returns."""
        with writer.builder().goto_entry_block():
            room = writer.builder().alloca(_BYTE, size)
        room.align, room.type = 64, _POINTER
        return cls(room)

    def __add__(self, offset: Value | int) -> "Address":
        index = offset if isinstance(offset, Value) else Value.of(offset)
        return Address(writer.builder().gep(self.code, [index.code], source_etype=_BYTE))

    def load(self, dtype: DTypeLike, lanes: int = 1) -> Value:
        item = np.dtype(dtype)
        if item.kind == "b":
            return self.load(np.uint8, lanes).astype(bool)
        _check_width(item, lanes)
        return Value(
            writer.builder().load(self.code, typ=writer.type_of(item, lanes), align=1), item
        )

    def store(self, value: Value) -> None:
        _check_width(value.dtype, value.lanes)
        writer.builder().store(_storable(value).code, self.code, align=1)

    def store_first(self, value: Value, count: Value) -> None:
        """Store fewer lanes than the vector has, and leave what lies after them as it is."""
        value, mask = _storable(value), Value.lane_numbers(value.lanes) < count.astype(np.int8)
        if not writer.cpu().masks_stores:
            self.store(where(mask, value, self.load(value.dtype, value.lanes)))
            return
        arguments = [value.code, self.code, Value.of(1, np.int32).code, mask.code]
        function = writer.declare(
            f"llvm.masked.store.{type_suffix(value)}.p0", ir.VoidType(), arguments
        )
        writer.builder().call(function, arguments)

    def look_up(self, indices: Value, dtype: np.dtype[Any]) -> Value:
        """An entry of the table that starts here. With VBMI, 64 entries of a table of 256 bytes."""
        if indices.lanes == 1:
            offset: Value = indices.astype(np.int64) * dtype.itemsize
            return (self + offset).load(dtype)
        a, b, c, d = self.load(np.uint8, 256).cut(4)
        lower, upper = (
            intrinsic("x86.avx512.vpermi2var.qi.512", np.uint8, 64, first, indices, second)
            for first, second in ((a, b), (c, d))
        )
        return where(indices < 128, lower, upper).astype(dtype)

    def copy_from(self, source: "Address", size: Value) -> None:
        """C's `memcpy`."""
        arguments = [self.code, source.code, size.code, Value.of(False, bool).code]
        writer.builder().call(
            writer.declare("llvm.memcpy.p0.p0.i64", ir.VoidType(), arguments), arguments
        )

    def call(self, *arguments: Value) -> None:
        """Call the function that starts here."""
        kind = ir.FunctionType(ir.VoidType(), [argument.code.type for argument in arguments])
        number = writer.builder().ptrtoint(self.code, ir.IntType(64))
        writer.builder().call(
            writer.builder().inttoptr(number, kind.as_pointer()), [one.code for one in arguments]
        )


def _storable(value: Value) -> Value:
    return value.astype(np.uint8) if value.dtype.kind == "b" else value


def _check_width(dtype: np.dtype[Any], lanes: int) -> None:
    if dtype.itemsize * lanes > SLACK:
        raise ValueError(f"{lanes} lanes of {dtype} could reach past the slack after a buffer")
