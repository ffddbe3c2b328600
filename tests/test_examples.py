"""The examples of bursts, polling and many callers."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import mldev
from mldev.demo import tone_samples, tones_model
from support.tflite import reference

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture(scope="module")
def litert_summary():
    model, (clips, labels) = tones_model(), tone_samples(1000)
    found = [reference(model, [clip[None]])[0].argmax() for clip in clips]
    return f"1000 ops, accuracy {np.mean(found == labels):.1%}"


def test_bursts(capsys, litert_summary):
    runpy.run_path(str(EXAMPLES / "bursts.py"), run_name="__main__")
    assert capsys.readouterr().out == f"{litert_summary}\n"


def test_polling(capsys, litert_summary):
    runpy.run_path(str(EXAMPLES / "polling.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith(litert_summary)


def test_polling_on_the_virtual_clock(capsys, litert_summary):
    mldev.simulate(runpy.run_path(str(EXAMPLES / "polling.py"))["main"])
    assert capsys.readouterr().out.startswith(litert_summary)


def test_text_callers(capsys):
    runpy.run_path(str(EXAMPLES / "text_callers.py"), run_name="__main__")
    first, last, summary = capsys.readouterr().out.splitlines()
    assert (first, last) == ("REQUEST 0 has 9 characters", "REQUEST 199 has 11 characters")
    assert int(re.fullmatch(r"200 calls took (\d+) runs", summary)[1]) < 20


def test_streaming(capsys):
    runpy.run_path(str(EXAMPLES / "streaming.py"), run_name="__main__")
    # The tone's power is 0.5, and the smoothed power passes 0.1 in its third frame.
    assert capsys.readouterr().out.splitlines() == [
        "microphone 0 heard a sound at 0.32 s",
        "microphone 1 heard a sound at 0.72 s",
    ]


def test_the_readme_shows_what_the_retrying_client_prints(capsys):
    mldev.simulate(runpy.run_path(str(EXAMPLES / "retrying_client.py"))["main"])
    line = capsys.readouterr().out
    assert line.startswith("2880 right answers")
    assert line in (EXAMPLES.parent / "README.md").read_text("utf-8")
