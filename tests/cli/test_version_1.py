"""The trace archive and the timeline in `version_1` were written by the first release."""

import json
import shutil
from pathlib import Path

import pytest

from support.commands import mldev
from support.documents import assert_holds


@pytest.fixture(autouse=True)
def stored(clips):
    shutil.copytree(Path(__file__).with_name("version_1"), ".", dirs_exist_ok=True)


def test_a_trace_archive_opens_whole():
    outcome = mldev("compare tones.tflite clips.npy trace.npz")
    assert outcome.status == 0
    assert "All 3 paired tensors match" in outcome.out


def test_a_timeline_has_every_event_and_field_that_it_had():
    assert mldev("load card.toml --trace new.json").status == 0
    assert_holds(*(json.loads(Path(name).read_text()) for name in ("new.json", "timeline.json")))
