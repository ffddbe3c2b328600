"""Models that tell where they ran or end their process, and a look at child processes."""

import asyncio
import ctypes
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil

from mldev import Graph, TensorInfo
from mldev.engines import guests
from support.functions import graph_of

ITEM = TensorInfo((1,), object)
SEGFAULT, EXIT, SYS_EXIT, KILL, HANG, HANG_WITH_GIL, RAISE = range(-1, -8, -1)


def misbehave(rows):
    """Doubles its rows, unless one of them asks for trouble."""
    orders = rows[:, 0].tolist()
    if SEGFAULT in orders:
        os.kill(os.getpid(), signal.SIGSEGV)
    if EXIT in orders:
        os._exit(3)
    if SYS_EXIT in orders:
        sys.exit(4)
    if KILL in orders:
        os.kill(os.getpid(), signal.SIGKILL)
    if HANG in orders:
        time.sleep(3600)
    if HANG_WITH_GIL in orders:
        print("hanging", flush=True)
        ctypes.PyDLL(None).sleep(3600)
    if RAISE in orders:
        raise LookupError("no such row")
    return rows * 2


def troublemaker():
    return graph_of(misbehave)


def item_graph(function, **options):
    return Graph.from_function(function, [ITEM], [ITEM], **options)


def caller():
    """Each item is a function, which it calls where the model runs."""
    return item_graph(lambda calls: [call() for call in calls])


async def call_in(model, function):
    return (await model.infer([function]))[0][0]


def heavy(function, ballast=1 << 20):
    """A model of items that is too large to travel with every job."""
    weights = np.ones(ballast, np.uint8)
    return item_graph(lambda items: function(items) * int(weights[0]))


class Loader:
    """Calls a function wherever it is unpickled."""

    def __init__(self, *call):
        self.call = call

    def __call__(self, rows):
        return rows

    def __reduce__(self):
        return self.call


def children():
    """This process's model processes, and any that has not been reaped."""
    found = set()
    for child in psutil.Process().children():
        try:
            if child.status() == psutil.STATUS_ZOMBIE or "--process-name" in child.cmdline():
                found.add(child.pid)
        except psutil.Error:
            continue
    return found


def start_helpers():
    """One program and one fork, which both wait long. Returns their ids."""
    program = os.posix_spawnp("sleep", ["sleep", "300"], os.environ)
    if not (fork := os.fork()):
        time.sleep(300)
        os._exit(0)
    return {program, fork}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def wait_for(path):
    while not path.exists():
        time.sleep(0.005)


def count_guests():
    return len(guests._rooms)


def forget_guests():
    """An executor's worker is then like one that has just joined."""
    guests._rooms.clear()


class Picky(Exception):
    """An error that plain pickling cannot rebuild. It is here so that a child can import it."""

    def __init__(self, field, limit):
        super().__init__(f"{field} is over {limit}")
        self.limit = limit


def throw(error):
    raise error


def run_script(folder, text):
    (script := folder / "script.py").write_text(text)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, timeout=60
    )
    return done.stdout, done.stderr
