"""Fully connected layers and batched matrix products."""

from functools import partial

import numpy as np

from mldev.kernels.epilogue import Epilogue, FloatEpilogue
from mldev.kernels.fixed_point import activation_range
from mldev.kernels.program import (
    BYTES_PER_OUTPUT,
    TILE_BYTES,
    Call,
    Program,
    even_slices,
    run_programs,
    scratch,
)
from mldev.kernels.weighted import HYBRID_MAGNITUDE, Arithmetic, Formats, Layer, exact_float_type
from mldev.tensor import Array, TensorInfo


def fully_connected(arithmetic: Arithmetic, input_shape: tuple[int, ...]) -> Layer:
    """The weights are (outputs, depth), and `input_shape` ends with that depth."""
    matrix = np.ascontiguousarray(arithmetic.weights.T)
    depth, outputs = matrix.shape

    def program(samples: int) -> Program:
        source = scratch("source", (samples, *input_shape), matrix.dtype)
        sums = scratch("sums", (*source.shape[:-1], outputs), matrix.dtype)
        product = partial(np.matmul, source.reshape(-1, depth), matrix, sums.reshape(-1, outputs))
        return _finished([source], [product], sums, arithmetic.epilogue)

    return run_programs(program, arithmetic.output_dtype)


def batch_matmul(formats: Formats, bias: Array | None = None) -> Layer:
    """`left @ right + bias` for operands of one rank, both of which may vary between samples.

    `formats.weights` describes the right one.
    """
    left, right, output = formats.input, formats.weights, formats.output
    if right.dtype.kind == "f":
        if bias is None and formats.activation is None:
            return np.matmul
        bounds = activation_range(formats.activation, output)
        return _product(formats, output.dtype, FloatEpilogue(bias, *bounds))
    if bias is None:
        bias = np.zeros(output.shape[-1], np.int8)
    if formats.is_hybrid:
        dtype = exact_float_type(left.shape[-1] * HYBRID_MAGNITUDE * _magnitude(right))
        product = _product(formats, dtype, FloatEpilogue())
        return formats.hybrid(product, bias)
    bound = left.shape[-1] * _magnitude(left) * _magnitude(right)
    if output.dtype == np.int32:
        # LiteRT gives the products of the raw codes here.
        return lambda x, y: np.matmul(x, y, dtype=np.float64).astype(np.int64).astype(np.int32)
    epilogue = formats.requantizer(bias.astype(np.int64), np.full(len(bias), float(bound)))
    return _product(formats, exact_float_type(bound), epilogue)


def _magnitude(info: TensorInfo) -> int:
    codes = np.iinfo(info.dtype)
    return max(codes.max - info.zero_point, info.zero_point - codes.min)


def _product(formats: Formats, dtype: np.dtype[np.floating], epilogue: Epilogue) -> Layer:
    operands = {"source": formats.input, "floats": formats.weights}

    def program(samples: int) -> Program:
        sources = [scratch(role, (samples, *info.shape), dtype) for role, info in operands.items()]
        sums = scratch("sums", (samples, *formats.output.shape), dtype)
        centre = [
            partial(np.subtract, source, dtype.type(info.zero_point), source)
            for source, info in zip(sources, operands.values(), strict=True)
            if info.zero_point
        ]
        return _finished(sources, [*centre, partial(np.matmul, *sources, sums)], sums, epilogue)

    return run_programs(program, formats.output.dtype)


def _finished(inputs: list[Array], calls: list[Call], sums: Array, epilogue: Epilogue) -> Program:
    result = scratch("result", sums.shape, epilogue.dtype)
    outputs = sums.shape[-1]
    tiles, targets = sums.reshape(-1, outputs), result.reshape(-1, outputs)
    for rows in even_slices(len(tiles), TILE_BYTES // (BYTES_PER_OUTPUT * outputs)):
        calls = calls + epilogue.calls(tiles[rows], targets[rows], np.asarray)
    return Program(inputs, calls, result)
