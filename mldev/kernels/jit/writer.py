"""The function whose code is being written, and LLVM's types and constants for it."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from mldev.kernels.jit.cpu import Cpu

_current: contextvars.ContextVar[tuple[Any, Cpu]] = contextvars.ContextVar("writer")


@contextlib.contextmanager
def new_function(name: str, nb_arguments: int, target: Cpu) -> Iterator[Any]:
    """A function of int64 arguments, in a module of its own. The block writes its body."""
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * nb_arguments)
    function = ir.Function(ir.Module(), signature, name)
    token = _current.set((ir.IRBuilder(function.append_basic_block()), target))
    try:
        yield function
        builder().ret_void()
    finally:
        _current.reset(token)


def builder() -> Any:
    """llvmlite's builder, at the place where code is being written."""
    return _current.get()[0]


def cpu() -> Cpu:
    """The processor that the code is for."""
    return _current.get()[1]


@functools.cache  # A type keeps its spelling.
def type_of(dtype: np.dtype[Any], lanes: int) -> Any:
    """LLVM's type for a number, or for a vector of several lanes."""
    if dtype.kind == "f":
        item = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        item = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return ir.VectorType(item, lanes) if lanes > 1 else item


@functools.lru_cache(1024)  # llvmlite is slow to make and to spell a vector, lane by lane.
def constant(items: tuple[Any, ...], dtype: np.dtype[Any]) -> Any:
    return ir.Constant(type_of(dtype, len(items)), list(items) if len(items) > 1 else items[0])


def shuffle(first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """The listed lanes of two vectors that are counted as one."""
    return builder().shuffle_vector(first, second, constant(tuple(lanes), np.dtype(np.int32)))


def declare(name: str, result: Any, arguments: Sequence[Any]) -> Any:
    """The function of this name, which takes arguments like these."""
    module, signature = builder().module, ir.FunctionType(result, [one.type for one in arguments])
    return module.globals.get(name) or ir.Function(module, signature, name)
