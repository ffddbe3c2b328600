"""Telling a log of counts from a log of requests, and counts from rates and running totals."""

import itertools
import re

import numpy as np

from mldev.errors import ValidationError
from mldev.files.tables import TableReader, words
from mldev.harness.scenario.fields import MAX_ARRIVALS, NS, expected, to_ns
from mldev.tensor import Array

_COUNTS = re.compile(
    r"^((req|request|op|call|query|total|doc|event|hit|sample) ?)?"
    r"(counts?|cnt|n|sum|total|value|rate)( star| of records)?$"
    r"|\b(requests|reqs|ops|calls|queries|hits|invocations|arrivals)\b"
    r"|\b(qps|rps|(req|request|op|call|query) (per )?s(ec|econd)?)\b"
)
# A whole heading must match, since a series may be called anything, such as "search-index".
_NOT_COUNTS = re.compile(
    r"((request|response|http|status|user|client|trace|span|session) )?"
    r"(latency|elapsed|duration|time|id|seq|index|frame|status|code|port)( [mun]?s(ec|econds)?)?"
)
_NUMBER = re.compile(r"\d+([\s.,'\u2019]\d{3}|,\d\d)*([.,]\d*)?([eE][-+]?\d+| ?[kKM])?( [a-z/]+)?")
# How a heading says that it is a rate, by the seconds for which it counts.
_RATES = {
    60: re.compile(r"\b([qrt]pm|per min(ute)?)$"),
    3600: re.compile(r"\bper (h|hr|hour)$"),
    1: re.compile(r"\b([fiqrt]ps|(per|reqs?|requests|ops|calls|queries) s(ec|econd)?)$"),
}
_PROMQL = re.compile(
    r"[\w (),]*\b(i?rate|increase)\([\w:]+(?:\{[^{}]*\})?\[([1-9]\d{0,4})([smh])\][\w (),]*"
)
_MAY_BE_A_RATE = re.compile(
    r"\b(i?rate|throughput|[fiqrt]p[sm]|per ([smhd]|\d+)|\d+[smhd]"
    r"|\d*(sec(ond)?|min(ute)?|hr|hour|day)s?)\b"
)
# Prometheus ends a counter's name with "_total".
_RUNNING_TOTAL = re.compile(r"^\w+_total\b|cumulative", re.IGNORECASE)
_MOST_SERIES = 16
_FAR_ABOVE_A_RISE = 3
_ROWS_TO_JUDGE_BY = 100_000
# Rows that are closer come from a camera or a load generator, and not from a metrics system.
_SHORTEST_PERIOD = NS // 10
_ADVICE = (
    "set count_column to it if a row stands for that many, or to false if each row is one request"
)


def refuse_counts(table: TableReader, used: set[int], times: Array) -> None:
    """Refuse a log in which a column that is not `used` may say how many ops a row stands for."""
    unused = {index: each for index, each in enumerate(table.headings) if index not in used}
    for heading in unused.values():
        if _COUNTS.search(words(heading)):
            raise ValidationError(f"{heading!r} looks like a count of requests; {_ADVICE}")
    suspects = [index for index, each in unused.items() if not _NOT_COUNTS.fullmatch(words(each))]
    if not suspects or not _is_periodic(times[:_ROWS_TO_JUDGE_BY]):
        return
    # Whatever its heading, a number for each period may be a count. It may come late in the file.
    rows = 0
    for columns in table.columns(suspects):
        for index, (_, cells) in columns.items():
            if _may_count(cells, rows):
                name = repr(unused[index]) if unused[index] else f"column {index + 1}"
                raise ValidationError(
                    f"the rows are evenly spaced or on whole minutes, so {name} may be a count of "
                    f"requests; {_ADVICE}"
                )
        rows += len(cells)


def refuse_turns(table: TableReader, used: set[int], times: Array, kept: Array) -> None:
    """Rates of series that are sampled in turn would pass for one series, and so be averaged."""
    unused = set(range(len(table.headings))) - used
    if not unused or np.unique(times[kept]).size < kept.sum():
        return
    for index, column in next(table.columns(unused)).items():
        labels = list(itertools.compress(column.cells, kept))
        turn = len(set(labels))
        if 2 <= turn <= len(labels) // 2 and labels[turn:] == labels[:-turn]:
            raise ValidationError(
                f"{table.headings[index]!r} may name {turn} series that are sampled in turn; set "
                "period to the seconds between the rows of one series"
            )


def _is_periodic(times: Array) -> bool:
    stamps, rows = np.unique(times, return_counts=True)
    gaps = np.diff(stamps)
    # A busy log with coarse stamps fills every second too, but not with as many rows each time.
    if not gaps.size or (rows == rows.max()).mean() <= 0.5:
        return False
    if not (gaps % (60 * NS)).any():  # Periods with no requests may be left out.
        return True
    for series in range(1, min(_MOST_SERIES, 1 + gaps.size // 4) + 1):  # They may take turns.
        steps = stamps[series:] - stamps[:-series]
        period = np.sort(steps)[steps.size // 2]
        even = np.isclose(steps, period, rtol=0.05 / series).sum()
        if period >= _SHORTEST_PERIOD * series and even >= max(2, 0.7 * steps.size):
            return True
    return False


def _may_count(cells: list[str], rows_before: int) -> bool:
    """Text, row numbers and a column of ones are no counts."""
    row_numbers = (list(map(str, range(n, n + len(cells)))) for n in (rows_before, rows_before + 1))
    return any(map(_NUMBER.fullmatch, set(cells) - {"1"})) and cells not in row_numbers


def seconds_counted(heading: str) -> int | None:
    """The time for which a rate or a sliding window counts, if its heading leaves no doubt."""
    if query := _PROMQL.fullmatch(heading[:1000]):
        window = int(query[2]) * {"s": 1, "m": 60, "h": 3600}[query[3]]
        return window if query[1] == "increase" else 1
    return next((each for each, rate in _RATES.items() if rate.search(words(heading))), None)


def row_periods(times: Array, kept: Array, period: float | None) -> Array:
    """The nanoseconds that each kept row lasts. A `period` of 0 is up to the next row."""
    starts = times[kept]
    if period:
        return np.full(starts.size, max(1, to_ns(period)))
    stamps, stamp_of_row = np.unique(starts, return_inverse=True)
    if stamps.size < 2:
        raise ValidationError("one time stamp does not say how long its ops took; set period")
    seen = steps = np.diff(stamps)
    if np.isin(stamps, times[~kept]).any():  # Series sampled together may leave out their zeros.
        seen = np.append(steps, np.diff(np.unique(times)))
    if period is None and seen.max() > 1.1 * seen.min():
        raise ValidationError(
            f"rows are {seen.min() / NS:g} to {seen.max() / NS:g} s apart; set period to the "
            "seconds that each row lasts, or to 0 if each lasts until the next"
        )
    periods: Array = np.append(steps, steps[-1])[stamp_of_row]
    return periods


def whole_ops(counts: Array) -> Array:
    """Each row's fraction is carried to the next, which keeps the total."""
    totals = np.rint(counts.cumsum(dtype=np.float64))
    if not 1 <= totals[-1] <= MAX_ARRIVALS:
        raise expected("count_column", f"1 to {MAX_ARRIVALS:,} ops in all", int(totals[-1]))
    ops: Array = np.diff(totals, prepend=0).astype(np.int64)
    return ops


def refuse_rates(heading: str, counts: Array) -> None:
    if _MAY_BE_A_RATE.search(words(heading)) or (counts % 1).any():
        raise ValidationError(
            f"count_column: {heading!r} may be a rate; set count_per to 1 if it is per second, or "
            "else to the seconds for which each value counts"
        )


def of_each_row(heading: str, times: Array, counts: Array, running_total: bool | None) -> Array:
    """What each row stands for, from a column that may be a running total."""
    stamps, stamp_of_row = np.unique(times, return_inverse=True)
    totals = np.bincount(stamp_of_row, counts)
    steps = np.diff(totals)
    # A counter falls only when its server restarts.
    rises, falls = (steps > 0).sum(), (steps < 0).sum()
    keeps_rising = rises > 3 + 10 * falls or _rises_in_turn(totals)
    if running_total is None and (keeps_rising or _RUNNING_TOTAL.search(heading)):
        sign = "keeps rising" if keeps_rising else "is named like a counter"
        raise ValidationError(
            f"count_column: {heading!r} {sign}; set running_total to true if it counts all "
            "requests so far, or to false if it counts those of each period"
        )
    if not running_total:
        return counts
    if stamps.size < times.size:
        raise ValidationError("running_total: rows share a time stamp; keep one series with where")
    if falls > 1 + steps.size // 20:
        raise ValidationError(
            f"running_total: {heading!r} falls {falls:,} times, too often for one counter; "
            "keep one series with where"
        )
    if rises and totals[1:][steps < 0].max(initial=0) > _FAR_ABOVE_A_RISE * steps.max():
        raise ValidationError(
            f"running_total: {heading!r} falls but stays far above 0, as a sum of counters does "
            "when one restarts; export their increase(), or one series"
        )
    rows: Array = np.append(np.where(steps < 0, totals[1:], steps), 0)[stamp_of_row]
    return rows


def _rises_in_turn(totals: Array) -> bool:
    """Whether the rows may be those of several counters, which were read one after another."""
    rises = (totals[turn:] - totals[:-turn] for turn in range(2, _MOST_SERIES + 1))
    return any((each > 0).sum() >= 20 and each.min() >= 0 for each in rises)
