"""Reading a user's table, in CSV or JSON Lines and perhaps gzipped, some rows at a time."""

import contextlib
import csv
import functools
import gzip
import io
import json
import math
import os
import re
import reprlib
import statistics
import unicodedata
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, compress, islice, pairwise, tee, zip_longest
from typing import Any, NamedTuple, NoReturn, TextIO, TypeAlias, TypeVar

from mldev.errors import ValidationError

_T = TypeVar("_T")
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
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,\s'\u2019]\d{3})+(\.\d*)?")
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_MAX_LINE = 8 << 20
_MAX_COLUMNS = 4096
_BLOCK = 4096  # Rows.
_JSON_BLOCK = 512  # More objects would not stay in the cache.
_TOP = 50  # The rows among which the header is looked for.
# "#" alone heads a column of row numbers, and "#N/A" or "#REF!" is a spreadsheet's failed cell.
_COMMENT = re.compile(r"#(?!\s*$|N/A$|[A-Z/0]+[!?]$)")
# A quoted cell may span lines, and go on past the end of a sample of them.
_QUOTED = re.compile(r'(?<![^\s,;|])(?:"[^"]*+"?)++')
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


class Column(NamedTuple):
    """Some cells of one column, and the lines that they are on."""

    lines: list[int]
    cells: list[str]

    def only(self, keep: Sequence[object]) -> "Column":
        return Column(list(compress(self.lines, keep)), list(compress(self.cells, keep)))

    def refuse(self, index: int, expected: str) -> NoReturn:
        got = reprlib.repr(self.cells[index])
        raise ValidationError(f"line {self.lines[index]}: expected {expected}, got {got}")

    def require(self, holds: Sequence[object], expected: str) -> None:
        if not all(holds):
            self.refuse(list(map(bool, holds)).index(False), expected)

    def parse(self, parse: Callable[[str], _T], expected: str) -> list[_T]:
        values: list[_T] = []
        try:
            values.extend(map(parse, self.cells))
        except (ValueError, ArithmeticError):
            self.refuse(len(values), expected)
        return values

    def decimal_mark(self, doubtful: str = ",") -> str:
        """The mark, if any cell has one. 1,234 alone proves nothing, and nor does 1.200 by 900."""
        marked = (cell for cell in self.cells if "." in cell or "," in cell)
        if proof := next((cell for cell in marked if not _EITHER_MARK.fullmatch(cell)), None):
            return max(".,", key=proof.rfind)
        for mark in doubtful + "." * (3 in map(len, self.cells)):
            expected = "a decimal point and no thousands separator, since this mark may be either"
            self.require([mark not in cell for cell in self.cells], expected)
        return "." if "." in "".join(self.cells) else ""

    def numbers(self, mark: str, expected: str) -> list[Decimal]:
        """Exact ones, since a float would lose digits of an epoch time."""

        def read(cell: str) -> Decimal:
            cell = cell.translate(str.maketrans(".,", ",.")) if mark == "," else cell
            return Decimal(re.sub(r"[^-.\d]", "", cell) if _THOUSANDS.fullmatch(cell) else cell)

        expected += ", with a decimal comma as in other rows" if mark == "," else ""
        is_plain = mark != "," and "".join(self.cells).replace(".", "").isdecimal()
        numbers = self.parse(Decimal if is_plain else read, expected)
        self.require(list(map(Decimal.is_finite, numbers)), expected)
        return numbers

    def whole_numbers(self, what: str, lowest: int, highest: int = 2**31) -> list[int]:
        expected = f"a whole {what} from {lowest} to {highest:.2g}"
        if "".join(self.cells).isdecimal():  # `int` is several times as quick.
            whole = self.parse(int, expected)
            if lowest <= min(whole) and max(whole) <= highest:
                return whole
        numbers = self.numbers(self.decimal_mark(doubtful=""), expected)
        self.require([lowest <= n <= highest and not n % 1 for n in numbers], expected)
        return list(map(int, numbers))


Columns: TypeAlias = dict[int, Column]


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

    def columns(self, indices: Iterable[int], size: int = _BLOCK) -> Iterator[Columns]:
        """Yield these columns of up to `size` rows at a time, from the first row."""
        raise NotImplementedError

    def all_headings(self) -> list[str]:
        """With those that only later rows have, which may take a pass over the file."""
        return self.headings


def read_table(text: TextIO, is_known: _Test, min_cells: int = 1) -> TableReader:
    """`is_known` tells the caller's headings. The header and the data have `min_cells` or more."""
    sample = list(islice((line for line in text if line.strip() and line[0] != "#"), _TOP * 2))
    # Objects below a banner are no CSV either.
    if re.match(r'\s*(\[\s*)?\{\s*"|(.*\n){1,3}\{"\w.*\}\n\{"\w', "".join(sample[:5])):
        return _JsonLines(text)
    return _Csv(text, _separator(sample), is_known, min_cells)


class _JsonLines(TableReader):
    """The keys are the headings, so those grow as rows are read."""

    def __init__(self, text: TextIO) -> None:
        self._text, self.headings = text, []
        lines, rows = next(self._blocks(_TOP))
        self.first_line = lines[0]
        self.first_row = [str(rows[0].get(key, "")).strip() for key in self.headings]

    def columns(self, indices: Iterable[int], size: int = _JSON_BLOCK) -> Iterator[Columns]:
        keys = {index: self.headings[index] for index in indices}
        for lines, rows in self._blocks(size):
            yield {
                index: Column(lines, [f"{row.get(key, '')}".strip() for row in rows])
                for index, key in keys.items()
            }

    def all_headings(self) -> list[str]:
        deque(self._blocks(_JSON_BLOCK), 0)
        self.first_row += [""] * (len(self.headings) - len(self.first_row))
        return self.headings

    def _blocks(self, size: int) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
        self._text.seek(0)
        line, known = 1, set(self.headings)
        while texts := list(map(str.strip, islice(self._text, size))):
            block = Column(list(range(line, line := line + len(texts))), texts).only(texts)
            rows = _objects(block.cells) or block.parse(_object, "one JSON object a line")
            if "".join(texts).count("{") > len(rows):
                rows = [dict(_flattened(row)) for row in rows]
            if not known.issuperset(chain.from_iterable(rows)):
                self.headings = list(dict.fromkeys(chain(self.headings, *rows)))
                _limit("the table", len(known := set(self.headings)), _MAX_COLUMNS, "columns")
            if rows:
                yield block.lines, rows


def _objects(lines: list[str]) -> list[dict[str, Any]]:
    """One for each line, or else none. A single call is several times as quick as one a line."""
    try:  # Numbers stay text, since a float would lose digits of an epoch time.
        rows = json.loads("[" + ",\n".join(lines) + "]", parse_float=str, parse_int=str)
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
        self._rows = functools.partial(_csv_rows, text, separator, is_known)
        numbered = list(islice(self._rows(), _TOP))
        _limit("a row", max((len(row) for _, row in numbered), default=0), _MAX_COLUMNS, "columns")
        top = [[cell.strip() for cell in row] for _, row in numbered]
        headings, start = _find_header(top, is_known, min_cells)
        if start >= len(top):
            raise ValidationError("expected a header and rows of numbers or times, found none")
        self.headings, self.first_line = headings or [""] * len(top[start]), numbered[start][0]
        self.first_row, self._start = self._fit(self.first_line, top[start]), start
        # Files joined end to end repeat their header.
        self._above = [row for _, row in numbered[:start] if row != numbered[start][1]]

    def columns(self, indices: Iterable[int], size: int = _BLOCK) -> Iterator[Columns]:
        rows = (row for row in islice(self._rows(), self._start, None) if row[1] not in self._above)
        width = len(self.headings)
        for first in rows:
            # One flat list, since thousands of live rows would keep the garbage collector busy.
            lines, flat = list[int](), list[str]()
            for line, cells in chain([first], islice(rows, size - 1)):
                lines.append(line)
                flat += cells if len(cells) == width else self._fit(line, cells)
            if _TOTAL.fullmatch(label := flat[-width]) and flat[::width].count(label) == 1:
                raise ValidationError(f"line {line}: {label!r} sums up other rows; remove it")
            yield {i: Column(lines, list(map(str.strip, flat[i::width]))) for i in indices}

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


def _csv_rows(text: TextIO, separator: str, is_known: _Test) -> Iterator[tuple[int, list[str]]]:
    text.seek(0)
    (lines, again), line = tee(text), 1
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells, raw in zip(reader, again, strict=True):
            if more := reader.line_num - line:  # Unless a stray quote has swallowed these rows.
                list(csv.reader([raw, *islice(again, more)], reader.dialect, strict=True))
            if raw[0].isalnum() or ("".join(cells).strip("# \t") and not _is_comment(cells)):
                yield line, cells
            elif line == 1 and any(map(is_known, cells[:_MAX_COLUMNS])):
                yield line, cells  # `numpy.savetxt` comments its header out.
            line += 1 + more
    except csv.Error as error:
        raise ValidationError(f"line {line} or later: {error}; check the quotes") from None


def _is_comment(cells: list[str]) -> bool:
    """A label such as "#general" before a row's data is none."""
    is_label = re.fullmatch(r"#[^\W\d][\w-]*", cells[0]) and any(map(is_data, cells[1:]))
    return _COMMENT.match(cells[0]) is not None and not is_label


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
