"""A client with timeouts, retries and recovery, tried against a card that hangs and crashes.

An hour of traffic runs on the virtual clock: python examples/retrying_client.py
"""

import asyncio
import logging

import numpy as np

import mldev
from mldev.faults import Crash, Fail, Hang
from mldev.timing import Linear

RETRYABLE = {mldev.ErrorCode.DEVICE_FAULT, mldev.ErrorCode.FLUSHED, mldev.ErrorCode.TIMEOUT}


class RetryingClient:
    """Retries what the device failed, and resets it when it stops answering."""

    def __init__(self, device, model, *, timeout=0.5, attempts=6):
        self.device, self.model = device, model
        self.timeout, self.attempts = timeout, attempts
        self.retries = self.resets = 0

    async def infer(self, x):
        for attempt in range(1, self.attempts):
            resets_before = self.resets
            try:
                return await self._try(x)
            except mldev.OpError as error:
                if error.code not in RETRYABLE:
                    raise  # A bad input stays bad.
            except (TimeoutError, mldev.StateError):
                # The device has hung or crashed. All callers notice, and one reset is enough.
                if self.resets == resets_before:
                    self.resets += 1
                    await self.device.reset()
            self.retries += 1
            await asyncio.sleep(0.01 * 2**attempt)
        return await self._try(x)

    async def _try(self, x):
        async with asyncio.timeout(self.timeout):
            return await self.model.infer(x)


async def main(seed=0):
    row = mldev.TensorInfo((1, 4), "float32")
    graph = mldev.Graph.from_function(lambda x: 2 * x, inputs=[row], outputs=[row])
    timing = Linear(fixed=0.02, per_batch=0.005, jitter=0.2)
    faults = [Fail(probability=0.02), Hang(probability=0.002), Crash(probability=0.002)]
    async with mldev.Device(engines=2, timing=timing, faults=faults, seed=seed) as device:
        client = RetryingClient(device, await device.deploy(graph, merge=True))

        async def user(number):
            for request in range(360):
                x = np.full((1, 4), 1000 * number + request, np.float32)
                (y,) = await client.infer(x)
                np.testing.assert_array_equal(y, 2 * x)
                await asyncio.sleep(10)
            return request + 1

        answered = await asyncio.gather(*map(user, range(8)))
    minutes = asyncio.get_running_loop().time() / 60
    print(
        f"{sum(answered)} right answers in {minutes:.0f} virtual minutes, "
        f"after {client.retries} retries and {client.resets} resets."
    )


if __name__ == "__main__":
    logging.getLogger("mldev").setLevel(logging.ERROR)  # Each crash would be a warning.
    mldev.simulate(main)
