"""Reading a log of requests, or of counts of them, as a `Replay`."""

# ruff: noqa: RUF009 - the helpers in `fields` return attrs fields, not shared defaults.

import datetime
import decimal
import functools
import itertools
import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from mldev.errors import ValidationError
from mldev.files.columns import Column
from mldev.files.tables import NS_PER_UNIT, TableReader, open_text, read_table, unit_in, words
from mldev.harness.scenario import counts, fields, scatter
from mldev.harness.scenario.arrivals import Log, Replay
from mldev.harness.scenario.stamps import DATE_ORDERS, epoch_unit, is_date, stamps_like
from mldev.tensor import Array

MAX_BYTES = 2 << 30

# A running total may be far above the ops in the file. A float still holds this one exactly.
_HIGHEST_COUNT = 10**15
_NO_TIME = frozenset(("", "-", "None", "null", "NULL", "nan", "NaN", "NaT", "n/a", "N/A"))
# A heading names the arrival time if it has one of these words, and no others but the harmless.
# "response time" does not.
_TIME_WORDS = {"t", "ts", "time", "times", "timestamp", "timestamps", "datetime", "arrival"}
_HARMLESS_WORDS = {"request", "start", "date", "stamp", "utc", "epoch", "unix", "in"}
_NOT_ARRIVALS = {
    r"\b(gaps?|intervals?|delta|inter|interarrival)\b": "gaps between arrivals; give their sums",
    r"\b(latency|duration|response)\b": "how long requests took; set column to use it anyway",
}


def _as_where(where: Any, name: str) -> dict[str, str | float]:
    pairs = where.items() if isinstance(where, Mapping) else [(None, None)]
    if not all(
        isinstance(key, str) and isinstance(value, str | int | float) for key, value in pairs
    ):
        raise fields.expected(
            name, 'headings with one value each, as in { Model = "large" }', where
        )
    return dict(where)


def _as_path(path: Any, name: str) -> str:
    if not isinstance(path, str | os.PathLike):
        raise fields.expected(name, "a path", path)
    return os.fsdecode(path)


def _column_field() -> Any:
    return fields.instance(str | int, "a heading or a number", None)


@attrs.frozen
class ArrivalFile:
    """A log in CSV or JSON Lines, gzipped or not, and how to read it.

    A column is named by its heading, or by its number from 1. `column` has the times, in `unit`
    if they are numbers. `length_column` has each op's length. `count_column` has the ops that a
    row stands for, and False means one. With `running_total` it has all the ops so far.
    A row lasts `period` seconds. A rate counts for `count_per` seconds.
    `where` keeps the rows whose cells have those values.
    Rows that share a time stamp are spread over its last digit, unless `scatter` is False.
    `date_order` settles dates such as 01/02/2024: it is "dmy", "mdy" or "ymd".
    """

    path: str | os.PathLike[str] = fields.converted(_as_path, attrs.NOTHING)
    column: str | int | None = _column_field()
    unit: str | None = fields.choice(NS_PER_UNIT, None)
    origin: float | datetime.datetime | str | None = fields.converted(lambda t, _: str(t), None)
    speed: float = 1.0
    length_column: str | int | None = _column_field()
    count_column: str | int | None = _column_field()
    where: Mapping[str, str | float] | None = fields.converted(_as_where, None, hash=False)
    scatter: bool = fields.instance(bool, "true or false", True)
    date_order: str | None = fields.choice(DATE_ORDERS, None)
    running_total: bool | None = fields.instance(bool, "true or false", None)
    period: float | None = fields.seconds(None)
    count_per: float | None = fields.seconds(None, positive=True)

    def __attrs_post_init__(self) -> None:
        for key in "running_total", "period", "count_per":
            if getattr(self, key) and not self.count_column:
                raise ValidationError(f"{key}: set count_column to the column that it describes")
        if self.running_total and (self.period or self.count_per):
            raise ValidationError("running_total: a counter has no period or count_per")

    def read(self) -> Replay:
        """The file's arrivals, counted from `origin`, or else from its earliest row."""
        with open_text(self.path, MAX_BYTES, fields.MAX_ARRIVALS) as text:
            table = read_table(text, self._is_time_heading)
            time_index = self._time_column(table)
            heading, details = table.headings[time_index], _Details(self, table)
            used = {time_index, *details.indices}
            parts = (details.add(columns, time_index) for columns in table.columns(used))
            parts = (part for part in parts if part.cells)
            top = next(parts, None)
            if top is None:
                raise ValidationError(f"where: no row has {self.where}")
            stamps = stamps_like(heading, top.cells[0], self.unit, self.date_order)
            for part in itertools.chain([top], parts):
                stamps.add(part)
            times = stamps.finish(None if self.origin is None else str(self.origin))
            kept, lengths, values = details.finish()
            if self.count_column is None:
                counts.refuse_counts(table, used, times[kept])
            elif details.count_per and self.period is None:
                counts.refuse_turns(table, used, times, kept)
            if values is None:
                tick = stamps.resolution(times) if self.scatter else 0
                times, drawn = scatter.shared_stamps(times, kept, tick)
                if drawn and stamps.unit and stamps.tick > NS_PER_UNIT[stamps.unit]:
                    raise ValidationError(
                        f"times such as {top.cells[0]} have lost their last digits, as in "
                        "a spreadsheet; export the log again, or set scatter to false"
                    )
            else:
                times, ops = self._counted(details, times, kept, values)
                lengths = None if lengths is None else lengths.repeat(ops)
                drawn = times.size * self.scatter
            rows = int(kept.sum())
            log = Log(file=self, rows=rows, column=heading, unit=stamps.unit, scattered=drawn)
        times = times / fields.NS
        return Replay(times, self.speed, lengths=lengths, log=log)

    def _counted(
        self, details: "_Details", times: Array, kept: Array, values: Array
    ) -> tuple[Array, Array]:
        """The times of the ops in a log of counts, and how many each kept row has."""
        if self.running_total or not counts.seconds_counted(details.counted):
            values = counts.of_each_row(details.counted, times[kept], values, self.running_total)
        if not (self.running_total or details.count_per):
            counts.refuse_rates(details.counted, values)
        if self.scatter or details.count_per:
            periods = counts.row_periods(times, kept, 0 if self.running_total else self.period)
        if details.count_per:
            values = values * (periods / fields.to_ns(details.count_per))
        ops = counts.whole_ops(values)
        if self.scatter:
            return scatter.counted_rows(times, kept, ops, periods), ops
        return times[kept].repeat(ops), ops

    def _is_time_heading(self, heading: str) -> bool:
        if isinstance(self.column, str):
            return _is_same(heading, self.column)
        found = {word for word in words(heading).split() if unit_in(word) is None}
        if found == {"request", "time"}:  # In nginx's logs, it is how long the request took.
            return False
        return bool(found & _TIME_WORDS) and found <= _TIME_WORDS | _HARMLESS_WORDS

    def _time_column(self, table: TableReader) -> int:
        if self.column is not None:
            return _find(table, "column", self.column)
        named = [i for i, heading in enumerate(table.headings) if self._is_time_heading(heading)]
        dates = [index for index, cell in enumerate(table.first_row) if is_date(cell)]
        epochs = [
            index
            for index, cell in enumerate(table.first_row)
            if epoch_unit(cell) and not words(table.headings[index]).endswith("id")
        ]
        # Beside a date or an epoch time, a number called "time" may be a latency.
        found = named if {*named} & {*dates, *epochs} else named + dates + (named and epochs)
        found = found or [index for index, cell in enumerate(table.first_row) if cell]
        if len(found) != 1:
            choices = table.headings if any(table.headings) else table.first_row
            choices = [each[:80] for each in choices[:100]]
            raise ValidationError(
                f"line {table.first_line}: cannot tell which of {choices} is the arrival time; "
                "set column to its heading, or to its number counted from 1"
            )
        # Python's logging writes 09:30:00,250, which splits into a time and its milliseconds.
        split = r":\d\d\n\d{3} " if any(table.headings) else r":\d\d\n\d{3}\b"
        if re.search(split, "\n".join(pair := table.first_row[found[0] :][:2])):
            raise ValidationError(
                f"line {table.first_line}: {reprlib.repr(pair[1])} may start with the time's "
                "milliseconds; write them after a point, or set column if it does not"
            )
        heading = table.headings[found[0]]
        for pattern, looks in _NOT_ARRIVALS.items():
            if re.search(pattern, words(heading)):
                raise ValidationError(f"{heading!r} looks like {looks}")
        return found[0]


def _is_same(heading: str, other: str) -> bool:
    """Whatever the case and punctuation. "INPUTTOKENS" no longer shows where its words part."""
    return words(heading).replace(" ", "") == words(other).replace(" ", "")


def _find(table: TableReader, key: str, column: str | int) -> int:
    if isinstance(column, int):
        return fields.as_count(column, key, 1, len(table.headings)) - 1
    is_at_top = any(_is_same(each, column) for each in table.headings)
    headings = table.headings if is_at_top else table.all_headings()
    found = [index for index, each in enumerate(headings) if each == column]
    found = found or [index for index, each in enumerate(headings) if _is_same(each, column)]
    if not found:
        hint = fields.nearest(column, headings)
        raise ValidationError(f"{key}: there is no heading {column!r}; {hint}")
    if len(found) > 1:
        raise ValidationError(f"{key}: several columns are headed {column!r}; give its number")
    return found[0]


class _Details:
    """Gathers what rows say besides their times: which are kept, their lengths and their counts."""

    def __init__(self, file: ArrivalFile, table: TableReader) -> None:
        self._where = file.where or {}
        self._tests = [
            (_find(table, "where", heading), _equals(value))
            for heading, value in self._where.items()
        ]
        named = {"length": file.length_column, "count": file.count_column}
        self._numbers = {
            what: _find(table, f"{what}_column", column)
            for what, column in named.items()
            if column is not None and column is not False
        }
        self.indices = {*(index for index, _ in self._tests), *self._numbers.values()}
        self._parts: dict[str, list[Array]] = {what: [] for what in ("kept", *self._numbers)}
        self.counted = table.headings[self._numbers["count"]] if "count" in self._numbers else ""
        named_per = None if file.running_total else counts.seconds_counted(self.counted)
        self.count_per = file.count_per or named_per
        # A rate has decimals. Where commas part the cells, 1.250 is taken to have them.
        self._doubtful = ".," if table.separator != "," else "" if self.count_per else "."

    def add(self, columns: dict[int, Column], time_index: int) -> Column:
        """Returns the times. A row that `where` drops need not have one."""
        times = columns[time_index]
        kept = np.ones(len(times.cells), bool)
        for index, equals in self._tests:
            kept &= list(map(equals, columns[index].cells))
        for what, index in self._numbers.items():
            column = columns[index].only(kept)
            self._parts[what].append(
                column.amounts(
                    "a count from 0 to 1e+15, with no unit", _HIGHEST_COUNT, self._doubtful
                )
                if what == "count"
                else column.whole_numbers(what, 0)
            )
        if not kept.all() and not _NO_TIME.isdisjoint(times.cells):
            is_timed = kept | [cell not in _NO_TIME for cell in times.cells]
            times, kept = times.only(is_timed), kept[is_timed]
        self._parts["kept"].append(kept)
        return times

    def finish(self) -> tuple[Array, Array | None, Array | None]:
        whole = {what: np.concatenate(self._parts.pop(what)) for what in list(self._parts)}
        if not whole["kept"].any():
            raise ValidationError(f"where: no row has {self._where}")
        return whole["kept"], whole.get("length"), whole.get("count")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def _equals(value: str | float) -> Callable[[str], bool]:
    """A test of cells. Text is equal in any letter case, and a number in any spelling."""
    wanted = _folded(str(value).strip())
    is_number = not isinstance(value, str | bool)

    @functools.lru_cache(1024)
    def equals(cell: str) -> bool:
        try:
            return (
                decimal.Decimal(cell) == decimal.Decimal(wanted)
                if is_number
                else _folded(cell) == wanted
            )
        except decimal.InvalidOperation:
            return False

    return equals
