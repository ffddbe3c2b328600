"""What a test found."""

import contextlib
import enum
from collections.abc import Callable, Iterator

import attrs


class Result(enum.StrEnum):
    """A test's verdict. It is `UNSUPPORTED` if it asks for more than the device's limits."""

    SUCCESS = "Success"
    FAILED = "Failed"
    UNSUPPORTED = "Unsupported"


@attrs.define(kw_only=True)
class Measurement:
    """One stretch of inference. Latency runs from an op's acceptance to its dequeue."""

    models: list[str]
    ops: int = 0
    failed_ops: int = 0
    wrong_results: int = 0
    seconds: float = 0.0
    average_latency: float = 0.0
    throughput: float = 0.0


@attrs.define(kw_only=True)
class Report:
    """What `run_test` found. `result` is the verdict, and `messages` say what went wrong.

    `steps` says which named steps passed. `statistics` holds titled extended statistics, and
    `measurements` the latency and throughput of inference.
    """

    test: str
    result: Result = Result.SUCCESS
    steps: dict[str, bool] = attrs.Factory(dict)
    messages: list[str] = attrs.Factory(list)
    statistics: list[tuple[str, dict[str, int]]] = attrs.Factory(list)
    measurements: list[Measurement] = attrs.Factory(list)
    advance: Callable[[int], object] = attrs.field(repr=False, eq=False)

    def fail(self, message: str) -> None:
        """Fail the test, for this reason."""
        self.result = Result.FAILED
        self.messages.append(message)

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Record a step, which passes unless it raises."""
        self.steps[name] = False
        yield
        self.steps[name] = True
