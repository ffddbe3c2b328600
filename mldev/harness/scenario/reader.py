"""Reading a scenario file. cattrs walks its tables, and their classes check the values."""

import functools
import inspect
import os
import re
import reprlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NewType, NoReturn, NotRequired, TypedDict, is_typeddict

import attrs
import cattrs
from cattrs.gen.typeddicts import make_dict_structure_fn

from mldev import faults
from mldev.arguments import NOT_A_KEY
from mldev.errors import ValidationError
from mldev.files.tables import open_text
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrival_files import ArrivalFile
from mldev.harness.scenario.arrivals import Arrivals, ClosedLoop, Constant, OnOff, Poisson, Replay
from mldev.harness.scenario.settings import apply_settings
from mldev.harness.scenario.specs import VERSION, DeviceSpec, ModelSpec, Scenario, Slo, Stream
from mldev.timing import Linear, Roofline, Table, TimingModel

BUILT_IN = Path(__file__).with_name("built_in.toml")

_Paths = NewType("_Paths", list[Path])
_ByBatches = NewType("_ByBatches", dict[int, Any])

_FAULTS = faults.Fail, faults.Hang, faults.Delay, faults.Corrupt, faults.Crash
# What the key `kind` chooses among.
_KINDS: dict[Any, dict[str, Any]] = {
    Arrivals: {
        "constant": Constant,
        "poisson": Poisson,
        "onoff": OnOff,
        "closed": ClosedLoop,
        "replay": Replay,
    },
    TimingModel: {"linear": Linear, "table": Table, "roofline": Roofline},
    faults.Fault: {kind.__name__.lower(): kind for kind in _FAULTS},
}
# What reads a table of these kinds from a file, if it has no `times` of its own.
_FROM_FILE: dict[Any, Any] = {Table: Table.load, Replay: ArrivalFile}
_LISTS = {
    "models": tuple[ModelSpec, ...],
    "streams": tuple[Stream, ...],
    "faults": tuple[faults.Fault, ...],
}
_TIMINGS = dict.fromkeys(("timing", "transfer_in", "transfer_out"), TimingModel)
# The keys that need structuring. Any other goes to its class as it is, so "2" is never taken for 2.
_TYPES: dict[Any, dict[str, Any]] = {
    Scenario: {"device": DeviceSpec, **_LISTS},
    DeviceSpec: _TIMINGS,
    ModelSpec: {"source": Path, "inputs": _Paths, **_TIMINGS},
    Stream: {"arrivals": Arrivals, "slo": Slo},
    Table: dict.fromkeys(("times", "spread", "stalls"), _ByBatches),
    **{make: {"path": Path} for make in _FROM_FILE.values()},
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
        keys = _scenario_keys(table, Path(path).parent.absolute())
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


def _scenario_keys(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """All the keywords of a `Scenario`, which cannot be made until settings have applied."""
    for key in _LISTS:
        if not isinstance(table.get(key, []), list):
            raise fields.expected(key, f"a list; head each one with [[{key}]]", table[key])
    try:
        keys: dict[str, Any] = _converter(folder).structure(table, _keys_of(Scenario))
    except cattrs.BaseValidationError as errors:
        _raise_first(errors, table, "")
    return {field.name: field.default for field in attrs.fields(Scenario)} | keys


@functools.lru_cache(16)
def _converter(folder: Path) -> cattrs.Converter:
    converter = cattrs.Converter()
    strict = functools.partial(make_dict_structure_fn, _cattrs_forbid_extra_keys=True)
    converter.register_structure_hook_factory(is_typeddict, lambda keys: strict(keys, converter))

    def build(value: Any, make: Any) -> Any:
        table = _as_table(value)
        if make in _KINDS:
            make = _pop_kind(table, _KINDS[make])
            make = make if "times" in table else _FROM_FILE.get(make, make)
        return make(**converter.structure(table, _keys_of(make)))

    def path(value: Any, _: object = None) -> Path:
        if not isinstance(value, str) or "\0" in value:
            raise ValidationError(f"expected a path, got {reprlib.repr(value)}")
        if not os.path.isfile(folder / value):
            raise ValidationError(f"there is no file {folder / value}")
        return folder / value

    def paths(value: Any, _: object) -> list[Path]:
        return list(map(path, value if isinstance(value, list) else [value]))

    hooks = dict.fromkeys((DeviceSpec, ModelSpec, Stream, Slo, *_KINDS), build)
    for kind, hook in (hooks | {Path: path, _Paths: paths, _ByBatches: _by_batches}).items():
        converter.register_structure_hook(kind, hook)
    return converter


@functools.cache
def _keys_of(make: Any) -> Any:
    """A `TypedDict` of the keywords that a file may give to `make`."""
    keys = {}
    for name, parameter in inspect.signature(make).parameters.items():
        if not attrs.has(make) or attrs.fields_dict(make)[name].metadata != NOT_A_KEY:
            kind = _TYPES.get(make, {}).get(name, Any)
            keys[name] = kind if parameter.default is parameter.empty else NotRequired[kind]
    return TypedDict("Keys", keys)  # type: ignore[operator]


def _as_table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValidationError(
            f"expected a table such as {{ key = value }}, got {reprlib.repr(value)}"
        )
    return dict(value)


def _pop_kind(table: dict[str, Any], kinds: dict[str, Any]) -> Any:
    if "kind" not in table:
        raise ValidationError(f"kind: this key is missing; {fields.nearest('', kinds)}")
    if (kind := str(table.pop("kind"))).lower() not in kinds:
        raise ValidationError(f"kind: unknown kind {kind[:100]!r}; {fields.nearest(kind, kinds)}")
    return kinds[kind.lower()]


def _by_batches(value: Any, _: object) -> dict[Any, Any]:
    """TOML's keys are text. Those that are not numbers are left for `Table` to refuse."""
    rows = _as_table(value).items()
    return {int(key) if key.isdecimal() and len(key) < 20 else key: row for key, row in rows}


def _raise_first(error: Exception, value: Any, place: str) -> NoReturn:
    """An unknown key goes before the others, since it may be a missing one misspelled."""
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        key = next(key for key in value if key in error.extra_fields)
        hint = fields.nearest(key, error.cl.__annotations__)
        raise ValidationError(f"{fields.join(place, key[:100])}: unknown key; {hint}") from None
    if isinstance(error, cattrs.ClassValidationError | cattrs.IterableValidationError):
        of_keys, of_table = error.group_exceptions()
        for each in of_table:
            _raise_first(each, value, place)
        each, note = of_keys[0]
        if isinstance(note, cattrs.AttributeValidationNote):
            _raise_first(each, value.get(note.name), fields.join(place, note.name))
        _raise_first(each, value[note.index], f"{place}[{note.index}]")
    with fields.placed(place):
        raise ValidationError("this key is missing") if isinstance(error, KeyError) else error
