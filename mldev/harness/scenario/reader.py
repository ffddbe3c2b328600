"""Reading a scenario file. The classes check the values, and this adds each one's place."""

import inspect
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from mldev import faults
from mldev.arguments import NOT_A_KEY
from mldev.errors import ValidationError
from mldev.files.tables import open_text
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrival_files import ArrivalFile
from mldev.harness.scenario.arrivals import ClosedLoop, Constant, OnOff, Poisson, Replay
from mldev.harness.scenario.fields import join, placed
from mldev.harness.scenario.settings import apply_settings
from mldev.harness.scenario.specs import (
    VERSION,
    DeviceSpec,
    ModelSpec,
    Scenario,
    Slo,
    Stream,
)
from mldev.timing import Linear, Roofline, Table

BUILT_IN = Path(__file__).with_name("built_in.toml")

# A reader takes a value and its place in the file.
_Reader: TypeAlias = Callable[[Any, str], Any]

_ARRIVALS = {
    "constant": Constant,
    "poisson": Poisson,
    "onoff": OnOff,
    "closed": ClosedLoop,
    "replay": Replay,
}
_TIMINGS = {"linear": Linear, "table": Table, "roofline": Roofline}
_FAULTS = {
    kind.__name__.lower(): kind
    for kind in (faults.Fail, faults.Hang, faults.Delay, faults.Corrupt, faults.Crash)
}


def read_scenario(
    path: str | os.PathLike[str],
    *,
    settings: Mapping[str, Any] | None = None,
    **overrides: Any,
) -> Scenario:
    """Read a TOML scenario, with the tables and logs that it names.

    `settings` are as for `with_settings`, and `overrides` replace top-level keys. Both apply
    before the logs are read and the whole is checked, so they can supply what the file lacks.
    Raises `ValidationError` with the place of a mistake.
    """
    with open_text(path, fields.MAX_FILE_BYTES) as text:
        table = {"name": Path(path).stem} | _parse(text.read()) | overrides
        keys = _File(Path(path).parent).scenario_keys(table)
    keys = apply_settings(keys, settings or {}) | {key: keys[key] for key in overrides}
    try:
        return Scenario(**keys)
    except ValidationError as error:
        raise ValidationError(f"{path}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    # The memory that tomllib takes grows with the square of a key's parts.
    if re.search(r"(?:\.[^.,=\n]++){200}", text):
        raise ValidationError("a dotted key is above the limit of 200 parts")
    try:
        table = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"not valid TOML: {error}") from None
    # First, because a later version's keys would otherwise look like spelling mistakes.
    if table.get("version", VERSION) != VERSION:
        raise fields.expected("version", f"{VERSION}, which this mldev reads", table["version"])
    return table


def as_scenario(scenario: Scenario | str | os.PathLike[str]) -> Scenario:
    if isinstance(scenario, Scenario):
        return scenario
    if not isinstance(scenario, str | os.PathLike):
        raise fields.expected("scenario", "a Scenario, or the path of a TOML file", scenario)
    return read_scenario(scenario)


def _as_table(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise fields.expected(place, "a table such as { key = value }", value)
    return value


def _keywords(make: Callable[..., Any], value: Any, place: str, **readers: _Reader) -> Any:
    """All of `make`'s keywords: a table's keys, some passed through readers, and the defaults."""
    table, parameters = _as_table(value, place), dict(inspect.signature(make).parameters)
    for field in attrs.fields(make) if isinstance(make, type) else ():
        if field.metadata == NOT_A_KEY:
            del parameters[field.name]
    for key in table:
        if key not in parameters:
            hint = fields.nearest(key, parameters)
            raise ValidationError(f"{join(place, key[:100])}: unknown key; {hint}")
    for key, parameter in parameters.items():
        if parameter.default is parameter.empty and key not in table:
            raise ValidationError(f"{join(place, key)}: this key is missing")
    nested = {
        key: read(table[key], join(place, key)) for key, read in readers.items() if key in table
    }
    return {key: parameter.default for key, parameter in parameters.items()} | table | nested


def _build(make: Callable[..., Any], value: Any, place: str, **readers: _Reader) -> Any:
    keywords = _keywords(make, value, place, **readers)
    with placed(place):
        return make(**keywords)


def _split_kind(kinds: Mapping[str, Any], value: Any, place: str) -> tuple[Any, dict[str, Any]]:
    table = dict(_as_table(value, place))
    if "kind" not in table:
        raise ValidationError(f"{place}.kind: this key is missing; {fields.nearest('', kinds)}")
    kind = str(table.pop("kind"))
    if kind.lower() not in kinds:
        hint = fields.nearest(kind, kinds)
        raise ValidationError(f"{place}.kind: unknown kind {kind[:100]!r}; {hint}")
    return kinds[kind.lower()], table


def _each(read: _Reader) -> _Reader:
    def read_all(values: Any, place: str) -> tuple[Any, ...]:
        if not isinstance(values, list):
            raise fields.expected(place, f"a list; head each one with [[{place}]]", values)
        return tuple(read(value, f"{place}[{index}]") for index, value in enumerate(values))

    return read_all


def _by_batches(value: Any, place: str) -> dict[Any, Any]:
    """TOML's keys are text. Those that are not numbers are left for `Table` to refuse."""
    rows = _as_table(value, place).items()
    return {int(key) if key.isdecimal() and len(key) < 20 else key: row for key, row in rows}


def _fault(value: Any, place: str) -> Any:
    return _build(*_split_kind(_FAULTS, value, place), place)


class _File:
    """The readers that need to know the folder, against which paths are resolved."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def scenario_keys(self, table: dict[str, Any]) -> Any:
        return _keywords(
            Scenario,
            table,
            "",
            device=lambda value, place: _build(DeviceSpec, value, place, timing=self._timing),
            models=_each(self._model),
            streams=_each(self._stream),
            faults=_each(_fault),
        )

    def _model(self, value: Any, place: str) -> Any:
        timings = dict.fromkeys(("timing", "transfer_in", "transfer_out"), self._timing)
        return _build(ModelSpec, value, place, source=self._path, inputs=self._inputs, **timings)

    def _stream(self, value: Any, place: str) -> Any:
        return _build(
            Stream,
            value,
            place,
            arrivals=self._arrivals,
            slo=lambda value, place: _build(Slo, value, place),
        )

    def _timing(self, value: Any, place: str) -> Any:
        kind, table = _split_kind(_TIMINGS, value, place)
        if kind is Table and "times" not in table:
            return _build(Table.load, table, place, path=self._path)
        return _build(kind, table, place, times=_by_batches, spread=_by_batches)

    def _arrivals(self, value: Any, place: str) -> Any:
        kind, table = _split_kind(_ARRIVALS, value, place)
        if kind is Replay and "times" not in table:
            return _build(ArrivalFile, table, place, path=self._path)
        return _build(kind, table, place)

    def _inputs(self, value: Any, place: str) -> list[Path]:
        return [self._path(name, place) for name in (value if isinstance(value, list) else [value])]

    def _path(self, value: Any, place: str) -> Path:
        if not isinstance(value, str) or "\0" in value:
            raise fields.expected(place, "a path", value)
        path = self._folder / value
        if not os.path.isfile(path):
            raise ValidationError(f"{place}: there is no file {path}")
        return path
