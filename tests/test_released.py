"""The programs of the first release's manual, and its examples, still run."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

RELEASE = "5ca433b"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The release's manual, its examples and its own tests, without its source."""
    folder = tmp_path_factory.mktemp("release")
    archive = folder / "release.zip"
    paths = ["README.md", "docs", "examples", "tests", "pyproject.toml"]
    command = ["git", "-C", Path(__file__).parents[1], "archive", "-o", archive, RELEASE, *paths]
    if not shutil.which("git") or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("this copy lacks the project's history")
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)
    return folder


@pytest.mark.parametrize(
    "arguments",
    [
        "-m pytest tests/test_docs.py::test_the_code_of_a_page_runs_as_one_script",
        "-m pytest tests/test_examples.py tests/graph/test_example.py",
        "examples/retrying_client.py",
        "examples/seed_sweep.py",
        "-m mldev load examples/scenarios/noisy_neighbour.toml",
    ],
)
def test_it_still_runs(release, arguments):
    result = subprocess.run(
        [sys.executable, *arguments.split()], cwd=release, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
