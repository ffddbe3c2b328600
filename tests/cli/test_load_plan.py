import base64
import csv
import json
import re
import signal
import subprocess
import sys
import time
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import attrs
import pytest

from mldev import harness
from mldev.cli import invoke
from mldev.cli.reports.plan_text import describe_plan
from support.commands import mldev
from support.scenarios import EXAMPLES, TOML, write

SCENARIOS = EXAMPLES / "scenarios"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, TOML, "s.toml")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.images = set(), "", []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if source := dict(attributes).get("src"):
            svg = base64.b64decode(source.removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.images.append(ElementTree.fromstring(svg))

    def handle_data(self, data):
        self.text += data


def test_the_json_has_the_documented_fields(tmp_path):
    outcome = mldev("load s.toml --json out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert (outcome.status, report["version"]) == (0, 1)
    for figures in report["total"], *report["streams"]:
        assert figures["offered"] == figures["completed"] + figures["rejected"] + figures["failed"]
        assert figures["throughput"] == pytest.approx(4000, rel=0.1)
        assert list(figures["latency"]) == ["mean", "p50", "p90", "p99", "p999", "max"]
    assert f"{report['total']['completed']:,}" in outcome.out
    assert mldev("load s.toml --json -").json == report


def test_with_no_file_a_built_in_scenario_runs():
    outcome = mldev("load --duration 1.5 --replications 2")
    assert outcome.status == 0
    assert "95% confidence" in outcome.out


def test_a_missed_slo_exits_with_1():
    outcome = mldev("load s.toml --set slo.p99=.0001")
    assert outcome.status == 1
    assert "An SLO is missed: kws p99." in outcome.out


def test_the_clock_can_be_chosen_before_the_file_is_checked(tmp_path):
    write(tmp_path, re.sub(r"(timing|slo).*\n", "", TOML), "untimed.toml")
    mldev("load untimed.toml").assert_refused("models[0].timing")
    assert mldev("load untimed.toml --clock real --duration 0.02 --json -").json["clock"] == "real"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("load none.toml", "none.toml: No such file"),
        ("load s.toml --set engines", "--set: expected FIELD=VALUE"),
        ("load s.toml --set engines=1,2", "--set: expected one value"),
        ("load s.toml --set engnes=1", "did you mean 'engines'"),
        ("load s.toml --set timing.column=p50", "column can be set only in the scenario file"),
        ("plan s.toml --vary models.kws.transfer_in.unit=s,ms", "unit can be set only in the"),
        ("load s.toml --duration -1", "duration: expected"),
        ("load --json s.toml", "would overwrite s.toml"),
        ("load s.toml --report no/where.html", "--report: expected a file in a folder"),
        ("load s.toml --csv -", "--csv: expected a file; to print it, give /dev/stdout"),
        ("load s.toml --trace .", "--trace: expected a file"),
        ("plan s.toml --vary engines=4..1", "vary: expected 1 to"),
        ("plan s.toml --vary engines=1 --vary engines=2", "each field once"),
        ("plan s.toml --vary engines=one,two", "device.engines: expected a whole number"),
        ("plan s.toml --workers 0", "--workers"),
        ("plan s.toml --scheduler nonsense://127.0.0.1:1", "scheduler: cannot connect"),
    ],
)
def test_bad_input_exits_with_2(line, words):
    mldev(line).assert_refused(words)


def test_names_stay_text_everywhere(tmp_path):
    name = "=1+1<script>[red]$\\x$\N{CJK UNIFIED IDEOGRAPH-732B}\x1b[2J"
    shown = name.replace("\x1b", "\\x1b")
    write(
        tmp_path,
        f"name = 'kws'\n{TOML}".replace("'kws'", '"kws"').replace('"kws"', json.dumps(name)),
        "s.toml",
    )
    outcome = mldev("load s.toml --report r.html --csv r.csv --trace t.json")
    assert shown in outcome.out
    page = Page(tmp_path / "r.html")
    assert shown in page.text
    assert page.tags.isdisjoint({"script", "link"})
    assert len(page.images) == 5
    (row,) = csv.DictReader((tmp_path / "r.csv").read_text("utf-8").splitlines())
    assert (row["stream"], row["model"], row["slo_met"]) == (f"'{shown}", f"'{shown}", "True")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert {event["name"] for event in events if event["ph"] == "X"} == {name}


def test_a_page_is_drawn_when_no_op_arrives(tmp_path):
    assert mldev("load s.toml --set rate=1e-6 --report r.html").status == 1
    assert "no op arrived" in Page(tmp_path / "r.html").text


def test_plan_says_when_nothing_qualifies(tmp_path):
    outcome = mldev("plan s.toml --duration 0.1 --set slo.p99=1e-5 --workers 1 --report p.html")
    assert outcome.status == 1
    assert "Nothing qualifies" in outcome.out
    assert len(Page(tmp_path / "p.html").images) == 1


def test_the_terminal_and_the_page_say_what_ran_and_why_it_missed(tmp_path):
    stamps = [*range(0, 100_000, 500), *range(40_001, 41_000, 10)]
    write(tmp_path, "time_ms\n" + "\n".join(map(str, stamps)), "log.csv")
    text = re.sub(r"arrivals.*", 'arrivals = { kind = "replay", path = "log.csv" }', TOML)
    write(tmp_path, text.replace("duration = 0.5", "duration = 100"), "s.toml")
    settings = "--set timing.fixed=0.05 --set max_batches=1 --set slo.p99=0.5"
    outcome = mldev(f"load s.toml {settings} --report r.html")
    for shown in outcome.out, Page(tmp_path / "r.html").text:
        assert "2 engines, 2 queue pairs of 256 ops" in shown
        assert "linear (fixed 50.00 ms, per_batch 50.0 us), max_batches 1" in shown
        assert "log.csv; 300 rows over 99.50 s; time_ms read as milliseconds" in shown
        assert "mean 3.02/s, peak 102/s" in shown
        assert re.search(r"on average: 9\d% in the queue, \d% running", shown)
        assert re.search(
            r"from 40\.\d+ to 41 s. The load was then 10\d ops/s, against a mean of 3", shown
        )


def test_the_column_and_unit_of_a_timing_csv_are_part_of_what_ran(tmp_path):
    write(tmp_path, "batch,p99 (ms),mean (ms)\n1,9,1\n64,90,8\n", "t.csv")
    table = 'timing = { kind = "table", path = "t.csv" }'
    write(tmp_path, re.sub("(?m)^timing = .*", table, TOML), "s.toml")
    assert "column mean (ms), unit ms" in " ".join(mldev("load s.toml").out.split())


def test_faults_are_part_of_what_ran(tmp_path):
    delay = '[[faults]]\nkind = "delay"\nmodel = "kws"\nseconds = 0.01\ntimes = 2\n'
    write(tmp_path, f'{TOML}{delay}[[faults]]\nkind = "corrupt"\n', "s.toml")
    outcome = mldev("load s.toml --report r.html --json r.json")
    for shown in outcome.out, Page(tmp_path / "r.html").text:
        assert "delay (model kws, times 2, seconds 0.01)" in shown
    assert "fault: corrupt" in outcome.out
    assert harness.Report.load("r.json").faults == [
        {"kind": "delay", "model": "kws", "times": 2, "seconds": 0.01},
        {"kind": "corrupt"},
    ]


def test_max_wait_is_named_only_when_it_held_the_ops():
    line = "load s.toml --set max_wait=0.01"
    assert "a fuller run, which max_wait allows" in mldev(f"{line} --set rate=200").out
    saturated = mldev(f"{line} --set rate=40000").out
    assert "in the queue" in saturated
    assert "a fuller run" not in saturated


@pytest.mark.parametrize(
    ("slo", "words"), [("p99=0.0005", "spread over the whole run"), ("max=0.0013", "at any time")]
)
def test_slow_runs_under_steady_traffic_have_no_busy_spell(slo, words):
    shown = mldev(f"load s.toml --duration 10 --set rate=50 --set jitter=1 --set slo.{slo}").out
    assert words in shown
    assert "of them came" not in shown


def test_links_priorities_and_dropped_ops_are_shown(tmp_path):
    link = 'transfer_in = { kind = "linear", fixed = 10e-6 }\nmax_batches'
    write(tmp_path, TOML.replace("max_batches", link), "s.toml")
    line = "load s.toml --set priorities=[3,0] --set timeout=0.002 --set rate=50000"
    shown, report = mldev(line).out, mldev(f"{line} --json -").json
    assert "queue pair 0, priority 3, timeout 2.00 ms" in shown
    assert f"Time on the links, which were busy {report['links']['in']:.1%} in" in shown
    assert report["total"]["dropped"]
    assert re.search(f"dropped as too late +{report['total']['dropped']:,}", shown)


def test_a_plans_rows_name_the_stream_and_the_term(tmp_path):
    line = f"plan {SCENARIOS / 'overload.toml'} --duration 2 --workers 1 --report p.html"
    outcome = mldev(f"{line} --vary engines=1,2 --vary queue_size=32,8192")
    assert re.search(r"1 +32 +MISSED 2 terms +bursts +loss +0.1% +4\d", outcome.out)
    assert re.search(r"1 +8192 +MISSED 2 terms +\w+ +p99 +10.00 ms", outcome.out)
    assert "Latency against engines" in Page(tmp_path / "p.html").text


def test_a_plan_says_when_luck_has_blurred_its_limit():
    plan = harness.plan(harness.read_scenario("s.toml", duration=0.2))
    miss = next(point for point in plan.curve if not point.report.passed)
    lucky = attrs.evolve(plan.pick, rate=2 * miss.rate)
    for above, is_blurred in ([miss], False), ([miss, lucky], True):
        verdict = " ".join(describe_plan(attrs.evolve(plan, curve=[plan.pick, *above])).verdict)
        assert "A rate is the mean that is asked for" in verdict
        assert ("A longer run would settle the limit" in verdict) == is_blurred


@pytest.mark.parametrize(("engines", "status"), [("1,2", 1), ("1..3", 0)])
def test_a_configuration_that_lacks_a_pinned_engine_does_not_qualify(engines, status):
    line = f"plan s.toml --duration 0.1 --set pin=[2] --vary engines={engines} --workers 1"
    outcome = mldev(f"{line} --report p.html --csv p.csv")
    assert outcome.status == status
    assert len(re.findall(r"^ +[12] +cannot run", outcome.out, re.M)) == 2
    assert "kws is pinned to engine 2, which the device lacks" in outcome.out


def test_weights_tame_the_noisy_neighbour():
    line = f"load {SCENARIOS / 'noisy_neighbour.toml'} --duration 6"
    assert mldev(line).status == 0
    assert mldev(line, "--set", "weights=[1, 1]").status == 1


def test_overload_misses_by_loss_or_by_latency():
    line = f"load {SCENARIOS / 'overload.toml'} --duration 2"
    assert "missed: steady loss, bursts loss." in mldev(line).out
    assert "missed: steady p99, bursts p99." in mldev(f"{line} --set queue_size=8192").out


def test_plan_weighs_batch_size_against_latency(tmp_path):
    vary = "--vary max_batches=4,16,32 --vary max_wait=0,0.005 --workers 1"
    outcome = mldev(f"plan {SCENARIOS / 'batching.toml'} --duration 3 {vary} --csv p.csv")
    assert outcome.status == 0
    assert "  max_batches = 16\n  max_wait = 0\nConfirmed on fresh seeds: 2, 3, 4." in outcome.out
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text().splitlines()))
    assert [row["slo_met"] == "True" for row in rows] == [False, False, True, False, True, False]


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_keeps_the_finished_points(tmp_path):
    command = "-m mldev plan s.toml --vary duration=0.1,100000 --workers 1 --keep points"
    with subprocess.Popen(
        [sys.executable, *command.split()],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A runner may ignore it.
    ) as process:
        try:
            while process.poll() is None and not list(tmp_path.glob("points/*.json")):
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            # The pipe closes only when the worker, with minutes of work left, has gone too.
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert errors == "mldev: the finished points are kept (1); to go on, add --keep points\n"


def test_a_slow_deterministic_plan_says_so_and_keeps_its_digits():
    settings = "--set rate=0.1 --set timing.fixed=4 --set engines=1 --set max_batches=1"
    write(Path(), TOML.replace("poisson", "constant"), "s.toml")
    outcome = mldev(f"plan s.toml --duration 400 {settings} --set slo.p99=4.1 --workers 1")
    assert re.search(r"meets the SLOs is 0\.2[45]\d* ops/s", outcome.out)
    assert "deterministic" in outcome.out
    assert "Confirmed" not in outcome.out


def test_an_overload_is_a_missed_slo():
    outcome = mldev("load s.toml --set rate=28000 --set slo.p99=1 --set queue_size=9999")
    assert outcome.status == 1
    assert "An SLO is missed: kws overload." in outcome.out


def test_a_table_as_a_setting_is_refused_with_the_form_that_works(capsys):
    assert invoke(["load", "--set", "slo={p99=0.01}"]) == 2
    assert "slo.p99=0.005" in capsys.readouterr().err
