"""The cells of a table's column as numbers, or an error that names the line."""

import re
import reprlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress, count
from typing import NamedTuple, NoReturn, TypeVar

import numpy as np

from mldev.errors import ValidationError
from mldev.tensor import Array

_T = TypeVar("_T")

_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
# Digits of full width, and spaces that do not break. NFKC would make a digit of a footnote too.
_TO_ASCII = {0xFF10 + n: str(n) for n in range(10)} | dict.fromkeys((0xA0, 0x2009, 0x202F), " ")
_PLACES = 18  # The most that always fit in 64 bits.
_NUMBER = r"""(?ax) (?P<sign>[-+])? (?=[POINT]?\d) (?!(?:[GAP]?\d){20})
    (?P<whole> (?P<lead>\d) \d{0,2} (?:[GAP]\d{3})+ | \d* )
    (?: [POINT] (?P<fraction>\d{0,18}) \d* )?
    (?: [eE] (?P<exponent_sign>[-+])? (?P<exponent>\d{1,3}) )?"""


class Column(NamedTuple):
    """Some cells of one column, and the lines that they are on."""

    lines: Sequence[int]
    cells: list[str]

    def only(self, keep: Sequence[bool] | Array) -> "Column":
        if np.all(keep):
            return self
        return Column(list(compress(self.lines, keep)), list(compress(self.cells, keep)))

    def refuse(self, index: int, expected: str) -> NoReturn:
        got = reprlib.repr(self.cells[index])
        raise ValidationError(f"line {self.lines[index]}: expected {expected}, got {got}")

    def require(self, holds: Sequence[object] | Array, expected: str) -> None:
        if not (flags := np.asarray(holds, bool)).all():
            self.refuse(int(flags.argmin()), expected)

    def parse(self, parse: Callable[[str], _T], expected: str) -> list[_T]:
        values: list[_T] = []
        try:
            values.extend(map(parse, self.cells))
        except (ValueError, ArithmeticError):
            self.refuse(len(values), expected)
        return values

    def decimal_mark(self, doubtful: str = ",") -> str:
        """The mark, if any cell has one. 1,234 alone proves nothing, and nor does 1.200 by 900."""
        if "." not in (text := "".join(self.cells)) and "," not in text:
            return ""
        marked = (cell for cell in self.cells if "." in cell or "," in cell)
        if proof := next((cell for cell in marked if not _EITHER_MARK.fullmatch(cell)), None):
            return max(".,", key=proof.rfind)
        for mark in doubtful + "." * (3 in map(len, self.cells)):
            expected = "a decimal point and no thousands separator, since this mark may be either"
            self.require([mark not in cell for cell in self.cells], expected)
        return "." if "." in text else ""

    def numbers(self, mark: str, expected: str) -> tuple[Array, Array, Array]:
        """Whole parts, fractions, and the power of ten of each last digit.

        A float would lose digits of an epoch time, and `Decimal` takes five times as long.
        """
        expected += ", with a decimal comma as in other rows" if mark == "," else ""
        point, comma = (",", ".") if mark == "," else (".", ",")
        pattern = _NUMBER.replace("POINT", point).replace("GAP", f"{comma} '\u2019")
        found = Matches(self, pattern, expected)
        whole, places = found.number("whole"), found.length("fraction")
        fraction = found.number("fraction") * 10 ** (_PLACES - places)
        power = found.number("exponent") * found.sign("exponent_sign")
        up, down = power.clip(0, _PLACES), -power.clip(-99, 0)
        # Below 2**62, any two have a difference in 64 bits. 19 digits may have wrapped round.
        fits = (whole >= 0) & ((whole + fraction / 10**_PLACES) * 10.0**up < 2**62)
        fits &= (power <= _PLACES) & ((down <= _PLACES) | (whole < 10**_PLACES))
        is_grouped_well = found.number("lead") >= found.length("lead")  # 0,500 is not.
        self.require(fits & is_grouped_well, expected)
        # The exponent moves digits across the point, one way or the other.
        one, sign = 10 ** (_PLACES - up), found.sign("sign")
        carried, fraction = np.divmod(fraction, one)
        whole, rest = np.divmod(whole * 10**up + carried, 10 ** down.clip(max=_PLACES))
        return sign * whole, sign * (rest + fraction / one) / 10.0**down, power - places

    def amounts(self, expected: str, highest: int, doubtful: str = ".") -> Array:
        """Numbers from 0. Where most are whole, 1,000 is a thousand, and 1.000 may be."""
        if all(self.cells) and re.fullmatch("[0-9]*", "".join(self.cells)):  # Quicker still.
            values = np.fromstring(" ".join(self.cells), np.int64, sep=" ")
        else:
            values = np.add(*self.numbers(self.decimal_mark(doubtful), expected)[:2])
        self.require((values >= 0) & (values <= highest), expected)
        return values

    def whole_numbers(self, what: str, lowest: int, highest: int = 2**31) -> Array:
        expected = f"a whole {what} from {lowest} to {highest:.2g}"
        whole = (values := self.amounts(expected, highest)).astype(np.int64, copy=False)
        self.require((whole >= lowest) & (whole == values), expected)
        return whole


class Matches:
    """A pattern's groups in every cell, as arrays. A cell that does not match is refused.

    Cells that differ only in their digits have one form. A column has few forms, so one match
    for each tells NumPy where the digits of all its rows are.
    """

    def __init__(self, column: Column, pattern: str, expected: str) -> None:
        text = "\n".join(["", *column.cells]).translate(_TO_ASCII)
        _, *shapes = text.translate(str.maketrans("123456789", "0" * 9)).split("\n")
        if len(shapes) > len(column.cells):
            column.require(["\n" not in cell for cell in column.cells], expected)
        numbered = defaultdict[str, int](count().__next__)
        self.forms = np.fromiter(map(numbered.__getitem__, shapes), int)
        ends = np.bincount(self.forms).cumsum()
        self._rows = np.split(self.forms.argsort(kind="stable"), ends)[:-1]
        self.of_form = [
            re.fullmatch(pattern, column.cells[row].translate(_TO_ASCII))
            or column.refuse(row, expected)
            for row in (rows[0] for rows in self._rows)
        ]
        codes = np.frombuffer(text.encode("ascii", "replace"), np.int8)
        self._digits, self._starts = codes - ord("0"), np.flatnonzero(codes == ord("\n")) + 1

    def each(self, trait: Callable[[re.Match[str]], int]) -> Array:
        """For each row, something that its digits do not change."""
        traits: Array = np.array(list(map(trait, self.of_form)), np.int64)[self.forms]
        return traits

    def length(self, group: str) -> Array:
        return self.each(lambda match: len(match[group] or ""))

    def sign(self, group: str) -> Array:
        return self.each(lambda match: -1 if match[group] == "-" else 1)

    def number(self, group: str) -> Array:
        """The number that each row's digits in `group` make, or 0 if there are none."""
        numbers = np.zeros(self.forms.size, np.int64)
        for match, rows in zip(self.of_form, self._rows, strict=True):
            if match[group]:
                places = [at for at in range(*match.span(group)) if "0" <= match.string[at] <= "9"]
                digits = self._digits[np.array(places, int)[:, None] + self._starts[rows]]
                numbers[rows] = 10 ** np.arange(len(places))[::-1] @ digits
        return numbers
