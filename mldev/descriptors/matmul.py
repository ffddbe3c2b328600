"""Fully connected layers and batched matrix products."""

from collections.abc import Sequence

import attrs
import numpy as np

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.rules import GeneratedQueueDescriptor, ViewKernel
from mldev.descriptors.weighted import WeightedQueueDescriptor, known_or_view
from mldev.kernels.jit.view import View
from mldev.kernels.matmul import matrix_product
from mldev.kernels.weighted import Formats, Values
from mldev.tensor import MAX_RANK, TensorInfo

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
        return formats._replace(
            rounding=self.rounding or ("float" if formats.weights.dtype.itemsize == 1 else "wide"),
            hybrid_asymmetric=self.asymmetric_quantize_inputs,
        )

    def layer(self, formats: Formats, x: View, weights: Values, bias: Values | None) -> View:
        return matrix_product(formats, x.reshape(1, -1, weights.shape[-1]), weights, bias)


@attrs.frozen(kw_only=True, eq=False)
class BatchMatMulQueueDescriptor(GeneratedQueueDescriptor):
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
        if all(tensor.nb_elements for tensor in info.input_infos):
            return super().prepare(info)
        (output,) = info.output_infos
        return lambda x, y: [np.zeros((max(len(x), len(y)), *output.shape), output.dtype)]

    def generate(self, info: WorkloadInfo) -> ViewKernel:
        x_shape, y_shape = self._matrix_shapes(info.input_infos)
        (left, right), (output,) = info.input_infos, info.output_infos
        if output.dtype == np.int32:  # LiteRT gives the products of the raw codes here.
            left, right = (TensorInfo(tensor.shape, tensor.dtype) for tensor in (left, right))
        formats = Formats(
            input=left,
            weights=right,
            output=output,
            rounding="wide" if left.dtype == np.int16 else "double",
            keeps_infinity=True,  # It has no fused activation, so TFLite does not clamp it.
            hybrid_asymmetric=self.asymmetric_quantize_inputs,
        )

        def multiply(x: View, y: View) -> list[View]:
            weights = formats.centred(known_or_view(info, 1, y))
            weights = (weights if self.transpose_y else weights.mT).reshape(
                1, *y_shape[:-2], y_shape[-1], y_shape[-2]
            )
            rows = (x.mT if self.transpose_x else x).reshape(1, *x_shape)
            return [matrix_product(formats, rows, weights, None)]

        return multiply
