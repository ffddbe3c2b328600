"""Numbers and vectors, whose Python operators write the code of the current function."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from mldev.kernels.jit import writer


class Value(NDArrayOperatorsMixin):
    """A number or a vector. Operators and NumPy's ufuncs work on values of one type."""

    def __init__(self, code: Any, dtype: DTypeLike) -> None:
        self.code, self.dtype = code, np.dtype(dtype)
        self.lanes: int = getattr(code.type, "count", 1)

    @classmethod
    def of(cls, number: float, dtype: DTypeLike = np.int64, lanes: int = 1) -> "Value":
        return cls(
            writer.constant((np.array(number, dtype).item(),) * lanes, np.dtype(dtype)), dtype
        )

    @classmethod
    def lane_numbers(cls, lanes: int) -> "Value":
        return cls(writer.constant(tuple(range(lanes)), np.dtype(np.int8)), np.int8)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> "Value":
        return write_ufunc(ufunc, *operands)

    def splat(self, lanes: int) -> "Value":
        """A number in every lane. A vector stays as it is."""
        if lanes == self.lanes:
            return self
        single = writer.builder().bitcast(self.code, ir.VectorType(self.code.type, 1))
        return Value(writer.shuffle(single, single, [0] * lanes), self.dtype)

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The listed lanes, where those of `other` follow this vector's."""
        if list(lanes) == list(range(self.lanes)):
            return self
        if len(lanes) == 1:
            lane = Value.of(lanes[0], np.int32).code
            return Value(writer.builder().extract_element(self.code, lane), self.dtype)
        second = self if other is None else other
        return Value(writer.shuffle(self.code, second.code, lanes), self.dtype)

    def cut(self, count: int) -> list["Value"]:
        """That many equal pieces."""
        size = self.lanes // count
        return [self.pick(range(start, start + size)) for start in range(0, self.lanes, size)]

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bytes as another type."""
        target = np.dtype(dtype)
        kind = writer.type_of(target, self.lanes * self.dtype.itemsize // target.itemsize)
        return Value(writer.builder().bitcast(self.code, kind), target)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Convert as C does: integers wrap, and floats are truncated."""
        source, target = self.dtype, np.dtype(dtype)
        if target == source:
            return self
        if target.kind == "b":
            return write_ufunc(np.not_equal, self, 0)
        return Value(
            _conversion(source, target)(self.code, writer.type_of(target, self.lanes)), target
        )

    def at_most(self, high: "Value | float") -> "Value":
        return where(self > high, high, self)

    def clip(self, low: "Value | float", high: "Value | float") -> "Value":
        """NaN stays NaN."""
        return where(self < low, low, self).at_most(high)


def _conversion(source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    builder, grows = writer.builder(), target.itemsize > source.itemsize or source.kind == "b"
    if source.kind == "f" and target.kind == "f":
        return builder.fpext if grows else builder.fptrunc
    if source.kind == "f":
        return builder.fptosi if target.kind == "i" else builder.fptoui
    if target.kind == "f":
        return builder.sitofp if source.kind == "i" else builder.uitofp
    return builder.trunc if not grows else builder.sext if source.kind == "i" else builder.zext


def _alike(operands: Sequence[Any], lanes: int = 1) -> list[Value]:
    """The operands as values with one number of lanes. Python's numbers take the others' type."""
    values = [one for one in operands if isinstance(one, Value)]
    lanes = max(lanes, *(value.lanes for value in values))
    return [
        one.splat(lanes) if isinstance(one, Value) else Value.of(one, values[0].dtype, lanes)
        for one in operands
    ]


def write_ufunc(ufunc: np.ufunc, *operands: Value | float) -> Value:
    """What NumPy's function does, for operands of one type."""
    if ufunc not in _UFUNCS:
        raise NotImplementedError(f"np.{ufunc.__name__} has no generated form in {__name__}")
    return _UFUNCS[ufunc](*_alike(operands))


def where(condition: Value, chosen: Value | float, other: Value | float) -> Value:
    """`np.where`."""
    first, second = _alike([chosen, other], condition.lanes)
    return Value(writer.builder().select(condition.code, first.code, second.code), first.dtype)


def join(values: Sequence[Value]) -> Value:
    """One vector with the lanes of 1, 2, 4, ... vectors of one size."""
    if len(values) == 1:
        return values[0]
    first, second = join(values[: len(values) // 2]), join(values[len(values) // 2 :])
    return first.pick(range(2 * first.lanes), second)


def intrinsic(name: str, dtype: DTypeLike, lanes: int, *operands: Value) -> Value:
    """Call the LLVM intrinsic of this name, whose result has the given type and lanes."""
    codes = [operand.code for operand in operands]
    function = writer.declare(f"llvm.{name}", writer.type_of(np.dtype(dtype), lanes), codes)
    return Value(writer.builder().call(function, codes), dtype)


def type_suffix(value: Value) -> str:
    """How the name of an intrinsic spells the value's type."""
    kind = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return f"v{value.lanes}{kind}" if value.lanes > 1 else kind


def _float_function(name: str, *operands: Value) -> Value:
    first = operands[0]
    return intrinsic(f"{name}.{type_suffix(first)}", first.dtype, first.lanes, *operands)


def multiply_add(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """`a * b + c` for floats, with one rounding where the processor can."""
    return _float_function("fmuladd", *_alike([a, b, c]))


def _arithmetic(signed: str, unsigned: str = "", real: str = "") -> Callable[..., Value]:
    def apply(a: Value, b: Value) -> Value:
        name = {"i": signed, "f": real}.get(a.dtype.kind, unsigned or signed)
        return Value(getattr(writer.builder(), name)(a.code, b.code), a.dtype)

    return apply


def _comparison(symbol: str) -> Callable[..., Value]:
    def compare(a: Value, b: Value) -> Value:
        real = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"i": "icmp_signed", "f": real}.get(a.dtype.kind, "icmp_unsigned")
        return Value(getattr(writer.builder(), name)(symbol, a.code, b.code), bool)

    return compare


def _is_nan(x: Value) -> Any:
    return x != x if x.dtype.kind == "f" else False


def _exp(x: Value) -> Value:
    """For float32, within two units of the last place: `2**n * exp(r)`, for a small `r`."""
    x = x.clip(-104, 89)  # Beyond these lie 0 and infinity.
    shift = 1.5 * 2**23  # Adding it rounds to a whole number.
    n = multiply_add(x, np.log2(np.e), shift) - shift
    r = multiply_add(n, 2.12194440e-4, multiply_add(n, -0.693359375, x))  # log(2), in two parts.
    result = Value.of(1 / 5040, np.float32)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        result = multiply_add(result, r, 1 / factorial)
    # One factor could not reach both infinity and the subnormal numbers.
    power = where(_is_nan(n), 0, n).astype(np.int32)
    for part in (power >> 1, power - (power >> 1)):
        result = result * ((part + 127) << 23).view(np.float32)
    return result


_UFUNCS: dict[np.ufunc, Callable[..., Value]] = {
    np.add: _arithmetic("add", real="fadd"),
    np.subtract: _arithmetic("sub", real="fsub"),
    np.multiply: _arithmetic("mul", real="fmul"),
    np.true_divide: _arithmetic("", real="fdiv"),
    np.left_shift: _arithmetic("shl"),
    np.right_shift: _arithmetic("ashr", "lshr"),
    np.bitwise_and: _arithmetic("and_"),
    np.bitwise_or: _arithmetic("or_"),
    np.less: _comparison("<"),
    np.less_equal: _comparison("<="),
    np.greater: _comparison(">"),
    np.greater_equal: _comparison(">="),
    np.equal: _comparison("=="),
    np.not_equal: _comparison("!="),
    np.maximum: lambda a, b: where((a > b) | _is_nan(a), a, b),
    np.minimum: lambda a, b: where((a < b) | _is_nan(a), a, b),
    np.fmax: lambda a, b: where((a > b) | _is_nan(b), a, b),
    np.fmin: lambda a, b: where((a < b) | _is_nan(b), a, b),
    np.negative: lambda x: x * -1,
    np.absolute: lambda x: (
        _float_function("fabs", x) if x.dtype.kind == "f" else where(x < 0, -x, x)
    ),
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.sqrt: lambda x: _float_function("sqrt", x),
    np.trunc: lambda x: _float_function("trunc", x),
    np.log: lambda x: _float_function("log", x),
    np.exp: _exp,
}
