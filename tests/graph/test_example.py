import json
import runpy
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "hand_built_graph.py"


def test_hand_built_graph(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    debug, real = capsys.readouterr().out.splitlines()
    # -0.5 and -0.1 both lie halfway between two codes, and round away from zero.
    assert json.loads(debug)["data"] == [[97, 99, 105, 110]]
    assert real == "real values: -0.6 -0.2 1.0 2.0"
