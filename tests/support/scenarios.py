"""Small scenarios for the tests of the harness."""

from pathlib import Path

from mldev import harness
from mldev.timing import Linear

EXAMPLES = Path(__file__).parents[2] / "examples"

MILLISECOND = Linear(1e-3)

TOML = """\
clock = "virtual"
duration = 0.5
seed = 1

[device]
engines = 2
queue_pairs = 2
queue_size = 256

[[models]]
name = "kws"
max_batches = 8
timing = { kind = "linear", fixed = 200e-6, per_batch = 50e-6 }

[[streams]]
model = "kws"
queue_pair = 0
arrivals = { kind = "poisson", rate = 4000 }
slo = { p99 = 0.005 }
"""


def simple(arrivals, duration=None, timing=MILLISECOND, slo=None, **settings):
    """One stream into one model that does not merge, with `settings` as in `with_settings`."""
    scenario = harness.Scenario(
        duration=duration,
        models=[harness.ModelSpec(name="m", max_batches=1, timing=timing)],
        streams=[harness.Stream(model="m", arrivals=arrivals, slo=slo)],
    )
    return harness.with_settings(scenario, settings)


def run(scenario, **options):
    """Run, and check that the counts add up."""
    report = harness.run(scenario, **options)
    for figures in report.total, *report.streams:
        assert figures.offered == figures.completed + figures.rejected + figures.failed
    assert report.total.offered == sum(stream.offered for stream in report.streams)
    return report


def write(folder, text=TOML, name="scenario.toml"):
    (folder / name).write_bytes(text.encode())
    return folder / name
