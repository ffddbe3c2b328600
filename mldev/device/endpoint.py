"""What a model and a session both offer: `infer`.

It is not compiled, since anyio accepts only Python's own coroutines.
"""

from typing import Any

from mldev.core.op import Op
from mldev.core.sessions import SessionState
from mldev.device.deployment import Deployment
from mldev.device.intake import Target
from mldev.tensor import Array


class Endpoint(Target):
    __slots__ = ("__dict__", "__weakref__", "_calls")  # Python finds a slot quickest.

    def __init__(self, deployment: Deployment, session: SessionState | None = None) -> None:
        super().__init__(deployment.intake, session)
        self._deployment, self._calls = deployment, deployment.calls

    async def infer(
        self,
        *inputs: Any,
        wait: bool = True,
        priority: int = 0,
        timeout: float | None = None,
        length: int = 1,
    ) -> tuple[Array, ...]:
        """Run one op, batched with other callers', and return its outputs or raise its `OpError`.

        The inputs are copied first. It then waits while the queue of its `priority` (-100 to 100)
        is full, or with `wait=False` raises `QueueFull`. It ends `TIMEOUT` at the latest `timeout`
        seconds after the call. `length` is the size of each batch, in the model's own unit.
        Cancelled, it is withdrawn or its result dropped.
        """
        call = self._calls.begin(self, inputs, wait, priority, timeout, length)
        await call
        return self._calls.end(call, False)  # type: ignore[no-any-return]

    def _count_batches(self, op: Op) -> int:
        _, inputs = self._intake.arrays(op.inputs)
        return self._deployment.validator.check_inputs(inputs).nb_batches

    def _loop_time(self, ns: int) -> float:
        return self._deployment.driver.clock.loop_time(ns)
