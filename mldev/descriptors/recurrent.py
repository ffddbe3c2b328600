"""Layers with state. Each takes its state as inputs, and gives the next as its last outputs."""

import functools
from collections.abc import Collection, Sequence

import attrs
import numpy as np

from mldev.descriptors.base import Kernel, WorkloadInfo
from mldev.descriptors.matmul import BatchMatMulQueueDescriptor, FullyConnectedQueueDescriptor
from mldev.descriptors.rules import GeneratedQueueDescriptor, ViewKernel
from mldev.descriptors.typed import Shape, integer
from mldev.kernels.binary import power_of_two
from mldev.kernels.fixed_point import ACTIVATION_BOUNDS
from mldev.kernels.jit.lazy import executable_type
from mldev.kernels.layout import Function
from mldev.kernels.lstm import GATES, Lstm, lstm_step
from mldev.kernels.recurrent import Step, Weights
from mldev.kernels.svdf import Svdf, svdf_step
from mldev.tensor import Array, TensorInfo

_CELL_EXPONENTS = range(-15, -8)
_FLOAT_OR_HYBRID = ("float32", "int8", "uint8")


@attrs.frozen(kw_only=True, eq=False)
class _RecurrentQueueDescriptor(GeneratedQueueDescriptor):
    activation: str | None = None
    asymmetric_quantize_inputs: bool = False

    def validate_data(self, data: TensorInfo, rank: int) -> None:
        if self.activation not in (*ACTIVATION_BOUNDS, "tanh"):
            self.refuse(f"activation {self.activation!r} is not supported")
        self.validate_data_types(data, ("float32", "int8"), "input")
        self.validate_num_dimensions(data, rank, "input")

    def validate_tensor(
        self, tensor: TensorInfo, shape: Shape, types: Collection[str], role: str
    ) -> None:
        if tensor.shape != shape or not tensor.nb_elements:
            self.refuse(f"{role}: expected shape {shape} with no empty axis, got {tensor.shape}")
        self.validate_data_types(tensor, types, role)
        if tensor.dtype.itemsize < 4:
            self.validate_per_tensor_quantization(tensor, role)

    def weights(self, info: WorkloadInfo, position: int) -> Weights:
        if (value := info.constant(position)) is None:
            self.refuse(f"input {position}: expected constant weights")
        return Weights(info.input_infos[position], value)

    def product(self, state: TensorInfo, on_views: bool, matrices: Sequence[Weights]) -> Function:
        """A `Multiplier`, for as many rows as the layer's `state` has."""
        matrix = np.concatenate([one.value for one in matrices])
        (outputs, depth), batches = matrix.shape, state.shape[0]
        layer: GeneratedQueueDescriptor
        if state.dtype.kind == "f":
            layer = FullyConnectedQueueDescriptor(
                asymmetric_quantize_inputs=self.asymmetric_quantize_inputs
            )
            rows, sums, right = TensorInfo((batches, depth)), "float32", TensorInfo(matrix.shape)
            if matrix.dtype.kind != "f":
                matrix, scales = (
                    matrix.view(np.int8),
                    [w.info.scale for w in matrices for _ in w.value],
                )
                right = TensorInfo(matrix.shape, "int8", scales, quantized_dimension=0)
        else:
            layer = BatchMatMulQueueDescriptor(transpose_y=True)
            rows, right = (TensorInfo(shape, "int8") for shape in [(batches, depth), matrix.shape])
            sums = "int32"
        info = WorkloadInfo([rows, right], [TensorInfo((batches, outputs), sums)], [None, matrix])
        kernel = layer.generate(info) if on_views else layer.prepare(info)
        return lambda x: kernel(x, matrix[np.newaxis])[0]


@attrs.frozen(kw_only=True, eq=False)
class UnidirectionalSequenceLstmQueueDescriptor(_RecurrentQueueDescriptor):
    """Inputs: the data, the output state, the cell state, and a constant for each of `parts`.

    The data is (batches, time, features), or has time first with `time_major`. The outputs are
    every step's output, and the two states after the last.

    For a gate G of input, forget, cell and output, the parts are `input_to_G_weights`,
    `recurrent_to_G_weights` and `G_gate_bias`. Optional sets are those of the input gate,
    `cell_to_G_weights`, `G_layer_norm_weights`, and `projection_weights` with `projection_bias`.
    An int8 layer needs `intermediates`: the quantization of the four gates and the hidden value.
    A clip of 0 is none.
    """

    parts: tuple[str, ...] = attrs.field(converter=tuple[str, ...])
    activation: str | None = "tanh"
    cell_clip: float = 0.0
    projection_clip: float = 0.0
    time_major: bool = False
    intermediates: tuple[TensorInfo, ...] = ()

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, 3 + len(self.parts))
        data, output, cell = input_infos[:3]
        self.validate_data(data, 3)
        for state in output, cell:
            self.validate_num_dimensions(state, 2, "state")
        return [output.replace(shape=(*data.shape[:2], output.shape[1])), output, cell]

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)
        data, output, cell = info.input_infos[:3]
        batches, is_float = data.shape[self.time_major], data.dtype.kind == "f"
        cells = cell.shape[1]
        outputs = output.shape[1] if "projection_weights" in self.parts else cells
        self.validate_tensor(data, data.shape, [data.dtype.name], "input")
        self.validate_tensor(output, (batches, outputs), [data.dtype.name], "output state")
        self.validate_tensor(
            cell, (batches, cells), ["float32" if is_float else "int16"], "cell state"
        )
        expected = self._expected_parts(is_float, data.shape[2], cells, outputs)
        if sorted(self.parts) != sorted(expected):
            self.refuse(f"parts: expected {', '.join(expected)}, got {', '.join(self.parts)}")
        for position, name in enumerate(self.parts, 3):
            self.validate_tensor(self.weights(info, position).info, *expected[name], name)
        matrices = [tensor for tensor in info.input_infos[3:] if tensor.rank == 2]
        for matrix in matrices:
            self.validate_data_types_match(matrices[0], matrix, "the weights")
        if not is_float:
            self._validate_integer(cell, outputs)

    def _expected_parts(
        self, is_float: bool, features: int, cells: int, outputs: int
    ) -> dict[str, tuple[Shape, Collection[str]]]:
        """The shape and types of each part, given which of the optional sets are there."""
        matrix, peephole, gain, bias = (
            (_FLOAT_OR_HYBRID, _FLOAT_OR_HYBRID, ["float32"], ["float32"])
            if is_float
            else (["int8"], ["int16"], ["int16"], ["int32"])
        )
        expected: dict[str, tuple[Shape, Collection[str]]] = {}
        for gate in GATES if "input_to_input_weights" in self.parts else GATES[1:]:
            expected[f"input_to_{gate}_weights"] = (cells, features), matrix
            expected[f"recurrent_to_{gate}_weights"] = (cells, outputs), matrix
            expected[f"{gate}_gate_bias"] = (cells,), bias
            if "cell_to_forget_weights" in self.parts and gate != "cell":
                expected[f"cell_to_{gate}_weights"] = (cells,), peephole
            if "forget_layer_norm_weights" in self.parts:
                expected[f"{gate}_layer_norm_weights"] = (cells,), gain
        if "projection_weights" in self.parts:
            expected["projection_weights"] = (outputs, cells), matrix
            if "projection_bias" in self.parts:
                expected["projection_bias"] = (outputs,), bias
        return expected

    def _validate_integer(self, cell: TensorInfo, outputs: int) -> None:
        if len(self.intermediates) != 5:
            self.refuse(f"an int8 layer needs 5 intermediates, got {len(self.intermediates)}")
        self.validate_per_tensor_quantization(self.intermediates[4], "hidden intermediate")
        if power_of_two(cell.scale) not in _CELL_EXPONENTS:
            self.refuse(f"cell state: expected a scale of 2**-15 to 2**-9, got {cell.scale:g}")
        if "cell_to_forget_weights" in self.parts and outputs > cell.shape[1]:
            self.refuse("an int8 layer with peepholes cannot have more outputs than cells")

    def macs(self, info: WorkloadInfo) -> int:
        batches, steps, _ = info.input_infos[0].shape
        return batches * steps * sum(t.nb_elements for t in info.input_infos[3:] if t.rank == 2)

    def takes_views(self, info: WorkloadInfo) -> bool:
        """A single step joins its neighbours' code. A sequence is a call for each step."""
        return self._is_generated(info) and info.input_infos[0].shape[not self.time_major] == 1

    def generate(self, info: WorkloadInfo) -> ViewKernel:
        step = self._step(info)

        def run(x: Array, output: Array, cell: Array, *weights: Array) -> Sequence[Array]:
            output, cell = step(x.reshape(1, -1, x.shape[-1]), output, cell)
            return output.reshape(*x.shape[:-1], -1), output, cell

        return run

    def prepare(self, info: WorkloadInfo) -> Kernel:
        data, output, cell = info.input_infos[:3]
        step = on_views = self._step(info)
        if self._is_generated(info):
            row = data.replace(shape=(output.shape[0], data.shape[2]))
            step = executable_type()(lambda _, views: on_views(*views), [row, output, cell])
        time_axis = 1 if self.time_major else 2

        def run(x: Array, output: Array, cell: Array, *weights: Array) -> Sequence[Array]:
            outputs = []
            for row in np.moveaxis(x, time_axis, 0):
                output, cell = step(row, output, cell)
                outputs.append(output)
            return np.stack(outputs, time_axis), output, cell

        return run

    def _is_generated(self, info: WorkloadInfo) -> bool:
        """An integer layer norm needs operations that only NumPy has."""
        return (
            info.input_infos[0].dtype.kind == "f" or "forget_layer_norm_weights" not in self.parts
        )

    def _step(self, info: WorkloadInfo) -> Step:
        data, output, cell = info.input_infos[:3]
        lstm = Lstm(
            parts={name: self.weights(info, at) for at, name in enumerate(self.parts, 3)},
            input=data,
            output_state=output,
            cell_state=cell,
            intermediates=self.intermediates,
            activation=self.activation,
            cell_clip=self.cell_clip,
            projection_clip=self.projection_clip,
            time_major=self.time_major,
            multiplier=functools.partial(self.product, output, self._is_generated(info)),
        )
        return lstm_step(lstm)


@attrs.frozen(kw_only=True, eq=False)
class SvdfQueueDescriptor(_RecurrentQueueDescriptor):
    """Inputs: the data, the state, the feature weights, the time weights and an optional bias.

    The weights are (filters, features) and (filters, memory), and the state is (batches,
    filters * memory). `rank` filters sum to one unit. The outputs are the units and the next state.
    """

    rank: int = attrs.field(default=1, converter=integer)

    def infer_outputs(self, input_infos: Sequence[TensorInfo]) -> Sequence[TensorInfo]:
        self.validate_num_inputs(input_infos, range(4, 6))
        data, state, _, time = input_infos[:4]
        self.validate_data(data, 2)
        self.validate_num_dimensions(time, 2, "time weights")
        if self.rank < 1 or time.shape[0] % self.rank:
            self.refuse(f"rank: expected a divisor of the {time.shape[0]} filters, got {self.rank}")
        return [data.replace(shape=(data.shape[0], time.shape[0] // self.rank)), state]

    def validate(self, info: WorkloadInfo) -> None:
        self.validate_inferred_outputs(info)
        data, state = info.input_infos[:2]
        feature, time, *bias = (
            self.weights(info, at).info for at in range(2, len(info.input_infos))
        )
        output, is_float = info.output_infos[0], data.dtype.kind == "f"
        for tensor, role in (data, "input"), (output, "output"):
            self.validate_tensor(tensor, tensor.shape, [data.dtype.name], role)
        state_types = ["float32"] if is_float else ["int16", "int8"]
        self.validate_tensor(state, (data.shape[0], time.nb_elements), state_types, "state")
        types = _FLOAT_OR_HYBRID if is_float else ["int8"]
        self.validate_tensor(feature, (time.shape[0], data.shape[1]), types, "feature weights")
        time_type = feature.dtype if is_float else state.dtype
        self.validate_tensor(time, time.shape, [time_type.name], "time weights")
        for tensor in bias:
            self.validate_tensor(
                tensor, output.shape[1:], ["float32" if is_float else "int32"], "bias"
            )

    def macs(self, info: WorkloadInfo) -> int:
        data, _, feature, time = info.input_infos[:4]
        return data.shape[0] * (feature.nb_elements + time.nb_elements)

    def generate(self, info: WorkloadInfo) -> ViewKernel:
        (data, state), output = info.input_infos[:2], info.output_infos[0]
        bias = info.constant(4)
        layer = Svdf(
            input=data,
            # A 16-bit state is symmetric, whatever the file says.
            state=state if state.dtype == np.int8 else state.replace(zero_point=0),
            output=output,
            feature_weights=self.weights(info, 2),
            time_weights=self.weights(info, 3),
            bias=np.zeros(output.shape[1], np.int8) if bias is None else bias,
            activation=self.activation,
            multiplier=functools.partial(self.product, state, True),
        )
        step = svdf_step(layer)
        return lambda x, state, *weights: step(x, state)
