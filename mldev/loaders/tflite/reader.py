"""Reads the tables of a .tflite or .circle file, which share one layout.

FlatBuffers' Python code verifies nothing. So this reads only what is asked for, and checks every
count and index first. A bad offset still raises `struct.error`, `ValueError` or `TypeError`.
"""

import functools
import importlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal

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
_MAX_METADATA_ENTRIES = _MAX_SIGNATURES = 1024
_SVDF_STATE = slice(4, 5)
_MAX_NAME_BYTES = 4096
_MAX_DENSE_GROWTH = 256  # All sparse weights, expanded, as a multiple of the file's size.
_VERSION_FIELD = 8  # The vtable offset of `version`, the third field of ModelMetadata.


Role = Literal["Inputs", "Outputs"]


def custom_name(code: str) -> str:
    """What an operator outside the schema is called here, which no built-in one can be."""
    return f"CUSTOM {code!r}"


@attrs.frozen
class FileOperator:
    """An operator of a subgraph. An input that the file leaves out has index -1."""

    name: str
    inputs: list[int]
    outputs: list[int]
    intermediates: list[int]
    _table: Any

    def options(self) -> Any:
        """A table of the schema or, for a custom operator, bytes."""
        if self.name.startswith("CUSTOM"):
            return _vector(self._table, "CustomOptions").tobytes()
        kind, table = self._table.BuiltinOptionsType(), self._table.BuiltinOptions()
        options = circle.BuiltinOptions.BuiltinOptionsCreator(kind, table)
        if kind and table and (slot := _unknown_slot(table, options)) is not None:
            raise UnsupportedError(f"an option that is newer than mldev's schema (field {slot})")
        return options


class ModelFile:
    """One subgraph of a model, and the names of the operators in the others.

    It is that of `signature`, or else number `subgraph`.
    """

    def __init__(self, data: bytes, signature: str | None = None, subgraph: int = 0) -> None:
        self._data, self.signature = data, signature
        self._model = circle.Model.Model.GetRootAs(data, 0)
        self._nb_operands = self._dense_bytes = 0
        self._tensors: dict[int, Any] = {}
        self._infos: dict[int, TensorInfo] = {}
        self._variable_flags: dict[int, bool] = {}
        self._expanded: dict[int, Array] = {}
        check_limit("operator codes", self._model.OperatorCodesLength(), MAX_WORKLOADS)
        self._operator_names: list[str] = [
            _operator_name(code) for code in _items(self._model, "OperatorCodes")
        ]
        if signature is not None:
            if signature not in (known := list(self.signatures)):
                raise ModelError(f"signature: expected one of {known}, got {signature!r}")
            subgraph = self.signatures[signature].SubgraphIndex()
        self.is_main = subgraph == 0
        _check_index(subgraph, self._model.SubgraphsLength(), "Subgraphs")
        self._index, self._subgraph = subgraph, self._model.Subgraphs(subgraph)
        self._nb_buffers: int = self._model.BuffersLength()
        self.nb_tensors: int = self._subgraph.TensorsLength()
        self.inputs, self.outputs = self._operands(self._subgraph)
        if signature is not None:
            self._entries = {
                "Inputs": self._entries_of(self.signatures[signature], "Inputs", self.inputs),
                "Outputs": self._entries_of(self.signatures[signature], "Outputs", self.outputs),
            }
            self.inputs, self.outputs = (list(one.values()) for one in self._entries.values())

    def subgraph(self, index: int) -> "ModelFile":
        return ModelFile(self._data, subgraph=index)

    @functools.cached_property
    def signatures(self) -> dict[str, Any]:
        check_limit("signatures", self._model.SignatureDefsLength(), _MAX_SIGNATURES)
        return {
            _text(table.SignatureKey()): table for table in _items(self._model, "SignatureDefs")
        }

    def signature_names(self, role: Role) -> list[str]:
        """In the order of `inputs` or `outputs`."""
        return list(self._entries[role])

    def named(self, infos: Sequence[TensorInfo], role: Role) -> tuple[TensorInfo, ...]:
        """The inputs or outputs under the signature's names, if one was chosen."""
        if self.signature is None:
            return tuple(infos)
        pairs = zip(infos, self._entries[role], strict=True)
        return tuple(info.replace(name=name) for info, name in pairs)

    def input_aliases(self) -> dict[str, str]:
        """The tensor's name for each name that a signature of this subgraph gives an input."""
        return {
            name: _text(self._tensor(index).Name())
            for table in self.signatures.values()
            if self.signature is None and table.SubgraphIndex() == self._index
            for name, index in self._entries_of(table, "Inputs", self.inputs).items()
        }

    @functools.cached_property
    def operators(self) -> list[FileOperator]:
        check_limit("workloads", self._subgraph.OperatorsLength(), MAX_WORKLOADS)
        return [
            FileOperator(
                self._name_of(table),
                *self._operands(table),
                _vector(table, "Intermediates")[:MAX_RANK].tolist(),
                table,
            )
            for table in _items(self._subgraph, "Operators")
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

    def has_8_bit_svdf_state(self) -> bool:
        """Only TFLite Micro has that kernel."""
        return "SVDF" in self._operator_names and any(
            _type_name(self._tensor(index)) == "INT8"
            for operator in self.operators
            if operator.name == "SVDF"
            for index in operator.inputs[_SVDF_STATE]
        )

    def check_tensor_sizes(self) -> None:
        """For a runtime that allocates every tensor, whatever its type."""
        for table in self._in_all_subgraphs("Tensors", MAX_OPERANDS):
            _checked_info(table, _type_name(table))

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
        if index not in self._infos:
            self._infos[index] = self._read_info(index)
        return self._infos[index]

    def _read_info(self, index: int) -> TensorInfo:
        tensor = self._tensor(index)
        kind, quantization = _type_name(tensor), tensor.Quantization()
        for present, feature in (
            (kind.lower() not in _PLAIN_TYPES, f"tensors of type {kind}"),
            (tensor.Sparsity() and index not in self._densified, "sparse tensors without DENSIFY"),
            (
                self.is_variable(index) and self._stored(tensor),
                "variable tensors with a stored value",
            ),
            # circle's compression_type has the slot of TFLite's external_buffer.
            (tensor.CompressionType(), "compressed or external weights"),
            (quantization and quantization.DetailsType(), "blockwise or custom quantization"),
        ):
            if present:
                raise UnsupportedError(feature)
        return _checked_info(tensor, kind, quantization if "INT" in kind else None)

    def is_variable(self, index: int) -> bool:
        if index not in self._variable_flags:
            self._variable_flags[index] = bool(self._tensor(index).IsVariable())
        return self._variable_flags[index]

    def shape(self, index: int) -> tuple[int, ...]:
        """As declared, with a placeholder for each free axis."""
        return _checked_info(tensor := self._tensor(index), _type_name(tensor)).shape

    def free_axes(self, index: int) -> list[int]:
        """The axes whose declared size is only a placeholder."""
        signature = _vector(self._tensor(index), "ShapeSignature")
        return np.flatnonzero(signature[:MAX_RANK] < 0).tolist()

    def allowed_shape(self, index: int, shape: Sequence[int] | None = None) -> tuple[Any, ...]:
        """The declared shape, or the one given, with None for each free axis."""
        free, sizes = self.free_axes(index), self.shape(index) if shape is None else shape
        return tuple(None if axis in free else size for axis, size in enumerate(sizes))

    def constant(self, index: int, info: TensorInfo) -> Array | None:
        """The tensor's value, or None if the file holds none."""
        tensor = self._tensor(index)
        data = self._stored(tensor)
        if index in self._expanded:
            return self._expanded[index]
        if index in self._densified and (sparsity := tensor.Sparsity()):
            self._dense_bytes += info.size
            limit = _MAX_DENSE_GROWTH * len(self._data)
            check_limit("bytes of expanded sparse weights", self._dense_bytes, limit)
            check_limit("levels of a sparse tensor", sparsity.DimMetadataLength(), 2 * MAX_RANK)
            layout = circle.SparsityParameters.SparsityParametersT.InitFromObj(sparsity)
            dense = densify(np.frombuffer(data, info.dtype), layout, info, len(self._data))
            return self._expanded.setdefault(index, dense)
        if len(data) == info.size:
            return np.require(np.frombuffer(data, info.dtype), requirements="A").reshape(info.shape)
        if data:
            raise ModelError(
                f"tensor {info.name!r} ({info}) needs {info.size} bytes, but has {len(data)}"
            )
        return None

    def _tensor(self, index: int) -> Any:
        if index not in self._tensors:
            _check_index(index, self.nb_tensors, "Tensors")
            self._tensors[index] = self._subgraph.Tensors(index)
        return self._tensors[index]

    def _stored(self, tensor: Any) -> memoryview:
        return self._buffer(index) if (index := tensor.Buffer()) else memoryview(b"")

    def _entries_of(self, signature: Any, role: Role, order: list[int]) -> dict[str, int]:
        """A signature's tensors by name, in the subgraph's order."""
        self._count_operands(getattr(signature, f"{role}Length")())
        entries = {_text(entry.Name()): entry.TensorIndex() for entry in _items(signature, role)}
        places = {index: place for place, index in enumerate(order)}
        return dict(sorted(entries.items(), key=lambda entry: places.get(entry[1], len(order))))

    def _count_operands(self, count: int) -> None:
        self._nb_operands += count
        check_limit("operands", self._nb_operands, MAX_OPERANDS)

    def _buffer(self, index: int) -> memoryview:
        _check_index(index, self._nb_buffers, "Buffers")
        buffer = self._model.Buffers(index)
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
        inputs, outputs = _vector(table, "Inputs"), _vector(table, "Outputs")
        self._count_operands(len(inputs) + len(outputs))
        return inputs.tolist(), outputs.tolist()


def _unknown_slot(table: Any, options: Any) -> int | None:
    """The first field of a table that `options`, as the schema read it, has no name for.

    Ignoring one could change a result: LiteRT's `quant_spec` replaces a layer's arithmetic.
    """
    vtable = table.Pos - table.Get(flatbuffers.number_types.SOffsetTFlags, table.Pos)
    nb_slots = table.Get(flatbuffers.number_types.VOffsetTFlags, vtable) // 2 - 2
    nb_known = _nb_slots(type(options).__module__) if options else 0
    return next((slot for slot in range(nb_known, nb_slots) if table.Offset(4 + 2 * slot)), None)


@functools.cache
def _nb_slots(module: str) -> int:
    """Of a table in the schema. Deprecated fields have a slot too."""
    builder = flatbuffers.Builder(0)
    importlib.import_module(module).Start(builder)
    return len(builder.current_vtable)


def _check_index(index: int, length: int, field: str) -> None:
    if not 0 <= index < length:
        raise ModelError(f"the file is damaged: it refers to item {index} of {length} {field}")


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
    return custom_name(_text(table.CustomCode())) if name == "CUSTOM" else name


def _type_name(tensor: Any) -> str:
    return _TYPE_NAMES.get(code := tensor.Type(), f"number {code}")


def _checked_info(tensor: Any, kind: str, quantization: Any = None) -> TensorInfo:
    """One within the limits. A type that NumPy lacks counts as bytes."""
    name, shape = _text(tensor.Name()), _vector(tensor, "Shape")
    check_limit(f"rank of tensor {name!r}", len(shape), MAX_RANK)
    fields = _scale_fields(quantization, name, shape.tolist()) if quantization else {}
    dtype = kind.lower() if kind.lower() in _PLAIN_TYPES else "uint8"
    info = TensorInfo(shape.tolist(), dtype, name=name, **fields)
    check_tensor_size(info)
    return info


def _scale_fields(table: Any, name: str, shape: list[int]) -> dict[str, Any]:
    scales, zero_points = _vector(table, "Scale"), _vector(table, "ZeroPoint")
    if not np.count_nonzero(scales):  # Old converters write a scale of 0 for plain integers.
        return {}
    if len(scales) not in (1, *shape):
        raise ModelError(f"tensor {name!r} of shape {tuple(shape)} has {len(scales)} scales")
    if len(zero_points) > 1 and (zero_points == zero_points[0]).all():
        zero_points = zero_points[:1]
    # Biases in some widely used files name an axis of their weights.
    has_axis = len(scales) > 1 and len(shape) > 1
    return {
        "scale": scales,
        "zero_point": zero_points if len(zero_points) else 0,
        "quantized_dimension": table.QuantizedDimension() if has_axis else 0,
    }
