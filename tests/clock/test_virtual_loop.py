import asyncio
import concurrent.futures
import math
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mldev.clock.virtual import DeadlockError, SpinError, VirtualLoop, new_virtual_loop, simulate
from mldev.errors import StateError, ValidationError


def now():
    return asyncio.get_running_loop().time()


@pytest.fixture
def short_fuse(monkeypatch):
    monkeypatch.setattr(VirtualLoop, "spin_limit", 1000)


@pytest.mark.parametrize("sleep", [asyncio.sleep, anyio.sleep])
@pytest.mark.parametrize("seconds", [250e-9, 0.1, 3600.0, 86400 * 365.0])
def test_a_sleep_is_exact(sleep, seconds):
    async def main(seconds):
        assert now() == 0
        await sleep(seconds)
        return now()

    assert simulate(main, seconds) == seconds


@given(st.lists(st.floats(0, 1e12), max_size=8))
def test_timeouts_fire_at_their_deadlines(delays):
    async def main():
        for delay in delays:
            deadline = now() + delay
            with anyio.move_on_after(delay) as scope:
                await anyio.sleep_forever()
            assert scope.cancelled_caught
            assert deadline <= now() == pytest.approx(deadline, abs=2e-9, rel=1e-15)
            deadline = now() + delay
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(delay):
                    await asyncio.Event().wait()
            assert now() == pytest.approx(deadline, abs=2e-9, rel=1e-15)

    simulate(main)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), max_size=400))
def test_timers_fire_by_time_and_then_as_they_were_set(timers):
    async def main():
        loop, fired = asyncio.get_running_loop(), []
        for index, (when, cancelled) in enumerate(timers):
            handle = loop.call_at_ns(when, lambda i: fired.append((loop.time_ns(), i)), index)
            if cancelled:
                handle.cancel()
        await asyncio.sleep(1)
        return fired

    assert simulate(main) == sorted((t, i) for i, (t, gone) in enumerate(timers) if not gone)


def test_cancelled_timers_do_not_pile_up():
    async def main():
        loop = asyncio.get_running_loop()
        loop.call_later(100, print)
        for _ in range(5000):
            async with asyncio.timeout(3600):
                await asyncio.sleep(0.001)
        return len(loop._timers)

    assert simulate(main) < 500


@pytest.mark.parametrize("to_thread", [asyncio.to_thread, anyio.to_thread.run_sync])
def test_the_clock_stands_still_during_a_thread_call(to_thread):
    async def main():
        async with asyncio.timeout(0.001):
            await to_thread(time.sleep, 0.05)
        assert now() == 0
        await asyncio.sleep(5)
        return now()

    assert simulate(main) == 5


def test_yielding_while_a_thread_works_is_no_spin(short_fuse):
    async def main():
        work = asyncio.ensure_future(asyncio.to_thread(time.sleep, 0.05))
        while not work.done():
            await asyncio.sleep(0)
        return now()

    assert simulate(main) == 0


def test_a_plain_thread_may_end_a_wait():
    async def main():
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        thread = threading.Timer(0.05, loop.call_soon_threadsafe, [event.set])
        thread.start()
        await event.wait()
        thread.join()
        return now()

    assert simulate(main) == 0


def test_sockets_inside_the_simulation_work():
    async def main():
        loop = asyncio.get_running_loop()
        left, right = socket.socketpair()
        with left, right:
            right.setblocking(False)
            loop.call_later(10, left.send, b"x")
            async with asyncio.timeout(11):
                return await loop.sock_recv(right, 1), now()

    assert simulate(main) == (b"x", 10)


def test_a_deadlock_says_what_each_task_waits_for():
    cleaned = []

    async def consumer():
        await asyncio.Queue().get()

    async def main():
        tasks = [asyncio.create_task(consumer(), name=f"consumer-{i}") for i in range(3)]
        tasks.append(asyncio.create_task(asyncio.sleep(math.inf), name="sleeper"))
        try:
            await asyncio.sleep(2)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(1)
            cleaned.append(now())

    with pytest.raises(DeadlockError) as raised:
        simulate(main)
    for part in "at 2 s", "Event.wait", "consumer-0 and 2 more", "Queue.get", "sleeper", "loop.py:":
        assert part in str(raised.value)
    assert cleaned == [3]


@pytest.mark.parametrize("pause", ["sleep", "timer"])
def test_a_spin_raises_and_names_poll(short_fuse, pause):
    async def main():
        sleeper = asyncio.create_task(asyncio.sleep(1))
        while not sleeper.done():
            await (asyncio.sleep(0) if pause == "sleep" else asyncio.wait([sleeper], timeout=0))

    with pytest.raises(SpinError, match=r"poll\(\)"):
        simulate(main)


def test_long_work_at_one_instant_is_no_spin(short_fuse):
    async def consume(queue):
        return sum([await queue.get() for _ in range(5000)])

    async def main():
        for _ in range(5000):
            asyncio.get_running_loop().note_progress()
            await asyncio.sleep(0)
        queue = asyncio.Queue(1)
        total = asyncio.create_task(consume(queue))
        for _ in range(5000):
            await queue.put(1)
        return await total, now()

    assert simulate(main) == (5000, 0)


def test_simulate_cleans_up_as_asyncio_run_does():
    ended, kept = [], []

    async def generator():
        try:
            yield
        finally:
            ended.append("generator")

    async def background():
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(1)
            ended.append("task")

    async def main():
        kept.extend([asyncio.get_running_loop(), generator(), asyncio.create_task(background())])
        await anext(kept[1])
        kept.append(await asyncio.to_thread(threading.current_thread))
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        simulate(main)
    assert ended == ["task", "generator"]
    assert kept[0].is_closed()
    assert not kept[3].is_alive()


def test_the_loop_serves_as_a_factory_for_anyio():
    async def main():
        await anyio.sleep(3600)
        return anyio.current_time()

    assert anyio.run(main, backend_options={"loop_factory": new_virtual_loop}) == 3600


async def test_simulate_refuses_misuse():
    with pytest.raises(ValidationError, match=r"simulate\(sleep\), not simulate\(sleep\(\)\)"):
        simulate(asyncio.sleep(1))
    with pytest.raises(StateError, match="inside an event loop"):
        simulate(asyncio.sleep, 1)
    with pytest.raises(ValidationError, match="coroutine function"):
        await asyncio.to_thread(simulate, int)
    assert await asyncio.to_thread(simulate, asyncio.sleep, 3600, "done") == "done"


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("body", ["time.sleep(600)", "await asyncio.sleep(1)"])
def test_one_ctrl_c_ends_a_simulation(body):
    program = f"""
import asyncio, signal, time
from mldev.clock.virtual import simulate
signal.signal(signal.SIGINT, signal.default_int_handler)
async def main():
    try:
        print("started", flush=True)
        while True:
            {body}
    finally:
        print("cleaned")
try:
    simulate(main)
except KeyboardInterrupt:
    print("interrupted")
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            time.sleep(0.1)
            child.send_signal(signal.SIGINT)
            assert b"interrupted" in child.communicate(timeout=60)[0]
        finally:
            child.kill()


@pytest.mark.parametrize("pause", [0, 1])
def test_much_work_at_one_instant_is_logged_once(short_fuse, caplog, pause):
    async def main():
        for _ in range(3000):
            asyncio.get_running_loop().note_progress()
            await asyncio.sleep(pause)

    simulate(main)
    assert caplog.text.count("no timing model") == (pause == 0)


@pytest.mark.parametrize(
    "wait",
    [
        lambda future: future.result(),
        lambda future: future.exception(),
        lambda future: concurrent.futures.wait([future]),
        lambda future: next(concurrent.futures.as_completed([future])),
    ],
)
def test_blocking_on_run_coroutine_threadsafe_on_the_loops_own_thread_raises(wait):
    async def main():
        send = partial(asyncio.run_coroutine_threadsafe, loop=asyncio.get_running_loop())
        with pytest.raises(DeadlockError, match="make it an `async def`"):
            wait(send(asyncio.sleep(1)))
        awaited, left_to_a_thread = send(asyncio.sleep(1, "a")), send(asyncio.sleep(0, "b"))
        await asyncio.wrap_future(awaited)
        return awaited.result(), await asyncio.to_thread(left_to_a_thread.result)

    assert simulate(main) == ("a", "b")
