"""Threads that call back into a simulation get their answers in virtual time."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import httpx
import pytest
from fastapi import Depends, FastAPI

import mldev
from mldev.timing import Linear
from support.functions import call, doubler, now

pytestmark = pytest.mark.timeout(30)


async def through_anyio(work):
    return await anyio.to_thread.run_sync(work, anyio.from_thread.run)


def call_back(loop, function, *args):
    return asyncio.run_coroutine_threadsafe(function(*args), loop).result()


async def through_asyncio(work):
    return await asyncio.to_thread(work, partial(call_back, asyncio.get_running_loop()))


WAYS = pytest.mark.parametrize("in_thread", [through_anyio, through_asyncio])


def simulate_with_model(main, engines=1):
    """The model takes 3 seconds for a call."""

    async def on_device():
        async with mldev.Device(timing=Linear(3.0), engines=engines) as device:
            return await main(await device.deploy(doubler()))

    return mldev.simulate(on_device)


@WAYS
def test_time_passes_only_while_the_thread_waits_for_the_loop(in_thread):
    async def main(model):
        def work(run):
            times = []
            for _ in range(3):
                time.sleep(0.01)
                times.append(run(call, model)[1])
            time.sleep(0.01)
            return times

        async with asyncio.timeout(9.5):
            return await in_thread(work), now()

    assert simulate_with_model(main) == ([3, 6, 9], 9)


@WAYS
def test_a_thread_that_works_holds_the_clock_for_one_that_waits(in_thread):
    async def main(model):
        def work(pause, run):
            time.sleep(pause)
            return run(call, model)[1]

        return await asyncio.gather(*(in_thread(partial(work, pause)) for pause in (0, 0.05)))

    assert simulate_with_model(main, engines=2) == [3, 3]


@WAYS
def test_more_calls_than_threads_take_turns(in_thread):
    async def main(model):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(4))
        anyio.to_thread.current_default_thread_limiter().total_tokens = 4
        calls = [in_thread(lambda run: run(call, model)[1]) for _ in range(30)]
        async with asyncio.timeout(25):
            return sorted(await asyncio.gather(*calls))

    assert simulate_with_model(main, engines=8) == [3 * (1 + k // 4) for k in range(30)]


@WAYS
def test_a_call_back_may_start_a_thread_of_its_own(in_thread):
    async def main(model):
        def inner(run):
            time.sleep(0.02)
            return run(call, model)

        async with asyncio.timeout(4):
            return await in_thread(lambda run: run(in_thread, inner))

    assert simulate_with_model(main) == (None, 3)


@WAYS
def test_an_error_reaches_the_thread_in_virtual_time(in_thread):
    async def main(model):
        return await in_thread(lambda run: run(partial(call, model, timeout=2)))

    assert simulate_with_model(main) == ("TIMEOUT", 2)


def test_a_thread_whose_caller_gave_up_does_not_free_the_clock_from_another():
    async def main(model):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                await through_asyncio(lambda run: run(call, model))
        async with asyncio.timeout(1):
            await asyncio.to_thread(time.sleep, 0.05)
        return now()

    assert simulate_with_model(main) == 1


@WAYS
def test_a_call_back_that_never_ends_is_a_deadlock(in_thread, monkeypatch):
    monkeypatch.setattr(mldev.clock.virtual.VirtualLoop, "patience", 0.05)
    with pytest.raises(mldev.DeadlockError):
        mldev.simulate(in_thread, lambda run: run(asyncio.Event().wait))


def test_a_fastapi_def_endpoint_answers_in_virtual_time():
    async def main(model):
        app = FastAPI()

        def slow_dependency(value: int):
            time.sleep(0.001)
            return value

        @app.get("/double")
        def double(value: int = Depends(slow_dependency)):
            return anyio.from_thread.run(call, model, value)[1]

        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as client:
            async with asyncio.timeout(16):
                replies = await asyncio.gather(
                    *(client.get(f"/double?value={k}") for k in range(50))
                )
        return sorted(reply.json() for reply in replies), now()

    assert simulate_with_model(main, engines=10) == ([3 * (1 + k // 10) for k in range(50)], 15)
