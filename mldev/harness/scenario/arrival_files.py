"""Reading arrival times from a CSV file, as spreadsheets and logs save them."""

# ruff: noqa: RUF009 - the helpers in `fields` return attrs fields, not shared defaults.

import array
import datetime
import decimal
import itertools
import os
import re
import reprlib
from collections.abc import Iterator
from typing import TypeAlias

import attrs
import numpy as np

from mldev.errors import ValidationError
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrivals import Log, Replay
from mldev.harness.scenario.fields import NS
from mldev.timing.csv_rows import UNIT_WORDS, read_text, split_rows

MAX_BYTES = 256 << 20

_Row: TypeAlias = tuple[int, list[str]]

_UNITS = {
    "d": 86_400 * NS,
    "h": 3600 * NS,
    "min": 60 * NS,
    "s": NS,
    "ms": 1_000_000,
    "us": 1000,
    "ns": 1,
}
_UNIT_WORDS = {"d": "days", "h": "h|hrs?|hours?", "min": "mins?|minutes?"} | UNIT_WORDS
# A heading names the arrival time if it has one of these words, and no others but the harmless.
# "response time" does not.
_TIME_WORDS = {"t", "ts", "time", "times", "timestamp", "timestamps", "datetime", "arrival"}
_HARMLESS_WORDS = {"request", "start", "date", "stamp", "utc", "epoch", "unix", "in"}
_GAP_WORDS = {"gap", "gaps", "interval", "intervals", "delta", "inter", "interarrival"}
_DURATION_WORDS = {"latency", "duration", "response"}
_MAX_TITLE_ROWS = 50
_NUMBER = re.compile(r"[-+]?(\d{1,30}([.,]\d{0,60})?|\.\d{1,60})([eE][-+]?\d{1,2})?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_ISO_TIME = re.compile(r"\d{4}-?\d\d-?\d\d[Tt ]\d\d:?\d\d")
# A row that holds a time in any spelling is data, so a bad first row is not taken for a title.
_LIKE_A_TIME = re.compile(r"\W?\d[\d\W_Tt]*([a-zA-Z]{1,3}|[eE][-+]?\d+)?|nan|inf", re.IGNORECASE)
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
# In seconds this is the year 5138, so a larger number is in another unit.
_MAX_PLAIN_SECONDS = 10**11


@attrs.frozen
class ArrivalFile:
    """Where a file's times are and what they mean. `column` is a heading, or counts from 1."""

    path: str | os.PathLike[str] = fields.instance(str | os.PathLike, "a path")
    column: str | int | None = fields.instance(str | int, "a heading or a number", None)
    unit: str | None = fields.choice(_UNITS, None)
    origin: float | datetime.datetime | str | None = fields.instance(
        int | float | datetime.datetime | str, "a time", None
    )
    speed: float = 1.0

    def read(self) -> Replay:
        """The file's arrivals, counted from `origin`, or else from the earliest."""
        text = read_text(self.path, MAX_BYTES)
        # Counted first, so that a file past the limit is refused before any row is parsed.
        if text.count("\n") > fields.MAX_ARRIVALS + _MAX_TITLE_ROWS:
            raise ValidationError(f"{self.path}: above the limit of {fields.MAX_ARRIVALS:,} rows")
        header, rows = self._split_header(split_rows(text, self.path))
        header = header or self._commented_header(text)
        first_row = next(rows)
        index = self._find_column(header, first_row)
        heading = header[index] if index < len(header) else ""
        if self.column is None:
            self._check_found(heading, first_row, index)
        parser = _TimeParser(self.unit or _unit_in(heading))
        width = len(header or first_row[1])
        # Offsets from the first time are exact in 64 bits, where epoch seconds as floats are not.
        offsets, first = array.array("q"), None
        for line, cells in itertools.chain([first_row], rows):
            try:
                if len(cells) > width and any(cells[width:]):
                    raise ValueError(
                        f"{len(cells)} cells, where the top row has {width}; write decimals with "
                        "a point, and quote text that holds a comma"
                    )
                time = parser.parse(cells[index] if index < len(cells) else "")
                first = time if first is None else first
                if abs(time - first) > fields.MAX_SECONDS * NS:
                    raise ValueError(f"{cells[index]} is over 366 days from the first row's time")
            except ValueError as error:
                raise ValidationError(f"{self.path}, line {line}: {error}") from None
            offsets.append(time - first)
        times = np.frombuffer(offsets, np.int64)
        start = int(times.min())
        if self.origin is not None and first is not None:
            start = self._parse_origin(parser, first + start) - first
        unit = (
            None if _ISO_TIME.match(first_row[1][index]) else self.unit or _unit_in(heading) or "s"
        )
        log = Log(path=os.fspath(self.path), rows=times.size, column=heading, unit=unit)
        return Replay((times - start) / NS, self.speed, log=log)

    def _parse_origin(self, parser: "_TimeParser", earliest: int) -> int:
        try:
            origin = parser.parse(str(self.origin))
        except ValueError as error:
            raise ValidationError(f"origin: {error}") from None
        if not 0 <= earliest - origin <= fields.MAX_SECONDS * NS:
            raise fields.expected("origin", "a time up to 366 days before the first", self.origin)
        return origin

    def _split_header(self, rows: Iterator[_Row]) -> tuple[list[str], Iterator[_Row]]:
        """Return the headings, which are none if data comes first, and the rows of data."""
        top = list(itertools.islice(rows, _MAX_TITLE_ROWS))
        is_data = [any(map(_LIKE_A_TIME.fullmatch, cells)) for _, cells in top]
        # Rows of metadata above a header may hold numbers, so look for a known heading first.
        headers = [
            at
            for at, (_, cells) in enumerate(top[:-1])
            if not is_data[at]
            and self._named_columns(cells)
            and (is_data[at + 1] or not any(is_data[:at]))
        ]
        if not any(is_data):
            where = f", line {top[-1][0]}" if top else ""
            raise ValidationError(f"{self.path}{where}: expected seconds or ISO times, found none")
        first = headers[0] + 1 if headers else is_data.index(True)
        header = top[first - 1][1] if first else []
        return header, itertools.chain(top[first:], rows)

    def _commented_header(self, text: str) -> list[str]:
        """NumPy's `savetxt` writes the headings, and so their units, as a comment."""
        comment = re.match(r"#(.*)", text)
        rows = split_rows(comment[1], self.path) if comment else ()
        return next((cells for _, cells in rows if self._named_columns(cells)), [])

    def _check_found(self, heading: str, first_row: _Row, index: int) -> None:
        """Refuse a column that nobody chose, if it may hold something else."""
        words, (line, cells) = set(_words(heading)), first_row
        if words & _GAP_WORDS:
            raise ValidationError(
                f"{self.path}: {heading!r} looks like gaps between arrivals; give their running sum"
            )
        if words & _DURATION_WORDS:
            raise ValidationError(
                f"{self.path}: {heading!r} looks like how long requests took, not when they came; "
                "set column to use it all the same"
            )
        if re.search(r":\d\d,\d{3} ", ",".join(cells[index : index + 2])):
            raise ValidationError(
                f"{self.path}, line {line}: {reprlib.repr(cells[index + 1])} may start with the "
                "time's milliseconds; write them after a point, or set column if it does not"
            )

    def _named_columns(self, header: list[str]) -> list[int]:
        if isinstance(self.column, str):
            wanted = _words(self.column)
            return [index for index, cell in enumerate(header) if _words(cell) == wanted]
        return [index for index, cell in enumerate(header) if _names_the_time(cell)]

    def _find_column(self, header: list[str], first_row: _Row) -> int:
        line, cells = first_row
        if isinstance(self.column, int):
            if isinstance(self.column, bool) or not 1 <= self.column <= len(cells):
                raise fields.expected("column", f"1 to {len(cells)}, or a heading", self.column)
            return self.column - 1
        candidates = self._named_columns(header)
        filled = [index for index, cell in enumerate(cells) if cell]
        dates = [index for index in filled if _ISO_TIME.match(cells[index])]
        if self.column is None and candidates and not set(candidates) & set(dates):
            candidates += dates  # Beside a date, a number called "time" may be a latency.
        elif self.column is None and not candidates:
            # Python's logging writes 09:30:00,250, which splits into a time and its milliseconds.
            is_split = re.search(r":\d\d,\d{3}\b", ",".join(cells)) and len(header) < len(cells)
            candidates = filled if is_split or not dates else dates
        if len(candidates) == 1:
            return candidates[0]
        if self.column is not None and not candidates and header:
            hint = fields.nearest(self.column, header)
            raise ValidationError(f"column: {self.path} has no heading {self.column!r}; {hint}")
        raise ValidationError(
            f"{self.path}, line {line}: cannot tell which of {reprlib.repr(header or cells)} is "
            "the arrival time; set column to its heading, or to its number counted from 1"
        )


def _words(heading: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).casefold())


def _names_the_time(heading: str) -> bool:
    words = {word for word in _words(heading) if _unit_in(word) is None}
    if words == {"request", "time"}:  # In nginx's logs, it is how long the request took.
        return False
    return bool(words & _TIME_WORDS) and words <= _TIME_WORDS | _HARMLESS_WORDS


def _unit_in(heading: str) -> str | None:
    words = " ".join(_words(heading))
    return next(
        (u for u, forms in _UNIT_WORDS.items() if re.search(rf"\b({forms})\b", words)), None
    )


class _TimeParser:
    """Turns one column's cells into nanoseconds. They must all be written in the same form."""

    def __init__(self, unit: str | None) -> None:
        self._unit = unit
        self._form: str | None = None
        self._mark: str | None = None

    def parse(self, cell: str) -> int:
        if _NUMBER.fullmatch(cell):
            form, time = "a number", self._number(cell)
        elif _ISO_TIME.match(cell):
            form, time = self._iso(cell)
        else:
            raise ValueError(
                "expected a number such as 1.25, or an ISO time such as 2024-05-17T09:30:00.250, "
                f"got {reprlib.repr(cell)}"
            )
        if form != self._form:
            if self._form is not None:
                raise ValueError(f"expected {self._form} like the first row, got {form}: {cell}")
            self._form = form
        return time

    def _number(self, cell: str) -> int:
        if self._mark is None or self._mark not in cell:
            self._note_mark(cell)
        value = decimal.Decimal(cell.replace(",", "."))
        if self._unit is None and abs(value) >= _MAX_PLAIN_SECONDS:
            raise ValueError(f'{cell} is too large for seconds; set unit to "ms", "us" or "ns"')
        return round(value * _UNITS[self._unit or "s"])

    def _note_mark(self, cell: str) -> None:
        """A column has one decimal mark. A comma is one only if it cannot be grouping thousands."""
        mark = "," if "," in cell else "." if "." in cell else None
        if mark and (self._mark or _THOUSANDS.fullmatch(cell)):
            raise ValueError(f"{cell} is ambiguous; write decimals with a point, and no thousands")
        self._mark = self._mark or mark

    @staticmethod
    def _iso(cell: str) -> tuple[str, int]:
        try:
            moment = datetime.datetime.fromisoformat(cell.upper())
        except ValueError:
            raise ValueError(f"{reprlib.repr(cell)} is not a valid ISO time") from None
        offset = moment.utcoffset()
        since = moment.replace(tzinfo=None) - _EPOCH - (offset or datetime.timedelta())
        form = "a time without a UTC offset" if offset is None else "a time with a UTC offset"
        return form, since // _MICROSECOND * 1000
