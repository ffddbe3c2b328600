"""Reading batch sizes and times from a table of somebody's own measurements."""

import re
from typing import NamedTuple, TextIO

from mldev.arguments import MAX_SECONDS, NS_PER_SECOND
from mldev.errors import ValidationError
from mldev.files.columns import Column
from mldev.files.tables import MAX_CELLS, NS_PER_UNIT, is_data, read_table, unit_in, words

_UNITS = ("s", "ms", "us", "ns")
_BATCHES = re.compile(r"((nb|num|n|number of) )?batch(es)?( ?(size|count))?s?( n)?|bs|n")
_TIME = re.compile(r"\b(time|latency|duration|elapsed)\b")
_MEAN = re.compile(r"\b(mean|avg|average)\b")
# A run's time is known by these words and a unit. Any other word must be in every time's heading.
_PLAIN = re.compile(f"{_TIME.pattern}|{_MEAN.pattern}|total|inference|run|batch|call|iter|per|in")
_NOT_A_TIME = re.compile(
    r"\bper (?!batch|run|call|iter)|\b(throughput|std\w*|sd|sem|deviation|error|timestamp)\b"
    r"|\b(img|tok|req|\w+[a-rt-z]s) s(ec)?$"
)
_STATISTIC = (
    r"(t?p|q|perc\w*|pctl?|lat|latency) ?\d+|9\d+|\d+ ?(th|pc)|iqr|ci\d*|variance|jitter"
    r"|med(ian)?|m(in|ax)(imum)?|tail|peak|best|worst|(fast|s?low|high)est"
)
_NOT_A_RUN = re.compile(
    rf"\b({_STATISTIC}|pct|percentile|quantile|queue|wait)\b"
    r"|^(model )?(load|init|compil|build|warm|cold|first)"
)
_REPEATS = re.compile(
    r"((nb|num|n|number of) ?)?(run|trial|iter(ation)?|rep(eat|etition)?|call|loop|step|epoch)s"
    r"|(nb|num|n) ?iter|count|(nb|num|number of) (samples|batches).*"
)
_ONE_OF_MANY = re.compile(r"(?!.*\b(total|sum)\b).*(mean|avg|aver|latency|per )")
# Besides times, only these may differ between the runs of one measurement.
_MAY_VARY = re.compile(
    r"(run|trial|iter|iteration|rep|repeat|repetition|sample|index|id|no)?( id| idx| no| number)?"
    rf"|{_STATISTIC}|rate"
    r"|(.* )?(timestamp|std\w*|sd|deviation|error|throughput( .*)?|[fiqrst]ps|per s(ec|econd)?)"
)


class Measured(NamedTuple):
    """The seconds at each batch count, the heading of their column, and its unit if it has one."""

    samples: dict[int, list[float]]
    column: str
    unit: str | None


def read_samples(text: TextIO, unit: str | None, column: str | None) -> Measured:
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

    settings = [index for index, heading in enumerate(headings) if _is_a_setting(_name(heading))]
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
    return Measured(samples, headings[time_index], next(iter(units), None))


def _unit(text: str) -> str | None:
    return unit if (unit := unit_in(text)) in _UNITS else None


def _names_batches(heading: str) -> bool:
    return _BATCHES.fullmatch(words(heading)) is not None


def _name(heading: str) -> str:
    """Its words, even those that are run together, as in "maxlatency"."""
    return " ".join(re.sub("latency|time(?!out|s)", r" \g<0> ", words(heading)).split())


def _is_a_time(name: str) -> bool:
    return bool(_TIME.search(name) or _unit(name) or _MEAN.fullmatch(name))


def _is_a_setting(name: str) -> bool:
    is_limit = re.search("timeout|deadline|delay|max wait", name)
    return bool(is_limit) or not (_is_a_time(name) or _MAY_VARY.fullmatch(name))


def _run_times(names: dict[int, str]) -> list[int]:
    """The columns that may have the mean time of one run."""
    if {"percentile", "quantile"} & {*names.values()}:
        return []
    times = {i: n for i, n in names.items() if _is_a_time(n) and not _NOT_A_TIME.search(n)}
    found = [index for index, name in times.items() if not _NOT_A_RUN.search(name)]
    if any(map(_REPEATS.fullmatch, names.values())):  # Any other may be that of all the runs.
        found = [i for i in found if _ONE_OF_MANY.match(times[i])]
    odd = {i: {w for w in times[i].split() if not (_PLAIN.fullmatch(w) or _unit(w))} for i in times}
    plain = [i for i in found if all(odd[i] <= others for others in odd.values())]
    return [i for i in plain if _MEAN.search(times[i])] or (found if found == plain else [])


def _time_column(headings: list[str], batch_index: int, column: str | None) -> int:
    names = {index: _name(each) for index, each in enumerate(headings) if index != batch_index}
    if column is None:
        found = _run_times(names)
    else:
        wanted = _name(str(column))
        found = [index for index in names if names[index] == wanted]
        found = found or [index for index in names if f" {wanted} " in f" {names[index]} "]
    if len(found) != 1:
        wanted = (
            "one column with the mean time of a whole batch" if column is None else repr(column)
        )
        choices = [headings[index][:80] for index in found or names][:100]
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
