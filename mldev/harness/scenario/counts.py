"""Telling a log of counts from a log of requests, and counts from rates and running totals."""

import math
import re

import numpy as np

from mldev.errors import ValidationError
from mldev.files.tables import TableReader, unit_in, words
from mldev.harness.scenario.fields import NS
from mldev.tensor import Array

_COUNTS = re.compile(
    r"^((req|request|op|call|query|total|doc|event|hit|sample) ?)?"
    r"(counts?|cnt|n|sum|total|value|rate)( star| of records)?$"
    r"|\b(requests|reqs|ops|calls|queries|hits|invocations|arrivals)\b"
    r"|\b(qps|rps|(req|request|op|call|query) per s(ec|econd)?)\b"
)
_NOT_COUNTS = re.compile(r"\b(latency|elapsed|duration)\b|\b(id|seq|index|frame|status|code|port)$")
_NUMBER = re.compile(r"\d+([\s.,'\u2019]\d{3}|,\d\d)*([.,]\d*)?([eE][-+]?\d+| ?[kKM])?")
# How a heading says that it is a rate, by the seconds for which it counts. The first match holds.
_RATES = {
    60: re.compile(r"\b([qrt]pm|per min(ute)?)\b"),
    3600: re.compile(r"\bper (h|hr|hour)\b"),
    1: re.compile(r"\b([fiqrt]ps|per s(ec|econd)?|i?rate|throughput)\b"),
}
# Prometheus ends a counter's name with "_total".
_RUNNING_TOTAL = re.compile(r"^\w+_total\b|cumulative", re.IGNORECASE)
_MOST_COUNTERS = 16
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
    suspects = [index for index, heading in unused.items() if not _is_duration_or_label(heading)]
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


def _is_periodic(times: Array) -> bool:
    stamps, rows = np.unique(times, return_counts=True)
    gaps = np.diff(stamps)
    # A busy log with coarse stamps fills every second too, but not with as many rows each time.
    if not gaps.size or (rows == rows.max()).mean() <= 0.5:
        return False
    if not (gaps % (60 * NS)).any():  # Periods with no requests may be left out.
        return True
    period = np.sort(gaps)[gaps.size // 2]
    even = np.isclose(gaps, period, rtol=0.05).sum()
    return bool(period >= _SHORTEST_PERIOD and even >= max(2, 0.7 * gaps.size))


def _is_duration_or_label(heading: str) -> bool:
    return unit_in(heading) in ("s", "ms", "us", "ns") or bool(_NOT_COUNTS.search(words(heading)))


def _may_count(cells: list[str], rows_before: int) -> bool:
    """Text, row numbers and a column of ones are no counts."""
    row_numbers = (list(map(str, range(n, n + len(cells)))) for n in (rows_before, rows_before + 1))
    return any(map(_NUMBER.fullmatch, set(cells) - {"1"})) and cells not in row_numbers


def ops_of_rows(heading: str, times: Array, counts: Array, running_total: bool | None) -> Array:
    """The ops in each row's period, from the rows' times and the cells of their count column."""
    stamps, stamp_of_row = np.unique(times, return_inverse=True)
    if stamps.size > 1:
        _check_period_of_rate(heading, stamps)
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
    return np.append(np.where(steps < 0, totals[1:], steps), 0).astype(np.int64)[stamp_of_row]


def _rises_in_turn(totals: Array) -> bool:
    """Whether the rows may be those of several counters, which were read one after another."""
    rises = (totals[turn:] - totals[:-turn] for turn in range(2, _MOST_COUNTERS + 1))
    return any((each > 0).sum() >= 20 and each.min() >= 0 for each in rises)


def _check_period_of_rate(heading: str, stamps: Array) -> None:
    """A rate is a count only if each row covers the rate's own unit of time."""
    period = next((each for each, rate in _RATES.items() if rate.search(words(heading))), None)
    if period and not math.isclose(step := np.median(np.diff(stamps)) / NS, period, rel_tol=0.01):
        raise ValidationError(
            f"count_column: {heading!r} is a rate, and rows are {step:g} s apart; "
            "give a column with the ops in each row's whole period"
        )
