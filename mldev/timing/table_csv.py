"""Reading batch sizes and times from a table of somebody's own measurements."""

import re
import reprlib
from typing import TextIO

from mldev.arguments import MAX_SECONDS, NS_PER_SECOND
from mldev.errors import ValidationError
from mldev.files.columns import Column
from mldev.files.tables import MAX_CELLS, NS_PER_UNIT, is_data, read_table, unit_in, words

_UNITS = ("s", "ms", "us", "ns")
_BATCHES = re.compile(r"((nb|num|n|number of) )?batch(es)?( ?(size|count))?s?( n)?|bs|n")
_TIME = re.compile(r"\b(time|latency|duration|elapsed|mean|avg|average)\b")
_MEAN = re.compile(r"\b(mean|avg|average)\b")
_NOT_A_RUN_TIME = re.compile(
    r"\bper (?!batch|run|call|iter)|\b(throughput|std|stdev|stddev|sd|deviation|error|timestamp"
    r"|(t?p|q|perc|pctl?) ?\d+|lat(ency)? ?\d\d+|9\d+|\d+th|pct|percentile|quantile|med(ian)?"
    r"|m(in|ax)(imum)?|variance|tail|peak|best|worst|fastest|slowest|lowest|highest)\b"
    r"|^(model )?(load|init|compil|build|warm ?up|cold|first)\w* (\w+ )?(time|latency|[mun]?s)\b"
)
_REPEATS = re.compile(r"((nb|num|n|number of) )?(runs|trials|iters|iterations|reps|repeats|calls)")
_COUNTER = re.compile(r"(run|trial|iter|iteration|rep|repeat|sample|index|id|no)?( id| no)?")


def read_samples(text: TextIO, unit: str | None, column: str | None) -> dict[int, list[float]]:
    """The seconds measured at each batch count."""
    if unit is not None and _unit(str(unit)) is None:
        raise ValidationError(f"unit: expected one of {', '.join(_UNITS)}, got {unit!r}")
    table = read_table(text, _names_batches, min_cells=2)
    headings = table.all_headings()
    if not any(headings) and sum(map(bool, table.first_row)) == 2:
        names = iter(["batches", "time"])
        headings = [next(names) if cell else "" for cell in table.first_row]
    batch_indices = [index for index, heading in enumerate(headings) if _names_batches(heading)]
    if len(batch_indices) != 1:
        raise ValidationError(
            f"line {table.first_line}: expected a header such as 'batch size,time (ms)' above this "
            "row, with the batch sizes down one column"
        )
    batch_index = batch_indices[0]
    time_index = _time_column(headings, batch_index, column)
    if len(units := {_unit(headings[time_index]), _unit(str(unit))} - {None}) > 1:
        raise ValidationError(f"{headings[time_index]!r} contradicts unit={unit!r}")

    settings = [index for index, heading in enumerate(headings) if _is_a_setting(heading)]
    parts = []
    for part in table.columns({batch_index, time_index, *settings}):
        parts.append(part)
        if sum(len(each[time_index].cells) for each in parts) * len(headings) > MAX_CELLS:
            raise ValidationError(f"the table is above the limit of {MAX_CELLS:,} cells")
    lines = [line for part in parts for line in part[time_index].lines]
    columns = {i: Column(lines, [cell for part in parts for cell in part[i].cells]) for i in part}
    # What has no number where the table has them is a note.
    pairs = zip(columns[batch_index].cells, columns[time_index].cells, strict=True)
    keep = [bool(time) or is_data(batches) for batches, time in pairs]
    columns = {index: each.only(keep) for index, each in columns.items()}
    sizes = columns[batch_index].whole_numbers("batch size", 1).tolist()
    for index in set(settings) - {time_index, batch_index}:
        _check_one_setting(headings[index], columns[index], sizes)
    samples: dict[int, list[float]] = {}
    for size, seconds in zip(sizes, _seconds(columns[time_index], *units), strict=True):
        samples.setdefault(size, []).append(seconds)
    return samples


def _unit(text: str) -> str | None:
    return unit if (unit := unit_in(text)) in _UNITS else None


def _names_batches(heading: str) -> bool:
    return _BATCHES.fullmatch(words(heading)) is not None


def _is_a_time(heading: str) -> bool:
    return bool(_TIME.search(words(heading)) or _unit(heading))


def _is_a_setting(heading: str) -> bool:
    """Whether a column must not differ between two measurements of the same thing."""
    name = words(heading)
    return not (_is_a_time(heading) or _NOT_A_RUN_TIME.search(name) or _COUNTER.fullmatch(name))


def _time_column(headings: list[str], batch_index: int, column: str | None) -> int:
    names = {index: words(each) for index, each in enumerate(headings) if index != batch_index}
    if column is None:
        found = [i for i in names if _is_a_time(names[i]) and not _NOT_A_RUN_TIME.search(names[i])]
        if any(map(_REPEATS.fullmatch, names.values())):  # A total is then that of many runs.
            found = [index for index in found if "total" not in names[index].split()]
        found = [index for index in found if _MEAN.search(names[index])] or found
    else:
        wanted = words(str(column))
        found = [index for index in names if names[index] == wanted]
        found = found or [index for index in names if f" {wanted} " in f" {names[index]} "]
    if len(found) != 1:
        wanted = (
            "one column with the mean time of a whole batch" if column is None else repr(column)
        )
        choices = reprlib.repr([headings[index] for index in found or names])
        raise ValidationError(f"expected {wanted}, got {choices}; choose one with column=")
    return found[0]


def _check_one_setting(heading: str, column: Column, sizes: list[int]) -> None:
    first: dict[int, str] = {}
    column.require(
        [first.setdefault(n, cell) == cell for n, cell in zip(sizes, column.cells, strict=True)],
        f"the same {heading!r} as in earlier rows of this batch size, to measure one thing",
    )


def _seconds(column: Column, column_unit: str | None = None) -> list[float]:
    parts = [re.split(r"(?<=[\d.])\s*(?=[^\W\d]+$)", cell[:200]) for cell in column.cells]
    bare = Column(column.lines, [part[0] for part in parts])
    whole, fraction, _ = bare.numbers(bare.decimal_mark(), "a time such as 1.5 or 1.5 ms")
    units = [_unit(part[1]) if part[1:] else column_unit for part in parts]
    column.require(units, "a unit in the cell, in a heading such as 'time (ms)', or as unit=")
    seconds = [
        number / (NS_PER_SECOND / NS_PER_UNIT[str(unit)])
        for number, unit in zip((whole + fraction).tolist(), units, strict=True)
    ]
    column.require([0 <= each <= MAX_SECONDS for each in seconds], f"0 to {MAX_SECONDS:g} seconds")
    return seconds
