"""Reading batch sizes and times from a CSV file, as people save their own measurements."""

import re
import reprlib
from collections.abc import Iterable
from typing import NamedTuple, NoReturn

from mldev.arguments import as_seconds
from mldev.errors import ValidationError
from mldev.timing.csv_rows import UNIT_WORDS

_UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_BATCHES = re.compile(r"((nb|num|n|number of) )?batch(es)?( ?(size|count))?s?( n)?|bs|n")
_TIME = re.compile(r"\b(time|latency|duration|elapsed|mean|avg|average|median|p\d+)\b")
_MEAN = re.compile(r"\b(mean|avg|average)\b")
_NOT_A_RUN_TIME = re.compile(
    r"\bper (?!batch|run|call|iter)|\b(throughput|std|stdev|stddev|sd|deviation|error|timestamp)\b"
)
_COUNTER = re.compile(r"(run|trial|iter|iteration|rep|repeat|sample|index|id|no)?( id| no)?")
_QUANTITY = re.compile(r"([-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?)\s*([^\W\d]*)")
_GROUPED = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_MAX_CELL = 200


class Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    def refuse(self, reason: str) -> NoReturn:
        raise ValidationError(f"line {self.line}: {reason}")


def read_samples(
    lines: Iterable[tuple[int, list[str]]], unit: str | None, column: str | None
) -> dict[int, list[float]]:
    """The seconds measured at each batch count."""
    if unit is not None and _unit_in(_words(str(unit))) is None:
        raise ValidationError(f"unit: expected one of {', '.join(_UNITS)}, got {unit!r}")
    header, rows = _split_header([Row(*line) for line in lines])
    names = [_words(cell) for cell in header.cells]
    batch_index = next(i for i, name in enumerate(names) if _BATCHES.fullmatch(name))
    time_index = _time_column(header, names, batch_index, column)
    # What has no number where the table has them is a note, or the header again.
    rows = [row for row in rows if row.cell(time_index) or _is_number(row.cell(batch_index))]
    rows = [row for row in rows if not _names_batches(row.cell(batch_index))]
    if not rows:
        header.refuse("expected rows of times below this header, got none")

    column_units = {_unit_in(names[time_index]), unit and _unit_in(_words(unit))} - {None}
    if len(column_units) > 1:
        header.refuse(f"{header.cells[time_index]!r} contradicts unit={unit!r}")
    column_unit = next(iter(column_units), None)
    decimal_mark = _decimal_mark(rows, time_index)
    settings = [
        index
        for index, name in enumerate(names)
        if index not in (batch_index, time_index) and not _may_vary(name)
    ]
    samples: dict[int, list[float]] = {}
    first_rows: dict[int, Row] = {}
    for row in rows:
        if any(row.cells[len(names) :]):
            row.refuse(f"expected {len(names)} cells, got {len(row.cells)}; quote decimal commas")
        batches = _batches(row, batch_index)
        first = first_rows.setdefault(batches, row)
        for index in settings:
            if row.cell(index) != first.cell(index):
                row.refuse(
                    f"line {first.line} has batch size {batches} too, with another "
                    f"{header.cells[index]!r}; keep the rows of one model and one setting"
                )
        samples.setdefault(batches, []).append(_seconds(row, time_index, decimal_mark, column_unit))
    return samples


def _words(heading: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", heading[:_MAX_CELL])
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold().replace("/", " per ")))


def _unit_in(words: str) -> str | None:
    found = (u for u, forms in UNIT_WORDS.items() if re.search(rf"(?<!per )\b({forms})\b", words))
    return next(found, None)


def _is_number(cell: str) -> bool:
    return _QUANTITY.fullmatch(cell[:_MAX_CELL]) is not None


def _may_vary(name: str) -> bool:
    """Whether a column may differ between two measurements of the same thing."""
    return any(
        (_COUNTER.fullmatch(name), _TIME.search(name), _NOT_A_RUN_TIME.search(name), _unit_in(name))
    )


def _split_header(rows: list[Row]) -> tuple[Row, list[Row]]:
    for position, row in enumerate(rows):
        filled = [cell for cell in row.cells if cell]
        if len(filled) < 2:
            continue
        if any(map(_names_batches, filled)):
            if all(map(_is_number, filled[1:])):
                row.refuse("expected batch sizes down a column, got them along a row; transpose it")
            return _join_units_row(row, rows[position + 1 :])
        if all(map(_is_number, filled)):
            if len(filled) == 2 and (position == 0 or sum(map(bool, rows[position - 1].cells)) < 2):
                return Row(row.line, ["batches", "time"]), rows[position:]
            row.refuse("expected a header such as 'batch size,time (ms)' above this row")
    raise ValidationError("expected a header such as 'batch size,time (ms)' and rows below it")


def _join_units_row(header: Row, below: list[Row]) -> tuple[Row, list[Row]]:
    if not below or any(map(_is_number, below[0].cells)) or not any(map(_is_unit, below[0].cells)):
        return header, below
    cells = [
        cell if _names_batches(cell) else f"{cell} {below[0].cell(index)}".strip()
        for index, cell in enumerate(header.cells)
    ]
    return Row(header.line, cells), below[1:]


def _names_batches(cell: str) -> bool:
    return _BATCHES.fullmatch(_words(cell)) is not None


def _is_unit(cell: str) -> bool:
    return " " not in _words(cell) and _unit_in(_words(cell)) is not None


def _time_column(header: Row, names: list[str], batch_index: int, column: str | None) -> int:
    others = [index for index in range(len(names)) if index != batch_index]
    if sum(bool(_BATCHES.fullmatch(name)) for name in names) > 1:
        header.refuse(f"expected one column of batch sizes, got {reprlib.repr(header.cells)}")
    if column is not None:
        wanted = _words(str(column))
        found = [index for index in others if names[index] == wanted]
        found = found or [index for index in others if f" {wanted} " in f" {names[index]} "]
    else:
        found = [
            index
            for index in others
            if (_TIME.search(names[index]) or _unit_in(names[index]))
            and not _NOT_A_RUN_TIME.search(names[index])
        ]
        if len(found) > 1:
            found = [index for index in found if _MEAN.search(names[index])] or found
    if len(found) != 1:
        wanted = "one column with the time of a whole batch" if column is None else repr(column)
        choices = reprlib.repr([header.cells[index] for index in found or others])
        header.refuse(f"expected {wanted}, got {choices}; choose one with column=")
    return found[0]


def _batches(row: Row, index: int) -> int:
    cell = row.cell(index)
    whole = re.fullmatch(r"\+?(\d{1,9}|\d{1,3}(?:[,' \xa0]\d{3}){1,2})(?:[.,]0{1,2})?", cell)
    batches = int(re.sub(r"\D", "", whole[1])) if whole else 0
    if batches < 1:
        row.refuse(f"expected a whole batch size of 1 or more, got {reprlib.repr(cell)}")
    return batches


def _quantity(row: Row, index: int) -> tuple[str, str]:
    """A cell's number, less any spaces between its thousands, and the unit after it."""
    cell = row.cell(index)
    match = len(cell) < _MAX_CELL and _QUANTITY.fullmatch(
        re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", cell)
    )
    if not match or (match[2] and not _is_unit(match[2])):
        row.refuse(f"expected a time such as 1.5 or 1.5 ms, got {reprlib.repr(cell)}")
    return match[1], match[2]


def _decimal_mark(rows: list[Row], index: int) -> str:
    """The decimal mark that the column's numbers prove, since 1,234 alone proves nothing."""
    proven: dict[str, Row] = {}
    doubtful = None
    numbers = [_quantity(row, index)[0] for row in rows]
    # Beside 900, the point in 1.200 may group thousands too.
    has_hundreds = any(re.fullmatch(r"\d{3}", number) for number in numbers)
    for row, number in zip(rows, numbers, strict=True):
        if _GROUPED.fullmatch(number):
            doubtful = doubtful or (row if "," in number or has_hundreds else None)
        elif marks := re.findall("[.,]", number):
            proven.setdefault(marks[-1], row)
    if len(proven) > 1:
        proven[","].refuse(f"a decimal comma here, but a point in line {proven['.'].line}")
    if doubtful and not proven:
        cell = doubtful.cell(index)
        mark = "comma" if "," in cell else "point"
        doubtful.refuse(
            f"the {mark} in {cell!r} may mark decimals or thousands; "
            "write times with a decimal point and no thousands separator"
        )
    return next(iter(proven), ".")


def _seconds(row: Row, index: int, decimal_mark: str, column_unit: str | None) -> float:
    number, own_unit = _quantity(row, index)
    unit = _unit_in(_words(own_unit)) if own_unit else column_unit
    if unit is None:
        row.refuse(
            f"the time {number} has no unit; write one in the header, as in 'time (ms)', "
            "or pass unit="
        )
    whole, _, fraction = number.partition(decimal_mark)
    try:
        value = float(
            f"{re.sub('[.,]', '', whole) if _GROUPED.fullmatch(whole) else whole}"
            f"{'.' + fraction if fraction else ''}"
        )
    except ValueError:
        row.refuse(f"expected a time such as 1.5 or 1.5 ms, got {row.cell(index)!r}")
    return as_seconds(value / _UNITS[unit], f"line {row.line}")
