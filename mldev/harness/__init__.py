"""Load tests and capacity planning: describe a `Scenario`, then `run`, `sweep` or `plan` it."""

from mldev.harness.arrival_files import ArrivalFile
from mldev.harness.arrivals import ClosedLoop, Constant, OnOff, Poisson, Replay
from mldev.harness.capacity import Plan, Point, plan
from mldev.harness.executors import dask_cluster, local_processes
from mldev.harness.profile import profile
from mldev.harness.reader import read_scenario
from mldev.harness.report import Report
from mldev.harness.runner import run
from mldev.harness.scenario import DeviceSpec, ModelSpec, Scenario, Slo, Stream
from mldev.harness.settings import with_settings
from mldev.harness.sweeps import sweep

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
