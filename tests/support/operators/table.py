"""The table of operators and types in the docs."""

import re
from pathlib import Path

from support.operators.draw import TYPES

PAGE = Path(__file__).parents[3] / "docs" / "operators.md"


def documented_types():
    """Each operator of the page's first table, with its types."""
    rows = re.findall(r"^\| (`.+`) \| ([a-z0-9, ]+) \|.*\|$", PAGE.read_text("utf-8"), re.MULTILINE)
    return {
        name: TYPES if types == "any" else tuple(types.split(", "))
        for names, types in rows
        for name in re.findall(r"`(\w+)`", names)
    }
