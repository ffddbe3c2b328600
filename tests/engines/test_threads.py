"""Calls on a thread, and when the loop waits for one."""

import asyncio
import threading

import pytest

from mldev.engines import threads as module
from mldev.engines.threads import Threads


@pytest.fixture
async def threads(monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_SECONDS", 30)
    threads = Threads(asyncio.get_running_loop(), "test")
    yield threads
    threads.dismiss()


def start(threads, function, quick=True):
    """A future that is done at once if the loop has waited."""
    delivered = asyncio.get_running_loop().create_future()
    threads.call(function, delivered.set_result, quick=quick)
    return delivered


async def test_an_idle_loop_waits_for_a_quick_call_which_still_runs_on_a_thread(threads):
    delivered = start(threads, threading.get_ident)
    assert delivered.result() != threading.get_ident()
    assert threads.at_work == 0


async def test_it_does_not_wait_for_another_call(threads):
    delivered = start(threads, lambda: 1, quick=False)
    assert not delivered.done()
    assert await delivered == 1


async def test_it_does_not_wait_while_a_callback_is_due(threads):
    called_back = threading.Event()
    asyncio.get_running_loop().call_soon(called_back.set)
    assert await start(threads, lambda: called_back.wait(20))


async def test_it_does_not_wait_while_another_thread_works(threads):
    go = threading.Event()
    calls = [start(threads, lambda: go.wait(20), quick) for quick in (False, True)]
    go.set()
    assert await asyncio.gather(*calls) == [True, True]


async def test_a_call_that_turns_out_to_block_is_delivered_later(threads, monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE_SECONDS", 1e-3)
    go = threading.Event()
    blocked = start(threads, lambda: go.wait(20))
    go.set()
    assert await blocked

    monkeypatch.setattr(module, "_PATIENCE_SECONDS", 30)
    waited_for = []
    for _ in range(100):
        delivered = start(threads, lambda: 1)
        waited_for.append(delivered.done())
        await delivered
    assert (waited_for[0], waited_for[-1]) == (False, True)


async def test_a_call_that_ends_as_the_loop_gives_up_is_delivered_once(threads, monkeypatch):
    monkeypatch.setattr(module, "_CALLS_AFTER_VAIN_WAIT", 0)
    delivered = []
    for index in range(1500):
        monkeypatch.setattr(module, "_PATIENCE_SECONDS", index % 100 * 1e-6)
        threads.call(lambda index=index: index, delivered.append, quick=True)
        while threads.at_work:
            await asyncio.sleep(0)
    assert delivered == list(range(1500))
