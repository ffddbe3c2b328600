"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from mldev.demo import tones_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs_as_one_script(page, tmp_path):
    (tmp_path / "tones.tflite").write_bytes(tones_model())
    (tmp_path / "test_page.py").write_text(code_of(page), "utf-8")
    has_tests = re.search(r"^(async )?def test_", code_of(page), re.M)
    runner = ["-m", "pytest", "--asyncio-mode=auto"] if has_tests else []
    result = subprocess.run(
        [sys.executable, *runner, "test_page.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.M)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_readme_links_every_page_and_ci_runs_its_test_command():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    (command,) = re.findall(r"^python3 .*pytest.*", readme, re.M)
    assert command in (ROOT / ".ci" / "run").read_text()
