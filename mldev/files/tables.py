"""Reading a user's table, in CSV or JSON Lines and perhaps gzipped, some rows at a time."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import os
import re
import reprlib
import statistics
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO, TypeAlias

from mldev.errors import ValidationError
from mldev.files.cells import Column, is_data, same_heading, unit_in, words

MAX_LINE = 8 << 20
MAX_COLUMNS = 4096

_Row: TypeAlias = tuple[int, list[Any]]
# The header is looked for in this many rows.
_TOP = 50
# "#" alone heads a column of row numbers, and "#N/A" or "#REF!" is a spreadsheet's failed cell.
_COMMENT = re.compile(r"#(?!\s*$|N/A$|[A-Z/0]+[!?]$)")
_TOTAL = re.compile(r"(grand )?totals?:?|sum|average|mean", re.IGNORECASE)


@contextlib.contextmanager
def open_text(
    path: str | os.PathLike[str], max_bytes: int, max_rows: int | None = None
) -> Iterator[io.TextIOWrapper]:
    """Open a UTF-8 file, gzipped or not. A `ValidationError` in the block gets its name."""
    try:
        with open(path, "rb") as file:
            # A pipe cannot be read twice.
            data: Any = file if file.seekable() else io.BytesIO(file.read(max_bytes + 1))
            is_gzip = data.read(2) == b"\x1f\x8b"
            data.seek(0)
            data = gzip.open(data) if is_gzip else data  # noqa: SIM115
            with io.TextIOWrapper(data, "utf-8-sig") as text:
                _check_limits(text, data.tell, max_bytes, max_rows)
                text.seek(0)
                yield text
    except UnicodeDecodeError:
        raise ValidationError(f"{path}: expected UTF-8 text; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValidationError(f"{path}: not a whole gzip file: {error}") from None
    except ValidationError as error:
        raise ValidationError(f"{path}: {error}") from None


def _check_limits(
    text: io.TextIOWrapper, bytes_read: Callable[[], int], max_bytes: int, max_rows: int | None
) -> None:
    """A quick first pass, so that a file past a limit is refused before any row is parsed."""
    lines = 0
    while block := text.read(1 << 16) + text.readline(MAX_LINE):
        lines += block.count("\n")
        if bytes_read() > max_bytes:
            raise ValidationError(f"the file is above the limit of {max_bytes >> 20:,} MiB")
        if len(block) - block.rfind("\n", 0, -1) > MAX_LINE:
            raise ValidationError(f"a line is above the limit of {MAX_LINE >> 20} MiB")
        if max_rows and lines > max_rows + _TOP:
            raise ValidationError(f"the file is above the limit of {max_rows:,} rows")
        if "\0" in block:
            raise ValidationError("expected UTF-8 text, got NUL bytes; save it as UTF-8")


class TableReader:
    """The rows of a table, without titles, comments and empty rows.

    `is_known` tells the headings that the caller looks for, and so which row is the header.
    `headings` are empty if there is none. `first` is the first row of data, from `first_line`.
    """

    def __init__(self, text: TextIO, is_known: Callable[[str], object]) -> None:
        filled = (line for line in text if line.strip() and not line.startswith("#"))
        sample = [line.strip(" ") for line in itertools.islice(filled, 2 * _TOP)]
        text.seek(0)
        if re.match(r'(\[\s*)?\{\s*"', "".join(sample[:3])):
            self.headings, self._rows = _read_json_lines(text)
            self._as_text: Callable[[Any], str] = lambda value: str(value).strip()
        else:
            self.headings, self._rows = _read_csv(text, _separator(sample), is_known)
            self._as_text = str.strip
        if (first := next(self._rows, None)) is None:
            raise ValidationError("expected a header and rows of numbers or times, found none")
        self._rows = itertools.chain([first], self._rows)
        self.headings = self.headings or [""] * len(first[1])
        self.first_line, self.first = first[0], list(map(self._as_text, self._fit(*first)))

    def find(self, heading: str) -> list[int]:
        """The columns with this heading, whatever its case and punctuation."""
        exact = [index for index, each in enumerate(self.headings) if each == heading]
        return exact or [i for i, each in enumerate(self.headings) if same_heading(each, heading)]

    def columns(self, indices: Iterable[int], size: int) -> Iterator[dict[int, Column]]:
        """Yield these columns of `size` rows at a time."""
        width = len(self.headings)
        while True:
            # One flat list, since thousands of live rows would keep the garbage collector busy.
            lines, flat = [], []
            for line, cells in itertools.islice(self._rows, size):
                lines.append(line)
                flat += cells if len(cells) == width else self._fit(line, cells)
            if not lines:
                return
            label = flat[-width]
            if _TOTAL.fullmatch(str(label)) and flat[::width].count(label) == 1:
                raise ValidationError(f"line {lines[-1]}: {label!r} sums up other rows; remove it")
            yield {i: Column(lines, list(map(self._as_text, flat[i::width]))) for i in indices}

    def _fit(self, line: int, cells: list[Any]) -> list[Any]:
        width = len(self.headings)
        if "".join(cells[width:]).strip():
            raise ValidationError(
                f"line {line}: {len(cells)} cells, where the top row has {width}; write decimals "
                "with a point, and quote text that holds a comma"
            )
        return (cells + [""] * (width - len(cells)))[:width]


def _read_json_lines(lines: TextIO) -> tuple[list[str], Iterator[_Row]]:
    # Numbers stay text, since a float would lose digits of an epoch time.
    decode = json.JSONDecoder(parse_float=str, parse_int=str).raw_decode

    def read() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(map(str.strip, lines), 1):
            try:
                row, end = decode(line)
            except (ValueError, RecursionError):
                row = end = None
            if end == len(line) and type(row) is dict:
                yield number, row
            elif line:
                got = reprlib.repr(line)
                raise ValidationError(f"line {number}: expected one JSON object, got {got}")

    objects = read()
    top = list(itertools.islice(objects, _TOP))
    keys = list({key: None for _, row in top for key in row})
    _check_width(len(keys))
    rows, blanks = itertools.chain(top, objects), itertools.repeat("")
    return keys, ((number, list(map(row.get, keys, blanks))) for number, row in rows)


def _read_csv(
    text: TextIO, separator: str, is_known: Callable[[str], object]
) -> tuple[list[str], Iterator[_Row]]:
    first_line = text.readline()
    above: list[list[str]] = []
    blocks = _split(itertools.chain([first_line], text), separator, above)
    rows = itertools.chain.from_iterable(blocks)
    top = [(line, list(map(str.strip, cells))) for line, cells in itertools.islice(rows, _TOP)]
    _check_width(max((len(cells) for _, cells in top), default=0))
    headings, start = _find_header([cells for _, cells in top], is_known)
    if not headings and first_line.startswith("#"):  # As `numpy.savetxt` writes them.
        comment = [cell.strip(' "\n') for cell in first_line[1:].split(separator)[:MAX_COLUMNS]]
        headings = comment if any(map(is_known, comment)) else []
    # Files that were joined end to end repeat their header.
    above += [cells for _, cells in top[:start]]
    return headings, itertools.chain((row for row in top[start:] if row[1] not in above), rows)


def _check_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValidationError(f"{columns:,} columns are above the limit of {MAX_COLUMNS:,}")


def _separator(sample: list[str]) -> str:
    # csv.Sniffer takes the decimal commas of "1;0,5" for separators, and a title defeats it. Each
    # row votes for its first separator. A comma before a digit or a space may be part of a cell.
    firsts = (re.search(r"[;\t|]|,(?![\d ])", re.sub(r'"[^"]*"', "x", row)) for row in sample)
    return statistics.mode([first[0] if first else "," for first in firsts] or ",")


def _split(
    lines: Iterable[str], separator: str, skipped: list[list[str]]
) -> Iterator[Iterable[_Row]]:
    """Yield blocks of rows, but for empty ones, comments and those in `skipped`."""
    lines, again = itertools.tee(lines)
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        # Few enough rows that they are gone before the garbage collector looks at them.
        while rows := list(itertools.islice(reader, 256)):
            raw = list(itertools.islice(again, reader.line_num - line + 1))
            numbers = list(range(line, line + len(rows)))
            if len(raw) > len(rows):  # A cell spans lines, or a stray quote has swallowed rows.
                strict = csv.reader(raw, reader.dialect, strict=True)
                for index, _ in enumerate(strict):
                    numbers[index], line = line, numbers[0] + strict.line_num
            line = reader.line_num + 1
            texts = list(map(str.strip, map("".join, rows)))
            block = zip(numbers, rows, strict=True)
            # The first block is where the caller finds what to skip.
            is_plain = numbers[0] > 1 and min(texts) >= "$" and not any(r in rows for r in skipped)
            yield block if is_plain else (r for r in block if _is_row(r[1]) and r[1] not in skipped)
    except csv.Error as error:
        raise ValidationError(f"line {line} or later: {error}; check the quotes") from None


def _is_row(cells: list[str]) -> bool:
    return "".join(cells).strip() not in ("", "#") and not _COMMENT.match(cells[0])


def _find_header(
    top: Sequence[list[str]], is_known: Callable[[str], object]
) -> tuple[list[str], int]:
    """The headings, if any, and the index of the first row of data."""
    first = next((at for at, cells in enumerate(top) if any(map(is_data, cells))), len(top))
    known = []
    for at, cells in enumerate(top[:-1]):
        named, start = cells, at + 1
        units = [cell if unit_in(cell) and " " not in words(cell) else "" for cell in top[start]]
        if any(units) and not any(is_data(cell) or is_known(cell) for cell in top[start]):
            pairs = itertools.zip_longest(cells, units, fillvalue="")
            named, start = [f"{cell} {unit}".strip() for cell, unit in pairs], start + 1
        # Details above a header may hold numbers, so data under a known heading counts first.
        stacked = zip(cells, top[min(start, len(top) - 1)], strict=False)
        if any(is_known(cell) and is_data(below) for cell, below in stacked):
            return named, start
        if at < first and any(map(is_known, cells)):
            known.append((named, start))
    if known:
        return known[0]
    # One cell above several is a title.
    filled = [sum(map(bool, cells)) for cells in top]
    is_headed = 0 < first < len(top) and filled[first - 1] >= min(2, filled[first])
    return top[first - 1] if is_headed else [], first
