"""What `batch` returns: a function of one item, whose concurrent calls share runs."""

import asyncio
import contextlib
import functools
import inspect
import weakref
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, Generic, Self, TypeVar, Unpack

from mldev.arguments import MAX_SECONDS, as_number
from mldev.batching.graphs import Lookup, list_graph
from mldev.batching.options import BatchOptions, load_options
from mldev.batching.service import Binding, Service
from mldev.batching.tally import Tally
from mldev.core.limits import as_priority
from mldev.device.device import Device
from mldev.device.model import Model
from mldev.device.settings import LoadOptions
from mldev.device.statistics import ModelStats
from mldev.errors import (
    ErrorCode,
    MLDevError,
    ModelError,
    OpError,
    QueueFull,
    StateError,
    ValidationError,
)

Item = TypeVar("Item")
Result = TypeVar("Result")

_RUNS_AHEAD = 4  # How many full runs of `many` may wait for each engine.
_NO_TIME_LEFT = 1e-9
_OF_CALLS = (ModelError, OpError, QueueFull, StateError, ValidationError)  # That a function makes.


class Batched(Generic[Item, Result]):
    """A function or method that `batch` has wrapped. `__wrapped__` is the function of lists."""

    __wrapped__: Callable[..., Any]
    __func__: Self | None = None
    """For an instance's method, that of its class."""

    def __init__(self, function: Callable[..., Any], options: BatchOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__signature__ = inspect.signature(self.__call__)  # Not that of the list function.
        self._options, self._length = options, options.get("length")
        self._instance: object = None
        self._services_by_instance: dict[int, Service] = {}
        wrapper: Any = weakref.ref(self)  # The function may well lead back to its wrapper.
        self._service = self._new_service(lambda: (wrapper().__wrapped__,))
        self._service.end_with(self)

    async def __call__(
        self, item: Item, /, *, wait: bool = True, priority: int = 0, timeout: float | None = None
    ) -> Result:
        """The result for one item. The keywords are those of `Model.infer`.

        Raises the function's own exception if it raises for this item, and otherwise `OpError`.
        """
        service, length = self._service, 1 if self._length is None else self._length(item)
        if bindings := service.likely or service.bindings.get(asyncio.get_running_loop()):
            model = bindings[-1].model
        else:
            countdown = _Countdown(timeout)
            model, timeout = (await self._start(countdown)).model, countdown.left()
        try:  # This is `model.infer`, without the cost of a second coroutine.
            call = model._calls.begin(model, ((item,),), wait, priority, timeout, length)
        except StateError:
            if not service.reroute(model):
                raise
            return await self(item, wait=wait, priority=priority, timeout=timeout)
        try:
            await call
            return model._calls.end(call, True)  # type: ignore[no-any-return]
        except OpError as error:
            own = _own_exception(error)
            if own is None:
                raise
        try:
            raise own  # Out here, the OpError does not become its context.
        finally:
            del own, call  # Its traceback leads here, which would be a cycle.

    async def many(
        self, items: Iterable[Item], /, *, priority: int = 0, timeout: float | None = None
    ) -> list[Result]:
        """The results for any number of items, in order. `timeout` is for all of them together.

        The first failure is raised, and the items that are still waiting are withdrawn.
        """
        if isinstance(items, str | bytes):
            raise ValidationError(f"items: expected a list of items, got a {type(items).__name__}")
        as_priority(priority)
        countdown = _Countdown(timeout)
        slots: list[Any] = list(items)  # Each item gives way to its result.
        if not slots:
            return slots
        indices = iter(range(len(slots)))

        async def call_in_turn() -> None:
            for index in indices:
                slots[index] = await self(slots[index], priority=priority, timeout=countdown.left())

        binding = await self._start(countdown)
        at_once = binding.model.info.max_batches * binding.device.engines
        count = min(len(slots), _RUNS_AHEAD * at_once)
        callers = [asyncio.create_task(call_in_turn()) for _ in range(count)]
        try:
            await asyncio.gather(*callers)
        finally:
            if unfinished := [caller for caller in callers if caller.cancel()]:
                await asyncio.wait(unfinished)
        return slots

    @contextlib.asynccontextmanager
    async def on(
        self, device: Device, *, max_size: int | None = None, **options: Unpack[LoadOptions]
    ) -> AsyncIterator[Model]:
        """Within `async with`, all calls on this event loop go to `device`.

        `max_size` and the options of `Device.load` override the decorator's. Leaving finishes the
        accepted calls and unloads the model.
        """
        if not isinstance(device, Device):
            raise ValidationError(f"device: expected a Device, got {device!r}")
        if max_size is not None:
            options |= load_options({"max_size": max_size})
        async with self._service.on(device, options) as model:
            yield model

    @property
    def name(self) -> str:
        """The name of its models, in messages and metrics."""
        return self._service.name

    @property
    def models(self) -> tuple[Model, ...]:
        """The models that run it now, on any event loop."""
        return self._service.tally.models

    def stats(self) -> ModelStats:
        """Its calls now, and all that it has done on any device. Any thread may call this.

        A method counts for its instance or, when read from the class, for all instances.
        """
        return self._service.tally.stats()

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Each instance has its own batches, and its devices end when it is collected."""
        if instance is None or self._instance is not None:
            return self
        bound = object.__new__(type(self))
        bound.__dict__ = self.__dict__.copy()
        bound.__func__ = self
        bound._instance = instance  # The service holds it weakly, so a call must keep it alive.
        bound._service = self._services_by_instance.get(id(instance)) or self._serve(instance)
        return bound

    def _serve(self, instance: object) -> Service:
        function, services, key = self.__wrapped__, self._services_by_instance, id(instance)
        try:
            reference = weakref.ref(instance)
        except TypeError:
            raise ValidationError(
                f"{type(instance).__name__} has a batched method, so its __slots__ need __weakref__"
            ) from None
        service = self._new_service(lambda: (function, reference()), self._service.tally)
        service.end_with(instance, lambda: services.pop(key, None))
        return services.setdefault(key, service)  # Another thread may have been quicker.

    def _new_service(self, lookup: Lookup, *wider_tallies: Tally) -> Service:
        function, options = self.__wrapped__, self._options
        name = options.get("name") or str(getattr(function, "__name__", type(function).__name__))
        concurrent = options.get("concurrent", False)
        graph = list_graph(lookup, name=name, concurrent=concurrent)
        return Service(graph, options, *wider_tallies)

    async def _start(self, countdown: "_Countdown") -> Binding:
        try:
            async with asyncio.timeout(countdown.left()) as scope:
                return await self._service.start()
        except TimeoutError:
            if not scope.expired():
                raise
            message = f"model {self.name!r} was still loading when the call timed out"
            raise OpError(ErrorCode.TIMEOUT, message) from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Batched) and other._service is self._service

    def __hash__(self) -> int:
        return hash(self._service)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no devices yet. An `Executor` belongs to this process, and stays behind."""
        options = self._options.copy()
        if options.get("executor") != "process":
            options.pop("executor", None)
        return _restore, (self.__wrapped__, options, self._instance)

    def __repr__(self) -> str:
        return f"<Batched {self.name!r}>"


def _own_exception(error: OpError) -> Exception | None:
    """What the function raised, unless the cause is a cancellation or its engine's loss."""
    cause = error.__cause__
    if error.code is not ErrorCode.KERNEL_FAILED or not isinstance(cause, Exception):
        return None
    return None if isinstance(cause, MLDevError) and not isinstance(cause, _OF_CALLS) else cause


def _restore(function: Callable[..., Any], options: BatchOptions, instance: object) -> object:
    return Batched[Any, Any](function, options).__get__(instance)


class _Countdown:
    """A timeout that began at the call, for the ops that are sent later."""

    def __init__(self, timeout: float | None) -> None:
        self._now = asyncio.get_running_loop().time
        self._began, self._timeout = self._now(), timeout
        if timeout is not None:
            as_number(timeout, "timeout", "seconds above 0, or None", _NO_TIME_LEFT, MAX_SECONDS)

    def left(self) -> float | None:
        if self._timeout is None:
            return None
        return max(self._timeout - (self._now() - self._began), _NO_TIME_LEFT)
