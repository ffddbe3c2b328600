"""Which model serves a function on each event loop: that of its own device, or one from `on`."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import NamedTuple

import attrs

from mldev.batching.lifetime import run_until_the_loop_ends
from mldev.batching.options import BatchOptions, device_options, load_options
from mldev.batching.tally import Tally
from mldev.core.lifecycle import DeviceState, ModelState
from mldev.device.device import Device
from mldev.device.model import Model
from mldev.device.settings import LoadOptions
from mldev.errors import StateError
from mldev.graph import Graph

_Loop = asyncio.AbstractEventLoop
_Started = asyncio.Future[BaseException | None]  # It holds the error, if there was one.


@attrs.frozen(eq=False)
class Binding:
    model: Model
    device: Device


class _OwnDevice(NamedTuple):
    device: Device
    keeper: asyncio.Task[None]
    started: _Started


class Service:
    """That of one function, or of one instance's method, which also counts in its class's tally.

    A loop's entries are changed only on that loop's thread.
    """

    def __init__(self, graph: Graph, options: BatchOptions, *wider_tallies: Tally) -> None:
        self.name, self.tally = graph.name, Tally()
        self.bindings: dict[_Loop, list[Binding]] = {}  # The last serves. No list is empty.
        self.likely: list[Binding] | None = None
        """Those of the only loop. Asking for the running loop is slow, and a device checks it."""
        self._graph, self._load_options = graph, load_options(options)
        self._device_options = device_options(options)
        self._tallies = (self.tally, *wider_tallies)
        self._own: dict[_Loop, _OwnDevice] = {}
        _SERVICES.add(self)

    async def start(self) -> Binding:
        """What serves the running loop. If nothing does yet, a device of its own starts."""
        loop = asyncio.get_running_loop()
        while loop not in self.bindings:
            if loop not in self._own:
                self._open_own(loop)
            error = await asyncio.shield(self._own[loop].started)
            if error is not None:
                raise error
        return self.bindings[loop][-1]

    @contextlib.asynccontextmanager
    async def on(self, device: Device, options: LoadOptions) -> AsyncIterator[Model]:
        loop = asyncio.get_running_loop()
        model = await device.deploy(self._graph, **(self._load_options | options))
        with self._counting(model):
            self._bindings_of(loop).append(binding := Binding(model, device))
            try:
                yield model
            finally:
                self._unbind(loop, binding)
                if model.state is not ModelState.UNLOADED:
                    await model.stop()
                if model.state is not ModelState.UNLOADED:  # The device may have closed meanwhile.
                    await model.unload()

    def reroute(self, model: Model) -> bool:
        """Whether a call that `model` has refused should be made again, and go elsewhere.

        The model may be another loop's. Or it is on a device of its own that has crashed, and that
        nobody could reset.
        """
        loop, self.likely = asyncio.get_running_loop(), None
        own = self._own.get(loop)
        if own is not None and own.device.state is DeviceState.FAULTED:
            self._disown(loop, own.device)
            own.keeper.cancel()
        return loop not in self.bindings or self.bindings[loop][-1].model is not model

    def end_with(self, owner: object, forget: Callable[[], object] = lambda: None) -> None:
        """When `owner` is garbage collected, on whichever thread, end the devices of its own."""
        self._owner = weakref.ref(owner, partial(self._end, forget))

    def _end(self, forget: Callable[[], object], _: object) -> None:
        forget()
        del self._owner  # Its callback leads here, which is a cycle.
        for loop, own in self._own.copy().items():
            with contextlib.suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(own.keeper.cancel)

    def _open_own(self, loop: _Loop) -> None:
        device, started = Device(**self._device_options), loop.create_future()
        keeper = run_until_the_loop_ends(self._keep(device, started), f"mldev batch {self.name!r}")
        keeper.add_done_callback(partial(self._note_end, device, started))
        self._own[loop] = _OwnDevice(device, keeper, started)

    async def _keep(self, device: Device, started: _Started) -> None:
        """Hold the device open until this task is cancelled."""
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as until_closed:  # The ops that closing flushes count too.
            async with device:
                model = await device.deploy(self._graph, **self._load_options)
                until_closed.enter_context(self._counting(model))
                self._bindings_of(loop).insert(0, Binding(model, device))
                started.set_result(None)
                try:
                    await loop.create_future()
                finally:
                    self._disown(loop, device)

    def _note_end(self, device: Device, started: _Started, keeper: asyncio.Task[None]) -> None:
        if not started.done():
            self._disown(keeper.get_loop(), device)
            cancelled = StateError(f"the start of {self.name!r} was cancelled")
            started.set_result(cancelled if keeper.cancelled() else keeper.exception())

    def _disown(self, loop: _Loop, device: Device) -> None:
        own = self._own.get(loop)
        if own is not None and own.device is device:
            del self._own[loop]
            if own.started.done():
                self._unbind(loop, self.bindings[loop][0])

    def _bindings_of(self, loop: _Loop) -> list[Binding]:
        bindings = self.bindings.setdefault(loop, [])
        self.likely = bindings if len(self.bindings) == 1 else None
        return bindings

    def _unbind(self, loop: _Loop, binding: Binding) -> None:
        self.bindings[loop].remove(binding)
        if not self.bindings[loop]:
            del self.bindings[loop]

    @contextlib.contextmanager
    def _counting(self, model: Model) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for tally in self._tallies:
                stack.enter_context(tally.counting(model))
            yield

    @staticmethod
    def _doubt_all() -> None:
        """In a forked child, the parent's device may still believe that its loop is running."""
        for service in _SERVICES:
            service.likely = None


_SERVICES = weakref.WeakSet[Service]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Service._doubt_all)
