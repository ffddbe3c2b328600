import asyncio
import atexit
import contextlib
import gc
import mmap
import multiprocessing
import os
import platform
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import onnx.parser
import psutil
import pytest

import mldev
from mldev import ErrorCode, Graph, ModelError, OpError, StateError, TensorInfo
from mldev.demo import tones_model
from mldev.loaders import load_graph
from mldev.timing import Linear
from support import external_weights, processes, tflite
from support.functions import codes, doubler, graph_of, ops_of, run_all, sample
from support.processes import call_in, caller, children, item_graph, run_script, troublemaker, until
from support.stateful import running_total

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it uses POSIX signals")


async def test_each_engine_has_a_child_that_loads_the_model_once(tmp_path):
    calls = []

    def meet(items):
        calls.append(None)
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.005)
        return [(os.getpid(), len(calls))]

    before = children()
    async with mldev.Device(engines=2) as device:
        model = await device.deploy(item_graph(meet), executor="process")
        started = children() - before
        answers = [each[0][0] for each in await asyncio.gather(*map(model.infer, [[0]] * 10))]
        assert {pid for pid, _ in answers} == started
        assert (len(started), len(set(answers)), calls) == (2, 10, [])

        await device.stop()
        device.configure(engines=1)
        await until(lambda: len(children() - before) == 1)
        device.configure(engines=2)
        await until(lambda: len(children() - before) == 2)
        await model.stop()
        await model.unload()
        assert children() <= before
        await device.load(doubler(), executor="process", pin=[1])
        assert len(children() - before) == 1
    assert children() <= before


async def test_a_death_costs_only_the_guilty_op(device, caplog):
    model = await device.deploy(troublemaker(), executor="process", merge=True, name="fragile")
    qp = device.queue_pairs[0]
    ops = await run_all(qp, ops_of(model, [1, 2, processes.SEGFAULT, 4]))
    assert codes(ops) == [None, None, "KERNEL_FAILED", None]
    assert [op.outputs[0][0, 0] for op in ops if not op.error] == [2, 4, 8]
    assert "its process was killed by SIGSEGV" in ops[2].error.message
    for order, ending in [
        (processes.EXIT, "exited with code 3"),
        (processes.KILL, "killed by SIGKILL"),
        (processes.SYS_EXIT, r"SystemExit\(4\)"),
    ]:
        with pytest.raises(OpError, match=ending):
            await model.infer(sample(order))
    assert (await model.infer(sample(5)))[0][0, 0] == 10
    restarts = [record for record in caplog.records if "started again" in record.message]
    assert {(record.name, record.levelname) for record in restarts} == {("mldev", "WARNING")}
    assert len(restarts) == 5
    assert restarts[0].message == (
        "model 'fragile': its process was killed by SIGSEGV, and is started again"
    )


async def test_a_child_that_is_killed_between_runs_costs_no_op(device):
    model = await device.deploy(caller(), executor="process")
    first = await call_in(model, os.getpid)
    os.kill(first, signal.SIGSTOP)  # So that the job is sent to it, and never begun.
    call = asyncio.create_task(call_in(model, os.getpid))
    await until(lambda: model.stats().running)
    os.kill(first, signal.SIGKILL)
    assert await call != first


async def time_out_in_the_child(model, hanging_input):
    """On a slow machine, an op may time out before it has been sent."""
    before = children()
    while children() >= before:
        with pytest.raises(OpError, match="TIMEOUT"):
            await model.infer(hanging_input, timeout=0.2)
        await until(lambda: not model.stats().stuck)


async def test_a_hung_child_is_killed_and_short_timeouts_let_the_next_one_start(device):
    model = await device.deploy(troublemaker(), executor="process")
    await time_out_in_the_child(model, sample(processes.HANG_WITH_GIL))
    async with asyncio.timeout(60):
        while True:
            with contextlib.suppress(OpError):
                assert (await model.infer(sample(1), timeout=0.05))[0][0, 0] == 2
                break
    assert model.stats().stuck == 0


async def test_a_run_is_killed_only_when_all_its_ops_have_ended(device, tmp_path):
    def wait(items):
        processes.wait_for(tmp_path / "go")
        return [os.getpid()] * len(items)

    model = await device.deploy(item_graph(wait), executor="process", merge=True)
    before = children()
    leaver, stayer = (asyncio.create_task(model.infer([0])) for _ in range(2))
    await until(lambda: model.stats().running == 2)
    leaver.cancel()
    await until(lambda: model.stats().running == 1)
    (tmp_path / "go").touch()
    assert (await stayer)[0][0] in before


async def test_a_caller_that_leaves_a_usual_run_costs_no_restart(device, tmp_path):
    def work(items):
        (tmp_path / "running").touch()
        time.sleep(items[0])
        return [os.getpid()]

    model = await device.deploy(item_graph(work), executor="process")
    first = await model.infer([1])
    (tmp_path / "running").unlink()
    leaver = asyncio.create_task(model.infer([0.2]))
    await until((tmp_path / "running").exists)
    leaver.cancel()
    assert await model.infer([0]) == first


async def test_a_first_call_that_outlasts_every_timeout_gets_through(device):
    weights = []

    def lazy(items):
        if not weights:
            time.sleep(0.4)
            weights.append(1)
        return weights

    model = await device.deploy(item_graph(lazy), executor="process")
    async with asyncio.timeout(60):
        while not model.stats().succeeded:
            with contextlib.suppress(OpError):
                await model.infer([0], timeout=0.25)
    assert model.stats().failed[ErrorCode.TIMEOUT]


async def test_a_run_that_no_child_can_receive_fails(device):
    def run_out_of_memory_on_large_messages():
        mldev.engines.channel.SharedMemory.view = lambda *_: os._exit(1)
        return list

    graph = item_graph(processes.Loader(run_out_of_memory_on_large_messages, ()))
    model = await device.deploy(graph, executor="process")
    with pytest.raises(OpError, match="keeps ending before it has received the run"):
        await model.infer([bytes(1 << 20)], timeout=60)
    assert await model.infer([1]) == (1,)


async def test_errors_and_what_cannot_cross_fail_only_their_op(device):
    model = await device.deploy(caller(), executor="process", merge=True)
    calls = [
        os.getpid,
        lambda: processes.throw(processes.Picky("size", 3)),
        lambda: processes.throw(KeyError(threading.Lock())),
        threading.Lock,
        threading.Lock().locked,
        os.getpid,
    ]
    first, picky, locked, output, given, last = await asyncio.gather(
        *(call_in(model, call) for call in calls), return_exceptions=True
    )
    assert first == last != os.getpid()
    cause = picky.__cause__
    assert (type(cause), str(cause), cause.limit) == (processes.Picky, "size is over 3", 3)
    assert "in throw" in cause.__notes__[0]
    assert "KeyError: <unlocked" in locked.message
    assert "its outputs cannot be pickled" in output.message
    assert "cannot pickle" in given.message


async def test_a_function_may_use_multiprocessing_as_it_does_here(device):
    def start_a_process(method):
        process = multiprocessing.get_context(method).Process(target=int)
        process.start()
        process.join()
        return process.exitcode

    method = multiprocessing.get_start_method()
    model = await device.deploy(caller(), executor="process")
    assert await call_in(model, lambda: list(map(start_a_process, ["fork", "spawn"]))) == [0, 0]
    assert await call_in(model, lambda: multiprocessing.get_context().get_start_method()) == method


async def test_large_tensors_are_whole_and_stay_so(device):
    info, kept = TensorInfo((1, None), "int32"), []

    def add_the_first(x, y):
        kept.append(x)
        return x + kept[0][0, 0], y[:, ::-1]

    graph = Graph.from_function(add_the_first, [info, info], [info, info])
    model = await device.deploy(graph, executor="process", merge=True)
    rng = np.random.default_rng(0)
    sizes = [(100_000, 3), (5, 20_000), (3_000_001, 70_001), (4000, 4000), (100_000, 3)]
    inputs = [[rng.integers(1 << 30, size=(1, n), dtype="i4") for n in pair] for pair in sizes]
    outputs = [await model.infer(*pair) for pair in inputs]
    outputs += await asyncio.gather(*(model.infer(*pair) for pair in inputs * 8))
    for (x, y), (total, mirrored) in zip(inputs * 9, outputs, strict=True):
        assert np.array_equal(total, x + inputs[0][0][0, 0])
        assert np.array_equal(mirrored, y[:, ::-1])
        assert total.flags.writeable
        assert mirrored.flags.writeable


async def test_an_input_that_the_function_keeps_is_never_overwritten(device):
    info, kept = TensorInfo((1, 50_000), "int32"), []

    def previous(x):
        """It keeps two inputs in three, until the next call."""
        answer = kept.pop() if kept else np.zeros_like(x)
        if x[0, 0] % 3:
            kept.append(x)
        return answer

    model = await device.deploy(graph_of(previous, info), executor="process")
    for number in range(1, 12):
        (y,) = await model.infer(np.full(info.shape, number, np.int32))
        assert set(y[0]) == {number - 1 if (number - 1) % 3 else 0}


async def test_a_function_may_reuse_the_array_that_it_returns(device):
    info = TensorInfo((1, 50_000), "int32")
    buffer = np.empty(info.shape, np.int32)
    graph = Graph.from_function(lambda x: (np.negative(x, out=buffer), x), [info], [info, info])
    model = await device.deploy(graph, executor="process")
    results = await asyncio.gather(*(model.infer(np.full_like(buffer, n)) for n in range(4)))
    assert [(*set(y[0]), *set(x[0])) for y, x in results] == [(-n, n) for n in range(4)]
    assert all(output.flags.writeable for outputs in results for output in outputs)


async def test_an_async_function_keeps_its_loop_and_a_wrong_output_its_code(device):
    async def loop_of(items):
        await asyncio.sleep(0)
        return [id(asyncio.get_running_loop())] * items[0]

    model = await device.deploy(item_graph(loop_of), executor="process")
    assert await model.infer([1]) == await model.infer([1])
    with pytest.raises(OpError) as failure:
        await model.infer([2])
    assert failure.value.code is ErrorCode.INVALID_OUTPUT


@pytest.mark.parametrize("backend", ["native", "litert"])
async def test_a_file_is_read_once_and_gives_what_it_gives_here(device, tmp_path, backend):
    (path := tmp_path / "tones.tflite").write_bytes(tones_model())
    here = await device.deploy(path, backend=backend)
    there = await device.deploy(path, backend=backend, executor="process", layout="packed")
    path.unlink()
    assert (there.name, there.params()) == ("tones", here.params())
    assert there.info.input_info == here.info.input_info
    x = tflite.random_values(np.random.default_rng(0), here.info.input_info[0])
    for pid in children():
        os.kill(pid, signal.SIGKILL)
    (packed,) = await there.infer(there.pack(x))
    assert np.array_equal(there.unpack(packed)[0], (await here.infer(x))[0])
    assert np.array_equal(there.graph.run([x], 1)[0], (await here.infer(x))[0])


def scaler(factor):
    x, y = tflite.Tensor((1, 2)), tflite.Tensor((1, 2))
    return tflite.build(tflite.Op("MUL", [x, tflite.constant([factor], "f")], [y], "MulOptions"))


@pytest.mark.parametrize("backend", ["native", "litert"])
async def test_new_params_reach_the_child(device, backend):
    before = children()
    model = await device.load(scaler(2), backend=backend, executor="process")
    with pytest.raises(mldev.ValidationError, match="params: expected"):
        await model.update_params(b"?")
    await model.update_params(memoryview(load_graph(scaler(3), backend).params()))
    await model.start()
    assert (await model.infer(sample(1)))[0][0, 0] == 3
    await until(lambda: len(children() - before) == 1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps this division")
async def test_a_file_that_crashes_litert_gives_an_error(device):
    def remainder(dividend, shape):
        x, y = tflite.Tensor(shape, "int32"), tflite.Tensor(shape, "int32")
        zero, less = tflite.Tensor(shape, "int32"), tflite.constant(dividend, "int32")
        return tflite.build(
            tflite.Op("ADD", [x, less], [zero], "AddOptions"),
            tflite.Op("FLOOR_MOD", [zero, tflite.constant(-1, "int32")], [y], "FloorModOptions"),
        )

    options = {"backend": "litert", "executor": "process"}
    # A model with a scalar output is tried on zeros as it loads.
    with pytest.raises(ModelError, match=r"cannot load .*its process was killed by SIGFPE"):
        await device.load(remainder(-(2**31), ()), **options)
    model = await device.deploy(remainder(0, (1,)), **options)
    with pytest.raises(OpError, match="SIGFPE"):
        await model.infer(np.int32([-(2**31)]))
    assert await model.infer(np.int32([7])) == (0,)


async def test_a_sessions_state_outlives_the_child(device):
    model = await device.deploy(running_total(), executor="process")
    with model.session() as one, model.session() as other:
        await asyncio.gather(one.infer(sample(1)), other.infer(sample(10)))
        for pid in children():
            os.kill(pid, signal.SIGKILL)
        totals = await asyncio.gather(one.infer(sample(2)), other.infer(sample(20)))
    assert [total[0, 0] for (total,) in totals] == [4, 31]


@pytest.mark.parametrize("batched", [True, False])
async def test_an_onnx_file_keeps_the_state_that_its_load_names(device, batched):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        g (float[N, 2] x, float[N, 2] old) => (float[N, 2] y, float[N, 2] new)
        { new = Add(x, old)  y = Neg(new) }"""
    file = onnx.parser.parse_model(text).SerializeToString()
    model = await device.deploy(file, executor="process", state={"old": "new"}, batched=batched)
    with model.session() as session:
        assert [(await session.infer(sample(n)))[0][0, 0] for n in (1, 2, 3)] == [-1, -3, -6]


@pytest.mark.parametrize("holder", ["graph", "if"])
async def test_a_restart_keeps_the_external_weights_of_the_load(device, tmp_path, holder):
    model = await device.deploy(external_weights.save(tmp_path, 2, holder), executor="process")
    path = external_weights.save(tmp_path, 3, holder)
    for pid in children():
        os.kill(pid, signal.SIGKILL)
    assert (await model.infer(external_weights.ONES))[0][0, 0] == 2
    await model.replace(path)
    assert (await model.infer(external_weights.ONES))[0][0, 0] == 3


async def refusals():
    lock = threading.Lock()
    async with mldev.Device() as device:
        with pytest.raises(ModelError, match=r"cannot be pickled.*lock"):
            await device.load(graph_of(lambda x: lock and x), executor="process")
        with pytest.raises(ModelError, match='keeps its state out of reach; use backend="native"'):
            await device.load(running_total(), backend="litert", executor="process")
        with pytest.raises(ModelError, match=r"cannot load no\.tflite: No such file") as failure:
            await device.load(Path("no.tflite"), executor="process")
        assert failure.value.errno == 2
        with pytest.raises(mldev.ValidationError, match='executor: expected "process"'):
            await device.load(doubler(), executor="processes")
        with pytest.raises(mldev.ValidationError, match="above max_batches"):
            await device.load(doubler(), executor="process", min_batches=3, max_batches=2)
        assert not device.models


@pytest.mark.parametrize("run", [lambda main: asyncio.run(main()), mldev.simulate])
def test_a_refusal_leaves_nothing_on_either_clock(run):
    before = children()
    run(refusals)
    assert children() <= before


def test_the_virtual_clock_computes_in_place():
    async def main():
        async with mldev.Device(engines=2, timing=Linear(1.0)) as device:
            model = await device.deploy(caller(), executor="process")
            pids = await asyncio.gather(*(call_in(model, os.getpid) for _ in range(4)))
            return set(pids), asyncio.get_running_loop().time()

    assert mldev.simulate(main) == ({os.getpid()}, 2.0)


async def test_a_load_that_hangs_ends_with_its_caller_or_its_device():
    before, stuck = children(), graph_of(processes.Loader(time.sleep, (3600,)))
    async with mldev.Device() as device:
        loads = [asyncio.create_task(device.load(stuck, executor="process")) for _ in range(2)]
        await until(lambda: len(children() - before) == 2)
        loads[0].cancel()
        await until(lambda: len(children() - before) == 1)
    assert children() <= before
    with pytest.raises(StateError, match="closed"):
        await loads[1]


async def test_a_restart_that_fails_costs_ops_only_while_no_child_is_left(tmp_path, caplog):
    needed = tmp_path / "weights"
    needed.touch()
    graph = graph_of(processes.Loader(lambda: needed.stat() and processes.misbehave, ()))
    async with mldev.Device(engines=2) as device:
        model, qp = await device.deploy(graph, executor="process"), device.queue_pairs[0]
        needed.unlink()
        await run_all(qp, ops_of(model, [processes.EXIT]))
        await until(lambda: "a new process did not load it" in caplog.text)
        assert codes(await run_all(qp, ops_of(model, range(4)))) == [None] * 4
        await run_all(qp, ops_of(model, [processes.EXIT]))
        with pytest.raises(OpError, match="FileNotFoundError"):
            await model.infer(sample(1))
        needed.touch()
        assert (await model.infer(sample(1)))[0][0, 0] == 2


@pytest.mark.parametrize("awaited", [True, False])
async def test_a_restart_that_hangs_in_its_load_is_killed(device, tmp_path, monkeypatch, awaited):
    def load():
        with contextlib.suppress(FileNotFoundError):
            (tmp_path / "hang").rename(tmp_path / "hanging")
            time.sleep(3600)
        return processes.misbehave

    monkeypatch.setattr("mldev.engines.pool._UNMISSED", 1000 if awaited else 1)
    model = await device.deploy(graph_of(processes.Loader(load, ())), executor="process")
    (tmp_path / "hang").touch()
    with pytest.raises(OpError, match="exited"):
        await model.infer(sample(processes.EXIT))
    await until((tmp_path / "hanging").exists)
    if awaited:
        with pytest.raises(OpError, match="TIMEOUT"):
            await model.infer(sample(1), timeout=0.1)
    assert (await model.infer(sample(1), timeout=60))[0][0, 0] == 2


async def test_an_idle_child_exits_in_order_unless_that_hangs(device, tmp_path, monkeypatch):
    def write_unflushed():
        sys.notes = (tmp_path / "notes").open("w")
        return sys.notes.write("kept")

    for seconds, call in (3600, write_unflushed), (0.1, lambda: atexit.register(signal.pause)):
        monkeypatch.setattr("mldev.engines.child._LEAVING_SECONDS", seconds)
        model = await device.deploy(caller(), executor="process")
        pid = await call_in(model, lambda call=call: call() and os.getpid())
        await model.stop()
        await model.unload()
        assert not psutil.pid_exists(pid)
    assert (tmp_path / "notes").read_text() == "kept"


async def test_the_processes_that_a_function_starts_end_with_its_child(device):
    model = await device.deploy(caller(), executor="process")
    helpers = await call_in(model, processes.start_helpers)
    assert all(map(processes.is_alive, helpers))
    await time_out_in_the_child(model, [signal.pause])
    await until(lambda: not any(map(processes.is_alive, helpers)))


async def test_a_function_can_interrupt_a_program_that_it_has_started(device):
    def interrupt():
        os.kill(os.getpid(), signal.SIGINT)  # The child itself takes no notice.
        with subprocess.Popen(["sleep", "5"]) as program:
            program.send_signal(signal.SIGINT)
        return program.returncode

    model = await device.deploy(caller(), executor="process")
    assert await call_in(model, interrupt) == -signal.SIGINT


async def test_replacements_leave_nothing_behind_and_copy_no_weights_on_the_heap(device):
    """`malloc` keeps what a thread has freed, so even passing copies would make memory grow."""
    weights, process = np.ones(5 << 20, np.uint8), psutil.Process()
    graph = graph_of(lambda rows: rows * weights[0])

    def holdings():
        gc.collect()
        kinds = mldev.engines.pool.Pool, mldev.engines.child.Child, mmap.mmap
        objects = sum(type(each) in kinds for each in gc.get_objects())
        keepers = sum(each.name == "mldev-keeper" for each in threading.enumerate())
        return np.array([objects, keepers, process.num_fds(), len(children())])

    model = await device.deploy(graph, executor="process")
    first = holdings()
    tracemalloc.start()
    try:
        for _ in range(4):
            await model.replace(graph, warmup=sample(1))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < weights.nbytes / 2
    await until(lambda: all(holdings() <= first))


async def test_a_replacement_warms_up_every_child_and_ends_the_old_ones_after_their_runs(tmp_path):
    def old(items):
        processes.wait_for(tmp_path / "go")
        return ["old"]

    def new(items):
        (tmp_path / str(os.getpid())).touch()
        return ["new"]

    before = children()
    async with mldev.Device(engines=2) as device:
        model = await device.deploy(item_graph(old), executor="process")
        olds, call = children() - before, asyncio.create_task(model.infer([0]))
        await model.replace(item_graph(new), warmup=[0])
        news = {int(path.name) for path in tmp_path.iterdir()}
        assert (len(news), await model.infer([0])) == (2, ("new",))
        (tmp_path / "go").touch()
        assert await call == ("old",)
        await until(lambda: children() - before == news - olds)


def test_the_children_of_a_forgotten_device_end():
    async def forget():
        await mldev.Device().load(doubler(), executor="process")

    before = children()
    asyncio.run(forget())
    gc.collect()
    asyncio.run(until(lambda: children() <= before))


PARENT = """
import asyncio, sys, mldev
from support.functions import sample
from support.processes import *

async def main():
    device = mldev.Device(engines=2)
    await device.start()
    model = await device.deploy(troublemaker(), executor="process")
    started = children()
    await call_in(await device.deploy(caller(), executor="process", pin=[0]), start_helpers)
    print(*started, flush=True)
    call = asyncio.create_task(model.infer(sample(HANG_WITH_GIL)))
    await asyncio.to_thread(sys.stdin.readline)

asyncio.run(main())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the child holds the GIL")
@pytest.mark.parametrize("killed", [True, False])
def test_no_child_outlives_its_parent(killed):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", PARENT], env=environment, **pipes) as parent:
        orphans = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert (len(orphans), parent.stdout.readline()) == (2, b"hanging\n")
        if killed:
            parent.kill()
        # The children and their helpers hold the other ends of these pipes while they live.
        _, errors = parent.communicate(timeout=60)
    assert b"Traceback" not in errors


ON_A_TERMINAL = """
import asyncio, fcntl, os, subprocess, termios, mldev

def read_input():
    return subprocess.run(["cat"], stdout=subprocess.PIPE).stdout

@mldev.batch(executor="process")
def call(functions):
    return [function() for function in functions]

def set_up_terminal():
    with open(name) as terminal:
        return subprocess.run(["stty", "echo"], stdin=terminal).returncode

_, terminal = os.openpty()
name = os.ttyname(terminal)
os.setsid()
os.dup2(os.open(name, os.O_RDWR), 0)
fcntl.ioctl(0, termios.TIOCSCTTY)
print(asyncio.run(call.many([read_input, set_up_terminal], timeout=20)))
"""


def test_a_program_that_a_function_starts_is_not_stopped_for_using_the_terminal(tmp_path):
    """As ffmpeg does. A terminal stops the background groups of its session when they try."""
    assert run_script(tmp_path, ON_A_TERMINAL) == ("[b'', 0]\n", "")


WEB_WORKER = """
import asyncio, dataclasses, multiprocessing, mldev

@dataclasses.dataclass
class Box:
    value: int

@mldev.batch(executor="process")
def double(boxes):
    return [Box(2 * box.value) for box in boxes]

def work():
    print(asyncio.run(double(Box(2))) == Box(4))

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work, daemon=True)
    worker.start()
    worker.join()
"""


def test_the_parent_may_be_a_spawned_daemon(tmp_path):
    assert run_script(tmp_path, WEB_WORKER) == ("True\n", "")


FORKING = """
import asyncio, atexit, os, warnings, mldev
from support.processes import call_in, caller, children

warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
loop, device = asyncio.new_event_loop(), mldev.Device()
model = loop.run_until_complete(device.deploy(caller(), executor="process"))
first = children()
if not os.fork():
    atexit._run_exitfuncs()
    os._exit(0)
os.wait()
loop.run_until_complete(device.start())
print({loop.run_until_complete(call_in(model, os.getpid))} == first)
loop.run_until_complete(device.stop())
"""


def test_a_fork_that_exits_leaves_the_children_alone(tmp_path):
    assert run_script(tmp_path, FORKING) == ("True\n", "")
