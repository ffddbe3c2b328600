import asyncio
import concurrent.futures as futures
import contextlib
import gc
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time

import cloudpickle
import numpy as np
import pytest

import mldev
from mldev import ModelError, OpError
from mldev.demo import tones_model
from mldev.engines import guests, remote
from support import external_weights, processes, tflite
from support.functions import codes, doubler, graph_of, ops_of, run_all, sample
from support.processes import call_in, caller, heavy, item_graph, troublemaker, until
from support.stateful import running_total

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")
# With no dashboard address, the scheduler still serves HTTP on a fixed port.
LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 100}


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **LOCAL) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def process_pool():
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


class InTurn(futures.Executor):
    """Its workers take calls in turn. Which one Dask chooses depends on the timing."""

    def __init__(self, workers):
        self.workers, self._turns = workers, itertools.cycle(workers)
        self.models_sent = 0

    def submit(self, function, argument):
        self.models_sent += isinstance(argument, guests.Visit) and bool(argument.supplies[0])
        return next(self._turns).submit(function, argument)

    def on_each(self, function):
        return [worker.submit(function).result() for worker in self.workers]


@pytest.fixture(scope="module")
def lone_workers(process_pool):
    spawn = multiprocessing.get_context("spawn")
    with futures.ProcessPoolExecutor(1, spawn) as one, futures.ProcessPoolExecutor(1, spawn) as two:
        yield [process_pool, one, two]


@pytest.fixture
def in_turn(lone_workers):
    return InTurn(lone_workers)


@pytest.fixture(params=["dask", "processes"])
def executor(request):
    if request.param == "dask":
        return request.getfixturevalue("client").get_executor()
    return request.getfixturevalue("process_pool")


async def test_files_functions_and_sessions_work(device, executor, tmp_path):
    (path := tmp_path / "tones.tflite").write_bytes(tones_model())
    here = await device.deploy(path, backend="litert")
    there = await device.deploy(path, backend="litert", executor=executor)
    path.unlink()
    x = tflite.random_values(np.random.default_rng(0), here.info.input_info[0])
    assert np.array_equal(await there.infer(x), await here.infer(x))

    model = await device.deploy(troublemaker(), executor=executor, merge=True)
    values = [1, processes.RAISE, processes.SYS_EXIT, 4]
    ops = await run_all(device.queue_pairs[0], ops_of(model, values))
    assert codes(ops) == [None, "KERNEL_FAILED", "KERNEL_FAILED", None]
    assert (type(ops[1].error.__cause__), ops[3].outputs[0][0, 0]) == (LookupError, 8)

    with (await device.deploy(running_total(), executor=executor)).session() as session:
        assert [(await session.infer(sample(1)))[0][0, 0] for _ in range(4)] == [2, 3, 4, 5]


@pytest.mark.parametrize("holder", ["graph", "if"])
async def test_workers_need_no_file_of_external_weights(device, executor, tmp_path, holder):
    path = external_weights.save(tmp_path / "model", 2, holder)
    graph = cloudpickle.loads(cloudpickle.dumps(mldev.loaders.load_graph(path)))
    shutil.rmtree(path.parent)
    model = await device.deploy(graph, executor=executor)
    assert (await model.infer(external_weights.ONES))[0][0, 0] == 2


async def test_equal_jobs_all_run_and_each_worker_loads_the_model_once(executor):
    calls = []

    def count(items):
        calls.append(None)
        return [(os.getpid(), len(calls))]

    async with mldev.Device(engines=4) as device:
        model = await device.deploy(heavy(count), executor=executor)
        answers = [each[0][0] for each in await asyncio.gather(*map(model.infer, [[0]] * 24))]
    assert len(set(answers)) == 24
    assert os.getpid() not in dict(answers)


async def test_workers_free_the_versions_that_were_replaced(device, process_pool):
    def count_graphs():
        gc.collect()
        return sum(type(each) is mldev.Graph for each in gc.get_objects())

    model = await device.deploy(caller(), executor=process_pool)
    first = await call_in(model, count_graphs)
    for _ in range(5):
        await model.replace(caller())
    assert await call_in(model, count_graphs) == first


async def answers(model, count=6):
    return [(await model.infer([0]))[0][0] for _ in range(count)]


async def test_the_old_version_serves_while_the_new_one_loads(executor, tmp_path):
    def load():
        (tmp_path / "loading").touch()
        processes.wait_for(tmp_path / "go")
        return lambda items: ["new"]

    async with mldev.Device(engines=4) as device:
        model = await device.deploy(item_graph(lambda _: ["old"]), executor=executor)
        replacing = asyncio.create_task(model.replace(item_graph(processes.Loader(load, ()))))
        await until((tmp_path / "loading").exists)
        assert await asyncio.gather(*map(model.infer, [[0]] * 8)) == [("old",)] * 8
        (tmp_path / "go").touch()
        await replacing
        assert await answers(model) == ["new"] * 6


async def test_each_worker_warms_up_once_while_it_runs_the_old_version(in_turn, tmp_path):
    calls = []

    def new(items):
        calls.append(items[0])
        (tmp_path / str(os.getpid())).touch()
        processes.wait_for(tmp_path / "go")
        return [calls.count("warm")] if items[0] != "bad" else processes.throw(KeyError("cold"))

    async with mldev.Device(engines=3) as device:
        model = await device.deploy(item_graph(lambda _: ["old"]), executor=in_turn)
        replacing = asyncio.create_task(model.replace(item_graph(new), warmup=["warm"]))
        await until(lambda: any(tmp_path.iterdir()))
        assert await answers(model) == ["old"] * 6
        (tmp_path / "go").touch()
        await replacing
        assert len(list(tmp_path.glob("[0-9]*"))) == 3
        with pytest.raises(OpError, match="cold"):
            await model.replace(item_graph(new), warmup=["bad"])
        assert await answers(model) == [1] * 6


async def test_a_worker_that_joins_later_hands_runs_back_until_it_is_warm(in_turn, tmp_path):
    def load():
        processes.wait_for(tmp_path / "go")
        calls = []
        return lambda items: calls.append(items[0]) or [(os.getpid(), calls[0])]

    (tmp_path / "go").touch()
    *others, newcomer = in_turn.on_each(os.getpid)
    async with mldev.Device(engines=3) as device:
        model = await device.deploy(item_graph(list), executor=in_turn)
        await model.replace(item_graph(processes.Loader(load, ())), warmup=["warm"])
        (tmp_path / "go").unlink()
        in_turn.workers[-1].submit(processes.forget_guests).result()
        try:
            assert set(await answers(model)) == {(pid, "warm") for pid in others}
            in_turn.models_sent = 0
        finally:
            (tmp_path / "go").touch()
        while (newcomer, "warm") not in await answers(model):
            pass
        assert in_turn.models_sent == 0


async def test_workers_free_the_models_of_a_closed_device(in_turn):
    async with mldev.Device(engines=3) as device:
        await device.deploy(doubler(), executor=in_turn)
        assert in_turn.on_each(processes.count_guests) == [1, 1, 1]
    assert in_turn.on_each(processes.count_guests) == [0, 0, 0]


def test_a_worker_frees_the_models_of_a_client_that_has_fallen_silent(monkeypatch):
    def visit(roster, image):
        visit = guests.Visit(roster.notice(), 0, False, (image,), waits=True)
        return pickle.loads(guests.receive(visit))

    monkeypatch.setattr(guests, "_rooms", {})
    gone, other, image = guests.Roster(), guests.Roster(), cloudpickle.dumps(doubler())
    assert gone.enrol() == other.enrol() == 0
    assert visit(gone, image) is visit(other, image) is visit(gone, None) is guests.Readiness.READY
    monkeypatch.setattr(guests, "_SILENT_SECONDS", 0)
    assert visit(other, None) is guests.Readiness.READY
    assert visit(gone, None) is guests.Readiness.LACKING


async def test_a_worker_that_cannot_load_fails_a_run_only_as_the_last_resort(
    device, process_pool, tmp_path
):
    (needed := tmp_path / "weights").touch()
    graph = item_graph(processes.Loader(lambda: needed.stat() and list, ()))
    model = await device.deploy(graph, executor=process_pool)
    needed.unlink()
    process_pool.submit(processes.forget_guests).result()
    with pytest.raises(OpError, match="FileNotFoundError"):
        await answers(model)
    needed.touch()
    assert await answers(model) == [0] * 6


async def test_runs_go_round_a_worker_that_cannot_load(in_turn, tmp_path):
    (needed := tmp_path / "weights").touch()
    graph = item_graph(processes.Loader(lambda: needed.stat() and list, ()))
    async with mldev.Device(engines=3) as device:
        model = await device.deploy(graph, executor=in_turn)
        needed.unlink()
        in_turn.workers[0].submit(processes.forget_guests).result()
        assert await answers(model, 12) == [0] * 12


def test_a_load_that_fails_while_a_run_waits_for_it_hands_the_run_back(monkeypatch):
    def load():
        time.sleep(0.2)
        raise OSError

    def visit(supply, **manner):
        return pickle.loads(guests.receive(guests.Visit(notice, 0, False, (supply,), **manner)))

    monkeypatch.setattr(guests, "_LINGER_SECONDS", 20)
    monkeypatch.setattr(guests, "_rooms", {})
    notice = guests.Notice(("client", 0), 0, frozenset())
    visit(cloudpickle.dumps(processes.Loader(load, ())))
    assert visit(None, job=b"") is guests.Readiness.FAILED


async def test_a_batched_function_runs_on_the_workers(executor):
    @mldev.batch(executor=executor, engines=2, max_size=4)
    def invert(numbers):
        return [(1 / number, len(numbers), os.getpid()) for number in numbers]

    results, sizes, pids = zip(*await invert.many(range(1, 33)), strict=True)
    assert results == tuple(1 / number for number in range(1, 33))
    assert (max(sizes), os.getpid() in pids) == (4, False)
    good, bad = await asyncio.gather(invert(2), invert(0), return_exceptions=True)
    assert (good[0], type(bad)) == (0.5, ZeroDivisionError)


def test_dask_still_shows_that_an_executors_client_has_closed(client):
    """That takes a private attribute. Without it, ops could hang when the scheduler is lost."""
    with distributed.Client(client.scheduler.address, set_as_default=False) as other:
        executor = other.get_executor()
        assert not remote._has_no_scheduler(executor)
    assert remote._has_no_scheduler(executor)


async def test_what_a_worker_cannot_load_is_refused(device, executor):
    lock = threading.Lock()
    with pytest.raises(ModelError, match="cannot be pickled"):
        await device.load(graph_of(lambda x: lock and x), executor=executor)
    missing = graph_of(processes.Loader(__import__, ("only_on_the_client",)))
    with pytest.raises(ModelError, match="No module named 'only_on_the_client'"):
        await device.load(missing, executor=executor)


async def test_a_load_that_hangs_ends_with_its_device(client, tmp_path):
    def load():
        (tmp_path / "loading").touch()
        processes.wait_for(tmp_path / "go")

    async with mldev.Device() as device:
        graph = graph_of(processes.Loader(load, ()))
        loading = asyncio.create_task(device.load(graph, executor=client.get_executor()))
        await until((tmp_path / "loading").exists)
    with pytest.raises(mldev.StateError, match="closed"):
        await loading
    (tmp_path / "go").touch()


async def test_a_client_is_no_executor(device, client):
    with pytest.raises(mldev.ValidationError, match=r"pass its get_executor\(\)"):
        await device.load(doubler(), executor=client)


async def test_a_lost_dask_worker_loses_no_op(client, tmp_path):
    def square(items):
        if items[0] == 20 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [items[0] ** 2]

    async with mldev.Device(engines=4) as device:
        model = await device.deploy(heavy(square), executor=client.get_executor())
        results = await asyncio.gather(*(model.infer([n]) for n in range(40)))
    assert (tmp_path / "killed").exists()
    assert [result[0][0] for result in results] == [n**2 for n in range(40)]


async def test_an_op_that_kills_every_worker_costs_few_of_them_and_no_other_op(tmp_path):
    def fragile(items):
        if 13 in items:
            (tmp_path / str(os.getpid())).touch()
            os._exit(1)
        return list(items)

    # A local cluster gives up on a worker that happens to be down some time after a death.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **LOCAL) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        async with mldev.Device() as device:
            graph, executor = item_graph(fragile), client.get_executor()
            model = await device.deploy(graph, executor=executor, merge=True)
            calls = [model.infer([n]) for n in range(16)]
            results = await asyncio.gather(*calls, return_exceptions=True)
    assert "KilledWorker" in str(results.pop(13))
    assert [result[0][0] for result in results] == [n for n in range(16) if n != 13]
    # Twice the run, twice the op alone, and the four deaths that Dask allows a call.
    assert len(list(tmp_path.iterdir())) <= 8


CLUSTER = f"""
import distributed, sys
cluster = distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **{LOCAL})
print(cluster.scheduler_address, flush=True)
sys.stdin.read()
"""


async def test_a_lost_scheduler_fails_the_ops(device, tmp_path):
    def wait(items):
        (tmp_path / "running").touch()
        time.sleep(3600)

    def connect(address):
        """A short timeout ends the tries to connect again, but may be too short to connect."""
        while True:
            with contextlib.suppress(OSError):
                return distributed.Client(address, timeout=2, set_as_default=False)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], **pipes) as cluster:
        try:
            client = await asyncio.to_thread(connect, cluster.stdout.readline().strip())
            graph = item_graph(wait)
            model = await device.deploy(graph, executor=client.get_executor(), merge=True)
            calls = asyncio.gather(*map(model.infer, [[0]] * 4), return_exceptions=True)
            await until((tmp_path / "running").exists)
        finally:
            cluster.kill()
    with client:
        async with asyncio.timeout(60):
            errors = await calls + await asyncio.gather(model.infer([0]), return_exceptions=True)
    for error in errors:
        assert isinstance(error, OpError)
        assert "has lost its scheduler" in error.message


async def test_a_thread_pool_shares_the_model_and_is_left_open(device):
    release, names = threading.Event(), []

    def note(rows):
        names.append(threading.current_thread().name)
        return rows

    with futures.ThreadPoolExecutor(1, "mine") as pool:
        model = await device.deploy(graph_of(note), executor=pool)
        pool.submit(release.wait)
        with pytest.raises(OpError, match="TIMEOUT"):
            await model.infer(sample(1), timeout=0.01)
        await until(lambda: not model.stats().stuck)
        release.set()
        await model.infer(sample(1))
        assert names == ["mine_0"]
    with pytest.raises(OpError, match=r"its ThreadPoolExecutor failed .* after shutdown"):
        await model.infer(sample(1))


def test_the_virtual_clock_computes_in_place(process_pool):
    async def main():
        async with mldev.Device() as device:
            return await call_in(await device.deploy(caller(), executor=process_pool), os.getpid)

    assert mldev.simulate(main) == os.getpid()
