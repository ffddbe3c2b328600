"""Reads the tables of a .tflite or .circle file, which share one layout.

FlatBuffers' Python code verifies nothing. So this reads only what is asked for, and checks every
count and index first. A bad offset still raises `struct.error`, `ValueError` or `TypeError`.
"""

import functools
from collections.abc import Iterator
from typing import Any

import attrs
import flatbuffers
import numpy as np
from circle_schema import v0_10

from mldev.errors import ModelError
from mldev.graph.graph import content_hash
from mldev.graph.limits import MAX_OPERANDS, MAX_WORKLOADS, check_limit, check_tensor_size
from mldev.loaders.tflite.operator import UnsupportedError
from mldev.loaders.tflite.sparse import densify
from mldev.tensor import MAX_RANK, Array, TensorInfo

circle: Any = v0_10.circle  # Generated code, with no types.


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if name.isupper()}


_OPERATOR_NAMES = _names(circle.BuiltinOperator.BuiltinOperator)
_TYPE_NAMES = _names(circle.TensorType.TensorType)
_PLAIN_TYPES = {
    *("bool", "float16", "float32", "float64", "complex64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
_MAX_METADATA_ENTRIES = 1024
_MAX_NAME_BYTES = 4096
_MAX_DENSE_GROWTH = 256  # All sparse weights, expanded, as a multiple of the file's size.
_VERSION_FIELD = 8  # The vtable offset of `version`, the third field of ModelMetadata.


@attrs.frozen
class FileOperator:
    """An operator of the main subgraph. An input that the file leaves out has index -1."""

    name: str
    inputs: list[int]
    outputs: list[int]
    _table: Any

    def options(self) -> Any:
        kind, table = self._table.BuiltinOptionsType(), self._table.BuiltinOptions()
        return circle.BuiltinOptions.BuiltinOptionsCreator(kind, table)


class ModelFile:
    """The main subgraph of a model, and the names of the operators in the others."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._model = circle.Model.Model.GetRootAs(data, 0)
        self._main = _item(self._model, "Subgraphs", 0)
        self._nb_operands = self._dense_bytes = 0
        check_limit("operator codes", self._model.OperatorCodesLength(), MAX_WORKLOADS)
        self._operator_names: list[str] = [
            _operator_name(code) for code in _items(self._model, "OperatorCodes")
        ]
        self.inputs, self.outputs = self._operands(self._main)

    @functools.cached_property
    def operators(self) -> list[FileOperator]:
        check_limit("workloads", self._main.OperatorsLength(), MAX_WORKLOADS)
        return [
            FileOperator(self._name_of(table), *self._operands(table), table)
            for table in _items(self._main, "Operators")
        ]

    @functools.cached_property
    def _densified(self) -> set[int]:
        """The tensors that DENSIFY reads. Layers that read sparse weights have other arithmetic."""
        return {index for one in self.operators if one.name == "DENSIFY" for index in one.inputs}

    def all_operator_names(self) -> set[str]:
        """Of every subgraph, since a loop's body or an initializer can hold operators too."""
        return set(map(self._name_of, self._in_all_subgraphs("Operators", MAX_WORKLOADS)))

    def has_variables(self) -> bool:
        return any(table.IsVariable() for table in self._in_all_subgraphs("Tensors", MAX_OPERANDS))

    def check_tensor_sizes(self) -> None:
        """For a runtime that allocates every tensor, whatever its type."""
        for table in self._in_all_subgraphs("Tensors", MAX_OPERANDS):
            _plain_info(table)

    def version(self) -> str:
        """The one in the TFLITE_METADATA entry, or else a hash of the file."""
        check_limit("metadata entries", self._model.MetadataLength(), _MAX_METADATA_ENTRIES)
        for entry in _items(self._model, "Metadata"):
            if entry.Name() == b"TFLITE_METADATA" and (data := self._buffer(entry.Buffer())):
                table = flatbuffers.Table(data, int.from_bytes(data[:4], "little"))
                offset = table.Offset(_VERSION_FIELD)
                if offset and (version := _text(table.String(table.Pos + offset))):
                    return version
        return content_hash([self._data])

    def tensor_info(self, index: int) -> TensorInfo:
        """Raises `UnsupportedError` for a tensor that is not a plain dense array."""
        tensor = _item(self._main, "Tensors", index)
        kind = _type_name(tensor)
        quantization = tensor.Quantization()
        for present, feature in (
            (kind.lower() not in _PLAIN_TYPES, f"tensors of type {kind}"),
            (tensor.Sparsity() and index not in self._densified, "sparse tensors without DENSIFY"),
            (tensor.IsVariable(), "variable tensors"),
            # circle's compression_type has the slot of TFLite's external_buffer.
            (tensor.CompressionType(), "compressed or external weights"),
            (quantization and quantization.DetailsType(), "blockwise or custom quantization"),
        ):
            if present:
                raise UnsupportedError(feature)
        info = _plain_info(tensor)
        return _quantized(info, quantization) if quantization and "INT" in kind else info

    def free_axes(self, index: int) -> list[int]:
        """The axes whose declared size is only a placeholder."""
        signature = _vector(_item(self._main, "Tensors", index), "ShapeSignature")
        return np.flatnonzero(signature[:MAX_RANK] < 0).tolist()

    def constant(self, index: int, info: TensorInfo) -> Array | None:
        """The tensor's value, or None if the file holds none."""
        tensor = _item(self._main, "Tensors", index)
        data = self._buffer(tensor.Buffer()) if tensor.Buffer() else memoryview(b"")
        if sparsity := tensor.Sparsity():
            self._dense_bytes += info.size
            limit = _MAX_DENSE_GROWTH * len(self._data)
            check_limit("bytes of expanded sparse weights", self._dense_bytes, limit)
            check_limit("levels of a sparse tensor", sparsity.DimMetadataLength(), 2 * MAX_RANK)
            layout = circle.SparsityParameters.SparsityParametersT.InitFromObj(sparsity)
            return densify(np.frombuffer(data, info.dtype), layout, info, len(self._data))
        if len(data) == info.size:
            return np.require(np.frombuffer(data, info.dtype), requirements="A").reshape(info.shape)
        if data:
            raise ModelError(
                f"tensor {info.name!r} ({info}) needs {info.size} bytes, but has {len(data)}"
            )
        return None

    def _buffer(self, index: int) -> memoryview:
        buffer = _item(self._model, "Buffers", index)
        start = buffer.Offset()
        if start <= 1:  # The schema's way to say that the data is inside the FlatBuffer.
            return _vector(buffer, "Data").data
        if (end := start + buffer.Size()) > len(self._data):
            raise ModelError(f"the file is truncated: buffer {index} ends at byte {end}")
        return memoryview(self._data)[start:end]

    def _in_all_subgraphs(self, field: str, limit: int) -> Iterator[Any]:
        check_limit("subgraphs", self._model.SubgraphsLength(), MAX_WORKLOADS)
        subgraphs = list(_items(self._model, "Subgraphs"))
        count = sum(getattr(one, f"{field}Length")() for one in subgraphs)
        check_limit(field.lower(), count, limit)
        return (table for one in subgraphs for table in _items(one, field))

    def _name_of(self, table: Any) -> str:
        return self._operator_names[int(table.OpcodeIndex())]

    def _operands(self, table: Any) -> tuple[list[int], list[int]]:
        self._nb_operands += table.InputsLength() + table.OutputsLength()
        check_limit("operands", self._nb_operands, MAX_OPERANDS)
        return _vector(table, "Inputs").tolist(), _vector(table, "Outputs").tolist()


def _item(table: Any, field: str, index: int) -> Any:
    if not 0 <= index < (length := getattr(table, f"{field}Length")()):
        raise ModelError(f"the file is damaged: it refers to item {index} of {length} {field}")
    return getattr(table, field)(index)


def _items(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def _vector(table: Any, field: str) -> Array:
    """The generated code gives 0 for a vector that is absent."""
    vector = getattr(table, f"{field}AsNumpy")()
    return vector if isinstance(vector, np.ndarray) else np.empty(0, np.uint8)


def _text(data: bytes | None) -> str:
    return (data or b"")[:_MAX_NAME_BYTES].decode(errors="replace")


def _operator_name(table: Any) -> str:
    # Old files fill only the deprecated field, and circle's own operators are negative.
    codes = table.BuiltinCode(), table.DeprecatedBuiltinCode()
    code = min(codes) if min(codes) < 0 else max(codes)
    name = _OPERATOR_NAMES.get(code, f"operator number {code}")
    return f"CUSTOM {_text(table.CustomCode())!r}" if name == "CUSTOM" else name


def _type_name(tensor: Any) -> str:
    return _TYPE_NAMES.get(tensor.Type(), f"number {tensor.Type()}")


def _plain_info(tensor: Any) -> TensorInfo:
    """The shape and type, within the limits. A type that NumPy lacks counts as bytes."""
    name, kind = _text(tensor.Name()), _type_name(tensor).lower()
    check_limit(f"rank of tensor {name!r}", tensor.ShapeLength(), MAX_RANK)
    shape = _vector(tensor, "Shape").tolist()
    info = TensorInfo(shape, kind if kind in _PLAIN_TYPES else "uint8", name=name)
    check_tensor_size(info)
    return info


def _quantized(info: TensorInfo, table: Any) -> TensorInfo:
    scales, zero_points = _vector(table, "Scale"), _vector(table, "ZeroPoint")
    if not scales.any():  # Old converters write a scale of 0 for plain integers.
        return info
    if len(scales) not in (1, *info.shape):
        raise ModelError(f"tensor {info.name!r} ({info}) has {len(scales)} scales")
    if (zero_points != zero_points[:1]).any():
        raise UnsupportedError("per-channel zero points")
    return info.replace(
        scale=scales,
        zero_point=zero_points[0] if len(zero_points) else 0,
        # Biases in some widely used files name an axis of their weights.
        quantized_dimension=0 if info.rank == 1 else table.QuantizedDimension(),
    )
