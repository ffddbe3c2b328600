"""What a table's cells say: the words and units of headings, and numbers as people write them."""

import contextlib
import decimal
import itertools
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, TypeVar

from mldev.errors import ValidationError

_T = TypeVar("_T")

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

_DATA = re.compile(
    r"\W?\d[\d\W_T]*([a-zμµ]{1,3}|E[-+]?\d+)?|nan|inf|\W?(\d|[a-z]{3}\W|[a-z]+\W+\d+,).*\d:\d\d.*",
    re.IGNORECASE,
)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,\s'\u2019])\d{3}(\1\d{3})*")
_MAX_CELL = 200
_MAX_WHOLE = 2**31


def folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold()


def words(heading: str) -> str:
    """A heading's words in lower case: "timeMs" and "Time (ms)" are both "time ms"."""
    spaced = folded(re.sub(r"(?:(?<=[a-z]{2})|(?<=\d))(?=[A-Z])", " ", heading[:_MAX_CELL]))
    return " ".join(re.findall(r"[^\W_]+", spaced.replace("/", " per ").replace("%", " pct ")))


def same_heading(one: str, other: str) -> bool:
    """Whatever the case and punctuation. "INPUTTOKENS" no longer shows where its words part."""
    return words(one).replace(" ", "") == words(other).replace(" ", "")


def unit_in(heading: str) -> str | None:
    """The unit of time that a heading names, other than that of a rate."""
    text = words(heading)
    return next((u for u in _UNITS if re.search(rf"(?<!per )\b({_UNITS[u][1]})\b", text)), None)


def is_data(cell: str) -> bool:
    """Whether a cell holds a number or a time, in any spelling."""
    return len(cell) < _MAX_CELL and _DATA.fullmatch(cell) is not None


class Column(NamedTuple):
    """Some cells of one column, and the lines that they are on."""

    lines: list[int]
    cells: list[str]

    def only(self, keep: Iterable[object]) -> "Column":
        pairs = list(itertools.compress(zip(self.lines, self.cells, strict=True), keep))
        return Column([line for line, _ in pairs], [cell for _, cell in pairs])

    def refuse(self, index: int, expected: str) -> NoReturn:
        got = reprlib.repr(self.cells[index])
        raise ValidationError(f"line {self.lines[index]}: expected {expected}, got {got}")

    def parse(self, parse: Callable[[str], _T], expected: str) -> list[_T]:
        values: list[_T] = []
        try:
            values.extend(map(parse, self.cells))
        except (ValueError, ArithmeticError):
            self.refuse(len(values), expected)
        return values

    def require(self, holds: Iterable[object], expected: str) -> None:
        if not all(holds := list(holds)):
            self.refuse(list(map(bool, holds)).index(False), expected)


class Numbers:
    """Reads one column's numbers exactly. The whole column has one decimal mark."""

    def __init__(self, expected: str) -> None:
        self._expected = expected
        self._mark: str | None = None

    def read_whole(self, column: Column, lowest: int) -> list[int]:
        with contextlib.suppress(ValueError):
            plain = list(map(int, column.cells))
            if lowest <= min(plain) and max(plain) <= _MAX_WHOLE:
                return plain
        numbers = self.read(column, whole=True)
        column.require([lowest <= n <= _MAX_WHOLE and n == int(n) for n in numbers], self._expected)
        return list(map(int, numbers))

    def read(self, column: Column, *, whole: bool = False) -> list[decimal.Decimal]:
        text = "".join(column.cells)
        if self._mark is None and ("." in text or "," in text):
            self._mark = self._find_mark(column, whole)
        try:
            numbers = list(map(self._parse if self._mark == "," else decimal.Decimal, column.cells))
        except decimal.InvalidOperation:
            mark = ", with a decimal comma as in other rows" if self._mark == "," else ""
            numbers = column.parse(self._parse, self._expected + mark)
        column.require(map(decimal.Decimal.is_finite, numbers), self._expected)
        return numbers

    def _parse(self, cell: str) -> decimal.Decimal:
        whole, mark, fraction = cell.partition(self._mark or ".")
        if not whole.isdecimal() and _THOUSANDS.fullmatch(whole):
            whole = re.sub(r"[^-\d]", "", whole)
        elif "." in whole:
            raise decimal.InvalidOperation
        return decimal.Decimal(f"{whole}.{fraction}" if mark else whole)

    @staticmethod
    def _find_mark(column: Column, whole: bool) -> str:
        """The mark that some cell proves, since 1,234 alone proves nothing."""
        for cell in column.cells:
            if (marks := re.findall("[.,]", cell)) and not _GROUPED.fullmatch(cell):
                return str(marks[-1])
        # Beside 900, the point in 1.200 may group thousands too.
        doubtful = "" if whole else ","
        doubtful += "." * any(len(cell) == 3 for cell in column.cells)
        column.require(
            (not any(mark in cell for mark in doubtful) for cell in column.cells),
            "a decimal point and no thousands separator, since this mark may be either",
        )
        return "."
