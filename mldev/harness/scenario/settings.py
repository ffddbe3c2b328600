"""Changing a scenario's fields by their paths, such as `streams[0].arrivals.rate`."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from mldev.arguments import NOT_A_KEY
from mldev.errors import ValidationError
from mldev.harness.scenario import fields
from mldev.harness.scenario.reader import join, placed
from mldev.harness.scenario.specs import Scenario, Slo
from mldev.timing import Linear

_Path = tuple[str | int, ...]

# Where a bare name is looked for, in this order.
_SCOPES = ("", "device", "models.*", "streams.*", "streams.*.arrivals")
# What a path such as `slo.p99` starts from, where the scenario has no such table yet.
_BLANKS = {"slo": Slo(), "transfer_in": Linear(), "transfer_out": Linear()}


def with_settings(scenario: Scenario, settings: Mapping[str, Any]) -> Scenario:
    """A copy of `scenario` with the fields at some paths replaced.

    A model or stream in a path is an index, a name, or `*` for all. A bare name, such as
    `engines` or `max_batches`, stands for that field of the device, or of every model or stream.
    """
    changes = {path: value for text, value in settings.items() for path in resolve(scenario, text)}
    changed: Scenario = _replace(scenario, changes, "") if changes else scenario
    return changed


def resolve(scenario: Scenario, text: str) -> list[_Path]:
    """Every field that `text` stands for."""
    steps = [step for step in re.split(r"[.\[\]]", text) if step]
    for scope in _SCOPES if steps else ():
        if paths := list(_match(scenario, scenario, [*filter(None, scope.split(".")), *steps])):
            return paths
    known = {
        name if len(steps) > 1 else name.rpartition(".")[2]: 0 for name in _names(scenario, "")
    }
    raise ValidationError(f"{text}: the scenario has no such field; {fields.nearest(text, known)}")


def _children(node: Any) -> dict[str | int, Any]:
    if isinstance(node, tuple):
        return dict(enumerate(node))
    if not attrs.has(type(node)):
        return {}
    keys = attrs.asdict(node, recurse=False, filter=lambda field, _: field.metadata != NOT_A_KEY)
    return {key: _BLANKS.get(key) if value is None else value for key, value in keys.items()}


def _match(scenario: Scenario, node: Any, steps: list[str]) -> Iterator[_Path]:
    if not steps:
        yield ()
        return
    step = steps[0]
    children = _children(node)
    if node is scenario.streams:
        names: list[Any] = scenario.stream_names
    else:
        names = [child.name if node is scenario.models else None for child in children.values()]
    for (key, child), name in zip(children.items(), names, strict=True):
        if step in (str(key), name) or (step == "*" and isinstance(key, int)):
            yield from ((key, *rest) for rest in _match(scenario, child, steps[1:]))


def _place(place: str, key: str | int) -> str:
    return f"{place}[{key}]" if isinstance(key, int) else join(place, key)


def _names(node: Any, place: str) -> Iterator[str]:
    for key, child in _children(node).items():
        yield _place(place, key)
        yield from _names(child, _place(place, key))


def _replace(node: Any, changes: dict[_Path, Any], place: str) -> Any:
    """All of a node's changes are made at once, since they may be valid only together."""
    if () in changes:
        return changes[()]
    children, updates = _children(node), {}
    for key in dict.fromkeys(path[0] for path in changes):
        below = {path[1:]: value for path, value in changes.items() if path[0] == key}
        updates[key] = _replace(children[key], below, _place(place, key))
    if isinstance(node, tuple):
        return tuple((children | updates).values())
    with placed(place):
        return attrs.evolve(node, **{str(key): value for key, value in updates.items()})
