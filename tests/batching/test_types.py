import asyncio
import runpy
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).with_name("typed_script.py")


def test_a_users_script_keeps_its_types_under_strict_mypy(tmp_path):
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    result = subprocess.run(
        [sys.executable, "-m", "mypy", *options, SCRIPT],
        cwd=SCRIPT.parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_script_runs():
    asyncio.run(runpy.run_path(str(SCRIPT))["main"]())
