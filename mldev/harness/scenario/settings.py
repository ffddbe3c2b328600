"""Changing a scenario's fields by their paths, such as `streams[0].arrivals.rate`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from mldev.arguments import NOT_A_KEY
from mldev.errors import ValidationError
from mldev.harness.scenario import fields
from mldev.harness.scenario.arrivals import Replay
from mldev.harness.scenario.specs import Scenario, Slo, name_streams
from mldev.timing import Linear

_Path = tuple[str | int, ...]

# Where a bare name is looked for, in this order.
_SCOPES = (
    *("", "device", "models.*", "streams.*", "streams.*.arrivals"),
    *("streams.*.slo", "models.*.timing", "device.timing"),
)
# What a path such as `slo.p99` starts from, where the scenario has no such table yet.
_BLANKS = {
    "slo": Slo(),
    "transfer_in": Linear(),
    "transfer_out": Linear(),
    "where": {},
    "backend_options": {},
}
# The tables whose keys the user chooses.
OPEN_TABLES = ("where", "backend_options")


def with_settings(scenario: Scenario, settings: Mapping[str, Any]) -> Scenario:
    """A copy of `scenario` with the fields at some paths replaced.

    A model or stream in a path is an index, a name, or `*` for all. A bare name, such as
    `engines` or `max_batches`, stands for that field of the device, or of every model or stream.
    A log is read again if one of its keys changes.
    """
    return Scenario(**apply_settings(_keys(scenario), settings)) if settings else scenario


def apply_settings(keys: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """`with_settings` for the keywords of a `Scenario`, which need not be valid together yet."""
    changes = {path: value for text, value in settings.items() for path in _resolve(keys, text)}
    changed: dict[str, Any] = _replace(keys, changes, "")
    return changed


def resolve(scenario: Scenario, text: str) -> list[_Path]:
    """Every field that `text` stands for."""
    return _resolve(_keys(scenario), text)


def _resolve(keys: dict[str, Any], text: str) -> list[_Path]:
    steps = [step for step in re.split(r"[.\[\]]", text) if step]
    for scope in _SCOPES if steps else ():
        if paths := list(_match(keys, "", [*filter(None, scope.split(".")), *steps])):
            return paths
    known = {name if len(steps) > 1 else name.rpartition(".")[2]: 0 for name in _names(keys, "")}
    known.pop(text, None)  # A key of a table that a bare name does not reach.
    raise ValidationError(f"{text}: the scenario has no such field; {fields.nearest(text, known)}")


def _keys(node: Any) -> dict[str, Any]:
    return attrs.asdict(node, recurse=False, filter=lambda field, _: field.metadata != NOT_A_KEY)


def _children(node: Any) -> dict[Any, Any]:
    if isinstance(node, tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node)
    if not attrs.has(type(node)):
        return {}
    keys = (_keys(node.log.file) if isinstance(node, Replay) and node.log else {}) | _keys(node)
    return {key: _BLANKS.get(key) if value is None else value for key, value in keys.items()}


def _match(node: Any, own_key: str | int, steps: list[str]) -> Iterator[_Path]:
    if not steps:
        yield ()
    elif own_key in OPEN_TABLES:
        yield (".".join(steps),)
    else:
        step, children = steps[0], _children(node)
        names: list[Any] = [
            child.name if own_key == "models" else None for child in children.values()
        ]
        if own_key == "streams":
            names = name_streams(node)
        for (key, child), name in zip(children.items(), names, strict=True):
            if step in (str(key), name) or (step == "*" and isinstance(key, int)):
                yield from ((key, *rest) for rest in _match(child, key, steps[1:]))


def _place(place: str, key: str | int) -> str:
    return f"{place}[{key}]" if isinstance(key, int) else fields.join(place, key)


def _names(node: Any, place: str) -> Iterator[str]:
    for key, child in _children(node).items():
        yield _place(place, key)
        yield from _names(child, _place(place, key))


def _replace(node: Any, changes: dict[_Path, Any], place: str) -> Any:
    """All of a node's changes are made at once, since they may be valid only together."""
    if () in changes:
        return changes[()]
    children = _children(node)
    updates: dict[Any, Any] = {}
    for key in dict.fromkeys(path[0] for path in changes):
        below = {path[1:]: value for path, value in changes.items() if path[0] == key}
        updates[key] = _replace(children.get(key), below, _place(place, key))
    if isinstance(node, tuple):
        return tuple((children | updates).values())
    if isinstance(node, Mapping):
        return children | updates
    if isinstance(node, Replay) and node.log and updates.keys() - _keys(node).keys():
        if given := updates.keys() & {"times", "lengths"}:
            raise ValidationError(f"{place}.{min(given)}: set this or the log's keys, not both")
        node = attrs.evolve(node.log.file, speed=node.speed)
    with fields.placed(place):
        return attrs.evolve(node, **updates)
