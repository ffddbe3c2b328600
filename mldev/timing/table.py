"""The timing model that interpolates measured times, and its stored form."""

import bisect
import contextlib
import functools
import io
import itertools
import json
import math
import os
import random
import re
import reprlib
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import attrs

from mldev.arguments import NOT_A_KEY, as_number, as_seconds, whole_number
from mldev.errors import ValidationError
from mldev.files.outputs import atomic_write
from mldev.files.tables import open_text
from mldev.timing.base import BuiltinTimingModel, ModelTraits
from mldev.timing.stalls import Stall, lost_seconds, separate
from mldev.timing.table_csv import read_samples

FORMAT = "mldev-timing-table"
VERSION = 1
MAX_FILE_BYTES = 8 << 20
MAX_BATCHES = 2**31
MAX_SPREAD = 200
# Fewer would average a rare long stall away, and a short model wakes its host very often.
MAX_HOST = 4096

_ADDITIONS = ("jitter", "switch", "per_unit")
_OPTIONAL_IN_ROW = {"spread", "stalls"}
_OPTIONAL = {"concurrent", "sequence", "host", *_ADDITIONS}


def _as_batches(batches: Any, field: str) -> int:
    return whole_number(field, batches, 1, MAX_BATCHES)


def _is_stored_table(text: str, path: str | os.PathLike[str]) -> bool:
    """A stored table is one JSON object. JSON Lines has several, or a name that says so."""
    name = os.fspath(path).lower().removesuffix(".gz")
    is_lines = name.endswith((".jsonl", ".ndjson")) or re.match(r"\s*\{.*\}\s*\n\s*\{", text)
    return not is_lines and (text.lstrip().startswith("{") or name.endswith(".json"))


def _as_samples(samples: Any, field: str) -> tuple[float, ...]:
    if not isinstance(samples, Iterable):
        raise ValidationError(f"{field}: expected a list of seconds, got {reprlib.repr(samples)}")
    return tuple(as_seconds(sample, field) for sample in samples)


def _by_batches(rows: Mapping[int, Any], field: str) -> list[tuple[int, Any]]:
    if not isinstance(rows, Mapping):
        raise ValidationError(
            f"{field}: expected a mapping from batch counts, got {reprlib.repr(rows)}; "
            "Table.load(path) reads a file"
        )
    return sorted({_as_batches(batches, field): row for batches, row in rows.items()}.items())


def _as_times(times: Mapping[int, float]) -> dict[int, float]:
    rows = _by_batches(times, "times")
    if not rows:
        raise ValidationError("times: expected at least one batch count, got none")
    return {batches: as_seconds(value, f"times[{batches}]") for batches, value in rows}


def _as_spread(spread: Mapping[int, Iterable[float]]) -> dict[int, tuple[float, ...]]:
    rows = ((n, _as_samples(runs, f"spread[{n}]")) for n, runs in _by_batches(spread, "spread"))
    return {batches: samples for batches, samples in rows if any(samples)}


def _as_stalls(stalls: Mapping[int, Any]) -> dict[int, tuple[Stall, ...]]:
    rows = ((n, _as_pairs(pairs, f"stalls[{n}]")) for n, pairs in _by_batches(stalls, "stalls"))
    return {batches: pairs for batches, pairs in rows if pairs}


def _as_pairs(pairs: Any, field: str) -> tuple[Stall, ...]:
    what = "pairs of seconds and a chance, with chances that add up to at most 1"
    with contextlib.suppress(TypeError, ValueError):
        stalls = [Stall(as_seconds(s, field), as_number(c, field, what, 0, 1)) for s, c in pairs]
        if math.fsum(stall.chance for stall in stalls) <= 1:
            return tuple(stalls)
    raise ValidationError(f"{field}: expected {what}, got {reprlib.repr(pairs)}")


def _as_sequence(shares: Any) -> tuple[float, ...]:
    if not isinstance(shares, Iterable):
        raise ValidationError(f"sequence: expected a list, got {reprlib.repr(shares)}")
    return tuple(as_number(share, "sequence", "shares from 0 to 1", 0, 1) for share in shares)


def _as_host(seconds: Any) -> tuple[float, ...]:
    return tuple(_condense(sorted(_as_samples(seconds, "host")), MAX_HOST))


def _is_bool(_: object, field: "attrs.Attribute[bool]", value: object) -> None:
    if not isinstance(value, bool):
        raise ValidationError(f"{field.name}: expected true or false, got {reprlib.repr(value)}")


def _condense(ordered: list[float], most: int) -> list[float]:
    """The means of equal slices, which keep the weight of the slow tail as percentiles do not."""
    if len(ordered) <= most:
        return ordered
    edges = [len(ordered) * index // most for index in range(most + 1)]
    return [statistics.fmean(ordered[start:end]) for start, end in itertools.pairwise(edges)]


def _origin() -> Any:
    return attrs.field(default=None, kw_only=True, eq=False, repr=False, metadata=NOT_A_KEY)


@attrs.frozen(slots=False)
class Table(BuiltinTimingModel):
    """Mean seconds by batch count, with straight lines between the counts given.

    `spread` holds equally likely times for some batch counts. Each run draws from those of the
    nearest count, scaled to its own mean. Slow runs come in spells, so `sequence` may say how far
    up its spread each measured run was, from 0 to 1, and the draws then follow it.
    `stalls` holds what is too rare for a count's spread: pairs of the seconds that are added to a
    draw, and the chance of that. The mean includes them.
    `host` holds equally likely times by which the host wakes late to send an op. Only the
    harness's virtual clock uses them. `about` says what was measured, and where.
    `concurrent=False` marks the times of a function whose calls cannot overlap. `path` is the
    file that `load` read, and `column` and `unit` are those that it used in a CSV.
    """

    times: dict[int, float] = attrs.field(converter=_as_times, hash=False)
    spread: dict[int, tuple[float, ...]] = attrs.field(
        factory=dict, converter=_as_spread, kw_only=True, hash=False, repr=False
    )
    stalls: dict[int, tuple[Stall, ...]] = attrs.field(
        factory=dict, converter=_as_stalls, kw_only=True, hash=False, repr=False
    )
    sequence: tuple[float, ...] = attrs.field(
        default=(), converter=_as_sequence, kw_only=True, repr=False
    )
    host: tuple[float, ...] = attrs.field(default=(), converter=_as_host, kw_only=True, repr=False)
    about: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, eq=False, repr=False)
    concurrent: bool = attrs.field(default=True, kw_only=True, validator=_is_bool)
    path: str | None = _origin()
    column: str | None = _origin()
    unit: str | None = _origin()

    @classmethod
    def from_samples(
        cls, samples: Mapping[int, Sequence[float]], *, share_stalls: bool = False, **options: Any
    ) -> Self:
        """Make a table, with its spread, from the seconds of many runs at each batch count.

        `share_stalls` takes rare, very slow runs for the host's stalls, which any count may meet.
        """
        usual = {
            batches: sorted(_as_samples(runs, f"samples[{batches}]"))
            for batches, runs in _by_batches(samples, "samples")
        }
        stalls: dict[int, list[Stall]] = {}
        if share_stalls:
            usual, stalls = separate(usual)
        times, spread = {}, {}
        for batches, ordered in usual.items():
            if not ordered:
                raise ValidationError(f"samples[{batches}]: expected seconds, got none")
            times[batches] = statistics.fmean(ordered) + lost_seconds(stalls.get(batches, ()))
            if len(ordered) > 1:
                spread[batches] = _condense(ordered, MAX_SPREAD)
        return cls(times, spread=spread, stalls=stalls, **options)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        unit: str | None = None,
        column: str | None = None,
        spread: bool = True,
        jitter: float | str | None = None,
        switch: float | None = None,
        per_unit: float | None = None,
    ) -> Self:
        """Read a table that `save` or `mldev profile` wrote, or a CSV of batch sizes and times.

        For a CSV, `unit` ("s", "ms", "us" or "ns") serves if the file names none, and `column`
        chooses among several columns of times. With `spread=False` every run takes its mean.
        `jitter`, `switch` and `per_unit` replace those that the file holds, if any.
        """
        with open_text(path, MAX_FILE_BYTES) as file:
            text = file.read()
            if not _is_stored_table(text, path):
                read = read_samples(io.StringIO(text), unit, column)
                table = cls.from_samples(read.samples, column=read.column, unit=read.unit)
            elif unit is None and column is None:
                table = cls._from_json(text)
            else:
                raise ValidationError("unit and column are for CSV files; a JSON table has seconds")
        if not spread:
            host = [statistics.fmean(table.host)] if table.host else []
            table = attrs.evolve(table, spread={}, stalls={}, sequence=(), host=host)
        options = zip(_ADDITIONS, (jitter, switch, per_unit), strict=True)
        given: dict[str, Any] = {name: value for name, value in options if value is not None}
        return attrs.evolve(table, path=os.fspath(path), **given)

    @classmethod
    def _from_json(cls, text: str) -> Self:
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValidationError(f"not valid JSON: {error}") from error
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ValidationError(f'format: expected "{FORMAT}", as `mldev profile` writes')
        version, about, rows = (document.get(key) for key in ("version", "about", "rows"))
        if version != VERSION:
            raise ValidationError(f"version: expected {VERSION}, got {reprlib.repr(version)}")
        if not isinstance(rows, list):
            raise ValidationError(f"rows: expected a list, got {reprlib.repr(rows)}")
        times, spread, stalls = {}, {}, {}
        for index, row in enumerate(rows):
            if not isinstance(row, dict) or row.keys() - _OPTIONAL_IN_ROW != {"batches", "seconds"}:
                raise ValidationError(
                    f"rows[{index}]: expected batches, seconds and perhaps spread and stalls, "
                    f"got {reprlib.repr(row)}"
                )
            batches = _as_batches(row["batches"], f"rows[{index}].batches")
            if batches in times:
                raise ValidationError(f"rows[{index}].batches: an earlier row has {batches} too")
            times[batches] = as_seconds(row["seconds"], f"rows[{index}].seconds")
            spread[batches] = _as_samples(row.get("spread", ()), f"rows[{index}].spread")
            stalls[batches] = _as_pairs(row.get("stalls", ()), f"rows[{index}].stalls")
        about = about if isinstance(about, dict) else {}
        optional = {key: document[key] for key in document.keys() & _OPTIONAL}
        return cls(times, spread=spread, stalls=stalls, about=about, **optional)

    def to_dict(self) -> dict[str, Any]:
        """The stored form, which `save` writes as JSON."""
        rows = [
            {"batches": batches, "seconds": seconds, "spread": list(self.spread.get(batches, ()))}
            | ({"stalls": list(map(list, self.stalls[batches]))} if batches in self.stalls else {})
            for batches, seconds in self.times.items()
        ]
        return {
            "format": FORMAT,
            "version": VERSION,
            "about": dict(self.about),
            "concurrent": self.concurrent,
            "rows": rows,
            "sequence": list(self.sequence),
            "host": list(self.host),
            **{name: float(value) for name in _ADDITIONS if (value := getattr(self, name))},
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as JSON."""
        data = json.dumps(self.to_dict(), indent=1).encode() + b"\n"
        if len(data) > MAX_FILE_BYTES:
            raise ValidationError(f"{path}: the table is above {MAX_FILE_BYTES >> 20} MiB")
        with atomic_write(path) as stream:
            stream.write(data)

    def __attrs_post_init__(self) -> None:
        for field, base in ("spread", "times"), ("stalls", "spread"):
            if unmatched := getattr(self, field).keys() - getattr(self, base).keys():
                raise ValidationError(f"{field}: {base} has no row for {min(unmatched)} batches")

    @functools.cached_property
    def _counts(self) -> list[int]:
        return list(self.times)

    def seconds(self, nb_batches: int) -> float:
        """The mean time of a run. A table never extrapolates."""
        if nb_batches in self.times:
            return self.times[nb_batches]
        self._require(nb_batches, nb_batches, f"a run of {nb_batches}")
        index = bisect.bisect(self._counts, nb_batches)
        below, above = self._counts[index - 1 : index + 1]
        low, high = self.times[below], self.times[above]
        return low + (high - low) * (nb_batches - below) / (above - below)

    def prepare(self, model: ModelTraits, rng: random.Random) -> Callable[[int], float]:
        low, high = model.min_batches, model.max_batches
        self._require(low, high, f"{model.name!r}, which takes {low} to {high}")
        if not self.spread:
            return self.seconds
        choices = functools.cache(self._choices)
        start = rng.randrange(len(self.sequence)) if self.sequence else 0
        shares = itertools.cycle(self.sequence[start:] + self.sequence[:start])

        def draw(nb_batches: int) -> float:
            times, stalls, chances = choices(nb_batches)
            stall = stalls[bisect.bisect(chances, rng.random())] if chances else 0.0
            if not self.sequence:
                return stall + rng.choice(times)
            return stall + times[min(int(next(shares) * len(times)), len(times) - 1)]

        return draw

    def _choices(self, nb_batches: int) -> tuple[list[float], list[float], list[float]]:
        """The usual times, the stalls and then none, and the running sum of the stalls' chances."""
        nearest = min(self.spread, key=lambda count: abs(count - nb_batches))
        samples, stalls = self.spread[nearest], self.stalls.get(nearest, ())
        total = math.fsum(samples) + len(samples) * lost_seconds(stalls)
        wanted = self.seconds(nb_batches) * len(samples)
        if self.sequence:
            samples = tuple(sorted(samples))
        return (
            [wanted * (sample / total) for sample in samples],
            [*(wanted * (stall.seconds / total) for stall in stalls), 0.0],
            list(itertools.accumulate(stall.chance for stall in stalls)),
        )

    def _require(self, low: int, high: int, user: str) -> None:
        first, last = self._counts[0], self._counts[-1]
        if low < first or high > last:
            raise ValidationError(
                f"timing: the table covers {first} to {last} batches, which is not enough for "
                f"{user}; add rows, or set min_batches and max_batches"
            )
