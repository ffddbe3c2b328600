"""A log's time stamps, as nanoseconds from its first row's. A whole column has one form."""

import contextlib
import datetime
import decimal
import re
from collections.abc import Iterable

import numpy as np

from mldev.errors import ValidationError
from mldev.files.tables import NS_PER_UNIT, Column
from mldev.harness.scenario.fields import MAX_SECONDS, NS
from mldev.tensor import Array

DATE_ORDERS = ("dmy", "mdy", "ymd")

_EXPECTED = "a number such as 1.25, or a date and time such as 2024-05-17 09:30:00.250"
_NEAR = "a time within 366 days of the first row's"
_ISO = re.compile(r"\d{4}-?\d\d-?\d\d[Tt ]\d\d:?\d\d")
_DIGITS_ALONE = re.compile(r"(19|20)\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d[0-5]\d")
# After the date: the hour, the rest of the time, AM or PM, and a UTC offset or a zone's name.
_SPELLED = re.compile(
    r"(.{0,40}?)(?:^|[\sT:,_-])(\d\d?)(:\d\d(?::\d\d(?:[.,]\d+)?)?)\s?([AP]M)?\s?"
    r"(?:(?:UTC|GMT)?([-+]\d\d(?::?\d\d)?)(?: [A-Z]{3,5})?|([A-Z]{1,5}))?\]?( (?:19|20)\d\d)?"
)
_SPREADSHEET_DAYS = 25_569, 73_051  # 1970 to 2100
_EPOCH_SECONDS = 631_152_000, 4_102_444_800  # 1990 to 2100
# In seconds this is the year 5138.
_MAX_PLAIN_SECONDS = 10**11
_HOUR = 3600
_REPEATED_HOURS = 23, 0, 1, 2, 3  # Wherever summer time ends, it repeats one of these.
_EXACT = decimal.Context(prec=100)


def is_date(cell: str) -> bool:
    return bool(_ISO.match(cell) or _SPELLED.fullmatch(cell.upper()))


def stamps_like(first: str, unit: str | None, date_order: str | None) -> "Stamps":
    """The reader for a column that starts with the cell `first`."""
    if unit is None and _DIGITS_ALONE.fullmatch(first):
        return _DigitStamps()
    if not is_date(first):
        return _NumberStamps(unit)
    with contextlib.suppress(ValueError):
        datetime.datetime.fromisoformat(first.upper())
        return _IsoStamps()
    return _SpelledStamps(date_order)


class Stamps:
    """Takes a column in parts. `tick` is the nanoseconds in one unit of the last digit written."""

    tick: int
    unit: str | None = None

    def __init__(self) -> None:
        self._parts: list[Array] = []

    def add(self, column: Column) -> None:
        offsets = np.array(self._read(column))
        if not (is_near := np.abs(offsets.astype(float)) <= MAX_SECONDS * NS).all():
            hint = f' if the unit is "{self.unit}"' if self.unit else ""
            column.refuse(int(is_near.argmin()), _NEAR + hint)
        self._parts.append(offsets)

    def finish(self, origin: str | None) -> Array:
        """Each row's nanoseconds from `origin`, or else from the earliest."""
        if origin is not None:
            tick = self.tick
            try:
                self.add(Column([0], [origin]))
            except ValidationError as error:
                raise ValidationError(str(error).replace("line 0", "origin", 1)) from None
            self.tick = tick
        times = self._joined()
        if origin is not None and times[-1] > times.min():
            raise ValidationError(f"origin: expected a time before the earliest row, got {origin}")
        times -= times.min()
        return times if origin is None else times[:-1]

    def _joined(self) -> Array:
        times, self._parts = np.concatenate(self._parts), []
        return times

    def _read(self, column: Column) -> list[int]:
        raise NotImplementedError


class _NumberStamps(Stamps):
    unit: str

    def __init__(self, unit: str | None) -> None:
        super().__init__()
        self.unit, self.tick, self._has_unit = unit or "s", MAX_SECONDS * NS, unit is not None
        self._mark = ""
        self._first: decimal.Decimal | None = None

    def _read(self, column: Column) -> list[int]:
        self._mark = self._mark or column.decimal_mark()
        numbers = column.numbers(self._mark, _EXPECTED)
        scale = decimal.Decimal(NS_PER_UNIT[self.unit])
        if max(map(decimal.Decimal.adjusted, numbers)) >= 30:
            column.require([number.adjusted() < 30 for number in numbers], _EXPECTED)
        if self._first is None:
            self._first = numbers[0]
        first = self._first
        with decimal.localcontext(_EXACT):
            # A sum keeps the last digit of its finest term.
            last_digit = min(30, int(sum(numbers[1:], numbers[0]).as_tuple().exponent))
            self.tick = min(self.tick, int(scale.scaleb(max(-30, last_digit))))
            # Offsets are exact in 64 bits, where epoch seconds as floats are not.
            return [round((number - first) * scale) for number in numbers]

    def finish(self, origin: str | None) -> Array:
        if not self._has_unit and (doubt := self._doubt()):
            raise ValidationError(
                f'the times {doubt}, so they may not be seconds; set unit to "s", "ms", "us", '
                '"ns", "min", "h" or "d"'
            )
        self._mark = ""  # An origin need not have the file's decimal mark.
        return super().finish(origin)

    def _doubt(self) -> str | None:
        first = self._first or decimal.Decimal()
        low = first + int(min(part.min() for part in self._parts)) // NS
        high = first + int(max(part.max() for part in self._parts)) // NS
        if _EPOCH_SECONDS[0] <= low <= _EPOCH_SECONDS[1]:
            return None
        if abs(low) >= _MAX_PLAIN_SECONDS:
            return "are too large for epoch seconds"
        if _SPREADSHEET_DAYS[0] <= low <= _SPREADSHEET_DAYS[1] and high - low <= 366:
            return "look like a spreadsheet's days"
        if first == int(first) and not any((part % NS).any() for part in self._parts):
            return "are all whole"
        return None


class _IsoStamps(Stamps):
    def __init__(self) -> None:
        super().__init__()
        self.tick = 60 * NS
        self._first: datetime.datetime | None = None

    def _read(self, column: Column) -> list[int]:
        return self._offsets(column, column.parse(_from_iso, "an ISO time like the first row's"))

    def finish(self, origin: str | None) -> Array:
        times = super().finish(origin)
        if self._first is None:
            return times
        clock = _clock_readings(times, self._first)
        if _lacks_am_and_pm(clock):
            raise ValidationError(
                "the times go from 12 o'clock to 1 with no AM or PM; write them with 24 hours, "
                "or sort the rows if they do have 24"
            )
        if self._first.tzinfo is None and _repeats_an_hour(clock):
            raise ValidationError(
                "the times go twice through an hour, as at the end of summer time; write them with "
                "UTC offsets, or sort the rows if those hours do overlap"
            )
        return times

    def _offsets(self, column: Column, moments: list[datetime.datetime]) -> list[int]:
        if self._first is None and moments[0].tzinfo is not None and _are_ranges(moments):
            column.refuse(0, "one time in a cell, and not a range of times")
        first = self._first = self._first or moments[0]
        is_local = first.tzinfo is None
        column.require(
            [(moment.tzinfo is None) == is_local for moment in moments],
            f"a time {'without' if is_local else 'with'} a UTC offset, like the first row's",
        )
        self._refine_tick("\n".join(column.cells))
        microsecond = datetime.timedelta(microseconds=1)
        return [(moment - first) // microsecond * 1000 for moment in moments]

    def _refine_tick(self, text: str) -> None:
        seconds = r"(?::\d\d:\d\d|[Tt ]\d{6})"
        for digits in range(7):
            finer = seconds + (rf"[.,]\d{{{digits}}}" if digits else "")
            if NS // 10**digits < self.tick:
                if not re.search(finer, text):
                    return
                self.tick = NS // 10**digits


class _DigitStamps(_IsoStamps):
    """20240517093000, which as a number would leap by 41 at the end of each minute."""

    def _read(self, column: Column) -> list[int]:
        return super()._read(Column(column.lines, [f"{x[:8]}T{x[8:]}" for x in column.cells]))


def _are_ranges(moments: list[datetime.datetime]) -> bool:
    """Whether UTC offsets are really the ends of ranges, as in 09:30-09:45."""
    ends = [-(moment.utcoffset() or datetime.timedelta()).total_seconds() for moment in moments]
    starts = [_from_midnight(moment) for moment in moments]
    lengths = {(end - start) % 86_400 for start, end in zip(starts, ends, strict=True)}
    return any(end % (15 * 60) for end in ends) or len(set(ends)) > len(lengths) == 1


def _from_midnight(moment: datetime.datetime) -> int:
    return _HOUR * moment.hour + 60 * moment.minute + moment.second


def _clock_readings(times: Array, first: datetime.datetime) -> Array:
    """Whole seconds from the first row's midnight, the right way up if the log is in reverse."""
    clock: Array = (times - (times[0] - first.microsecond * 1000)) // NS + _from_midnight(first)
    return (
        clock if (clock[1:] < clock[:-1]).sum() <= (clock[1:] > clock[:-1]).sum() else clock[::-1]
    )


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


def _from_iso(cell: str) -> datetime.datetime:
    if len(cell) < len("20240517T0930"):
        raise ValueError("a date alone")
    return datetime.datetime.fromisoformat(cell.upper())


class _SpelledStamps(_IsoStamps):
    """Times of day are read row by row. The few distinct dates are read at the end, all alike."""

    def __init__(self, order: str | None) -> None:
        super().__init__()
        self._orders = (order,) if order else DATE_ORDERS
        self._dates: dict[str, int] = {}
        self._first_lines: list[int] = []
        self._date_indices: list[Array] = []
        self._zone: str | None = None

    def _read(self, column: Column) -> list[int]:
        dates, moments, zones = zip(*column.parse(_split_spelled, _EXPECTED), strict=True)
        column.require(dates, "a whole date before the time of day, in the same cell")
        self._zone = zones[0] if self._zone is None else self._zone
        column.require([zone == self._zone for zone in zones], "the first row's time zone")
        for line, date in zip(column.lines, dates, strict=True):
            if date not in self._dates:
                self._dates[date] = len(self._dates)
                self._first_lines.append(line)
        # Some days have two spellings, with and without leading zeros.
        if len(self._dates) > 1000:
            column.refuse(dates.index(list(self._dates)[1000]), _NEAR)
        self._date_indices.append(np.array([self._dates[date] for date in dates], np.int16))
        return self._offsets(column, list(moments))

    def _joined(self) -> Array:
        dates = Column(self._first_lines, list(self._dates))
        days = np.array(_days_from_first(dates, self._orders))
        times: Array = super()._joined() + days[np.concatenate(self._date_indices)] * (86_400 * NS)
        return times


def _split_spelled(cell: str) -> tuple[str, datetime.datetime, str]:
    """A cell's date, its time on some fixed day, and the name of its zone unless that is UTC."""
    if (match := _SPELLED.fullmatch(cell.upper())) is None:
        raise ValueError("no time of day")
    date, hour, rest, half, offset, zone, year = match.groups("")
    if half and not 1 <= int(hour) <= 12:
        raise ValueError("no such hour")
    hours = int(hour) % 12 + 12 * (half == "PM") if half else int(hour)
    if zone in ("Z", "UTC", "GMT"):
        offset, zone = "Z", ""
    moment = datetime.datetime.fromisoformat(f"2000-01-01T{hours:02}{rest}{offset}")
    return date.strip("[ ,@") + year, moment, zone


def _days_from_first(dates: Column, orders: Iterable[str]) -> tuple[int, ...]:
    """Every order of day, month and year that reads all the dates must give the same answer."""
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
