"""The files in version_1/ were written by mldev 0.1.0, and then gzipped."""

import gzip
import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mldev import ValidationError, harness
from mldev.demo import tones_model
from mldev.harness import Plan, Poisson, Replay, Report, Slo
from mldev.timing import Roofline, Table
from support.documents import assert_holds
from support.scenarios import simple


@pytest.mark.parametrize("kind", [Report, Plan])
def test_a_file_of_the_first_release_opens_whole(kind, tmp_path):
    name = f"{kind.__name__.lower()}.json"
    stored = gzip.decompress((Path(__file__).parent / "version_1" / f"{name}.gz").read_bytes())
    (tmp_path / name).write_bytes(stored)
    kind.load(tmp_path / name).save(tmp_path / "again.json")
    assert_holds(json.loads((tmp_path / "again.json").read_text()), json.loads(stored))


@pytest.mark.parametrize(
    "timing",
    [
        Table({1: 2e-3}, spread={1: [1e-3, 3e-3]}),
        Roofline(math.inf, math.inf, 2e-3),
        lambda batches: 2e-3,
    ],
)
def test_a_report_comes_back_as_it_was_saved(timing, tmp_path):
    replay = Replay([0, 0.001, 0.5], lengths=[1, 2, 3])
    report = harness.run(simple(replay, 1, timing, Slo(max=1e-3), source=tones_model()))
    report.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == report


def test_a_plan_comes_back_as_it_was_saved(tmp_path):
    scenario = simple(Poisson(900), 0.2, slo=Slo(p50=1.1e-3))
    with ThreadPoolExecutor(1) as executor:
        plan = harness.plan(scenario, vary={"engines": [1, 3]}, executor=executor)
    plan.save(tmp_path / "p.json")
    assert Plan.load(tmp_path / "p.json") == plan


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[]", "its version is None"),
        ('{"version": 2}', "its version is 2"),
        ('{"version": 1}', r"missing @ \$.name"),
    ],
    ids=["empty", "deep", "list", "later", "bare"],
)
def test_another_file_is_refused_with_the_cause(text, cause, tmp_path):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(ValidationError, match=cause):
        Report.load(tmp_path / "r.json")


def test_a_damaged_report_is_read_or_refused(tmp_path):
    text = json.dumps(harness.run(simple(Replay([0, 0]), 1, slo=Slo(max=1e-3))).to_dict())
    values = list(re.finditer(r'(?<=": )[^,\[\]{}]+', text))
    rng, outcomes = random.Random(0), set()
    for _ in range(200):
        old, new = rng.choice(values), rng.choice(["null", "[]", "{}", '"x"', "1e999", "NaN", ""])
        (tmp_path / "r.json").write_text(text[: old.start()] + new + text[old.end() :])
        try:
            outcomes.add(type(Report.load(tmp_path / "r.json")))
        except ValidationError as error:
            outcomes.add(type(error))
    assert outcomes == {Report, ValidationError}
