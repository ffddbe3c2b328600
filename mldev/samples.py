"""Samples in .npy and .npz files, matched to a model's inputs and read in bounded pieces."""

import contextlib
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from mldev.conversions import quantize, scales_of
from mldev.descriptors.memcopy import fits
from mldev.errors import ValidationError
from mldev.files.arrays import StoredArray, open_arrays
from mldev.graph import Graph
from mldev.graph.state import StateOption
from mldev.loaders import load_graph
from mldev.tensor import Array, TensorInfo

SampleState: TypeAlias = Literal["keep"] | StateOption
"""As the `state` of `load`. With "keep" or a mapping, the samples are the steps of one stream."""

_ROWS_TRIED = 4
_SEARCHED_AT_ONCE = 1 << 20  # Bytes.


def for_samples(graph: Graph, state: SampleState) -> Graph:
    """The graph that runs the samples. If it has state, they are one stream."""
    if state is None and graph.state is not None:
        raise ValidationError(
            f"{graph.name!r} keeps state from one sample to the next. Pass --state keep if the "
            "samples are one stream, or --state reset to start each afresh"
        )
    return graph if state == "keep" else load_graph(graph, state=state)


def count_unbatched(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> list[int | None]:
    """How many ops' tensors each array stacks on an extra axis 0. None is one for every op."""
    counts: list[int | None] = []
    for shape, info in zip(shapes, graph.input_infos, strict=True):
        if info.name in graph.unranked_inputs or fits(shape, info.shape):
            counts.append(None)
        elif shape and fits(shape[1:], info.shape):
            counts.append(shape[0])
        else:
            raise ValidationError(
                f"input {info.name}: expected shape {info.shape}, or N of them on an axis of "
                f"their own, got {shape}"
            )
    stacked = set(counts) - {None}
    # Its rows could be a sample each, and every op would silently get them all.
    has_rows = [
        n is None and None in i.shape[:1] for n, i in zip(counts, graph.input_infos, strict=True)
    ]
    if len(stacked) > 1 or 0 in stacked or (stacked - {1} and any(has_rows)):
        raise ValidationError(
            f"expected as many samples for every input, got shapes {list(shapes)}; "
            "if axis 0 counts them, pass --batched"
        )
    return counts


@attrs.frozen
class _Column:
    """One input's array. A group is what one run of the declared shape takes."""

    stored: StoredArray
    declared: TensorInfo
    group_shape: tuple[int, ...]
    stacked: bool
    """The file counts the groups on an axis of their own, before the declared ones."""

    @property
    def groups(self) -> int:
        return math.prod(self.stored.shape) // math.prod(self.group_shape)

    def read(self, groups: int) -> Generator[Array, None, None]:
        """Yield at most `groups` groups at a time, on an axis of their own."""
        declared = self.declared
        with contextlib.closing(self.stored.pieces(groups * math.prod(self.group_shape))) as pieces:
            for flat in pieces:
                groups_read = flat.reshape(-1, *self.group_shape)
                if flat.dtype.kind == "U":
                    groups_read = groups_read.astype(object)
                elif flat.dtype != declared.dtype:
                    scales = scales_of(declared)
                    groups_read = quantize(groups_read, declared.dtype, scales, declared.zero_point)
                yield groups_read


@attrs.frozen
class Samples:
    """The samples of some files: `groups` times the model's `batch_step` of them."""

    _columns: Sequence[_Column]
    _files: contextlib.ExitStack
    _batched: bool

    @property
    def groups(self) -> int:
        return max(column.groups for column in self._columns)

    @property
    def group_size(self) -> int:
        """The bytes of one group, in the files."""
        return sum(math.prod(c.group_shape) * c.stored.dtype.itemsize for c in self._columns)

    @property
    def stacked(self) -> bool:
        """Whether the files count the groups on an axis of their own, before the declared ones."""
        return (all if self._batched else any)(column.stacked for column in self._columns)

    def read(self, groups: int) -> Iterator[tuple[Array, ...]]:
        """Yield one array per input, each of at most `groups` groups.

        They are joined on axis 0. For an unbatched model they are stacked as in the file.
        """
        readers = [self._read_column(column, groups) for column in self._columns]
        return itertools.islice(zip(*readers, strict=False), -(-self.groups // groups))

    def _read_column(self, column: _Column, groups: int) -> Iterator[Array]:
        pieces = self._files.enter_context(contextlib.closing(column.read(groups)))
        if self._batched:
            return (piece.reshape(-1, *piece.shape[2:]) for piece in pieces)
        return pieces if column.stacked else itertools.repeat(next(pieces)[0, ...])


@contextlib.contextmanager
def open_samples(
    graph: Graph, paths: Sequence[Path], *, convert_floats: bool = False
) -> Iterator[Samples]:
    """Open one file per input of `graph`, or one .npz file for them all.

    With `convert_floats`, float arrays are quantized or cast to their input's type.
    """
    inputs, aliases = graph.input_infos, {name: key for key, name in graph.input_aliases.items()}
    with contextlib.ExitStack() as stack:
        files = {i: stack.enter_context(open_arrays(path)) for i, path in enumerate(paths)}
        if len(paths) == 1 and inputs:
            arrays = _pick(paths[0], files[0], inputs, aliases, first=0)
        elif len(paths) == len(inputs) > 0:
            arrays = [_pick(paths[i], files[i], [inputs[i]], aliases, first=i)[0] for i in files]
        else:
            raise ValidationError(
                f"expected one file for each of the model's {len(inputs)} inputs "
                f"({_names(inputs)}), or one .npz file, got {len(paths)} files"
            )
        for stored, declared in zip(arrays, inputs, strict=True):
            _check_type(stored, declared, convert_floats)
            if not math.prod(stored.shape):
                raise ValidationError(
                    f"{stored.label}: holds no samples; its shape is {stored.shape}"
                )
        columns = (_batched_columns if graph.batched else _unbatched_columns)(graph, arrays)
        yield Samples(columns, stack, graph.batched)


def _batched_columns(graph: Graph, arrays: Sequence[StoredArray]) -> list[_Column]:
    columns = [
        _Column(stored, info, _group_shape(stored, info), len(stored.shape) > info.rank)
        for stored, info in zip(arrays, graph.input_infos, strict=True)
    ]
    if len({column.groups for column in columns}) > 1:
        counts = ", ".join(
            f"{column.groups * graph.batch_step} in {column.stored.label}" for column in columns
        )
        raise ValidationError(f"expected as many samples for every input, got {counts}")
    return columns


def _unbatched_columns(graph: Graph, arrays: Sequence[StoredArray]) -> list[_Column]:
    counts = count_unbatched(graph, [stored.shape for stored in arrays])
    return [
        _Column(stored, info, stored.shape[bool(count) :], bool(count))
        for stored, info, count in zip(arrays, graph.input_infos, counts, strict=True)
    ]


def split_samples(graph: Graph, arrays: Sequence[Array]) -> list[list[Array]]:
    """The inputs of each group, from what `Samples.read` yields."""
    if graph.batched:
        groups = len(arrays[0]) // graph.input_infos[0].shape[0]
        return list(map(list, zip(*(np.split(array, groups) for array in arrays), strict=True)))
    counts = count_unbatched(graph, [array.shape for array in arrays])
    return [
        [array[at, ...] if count else array for array, count in zip(arrays, counts, strict=True)]
        for at in range(max(count or 1 for count in counts))
    ]


def require_separate_rows(graph: Graph, paths: Sequence[Path], *, convert_floats: bool) -> None:
    """Refuse to take rows for samples if a few of them give other results together than apart."""
    if not graph.batched or graph.independent_rows or graph.state is not None:
        return
    with open_samples(graph, paths, convert_floats=convert_floats) as samples:
        rows = [] if samples.stacked else _telling_rows(graph, samples)
    if len(rows) < 2:
        return
    try:
        together = graph.run(_joined(rows), len(rows))
        apart = _joined([graph.run(row, 1) for row in rows])
    except Exception:  # Then only one reading can work, and the command itself shows which.
        return
    if all(map(_is_alike, together, apart)):
        return
    if all(map(_is_alike, together, graph.run(_joined(rows), len(rows)))):  # It is not random.
        raise ValidationError(
            f"{graph.name!r} gives other results for rows together than apart. Pass --no-batched "
            "if axis 0 is part of one input, such as its time, or --batched if it counts samples"
        )


def _telling_rows(graph: Graph, samples: Samples) -> list[list[Array]]:
    """The first few that differ, and some from all over: a recording may start with silence."""
    pieces = samples.read(max(1, _SEARCHED_AT_ONCE // samples.group_size))
    rows = itertools.chain.from_iterable(split_samples(graph, piece) for piece in pieces)
    chosen, stride = list(itertools.islice(rows, 2)), -(-samples.groups // _ROWS_TRIED)
    for index, row in enumerate(rows, 2):
        is_due = len(chosen) < _ROWS_TRIED or (samples.groups - 1 - index) % stride == 0
        if is_due and not all(map(np.array_equal, row, chosen[-1])):
            chosen.append(row)
    return chosen


def _joined(rows: Sequence[Any]) -> list[Array]:
    return [np.concatenate(arrays) for arrays in zip(*rows, strict=True)]


def _is_alike(one: Array, other: Array) -> bool:
    """Rounding depends a little on the other rows, above all in dynamic quantization."""
    if one.shape != other.shape or one.dtype.kind not in "iuf":
        return np.array_equal(one, other)
    values = np.where(np.isfinite(one), one, 0).astype(float)
    spreads, sizes = np.ptp(values, axis=0), np.abs(values).max(axis=0)
    noise = sizes / 10_000 + sizes.max(initial=0) / 10_000_000
    # A column that is mostly cut off at 0 shows too little of its spread to be judged by it.
    own_slack = np.where((values == 0).mean(axis=0) < 1 / 2, spreads / 4, np.inf)
    slack = np.minimum(own_slack, spreads.max(initial=0) / 10) + noise
    return np.allclose(one, other, rtol=0, atol=slack, equal_nan=True)


def _names(inputs: Sequence[TensorInfo]) -> str:
    return ", ".join(info.name for info in inputs)


def _pick(
    path: Path,
    arrays: Mapping[str, StoredArray],
    inputs: Sequence[TensorInfo],
    aliases: Mapping[str, str],
    first: int,
) -> list[StoredArray]:
    numbers = range(first, first + len(inputs))
    names = [info.name for info in inputs]
    spellings = [
        names,
        [aliases.get(name, name) for name in names],
        [f"input_{n}" for n in numbers],
    ]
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
    extra = len(shape) - len(sample)
    leading, rest = shape[:extra], shape[extra:]
    if (
        0 <= extra <= 2
        and all(wanted in (None, size) for wanted, size in zip(sample, rest, strict=True))
        and (leading[1] == step if extra == 2 else step and math.prod(leading) % step == 0)
    ):
        return (step, *rest)
    is_resized = extra == 1 and len(sample) > 1 and list(rest) != sample
    expected = ", ".join(["N" if step == 1 else f"{step}N", *map(str, sample)])
    raise ValidationError(
        f"{stored.label}: expected shape ({expected}) for input {declared.name}, got {shape}"
        + (". If the file leaves those sizes free, pass --input-shape" if is_resized else "")
    )
