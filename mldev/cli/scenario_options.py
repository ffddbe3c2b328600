"""The options with which `mldev load` and `mldev plan` choose and change a scenario."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeAlias

import typer

from mldev import harness
from mldev.errors import ValidationError
from mldev.harness.scenario.reader import BUILT_IN
from mldev.harness.scenario.settings import OPEN_TABLES

ScenarioArgument: TypeAlias = Annotated[
    Path | None, typer.Argument(help="A TOML scenario. With none, a built-in one runs.")
]
ClockOption: TypeAlias = Annotated[str | None, typer.Option(help="virtual or real.")]
DurationOption: TypeAlias = Annotated[
    float | None, typer.Option(help="Seconds until arrivals stop.")
]
WarmupOption: TypeAlias = Annotated[float | None, typer.Option(help="Seconds to leave uncounted.")]
SeedOption: TypeAlias = Annotated[int | None, typer.Option(help="The first replication's seed.")]
ReplicationsOption: TypeAlias = Annotated[int | None, typer.Option(help="Runs to pool.")]
SetOption: TypeAlias = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="FIELD=VALUE", help="Change a field, such as engines=4."),
]

# A table is read along with its scenario, before any option applies.
_TABLE_FILE_KEY = re.compile(r"(?:.*\.)?(timing|transfer_in|transfer_out)\.(path|unit|column)")


def read_with_settings(
    path: Path | None, settings: list[str] | None, **options: Any
) -> harness.Scenario:
    changes = {}
    for setting in settings or ():
        name, values = parse_setting("--set", setting)
        if len(values) != 1:
            raise ValidationError(f"--set: expected one value, or a list in [ ], got {setting!r}")
        changes[name] = values[0]
    overrides = {name: value for name, value in options.items() if value is not None}
    return harness.read_scenario(path or BUILT_IN, settings=changes, **overrides)


def parse_setting(option: str, text: str) -> tuple[str, list[Any]]:
    """Split FIELD=A,B,C. Values are written as in TOML, but a word needs no quotes."""
    head, brace, table = text.partition("{")
    name, _, values = head.rpartition("=")
    values += brace + table
    if not name.strip() or not values.strip():
        raise ValidationError(f"{option}: expected FIELD=VALUE, got {text!r}")
    if found := _TABLE_FILE_KEY.fullmatch(name.strip()):
        table, key = found.groups()
        raise ValidationError(
            f"{option}: a timing table's {key} can be set only in the scenario file, "
            f'as in {table} = {{ kind = "table", path = "card.csv", column = "p50", unit = "ms" }}'
        )
    if values.lstrip().startswith("{") and not name.strip().endswith(OPEN_TABLES):
        raise ValidationError(f"{option}: give a table's keys one by one, as in slo.p99=0.005")
    try:
        return name.strip(), tomllib.loads(f"values = [{values}]")["values"]
    except (ValueError, RecursionError):
        return name.strip(), [_number_or_word(word.strip()) for word in values.split(",")]


def _number_or_word(word: str) -> float | str:
    try:
        return float(word)  # TOML has no ".5".
    except ValueError:
        return word
