from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mldev.errors import ValidationError
from mldev.files.columns import Column

NUMBER = r"[-+]?([0-9]{1,19}(\.[0-9]{0,18})?|\.[0-9]{1,18})([eE][-+]?[0-2]?[0-9])?"


def column(*cells):
    return Column(range(1, len(cells) + 1), list(cells))


def is_in_range(cell):
    mantissa, _, exponent = cell.lower().partition("e")
    return max(abs(Decimal(cell)), abs(Decimal(mantissa))) < 10**18 and int(exponent or 0) <= 18


@given(st.lists(st.from_regex(NUMBER, fullmatch=True).filter(is_in_range), max_size=8))
def test_numbers_are_those_that_decimal_reads(cells):
    parts = column(*cells).numbers(".", "a number")
    for cell, whole, fraction, last_digit in zip(cells, *parts, strict=True):
        exact = Decimal(cell)
        assert (whole, last_digit) == (int(exact), exact.as_tuple().exponent)
        assert fraction == pytest.approx(float(exact - int(exact)), rel=1e-14, abs=0)


@pytest.mark.parametrize(
    ("cell", "mark"),
    [("1715938200250000001", ""), ("1.715938200250000001e+18", ".")]
    + [(f"{1715938200250000001:,}".replace(",", gap), ".") for gap in ", '\u2019\xa0\u202f"]
    + [("".join(chr(0xFF10 + int(digit)) for digit in "1715938200250000001"), "")]
    + [("1.715.938.200.250.000.001,0", ",")],
)
def test_epoch_nanoseconds_keep_their_last_digit(cell, mark):
    whole, fraction, _ = column(cell).numbers(mark, "a number")
    assert (whole.tolist(), fraction.tolist()) == ([1715938200250000001], [0])


@pytest.mark.parametrize(
    "cell",
    [
        *("", ".", "-", "e5", "1e", "1_0", "1\n2", "0,500", "1,50", "1.2.3", "inf", "5\u00b9"),
        *("1e19", "5e18", "1e999", "9" * 19, str(2**64 + 5), f"{2**64 + 5:,}", f"{10**18}e-19"),
    ],
)
def test_what_is_no_number_or_too_large_is_refused_by_line(cell):
    with pytest.raises(ValidationError, match="line 2: expected a number"):
        column("1,500", cell, "3").numbers(".", "a number")


@pytest.mark.parametrize("cell", ["", "0", "11", "2.5", "-1", str(2**64 + 5)])
def test_whole_numbers_keep_within_their_bounds(cell):
    assert column("1", "10").whole_numbers("size", 1, 10).tolist() == [1, 10]
    assert column("1.0", "1e1").whole_numbers("size", 1, 10).tolist() == [1, 10]
    assert column().whole_numbers("size", 1, 10).tolist() == []
    with pytest.raises(ValidationError, match="line 2: expected a whole size"):
        column("1", cell).whole_numbers("size", 1, 10)
