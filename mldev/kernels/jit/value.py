"""Values, addresses and loops, whose Python operators write the code of the current function."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from mldev.kernels.jit.cpu import Cpu
from mldev.kernels.jit.view import SLACK

_POINTER, _BYTE = ir.PointerType(), ir.IntType(8)


class _Writer(NamedTuple):
    builder: Any
    cpu: Cpu


_writer: contextvars.ContextVar[_Writer] = contextvars.ContextVar("writer")


def _builder() -> Any:
    return _writer.get().builder


def _type(dtype: np.dtype[Any], lanes: int) -> Any:
    if dtype.kind == "f":
        item = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        item = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return ir.VectorType(item, lanes) if lanes > 1 else item


@functools.lru_cache(1024)  # llvmlite is slow to make and to spell a vector, lane by lane.
def _constant(items: tuple[Any, ...], dtype: np.dtype[Any]) -> Any:
    return ir.Constant(_type(dtype, len(items)), list(items) if len(items) > 1 else items[0])


def _shuffle(first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return _builder().shuffle_vector(first, second, _constant(tuple(lanes), np.dtype(np.int32)))


def _is_split(dtype: np.dtype[Any], lanes: int) -> bool:
    """Whether such a vector is held with its even lanes first, and then its odd ones.

    On x86, 32-bit lanes then widen, multiply and narrow again without leaving their place.
    """
    return lanes > 1 and dtype == np.int64 and _writer.get().cpu.is_x86


def _split(code: Any, lanes: int) -> Any:
    return _shuffle(code, code, [*range(0, lanes, 2), *range(1, lanes, 2)])


def _interleaving(lanes: int) -> list[int]:
    return [lane // 2 + lane % 2 * (lanes // 2) for lane in range(lanes)]


class Value(NDArrayOperatorsMixin):
    """A number or a vector. Operators and NumPy's ufuncs work on values of one type."""

    def __init__(self, code: Any, dtype: DTypeLike) -> None:
        self.code, self.dtype = code, np.dtype(dtype)
        self.lanes: int = getattr(code.type, "count", 1)

    @classmethod
    def of(cls, number: float, dtype: DTypeLike = np.int64, lanes: int = 1) -> "Value":
        return cls(_constant((np.array(number, dtype).item(),) * lanes, np.dtype(dtype)), dtype)

    @classmethod
    def lane_numbers(cls, lanes: int) -> "Value":
        return cls(_constant(tuple(range(lanes)), np.dtype(np.int8)), np.int8)

    @classmethod
    def from_ordered(cls, code: Any, dtype: DTypeLike) -> "Value":
        """The value of code whose lanes are in their natural order."""
        value = cls(code, dtype)
        is_split = _is_split(value.dtype, value.lanes)
        return cls(_split(code, value.lanes), dtype) if is_split else value

    @property
    def ordered(self) -> Any:
        """The code, with its lanes in their natural order."""
        if _is_split(self.dtype, self.lanes):
            return _shuffle(self.code, self.code, _interleaving(self.lanes))
        return self.code

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: Any) -> "Value":
        return write_ufunc(ufunc, *operands)

    def splat(self, lanes: int) -> "Value":
        """A number in every lane. A vector stays as it is."""
        if lanes == self.lanes:
            return self
        single = _builder().bitcast(self.code, ir.VectorType(self.code.type, 1))
        return Value(_shuffle(single, single, [0] * lanes), self.dtype)

    def pick(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        """The listed lanes, where those of `other` follow this vector's."""
        if len(lanes) == 1:
            lane = Value.of(lanes[0], np.int32).code
            return Value(_builder().extract_element(self.ordered, lane), self.dtype)
        second = self if other is None else other
        return Value.from_ordered(_shuffle(self.ordered, second.ordered, lanes), self.dtype)

    def cut(self, count: int) -> list["Value"]:
        """That many equal pieces."""
        size = self.lanes // count
        if count == 1:
            return [self]
        return [self.pick(range(start, start + size)) for start in range(0, self.lanes, size)]

    def view(self, dtype: DTypeLike) -> "Value":
        """The same bytes as another type."""
        target = np.dtype(dtype)
        kind = _type(target, self.lanes * self.dtype.itemsize // target.itemsize)
        return Value.from_ordered(_builder().bitcast(self.ordered, kind), target)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Convert as C does: integers wrap, and floats are truncated."""
        source, target, lanes, builder = self.dtype, np.dtype(dtype), self.lanes, _builder()
        if target == source:
            return self
        if target.kind == "b":
            return write_ufunc(np.not_equal, self, 0)
        if _is_split(target, lanes) and np.can_cast(source, np.int32):
            words = self.astype(np.int32).code
            pairs = Value(builder.bitcast(words, _type(target, lanes // 2)), target)
            even, odd = (pairs << 32) >> 32, pairs >> 32
            return Value(_shuffle(even.code, odd.code, range(lanes)), target)
        if _is_split(source, lanes) and np.can_cast(target, np.int32):
            halves = builder.bitcast(self.code, _type(np.dtype(np.int32), 2 * lanes))
            lower = [2 * lane for lane in _interleaving(lanes)]
            return Value(_shuffle(halves, halves, lower), np.int32).astype(target)
        return Value.from_ordered(
            _conversion(source, target)(self.ordered, _type(target, lanes)), target
        )

    def at_most(self, high: "Value | float") -> "Value":
        return where(self > high, high, self)

    def clip(self, low: "Value | float", high: "Value | float") -> "Value":
        """NaN stays NaN."""
        return where(self < low, low, self).at_most(high)


def _conversion(source: np.dtype[Any], target: np.dtype[Any]) -> Any:
    builder, grows = _builder(), target.itemsize > source.itemsize or source.kind == "b"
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
    return _UFUNCS[ufunc](*_alike(operands))


def where(condition: Value, chosen: Value | float, other: Value | float) -> Value:
    """`np.where`."""
    first, second = _alike([chosen, other], condition.lanes)
    mask = condition.code
    if _is_split(first.dtype, condition.lanes):
        mask = _split(mask, condition.lanes)
    return Value(_builder().select(mask, first.code, second.code), first.dtype)


def join(values: Sequence[Value]) -> Value:
    """One vector with the lanes of 1, 2, 4, ... vectors of one size."""
    if len(values) == 1:
        return values[0]
    first, second = join(values[: len(values) // 2]), join(values[len(values) // 2 :])
    return first.pick(range(2 * first.lanes), second)


def _declare(name: str, result: Any, arguments: Sequence[Any]) -> Any:
    module, signature = _builder().module, ir.FunctionType(result, [one.type for one in arguments])
    return module.globals.get(name) or ir.Function(module, signature, name)


def intrinsic(name: str, dtype: DTypeLike, lanes: int, *operands: Value) -> Value:
    """Call the LLVM intrinsic of this name, whose result has the given type and lanes."""
    codes = [operand.code for operand in operands]
    function = _declare(f"llvm.{name}", _type(np.dtype(dtype), lanes), codes)
    return Value(_builder().call(function, codes), dtype)


def _suffix(value: Value) -> str:
    kind = f"{'f' if value.dtype.kind == 'f' else 'i'}{8 * value.dtype.itemsize}"
    return f"v{value.lanes}{kind}" if value.lanes > 1 else kind


def _float_function(name: str, *operands: Value) -> Value:
    first = operands[0]
    return intrinsic(f"{name}.{_suffix(first)}", first.dtype, first.lanes, *operands)


def multiply_add(a: Value | float, b: Value | float, c: Value | float) -> Value:
    """`a * b + c` for floats, with one rounding where the processor can."""
    return _float_function("fmuladd", *_alike([a, b, c]))


def _arithmetic(signed: str, unsigned: str = "", real: str = "") -> Callable[..., Value]:
    def apply(a: Value, b: Value) -> Value:
        name = {"i": signed, "f": real}.get(a.dtype.kind, unsigned or signed)
        return Value(getattr(_builder(), name)(a.code, b.code), a.dtype)

    return apply


def _comparison(symbol: str) -> Callable[..., Value]:
    def compare(a: Value, b: Value) -> Value:
        real = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"i": "icmp_signed", "f": real}.get(a.dtype.kind, "icmp_unsigned")
        mask = getattr(_builder(), name)(symbol, a.code, b.code)
        if _is_split(a.dtype, a.lanes):
            mask = _shuffle(mask, mask, _interleaving(a.lanes))
        return Value(mask, bool)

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


class Address:
    """A place in memory. Adding a number moves it by that many bytes."""

    def __init__(self, code: Any) -> None:
        self.code = code

    @classmethod
    def of(cls, number: Value) -> "Address":
        return cls(_builder().inttoptr(number.code, _POINTER))

    def __add__(self, offset: Value | int) -> "Address":
        index = offset if isinstance(offset, Value) else Value.of(offset)
        return Address(_builder().gep(self.code, [index.code], source_etype=_BYTE))

    def load(self, dtype: DTypeLike, lanes: int = 1) -> Value:
        item = np.dtype(dtype)
        if item.kind == "b":
            return self.load(np.uint8, lanes).astype(bool)
        _check_width(item, lanes)
        return Value.from_ordered(_builder().load(self.code, typ=_type(item, lanes), align=1), item)

    def store(self, value: Value) -> None:
        _check_width(value.dtype, value.lanes)
        _builder().store(_storable(value).ordered, self.code, align=1)

    def store_first(self, value: Value, count: Value) -> None:
        """Store fewer lanes than the vector has, and leave what lies after them as it is."""
        value, mask = _storable(value), Value.lane_numbers(value.lanes) < count.astype(np.int8)
        if not _writer.get().cpu.has("avx512bw"):
            self.store(where(mask, value, self.load(value.dtype, value.lanes)))
            return
        arguments = [value.ordered, self.code, Value.of(1, np.int32).code, mask.code]
        function = _declare(f"llvm.masked.store.{_suffix(value)}.p0", ir.VoidType(), arguments)
        _builder().call(function, arguments)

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
        _builder().call(_declare("llvm.memcpy.p0.p0.i64", ir.VoidType(), arguments), arguments)

    def call(self, *arguments: Value) -> None:
        """Call the function that starts here."""
        kind = ir.FunctionType(ir.VoidType(), [argument.code.type for argument in arguments])
        number = _builder().ptrtoint(self.code, ir.IntType(64))
        _builder().call(
            _builder().inttoptr(number, kind.as_pointer()), [one.code for one in arguments]
        )


def _storable(value: Value) -> Value:
    return value.astype(np.uint8) if value.dtype.kind == "b" else value


def _check_width(dtype: np.dtype[Any], lanes: int) -> None:
    if dtype.itemsize * lanes > SLACK:
        raise ValueError(f"{lanes} lanes of {dtype} could reach past the slack after a buffer")


class Variable:
    """A value that changes from one pass of a loop to the next."""

    def __init__(self, initial: Value) -> None:
        with _builder().goto_entry_block():
            self._slot = _builder().alloca(initial.code.type)
        self._dtype = initial.dtype
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(_builder().load(self._slot), self._dtype)

    @value.setter
    def value(self, value: Value) -> None:
        _builder().store(value.code, self._slot)


@contextlib.contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    """A `while` loop."""
    builder = _builder()
    body, done = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(condition().code, body, done)
    builder.position_at_end(body)
    yield
    builder.cbranch(condition().code, body, done)
    builder.position_at_end(done)


@contextlib.contextmanager
def loop(stop: Value, step: Value | int = 1, start: Value | None = None) -> Iterator[Value]:
    """`for index in range(start, stop, step)`, for a step above 0."""
    counter = Variable(Value.of(0) if start is None else start)
    with repeat_while(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def either(condition: Value) -> contextlib.AbstractContextManager[Any]:
    """Gives two context managers: the code for when `condition` holds, and for when it does not."""
    branches: contextlib.AbstractContextManager[Any] = _builder().if_else(condition.code)
    return branches


def write_function(name: str, body: Callable[..., None], nb_arguments: int, cpu: Cpu) -> Any:
    """A module with one function. It takes int64 arguments, which `body` gets as values."""
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * nb_arguments)
    function = ir.Function(module, signature, name)
    token = _writer.set(_Writer(ir.IRBuilder(function.append_basic_block()), cpu))
    try:
        body(*(Value(argument, np.int64) for argument in function.args))
        _builder().ret_void()
    finally:
        _writer.reset(token)
    return module
