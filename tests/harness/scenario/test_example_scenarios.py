"""What the comments of the example scenarios promise."""

import pytest

from mldev import harness
from support.scenarios import EXAMPLES, run


@pytest.mark.parametrize(
    ("name", "settings", "is_met"),
    [
        ("priorities", {}, True),
        ("priorities", {"priorities": [0, 0]}, False),
        ("card_with_link", {}, True),
        ("card_with_link", {"rate": 1700, "engines": 8}, False),
    ],
)
def test_an_example_meets_or_misses_its_slo(name, settings, is_met):
    path = EXAMPLES / "scenarios" / f"{name}.toml"
    assert run(harness.read_scenario(path, settings=settings, duration=12)).slo_met is is_met
