"""Reading a user's table, in CSV or JSON Lines and perhaps gzipped, some rows at a time."""

import contextlib
import csv
import gzip
import io
import json
import math
import os
import re
import statistics
import unicodedata
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, compress, islice, pairwise, starmap, tee, zip_longest
from typing import Any, TextIO, TypeAlias

from mldev.errors import ValidationError
from mldev.files.columns import Column

Columns: TypeAlias = dict[int, Column]
_Test = Callable[[str], object]

# Each unit's nanoseconds, and how headings spell it.
_UNITS = {
    "ms": (10**6, "ms|msecs?|millis|millisec(?:ond)?s?"),
    "us": (10**3, "[uμ]s|[uμ]secs?|micros|microsec(?:ond)?s?"),
    "ns": (1, "ns|nsecs?|nanos|nanosec(?:ond)?s?"),
    "s": (10**9, "s|secs?|seconds?"),
    "min": (60 * 10**9, "mins?|minutes?"),
    "h": (3600 * 10**9, "h|hrs?|hours?"),
    "d": (86_400 * 10**9, "days"),
}
NS_PER_UNIT = {unit: nanoseconds for unit, (nanoseconds, _) in _UNITS.items()}
_NUMBER = r"\W?\d[\d\W_T]*([a-zμµ]{1,3}|E[-+]?\d+)?|nan|inf"
_DAY_OR_MONTH = "mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_TIME = rf"\W?(\d|({_DAY_OR_MONTH})\W|[a-z]+\W+\d+,)(?!.*:\d\d (to|-) ).*\d:\d\d.*"
_MAX_LINE = 8 << 20
_MAX_COLUMNS = 4096
MAX_CELLS = 1 << 23  # At a time. A short row counts as many as its header has.
_BLOCK = 1 << 17  # Characters. More would not stay in the cache.
_TOP = 50  # The rows among which the header is looked for.
# "#" alone heads a column of row numbers, and "#N/A" or "#REF!" is a spreadsheet's failed cell.
_COMMENT = re.compile(r"#(?!\s*$|N/A$|[A-Z/0]+[!?]$)")
# A quoted cell may span lines, and go on past the end of a sample of them.
_QUOTED = re.compile(r'(?<![^\s,;|])(?:"[^"]*+"?)++')
_PLAIN = ["$"]  # A row that sorts after this is neither empty nor a comment.
_TOTAL = re.compile(r"(grand )?totals?:?|sum|average|mean", re.IGNORECASE)


def words(heading: str) -> str:
    """A heading's words in lower case: "timeMs" and "Time (ms)" are both "time ms"."""
    spaced = re.sub(r"(?:(?<=[a-z]{2})|(?<=\d))(?=[A-Z])", " ", heading[:200])
    text = unicodedata.normalize("NFKC", spaced).casefold()
    return " ".join(re.findall(r"[^\W_]+", text.replace("/", " per ").replace("%", " pct ")))


def unit_in(heading: str) -> str | None:
    """The unit of time that a heading names, other than that of a rate."""
    text = words(heading)
    return next((u for u in _UNITS if re.search(rf"(?<!per )\b({_UNITS[u][1]})\b", text)), None)


def is_data(cell: str) -> bool:
    """Whether a cell holds a number or a time, in any spelling."""
    return len(cell) < 200 and re.fullmatch(f"{_NUMBER}|{_TIME}", cell, re.IGNORECASE) is not None


@contextlib.contextmanager
def open_text(
    path: str | os.PathLike[str], max_bytes: int, max_rows: float = math.inf
) -> Iterator[TextIO]:
    """Open a UTF-8 file, gzipped or not. A `ValidationError` in the block gets its name."""
    try:
        with open(path, "rb") as file:
            is_gzip = file.peek(2).startswith(b"\x1f\x8b")
            if 0 in file.peek(2)[:2]:  # UTF-16 with no BOM is valid UTF-8.
                raise UnicodeError
            data: Any = file if file.seekable() else io.BytesIO(file.read(max_bytes + 1))
            with io.TextIOWrapper(gzip.open(data) if is_gzip else data, "utf-8-sig") as text:
                lines = 0  # A quick first pass refuses a file past a limit before it is parsed.
                while block := text.read(1 << 16) + text.readline(_MAX_LINE):
                    lines += block.count("\n")
                    _limit("the file", text.buffer.tell() / 2**20, max_bytes >> 20, "MiB")
                    _limit("a line", len(block) / 2**20, _MAX_LINE >> 20, "MiB")
                    _limit("the file", lines - _TOP, max_rows, "rows")
                text.seek(0)
                yield text
    except UnicodeError:
        raise ValidationError(f"{path}: expected UTF-8 text; save it as UTF-8") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValidationError(f"{path}: not a whole gzip file: {error}") from None
    except ValidationError as error:
        raise ValidationError(f"{path}: {error}") from None


def _limit(what: str, size: float, limit: float, unit: str) -> None:
    if size > limit:
        raise ValidationError(f"{what} is above the limit of {limit:,} {unit}")


class TableReader:
    """A table's rows of data. `headings` are blank if it has no header."""

    headings: list[str]
    first_line: int
    first_row: list[str]
    separator = ","

    def columns(self, indices: Iterable[int]) -> Iterator[Columns]:
        """Yield these columns of some rows at a time, from the first row."""
        raise NotImplementedError

    def all_headings(self) -> list[str]:
        """With those that only later rows have, which may take a pass over the file."""
        return self.headings

    def _read_block(self, text: TextIO) -> str:
        """Whole lines. Taken one by one, those of a gzipped file cost twice as much."""
        return text.read(min(_BLOCK, MAX_CELLS // (len(self.headings) or 1))) + text.readline()


def read_table(text: TextIO, is_known: _Test, min_cells: int = 1) -> TableReader:
    """`is_known` tells the caller's headings. The header and the data have `min_cells` or more."""
    sample = list(islice((line for line in text if line.strip() and line[0] != "#"), _TOP * 2))
    # Objects below a banner are no CSV either.
    if re.match(r'\s*(\[\s*)?\{\s*"|(.*\n){1,3}\{"\w.*\}\n\{"\w', "".join(sample[:5])):
        return _JsonLines(text)
    if sample and re.match(r'[^\s,;|"]+( \S+){2,3} \[\d\d/\w+/\d{4}:', sample[0]):
        raise ValidationError(
            "a web server's access log has spaces between its cells; write it as CSV or JSON "
            "Lines, or keep its times alone with grep -o '\\[../.../[^]]*]'"
        )
    return _Csv(text, _separator(sample), is_known, min_cells)


class _JsonLines(TableReader):
    """The keys are the headings, so those grow as rows are read."""

    def __init__(self, text: TextIO) -> None:
        self._text, self.headings = text, []
        lines, rows = next(self._blocks())
        self.first_line = lines[0]
        self.first_row = [str(rows[0].get(key, "")).strip() for key in self.headings]

    def columns(self, indices: Iterable[int]) -> Iterator[Columns]:
        keys = {index: self.headings[index] for index in indices}
        for lines, rows in self._blocks():
            yield {
                index: Column(lines, [f"{row.get(key, '')}".strip() for row in rows])
                for index, key in keys.items()
            }

    def all_headings(self) -> list[str]:
        deque(self._blocks(), 0)
        self.first_row += [""] * (len(self.headings) - len(self.first_row))
        return self.headings

    def _blocks(self) -> Iterator[tuple[Sequence[int], list[dict[str, Any]]]]:
        self._text.seek(0)
        line, known = 1, set(self.headings)
        while text := self._read_block(self._text):
            texts = list(map(str.strip, text.removesuffix("\n").split("\n")))
            block = Column(range(line, line := line + len(texts)), texts)
            block = block if all(texts) else block.only(list(map(bool, texts)))
            rows = _objects(block.cells) or block.parse(_object, "one JSON object a line")
            if text.count("{") > len(rows):
                rows = [dict(_flattened(row)) for row in rows]
            if known.union(*rows) != known:
                self.headings = list(dict.fromkeys(chain(self.headings, *rows)))
                _limit("the table", len(known := set(self.headings)), _MAX_COLUMNS, "columns")
            if rows:
                yield block.lines, rows


def _objects(lines: list[str]) -> list[dict[str, Any]]:
    """One for each line, or else none. A single call is several times as quick as one a line."""
    try:  # Numbers stay text, since a float would lose digits of an epoch time.
        rows = json.loads("[" + ",\n".join(lines) + "]", parse_float=str.strip, parse_int=str.strip)
    except (ValueError, RecursionError):
        return []
    return rows if len(rows) == len(lines) and set(map(type, rows)) == {dict} else []


def _object(line: str) -> dict[str, Any]:
    (row,) = _objects([line])
    return row


def _flattened(row: dict[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        if isinstance(value, dict) and len(path + key) < 200:  # This bounds the depth too.
            yield from _flattened(value, f"{path}{key}.")
        else:
            yield path + key, value


class _Csv(TableReader):
    """It passes over titles, comments, empty rows and repeats of the header."""

    def __init__(self, text: TextIO, separator: str, is_known: _Test, min_cells: int) -> None:
        self._text, self.separator, self._is_known = text, separator, is_known
        self.headings, self.first_line, self._above = [], 1, list[list[str]]()
        numbered = list(islice(chain.from_iterable(starmap(zip, self._blocks())), _TOP))
        _limit("a row", max((len(row) for _, row in numbered), default=0), _MAX_COLUMNS, "columns")
        top = [[cell.strip() for cell in row] for _, row in numbered]
        headings, start = _find_header(top, is_known, min_cells)
        if start >= len(top):
            raise ValidationError("expected a header and rows of numbers or times, found none")
        self.headings, self.first_line = headings or [""] * len(top[start]), numbered[start][0]
        self.first_row = self._fit(self.first_line, top[start])
        # Files joined end to end repeat their header.
        self._above = [row for _, row in numbered[:start] if row != numbered[start][1]]

    def columns(self, indices: Iterable[int]) -> Iterator[Columns]:
        for lines, rows in self._blocks():
            if set(map(len, rows)) != {len(self.headings)}:
                rows = list(map(self._fit, lines, rows))
            if _TOTAL.fullmatch(label := rows[-1][0]) and all(r[0] != label for r in rows[:-1]):
                raise ValidationError(f"line {lines[-1]}: {label!r} sums up other rows; remove it")
            yield {i: Column(lines, [row[i].strip() for row in rows]) for i in indices}

    def _blocks(self) -> Iterator[tuple[Sequence[int], list[list[str]]]]:
        self._text.seek(0)
        deque(islice(self._text, (line := self.first_line) - 1), 0)
        while texts := io.StringIO(self._read_block(self._text)).readlines():
            starts, rows = _csv_rows(texts, self._text, line, self.separator)
            lines, line = starts[:-1], starts[-1]
            keep = [row not in self._above and (row > _PLAIN or _is_filled(row)) for row in rows]
            if lines[0] == 1 and any(map(self._is_known, rows[0][:_MAX_COLUMNS])):
                keep[0] = True  # `numpy.savetxt` comments its header out.
            if not all(keep):
                lines, rows = list(compress(lines, keep)), list(compress(rows, keep))
            if rows:
                yield lines, rows

    def _fit(self, line: int, cells: list[str]) -> list[str]:
        width = len(self.headings)
        if "".join(cells[width:]).strip():
            raise ValidationError(
                f"line {line}: {len(cells)} cells, where the top row has {width}; write decimals "
                "with a point, and quote text that holds a comma"
            )
        return (cells + [""] * width)[:width]


def _separator(sample: list[str]) -> str:
    # csv.Sniffer takes the decimal commas of "1;0,5" for separators, and a title defeats it. Each
    # row votes for its first separator. A comma before a digit or a space may be part of a cell.
    rows = _QUOTED.sub("x", "".join(sample)).removesuffix("\n").split("\n")
    firsts = (re.search(r"[;\t|]|,(?![\d ])", row) for row in rows)
    return statistics.mode([first[0] if first else "," for first in firsts])


def _csv_rows(
    texts: list[str], rest: TextIO, line: int, separator: str
) -> tuple[Sequence[int], list[list[str]]]:
    """The lines on which rows and the next row start, and the rows. They may run on into `rest`."""
    more, again = tee(rest)
    reader = csv.reader(chain(texts, more), delimiter=separator, skipinitialspace=True)
    rows: list[list[str]] = []
    try:
        rows.extend(islice(reader, len(texts)))
        if reader.line_num == len(rows):
            return range(line, line + len(rows) + 1), rows
        # A cell spans lines, unless a stray quote has swallowed some rows.
        reader = csv.reader(chain(texts, again), reader.dialect, strict=True)
        starts, rows = [line], []
        for row in islice(reader, len(texts)):
            rows.append(row)
            starts.append(line + reader.line_num)
    except csv.Error as error:
        message = f"line {line + len(rows)} or later: {error}; check the quotes"
        raise ValidationError(message) from None
    return starts, rows


def _is_filled(cells: list[str]) -> bool:
    """Neither empty nor a comment, which a label such as "#general" before data is not."""
    if not "".join(cells).strip("# \t"):
        return False
    is_label = re.fullmatch(r"#[^\W\d][\w-]*", cells[0]) and any(map(is_data, cells[1:]))
    return bool(is_label or not _COMMENT.match(cells[0]))


def _find_header(top: list[list[str]], is_known: _Test, min_cells: int) -> tuple[list[str], int]:
    """The headings, if any, and the index of the first row of data."""
    filled = [sum(map(bool, row)) for row in top]
    enough = min(min_cells, max(filled, default=0))
    titles = next((at for at, cells in enumerate(filled) if cells >= enough), 0)
    first = next((at for at, row in enumerate(top) if sum(map(is_data, row)) >= enough), len(top))
    named = []
    for start, (row, below) in enumerate(pairwise(top[titles:]), titles + 1):
        units = [cell if unit_in(cell) and " " not in cell else "" for cell in below]
        if any(units) and not any(is_data(cell) or is_known(cell) for cell in below):
            row = [" ".join(pair).strip() for pair in zip_longest(row, units, fillvalue="")]
            start, below = start + 1, top[min(start + 1, len(top) - 1)]
        # Details above a header may hold numbers, so data under a known heading counts first.
        if any(is_known(cell) and is_data(under) for cell, under in zip(row, below, strict=False)):
            return row, start
        if start <= first and not _COMMENT.match(row[0]) and any(map(is_known, row)):
            named.append((row, start))
    is_headed = 0 < first < len(top) and filled[first - 1] >= min(2, filled[first])  # Not a title.
    return named[0] if named else (top[first - 1] if is_headed else [], first)
