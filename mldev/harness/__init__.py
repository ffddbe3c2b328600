"""Load tests and capacity planning: describe a `Scenario`, then `run`, `sweep` or `plan` it."""

from mldev.harness.report.figures import Report
from mldev.harness.runners.profile import profile
from mldev.harness.runners.runner import run
from mldev.harness.scenario.arrival_files import ArrivalFile
from mldev.harness.scenario.arrivals import ClosedLoop, Constant, OnOff, Poisson, Replay
from mldev.harness.scenario.reader import read_scenario
from mldev.harness.scenario.settings import with_settings
from mldev.harness.scenario.specs import DeviceSpec, ModelSpec, Scenario, Slo, Stream
from mldev.harness.search.capacity import Plan, Point, plan
from mldev.harness.search.executors import dask_cluster, local_processes
from mldev.harness.search.sweeps import sweep

__all__ = [
    "ArrivalFile",
    "ClosedLoop",
    "Constant",
    "DeviceSpec",
    "ModelSpec",
    "OnOff",
    "Plan",
    "Point",
    "Poisson",
    "Replay",
    "Report",
    "Scenario",
    "Slo",
    "Stream",
    "dask_cluster",
    "local_processes",
    "plan",
    "profile",
    "read_scenario",
    "run",
    "sweep",
    "with_settings",
]
