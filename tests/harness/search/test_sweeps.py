import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from mldev import MLDevError, ValidationError, harness
from mldev.demo import tones_model
from mldev.harness import Constant, Poisson
from mldev.timing import Linear, Roofline, Table
from support.commands import mldev
from support.scenarios import TOML, simple, write

POINTS = [simple(Poisson(rate), 1) for rate in (200, 400, 600, 800)]


class Counting(ThreadPoolExecutor):
    """One thread, which is interrupted when it has been given `patience` points."""

    def __init__(self, patience=None):
        super().__init__(1)
        self.given, self.patience = 0, patience

    def submit(self, run, scenario):
        self.given += 1
        return super().submit(self.interrupt if self.given == self.patience else run, scenario)

    def interrupt(self, scenario):
        raise KeyboardInterrupt


def test_local_processes_give_what_one_run_after_another_does():
    assert harness.sweep(POINTS) == [harness.run(point) for point in POINTS]


def test_an_interrupted_sweep_goes_on_from_its_finished_points(tmp_path):
    with Counting(patience=4) as executor, pytest.raises(KeyboardInterrupt):
        harness.sweep(POINTS, executor=executor, keep=tmp_path)
    with Counting() as executor:
        reports = harness.sweep(POINTS, executor=executor, keep=tmp_path)
    assert executor.given == 1
    assert reports == [harness.run(point) for point in POINTS]


def test_a_kept_report_serves_only_the_same_scenario(tmp_path):
    variants = [
        simple(Constant(10), 1, timing)
        for timing in (Linear(1e-3), Linear(2e-3), Table({1: 3e-3}), lambda n: 4e-3, lambda n: 5e-3)
    ]
    with Counting() as executor:
        reports = [harness.sweep([v], executor=executor, keep=tmp_path)[0] for v in variants]
        assert [report.total.latency.max for report in reports] == [1e-3, 2e-3, 3e-3, 4e-3, 5e-3]
        for path in tmp_path.iterdir():
            path.write_text("{}")
        with pytest.raises(ValidationError, match="damaged; delete it"):
            harness.sweep(variants, executor=executor, keep=tmp_path)


def test_a_bad_point_is_refused_before_any_runs():
    with Counting() as executor, pytest.raises(ValidationError, match="batches"):
        harness.sweep([*POINTS, simple(Poisson(1), 1, batches=2)], executor=executor)
    assert executor.given == 0


def test_the_death_of_a_local_worker_is_an_error():
    with pytest.raises(MLDevError, match="worker process died"), harness.local_processes(1) as pool:
        pool.submit(os._exit, 1).result()


def test_a_killed_worker_is_reported_as_that():
    with pytest.raises(MLDevError, match="killed by SIGKILL"), harness.local_processes(1) as pool:
        pool.submit(signal.raise_signal, signal.SIGKILL).result()


def test_a_script_needs_no_main_guard_and_its_workers_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, time\n"
        "from mldev import harness\n"
        "with harness.local_processes(1) as pool:\n"
        "    print(pool.submit(lambda: os.getpid()).result(), flush=True)\n"
        "    pool.submit(time.sleep, 3600).result()\n"
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **pipes) as parent:
        worker = int(parent.stdout.readline())
        parent.kill()
        parent.communicate(timeout=30)  # The pipes close only when the worker has gone too.
    assert worker != parent.pid


def test_an_exception_ends_the_work_of_local_processes():
    def give_up():
        with harness.local_processes(1) as pool:
            pool.submit(os.getpid).result()
            futures.extend(pool.submit(time.sleep, 3600) for _ in range(5))
            raise KeyError

    futures = []
    with pytest.raises(KeyError):
        give_up()
    assert all(future.done() for future in futures)


@pytest.fixture(scope="module")
def cluster():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
    ) as started:
        yield started


def test_plan_is_the_same_on_dask(cluster, tmp_path):
    command = f"plan {write(tmp_path, TOML)} --vary engines=1,2 --duration 0.1 --json -"
    local, remote = mldev(command), mldev(command, "--scheduler", cluster.scheduler_address)
    assert (local.status, remote.status) == (0, 0)
    assert local.json == remote.json


def test_a_cluster_with_another_mldev_gets_one_line(cluster, tmp_path, monkeypatch):
    (tmp_path / "mldev_sim-99.dist-info").mkdir()
    (tmp_path / "mldev_sim-99.dist-info" / "METADATA").write_text("Name: mldev-sim\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    outcome = mldev("plan --scheduler", cluster.scheduler_address)
    outcome.assert_refused("does not match", "here is mldev-sim 99")


def test_a_lost_scheduler_gets_one_line(tmp_path):
    pytest.importorskip("distributed")
    serve = (
        "import distributed, time\n"
        "cluster = distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False,"
        " protocol='tcp', host='127.0.0.1', dashboard_address='127.0.0.1:0')\n"
        "print(cluster.scheduler_address, flush=True)\n"
        "time.sleep(120)"
    )
    vary = "--vary duration=0.1,0.2,0.3,1000,1001,1002"
    command = f"-m mldev plan {write(tmp_path, TOML)} {vary} --keep {tmp_path}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", serve], **options) as server:
        arguments = [*command.split(), "--scheduler", server.stdout.readline().strip()]
        with subprocess.Popen([sys.executable, *arguments], **options) as client:
            try:
                while client.poll() is None and not list(tmp_path.glob("*.json")):
                    time.sleep(0.02)
                server.kill()
                (line,) = client.communicate(timeout=60)[1].splitlines()
            finally:
                server.kill()
                client.kill()
    assert client.returncode == 2
    assert "lost the connection" in line
    assert "to go on, add --keep" in line


def test_dask_needs_no_shared_disk_and_survives_a_killed_worker(cluster, tmp_path):
    model = tmp_path / "tones.tflite"
    model.write_bytes(tones_model())
    timing = Roofline(macs_per_second=1e9, bytes_per_second=1e9)
    points = [simple(Poisson(1000), 8, timing, source=model, seed=seed) for seed in range(8)]
    expected = [harness.run(point) for point in points]
    victim = next(iter(cluster.workers.values())).pid

    def vanishing():
        yield from points
        model.unlink()

    def kill_once(amount):
        if not finished:
            os.kill(victim, signal.SIGKILL)
        finished.append(amount)

    finished = []
    with harness.dask_cluster(cluster.scheduler_address) as executor:
        assert harness.sweep(vanishing(), executor=executor, progress=kill_once) == expected
    assert len(finished) == 8
