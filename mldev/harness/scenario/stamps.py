"""A log's time stamps, as nanoseconds from its earliest row's."""

import datetime
import math
import re
from collections.abc import Iterable
from fractions import Fraction

import numpy as np

from mldev.errors import ValidationError
from mldev.files.columns import Column, Matches
from mldev.files.tables import NS_PER_UNIT, unit_in
from mldev.harness.scenario.fields import MAX_SECONDS, NS
from mldev.tensor import Array

DATE_ORDERS = ("dmy", "mdy", "ymd")

_EXPECTED = "a number such as 1.25, or a date and time such as 2024-05-17 09:30:00.250"
_NEAR = "a time within 366 days of the first row's"
_ISO_DATE = r"\d{4}-?\d\d-?\d\d"
# As a number, 20240517093000 would leap by 41 at the end of each minute.
_DIGITS_ALONE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d[0-5]\d")
_DATE_AND_TIME = r"""(?aix) (?P<date>.{0,40}?)
    (?: (?:^|[\sT:,_-]) (?=\d\d?:)
      | (?:(?<=^\d{8})|(?<=^\d{4}-\d\d-\d\d)) [T\ ]? (?=\d{4}) )  # Only ISO does without colons.
    (?P<hour>\d\d?+) (?P<colon>:?) (?P<minute>\d\d)
    (?: (?P=colon) (?P<second>\d\d) (?:[.,](?P<fraction>\d{1,6})\d*)? )?
    \s? (?P<half>[AP]M)? \s?
    (?: (?:UTC|GMT)? (?P<sign>[-+]) (?P<hours>\d\d) (?::?(?P<minutes>\d\d))? (?:\ [A-Z]{3,5})?
      | (?P<zone>[A-Z]{1,5}) )?
    \]? (?P<year>\ (?:19|20)\d\d)?"""
_SPREADSHEET_DAYS = 25_569, 73_051  # 1970 to 2100
_EPOCH_SECONDS = 631_152_000, 4_102_444_800  # 1990 to 2100
_MAX_PLAIN_SECONDS = 10**11  # The year 5138.
_HOUR, _DAY = 3600, 86_400
_REPEATED_HOURS = 23, 0, 1, 2, 3  # Wherever summer time ends, it repeats one of these.
_ZEROS_THAT_PROVE_PADDING = 5
_OFFSET = "a UTC offset"


def is_date(cell: str) -> bool:
    is_iso = re.match(_ISO_DATE + r"[Tt ]\d\d:?\d\d", cell)
    return bool(is_iso or (":" in cell and re.fullmatch(_DATE_AND_TIME, " ".join(cell.split()))))


def epoch_unit(cell: str) -> str | None:
    """The unit in which a number is an epoch time of 2001 to 2039, if there is one."""
    found = re.fullmatch(r"(?:1\d|2[01])\d{8}((?:\d{3}){0,3})(?:[.,]\d*)?", cell)
    return ("s", "ms", "us", "ns")[len(found[1]) // 3] if found else None


def stamps_like(heading: str, first: str, unit: str | None, date_order: str | None) -> "Stamps":
    """The reader for a column that starts with the cell `first`."""
    named, epoch = unit_in(heading), epoch_unit(first)
    if not unit and named and epoch and named != epoch:  # nginx's "msec" is in seconds.
        raise ValidationError(
            f'{heading!r} has epoch times in {epoch}; set unit to "{epoch}" or "{named}"'
        )
    is_digits = not (unit or named) and _DIGITS_ALONE.fullmatch(first)
    return _Dates(date_order) if is_digits or is_date(first) else _Numbers(unit or named)


class Stamps:
    """Takes a column in parts. `tick` is the nanoseconds in one unit of the last digit written."""

    tick = MAX_SECONDS * NS
    unit: str | None = None

    def add(self, column: Column) -> None:
        raise NotImplementedError

    def finish(self, origin: str | None) -> Array:
        """Each row's nanoseconds from `origin`, or else from the earliest."""
        tick = self.tick
        try:
            if origin is not None:
                self.add(Column([0], [origin]))
            times = self._joined()
        except ValidationError as error:
            raise ValidationError(re.sub("^line 0", "origin", str(error))) from None
        rows, start, self.tick = times if origin is None else times[:-1], times.min(), tick
        if doubt := self._doubt(rows):
            raise ValidationError(f"the times {doubt}")
        if origin is not None and times[-1] > start:
            raise ValidationError(f"origin: expected a time before the earliest row, got {origin}")
        rows -= start
        return rows

    def resolution(self, times: Array) -> int:
        """`tick`, unless an export has padded a clock's times with zeros, as in 09:30:01.000."""
        early = np.unique(times[:100_000])
        for tick in (_HOUR * NS, 60 * NS, NS, NS // 1000) if self._is_of_a_clock() else ():
            zeros = (early.size - 1) * math.log10(tick / max(self.tick, 1))
            is_proof = early.size > 2 and zeros >= _ZEROS_THAT_PROVE_PADDING
            if is_proof and not np.ptp(early % tick) and not np.ptp(times % tick):
                return tick
        return self.tick

    def _is_of_a_clock(self) -> bool:
        """Other times may have been made up, and meant as bursts."""
        return True

    def _joined(self) -> Array:
        raise NotImplementedError

    def _doubt(self, times: Array) -> str | None:
        """Why the times may not be what they were read as, and what settles it."""
        raise NotImplementedError


class _Numbers(Stamps):
    """They count from the first row's whole part, since a float would lose digits of epoch time."""

    def __init__(self, unit: str | None) -> None:
        self.unit, self._has_unit, self._scale = unit or "s", bool(unit), NS_PER_UNIT[unit or "s"]
        self._mark, self._first, self._parts = "", 0, list[Array]()

    def add(self, column: Column) -> None:
        # An origin, on line 0, need not have the file's decimal mark.
        self._mark = (self._mark if column.lines[0] else "") or column.decimal_mark()
        whole, fraction, last_digits = column.numbers(self._mark, _EXPECTED)
        if " " in "".join(column.cells):  # 5 100 may be two cells.
            is_one = [" " not in cell for cell in column.cells]
            column.require(is_one, "commas between cells, and no space in a number")
        self._first = self._first if self._parts else int(whole[0])
        offsets = (whole - self._first) * float(self._scale) + np.rint(fraction * self._scale)
        column.require(abs(offsets) <= MAX_SECONDS * NS, f'{_NEAR} if the unit is "{self.unit}"')
        self.tick = min(self.tick, int(self._scale * Fraction(10) ** int(last_digits.min())))
        self._parts.append(offsets.astype(np.int64))

    def _joined(self) -> Array:
        times, self._parts = np.concatenate(self._parts), []
        return times

    def _is_of_a_clock(self) -> bool:
        return _EPOCH_SECONDS[0] <= self._first * self._scale // NS <= _EPOCH_SECONDS[1]

    def _doubt(self, times: Array) -> str | None:
        low = self._first + int(times.min()) // NS
        if self._has_unit or _EPOCH_SECONDS[0] <= low <= _EPOCH_SECONDS[1]:
            return None
        if abs(low) >= _MAX_PLAIN_SECONDS:
            sign = "are too large for epoch seconds"
        elif _SPREADSHEET_DAYS[0] <= low <= _SPREADSHEET_DAYS[1] and np.ptp(times) < 367 * NS:
            sign = "look like a spreadsheet's days"
        elif not (times % NS).any():
            sign = "are all whole"
        else:
            return None
        units = '"s", "ms", "us", "ns", "min", "h" or "d"'
        return f"{sign}, so they may not be seconds; set unit to {units}"


class _Dates(Stamps):
    """They count from the first row's midnight. The few distinct dates are read at the end."""

    def __init__(self, order: str | None) -> None:
        self._orders = (order,) if order else DATE_ORDERS
        self._dates, self._lines = dict[str, int](), list[int]()
        self._parts: list[tuple[Array, Array]] = []
        self._zone, self._offset = "", 0

    def add(self, column: Column) -> None:
        found = Matches(column, _DATE_AND_TIME, "a date and time" if self._parts else _EXPECTED)
        hour, minute, second = map(found.number, ("hour", "minute", "second"))
        hours, minutes = found.number("hours"), found.number("minutes")
        half = found.each(lambda match: ["", "AM", "PM"].index((match["half"] or "").upper()))
        is_hour = np.where(half, (hour >= 1) & (hour <= 12), hour < 24) & (hours < 24)
        column.require(is_hour & (minute < 60) & (second < 60) & (minutes < 60), _EXPECTED)
        clock = np.where(half, hour % 12 + 12 * (half - 1), hour) * _HOUR + minute * 60 + second
        offset = (hours * _HOUR + minutes * 60) * found.sign("sign")
        # In 09:30-09:45 the offset is no quarter of an hour, or it keeps step with the clock.
        if (minutes % 15).any() or (np.ptp(offset) and not np.ptp((offset + clock) % _DAY)):
            column.refuse(int((minutes % 15).argmax()), "one time in a cell, and not a range")
        if not self._parts:
            self._zone, self._offset = _zone(found.of_form[0]), offset[0]
        is_alike = found.each(lambda match: _zone(match) == self._zone)
        column.require(is_alike, f"a time with {self._zone}, like the first row's")
        ticks = np.where(found.length("second"), NS // 10 ** found.length("fraction"), 60 * NS)
        self.tick = min(self.tick, int(ticks.min()))
        times = (clock - offset + self._offset) * NS + found.number("fraction") * ticks
        self._parts.append((times, self._date_indices(column, found)))

    def _date_indices(self, column: Column, found: Matches) -> Array:
        digits = found.number("date") * 10_000 + found.number("year")
        _, rows, kinds = np.unique(digits * len(found.of_form) + found.forms, True, True)
        indices = np.zeros(rows.size, np.int16)
        for row in np.sort(rows):
            cell, match = column.cells[row].upper(), found.of_form[found.forms[row]]
            date = cell[: match.end("date")].strip("[ ,@") + cell[slice(*match.span("year"))]
            if not date:
                column.refuse(row, "a whole date before the time of day, in the same cell")
            if date not in self._dates:
                self._lines.append(column.lines[row])
            if len(self._lines) > 2000:  # A day may have a few spellings.
                column.refuse(row, _NEAR)
            indices[kinds[row]] = self._dates.setdefault(date, len(self._dates))
        return indices[kinds]

    def _joined(self) -> Array:
        days = np.array(_days_from_first(Column(self._lines, list(self._dates)), self._orders))
        parts, self._parts = self._parts, []
        for times, indices in parts:
            times += days[indices] * (_DAY * NS)
        return np.concatenate([times for times, _ in parts])

    def _doubt(self, times: Array) -> str | None:
        clock = times // NS
        if (clock[1:] < clock[:-1]).sum() > (clock[1:] > clock[:-1]).sum():
            clock = clock[::-1]
        if _lacks_am_and_pm(clock):
            return (
                "go from 12 o'clock to 1 with no AM or PM; write them with 24 hours, "
                "or sort the rows if they do have 24"
            )
        if self._zone != _OFFSET and _repeats_an_hour(clock):
            return (
                "go twice through an hour, as at the end of summer time; write them with "
                "UTC offsets, or sort the rows if those hours do overlap"
            )
        return None


def _zone(match: re.Match[str]) -> str:
    name = (match["zone"] or "").upper()
    return _OFFSET if match["sign"] or name in ("Z", "UTC", "GMT") else name or "no time zone"


def _repeats_an_hour(clock: Array) -> bool:
    """Whether a longer log is in order, but for going twice through one hour of the night."""
    steps = np.diff(clock)
    if steps.size > 2 and ((steps == 0) | (steps == _HOUR)).all():
        back = np.flatnonzero(steps == 0)
    elif np.ptp(clock) > _HOUR + 60 and steps.min() <= -_HOUR // 2:
        back = np.flatnonzero(steps < -5 * 60)
    else:
        return False
    hours = np.unique(clock[np.append(back, back + 1)] // _HOUR)
    return hours.size == 1 and hours[0] % 24 in _REPEATED_HOURS


def _lacks_am_and_pm(clock: Array) -> bool:
    """Whether a log's only long steps back are from 12 o'clock to 1, and no hour is later."""
    back = np.flatnonzero(np.diff(clock) < -5 * 60)
    if not back.size or back.size > clock.size // 4:
        return False
    hours = clock // _HOUR % 24
    is_wrap = (hours[back] == 12) & (hours[back + 1] == 1)
    return bool(is_wrap.all() and hours.min() >= 1 and hours.max() <= 12)


def _days_from_first(dates: Column, orders: Iterable[str]) -> tuple[int, ...]:
    """Every order of day, month and year that reads all the dates must give the same answer."""
    if re.fullmatch(_ISO_DATE, dates.cells[0]):  # So a row that lost a digit is not taken.
        dates.parse(datetime.date.fromisoformat, "a whole date in ISO form, like the first row's")
    readings, errors = {}, []
    for order in orders:
        try:
            expected = "a whole date, with one order of day, month and year in all rows"
            days = dates.parse(lambda text: _as_date(text, order).toordinal(), expected)  # noqa: B023
            dates.require([abs(day - days[0]) <= 366 for day in days], _NEAR)
            readings[order] = tuple(day - days[0] for day in days)
        except ValidationError as error:
            errors.append(error)
    if not readings:
        raise max(errors, key=lambda error: int(re.findall(r"\d+", str(error))[0]))
    if len(set(readings.values())) > 1:
        raise ValidationError(
            f"dates such as {dates.cells[0]} and {dates.cells[-1]} can be read in several orders; "
            f"set date_order to {' or '.join(map(repr, readings))}"
        )
    return next(iter(readings.values()))


def _as_date(text: str, order: str) -> datetime.date:
    if re.fullmatch(_ISO_DATE, text):
        return datetime.date.fromisoformat(text)
    if numbers := re.fullmatch(r"(\d\d?)[-./] ?(\d\d?)[-./] ?(\d\d|\d{4})", text):
        # Told an order, dateutil still swaps day and month wherever that makes a date.
        parts = dict(zip(order, map(int, numbers.groups()), strict=True))
        return datetime.date(parts["y"] % 100 + 2000, parts["m"], parts["d"])
    from dateutil import parser

    # It fills in what a text lacks, so two defaults show which parts were there. It takes a number
    # beside the date, such as a count, for an hour.
    defaults = datetime.datetime(2000, 1, 1, 0), datetime.datetime(2004, 3, 3, 1)
    one, other = (parser.parse(text, default=each, ignoretz=True) for each in defaults)
    if one.date() != other.date() or one.hour == other.hour:
        raise ValueError("less or more than a date")
    return one.date()
