"""Fully connected layers and batched matrix products."""

from collections.abc import Sequence
from functools import partial

import attrs
import numpy as np

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import BuiltinQueueDescriptor
from mldev.descriptors.weighted import WeightedQueueDescriptor
from mldev.kernels.matmul import batch_matmul, fully_connected
from mldev.kernels.weighted import Formats, Layer
from mldev.tensor import MAX_RANK, Array, TensorInfo

_RIGHT_TYPES = {"float32": ("float32", "int8"), "int8": ("int8",), "int16": ("int16", "int8")}


@attrs.frozen(kw_only=True, eq=False)
class FullyConnectedQueueDescriptor(WeightedQueueDescriptor):
    """Weights are (outputs, depth). The input is read as rows of that depth.

    The output is (rows, outputs), or has the input's leading axes with `keep_num_dims`.
    `asymmetric_quantize_inputs` chooses how a hybrid layer quantizes each row.
    """

    keep_num_dims: bool = False
    asymmetric_quantize_inputs: bool = False

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        data, weights = self.data_and_weights(input_infos)
        self.validate_num_dimensions(weights, 2, "weights")
        outputs, depth = weights.shape
        if not depth or data.nb_elements % depth:
            self.refuse(f"input: shape {data.shape} does not divide into rows of {depth}")
        if self.keep_num_dims and data.shape[-1:] != (depth,):
            self.refuse(f"input: expected a last axis of {depth}, got shape {data.shape}")
        rows = data.shape[:-1] if self.keep_num_dims else (data.nb_elements // depth,)
        return [data.replace(shape=(*rows, outputs), name="")]

    def validate(self, info: WorkloadInfo) -> None:
        # LiteRT lets uint8 sums be rescaled to int16, for the gates of recurrent cells.
        types = [tensor.dtype.name for tensor in (*info.input_infos[:1], *info.output_infos)]
        self.validate_inferred_outputs(info, types=types != ["uint8", "int16"])
        self.validate_weighted(info)

    def formats(self, info: WorkloadInfo) -> Formats:
        formats = super().formats(info)
        return attrs.evolve(
            formats,
            rounding=self.rounding or ("float" if formats.weights.dtype.itemsize == 1 else "wide"),
            hybrid_asymmetric=self.asymmetric_quantize_inputs,
        )

    def layer(self, formats: Formats, weights: Array, bias: Array) -> Layer:
        rows = (*formats.output.shape[:-1], weights.shape[1])
        layer = formats.layer(partial(fully_connected, input_shape=rows), weights, bias)
        return layer if rows == formats.input.shape else lambda x: layer(x.reshape(-1, *rows))

    def prepare(self, info: WorkloadInfo) -> Kernel:
        formats, bias = self.formats(info), info.constant(2)
        has_variable_bias = bias is None and len(info.input_infos) == 3
        if info.constant(1) is not None or has_variable_bias or formats.is_hybrid:
            return super().prepare(info)
        # Converters write the product of two activations this way.
        outputs, depth = formats.weights.shape
        matrices = attrs.evolve(
            formats,
            input=formats.input.replace(shape=(formats.input.nb_elements // depth, depth)),
            weights=formats.weights.replace(shape=(depth, outputs), quantized_dimension=1),
            output=formats.output.replace(shape=(formats.input.nb_elements // depth, outputs)),
        )
        multiply = batch_matmul(matrices, None if bias is None else bias.ravel())
        return lambda x, weights, *_: (
            multiply(x.reshape(len(x), -1, depth), weights.mT).reshape(-1, *formats.output.shape),
        )


@attrs.frozen(kw_only=True, eq=False)
class BatchMatMulQueueDescriptor(BuiltinQueueDescriptor):
    """`x @ y` over the last two axes, after any transposing. The other axes broadcast.

    A float `x` with an int8 `y` is hybrid, and `asymmetric_quantize_inputs` chooses how each row
    of `x` is quantized. Two int8 operands may give their unscaled int32 sums.
    """

    transpose_x: bool = False
    transpose_y: bool = False
    asymmetric_quantize_inputs: bool = False

    def _matrix_shapes(self, input_infos: Sequence[TensorInfo]) -> list[tuple[int, ...]]:
        """The operands' shapes once they are transposed and have one rank."""
        self.validate_num_inputs(input_infos, 2)
        rank, shapes = max(tensor.rank for tensor in input_infos), []
        for role, tensor, flip in zip(
            "xy", input_infos, (self.transpose_x, self.transpose_y), strict=True
        ):
            self.validate_num_dimensions(tensor, range(2, MAX_RANK + 1), role)
            matrix = tensor.shape[-2:][:: -1 if flip else 1]
            shapes.append((1,) * (rank - tensor.rank) + tensor.shape[:-2] + matrix)
        return shapes

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        x, y = self._matrix_shapes(input_infos)
        if x[-1] != y[-2]:
            self.refuse(f"x has {x[-1]} columns, but y has {y[-2]} rows")
        shape = (*self.broadcast_shape(x[:-2], y[:-2]), x[-2], y[-1])
        return [input_infos[0].replace(shape=shape, scale=input_infos[0].scales[:1], name="")]

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info, types=False)
        (x, y), (output,) = info.input_infos, info.output_infos
        self.validate_data_types(x, _RIGHT_TYPES, "x")
        self.validate_data_types(y, _RIGHT_TYPES[x.dtype.name], "y")
        self.validate_data_types(output, [x.dtype, *["int32"] * (x.dtype == np.int8)], "output")
        if y.dtype.kind == "f":
            return
        if not (x.nb_elements and y.nb_elements):
            self.refuse(f"expected no empty tensor, got shapes {x.shape} and {y.shape}")
        if x.dtype.kind == "f":
            columns = y.rank - (2 if self.transpose_y else 1)
            if not y.scales or y.zero_point or y.quantized_dimension not in (None, columns):
                self.refuse(
                    f"y: expected zero point 0, and one scale or scales along axis {columns}"
                )
        elif output.dtype != np.int32:
            for role, tensor in ("x", x), ("y", y), ("output", output):
                self.validate_per_tensor_quantization(tensor, role)

    def macs(self, info: WorkloadInfo) -> int:
        return info.output_infos[0].nb_elements * self._matrix_shapes(info.input_infos)[0][-1]

    def prepare(self, info: WorkloadInfo) -> Kernel:
        x_shape, y_shape = self._matrix_shapes(info.input_infos)
        left, right = info.input_infos
        multiply = batch_matmul(
            Formats(
                input=left.replace(shape=x_shape),
                weights=right.replace(shape=y_shape, quantized_dimension=len(y_shape) - 1),
                output=info.output_infos[0],
                rounding="wide" if left.dtype == np.int16 else "double",
                hybrid_asymmetric=self.asymmetric_quantize_inputs,
            )
        )

        def run(x: Array, y: Array) -> Sequence[Array]:
            x, y = x.mT if self.transpose_x else x, y.mT if self.transpose_y else y
            return (multiply(x.reshape(len(x), *x_shape), y.reshape(len(y), *y_shape)),)

        return run
