"""Samples in .npy and .npz files, matched to a model's inputs and read in bounded pieces."""

import contextlib
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path

import attrs

from mldev.conversions import quantize, scales_of
from mldev.errors import ValidationError
from mldev.files.arrays import StoredArray, open_arrays
from mldev.graph import Graph
from mldev.tensor import Array, TensorInfo


@attrs.frozen
class _Column:
    """One input's array. A group is what one run of the declared shape takes."""

    stored: StoredArray
    declared: TensorInfo
    group_shape: tuple[int, ...]

    @property
    def groups(self) -> int:
        return math.prod(self.stored.shape) // math.prod(self.group_shape)

    def read(self, groups: int) -> Generator[Array, None, None]:
        declared = self.declared
        with contextlib.closing(self.stored.pieces(groups * math.prod(self.group_shape))) as pieces:
            for flat in pieces:
                groups_read = flat.reshape(-1, *self.group_shape)
                if flat.dtype.kind == "U":
                    groups_read = groups_read.astype(object)
                elif flat.dtype != declared.dtype:
                    scales = scales_of(declared)
                    groups_read = quantize(groups_read, declared.dtype, scales, declared.zero_point)
                yield groups_read.reshape(-1, *self.group_shape[1:])


@attrs.frozen
class Samples:
    """The samples of some files: `groups` times the model's `batch_step` of them."""

    _columns: Sequence[_Column]
    _files: contextlib.ExitStack

    @property
    def groups(self) -> int:
        return self._columns[0].groups

    @property
    def group_size(self) -> int:
        """The bytes of one group, in the files."""
        return sum(math.prod(c.group_shape) * c.stored.dtype.itemsize for c in self._columns)

    @property
    def stacked(self) -> bool:
        """Whether the files count the groups on an axis of their own, before the declared ones."""
        return all(len(c.stored.shape) > c.declared.rank for c in self._columns)

    def read(self, groups: int) -> Iterator[tuple[Array, ...]]:
        """Yield one array per input, each of at most `groups` groups joined on axis 0."""
        readers = [contextlib.closing(column.read(groups)) for column in self._columns]
        return zip(*map(self._files.enter_context, readers), strict=True)


@contextlib.contextmanager
def open_samples(
    graph: Graph, paths: Sequence[Path], *, convert_floats: bool = False
) -> Iterator[Samples]:
    """Open one file per input of `graph`, or one .npz file for them all.

    With `convert_floats`, float arrays are quantized or cast to their input's type.
    """
    inputs = graph.input_infos
    with contextlib.ExitStack() as stack:
        files = {i: stack.enter_context(open_arrays(path)) for i, path in enumerate(paths)}
        if len(paths) == 1 and inputs:
            arrays = _pick(paths[0], files[0], inputs, first=0)
        elif len(paths) == len(inputs) > 0:
            arrays = [_pick(paths[i], files[i], [inputs[i]], first=i)[0] for i in files]
        else:
            raise ValidationError(
                f"expected one file for each of the model's {len(inputs)} inputs "
                f"({_names(inputs)}), or one .npz file, got {len(paths)} files"
            )
        columns = []
        for stored, declared in zip(arrays, inputs, strict=True):
            _check_type(stored, declared, convert_floats)
            columns.append(_Column(stored, declared, _group_shape(stored, declared)))
        if len({column.groups for column in columns}) > 1:
            counts = ", ".join(
                f"{column.groups * graph.batch_step} in {column.stored.label}" for column in columns
            )
            raise ValidationError(f"expected as many samples for every input, got {counts}")
        yield Samples(columns, stack)


def _names(inputs: Sequence[TensorInfo]) -> str:
    return ", ".join(info.name for info in inputs)


def _pick(
    path: Path, arrays: Mapping[str, StoredArray], inputs: Sequence[TensorInfo], first: int
) -> list[StoredArray]:
    numbers = range(first, first + len(inputs))
    spellings = [[info.name for info in inputs], [f"input_{n}" for n in numbers]]
    if len(arrays) == len(inputs):
        spellings.append([f"arr_{n}" for n in numbers] if len(inputs) > 1 else list(arrays))
    for keys in spellings:
        if all(key in arrays for key in keys):
            return [arrays[key] for key in keys]
    raise ValidationError(
        f"{path}: expected an array for each input ({_names(inputs)}), "
        f"got {', '.join(list(arrays)[:10]) or 'none'}"
    )


def _check_type(stored: StoredArray, declared: TensorInfo, convert_floats: bool) -> None:
    dtype = stored.dtype.newbyteorder("=")
    if dtype == declared.dtype or (dtype.kind, declared.dtype.kind) == ("U", "O"):
        return
    message = f"{stored.label}: expected {declared.dtype} for input {declared.name}, got {dtype}"
    if dtype.kind != "f" or declared.dtype.kind in "bO":
        raise ValidationError(message)
    if not convert_floats:
        raise ValidationError(f"{message}; pass --quantize to convert the floats")


def _group_shape(stored: StoredArray, declared: TensorInfo) -> tuple[int, ...]:
    """Accept groups joined on axis 0, groups on an axis of their own, or one bare sample."""
    shape, (step, *sample) = stored.shape, declared.shape
    if not math.prod(shape):
        raise ValidationError(f"{stored.label}: holds no samples; its shape is {shape}")
    extra = len(shape) - len(sample)
    leading, rest = shape[:extra], shape[extra:]
    if (
        0 <= extra <= 2
        and all(wanted in (None, size) for wanted, size in zip(sample, rest, strict=True))
        and (leading[1] == step if extra == 2 else step and math.prod(leading) % step == 0)
    ):
        return (step, *rest)
    expected = ", ".join(["N" if step == 1 else f"{step}N", *map(str, sample)])
    raise ValidationError(
        f"{stored.label}: expected shape ({expected}) for input {declared.name}, got {shape}"
    )
