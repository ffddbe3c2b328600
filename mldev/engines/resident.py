"""A model where its runs are computed, away from the device's loop, and what crosses to it."""

import asyncio
import contextlib
import mmap
import pickle
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import cloudpickle

from mldev.core.job import Job, Result
from mldev.engines.pickling import Call, ModelPickler, dumps
from mldev.engines.program import Outcome, Program
from mldev.errors import ErrorCode, MLDevError, ModelError, OpError
from mldev.graph import Graph

T = TypeVar("T")
Image: TypeAlias = bytes | mmap.mmap


class Resident:
    """An async function gets a loop of its own, which lasts from call to call."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._loop: asyncio.AbstractEventLoop | None = None
        if program.graph.execution == "async":
            loop = self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run, args=[loop], name="mldev-loop", daemon=True).start()
            weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)

    def compute(self, job: Job) -> Result | Exception:
        if self._loop is None:
            outcome = self._program.compute(job, time.perf_counter_ns)
        else:
            call = self._program.compute_async(job, time.perf_counter_ns)
            outcome = asyncio.run_coroutine_threadsafe(call, self._loop).result()
        return _contained(outcome)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    with contextlib.closing(loop):
        loop.run_forever()


def _contained(outcome: Outcome) -> Result | Exception:
    """A worker's `sys.exit()` is no reason to crash the device."""
    if isinstance(outcome, Result | Exception):
        return outcome
    return MLDevError(f"it ended with {outcome!r}")


def image_of(graph: Graph) -> Image:
    """The pickle from which another process makes `graph`, or a `ModelError` with a way out."""
    if graph.state is not None and not graph.state.revocable:
        raise ModelError(
            f"cannot load {graph.name!r} in another process: {graph.backend} keeps its state out "
            'of reach; use backend="native", or state="reset", or no executor'
        )
    return pickled(graph, repr(graph.name))


def pickled(model: object, label: str) -> Image:
    """In pages of its own, and copied once. `malloc` would keep such a block for each thread."""
    if (script := sys.modules["__main__"]).__name__ != "__main__":
        # multiprocessing has renamed it in a spawned process, and no worker can import that name.
        cloudpickle.register_pickle_by_value(script)
    chunks: list[Any] = []
    try:
        ModelPickler(SimpleNamespace(write=chunks.append)).dump(model)
    except ModelError as error:
        raise ModelError(f"cannot load {label} in another process: {error}") from error
    except Exception as error:
        raise ModelError(
            f"cannot load {label} in another process: it cannot be pickled ({error}); "
            "make such an object in the function's first call"
        ) from error
    pieces = [pickle.PickleBuffer(chunk).raw() for chunk in chunks]
    image = mmap.mmap(-1, sum(map(len, pieces)), access=mmap.ACCESS_COPY)
    for piece in pieces:
        image.write(piece)
    return image


def pickled_job(job: Job, dump: Callable[[object], T]) -> T:
    try:
        return dump(job)
    except Exception as error:
        message = f"its inputs cannot be pickled for another process ({error})"
        raise OpError(ErrorCode.INVALID_INPUT, message) from None


def sendable(reply: object, dump: Callable[[object], Any]) -> Any:
    """`dump(reply)`, or that of why it cannot be pickled. An error takes its traceback along."""
    if isinstance(reply, Exception):
        return dump(_portable(reply))
    try:
        return dump(reply)
    except Exception as error:
        return dump(MLDevError(f"its outputs cannot be pickled ({error})"))


def _portable(error: Exception) -> object:
    """What unpickles as `error`, though its `__init__` may not take its `args`."""
    heading = traceback.format_exception_only(error)[0].strip()
    if isinstance(error, MLDevError):
        note = None
    else:
        note = "In the worker:\n" + "".join(traceback.format_exception(error)).rstrip()
    for candidate in (error, Call(_without_init, type(error), error.args, vars(error))):
        with contextlib.suppress(Exception):
            if str(pickle.loads(dumps(candidate))) == str(error):
                return Call(_noted, candidate, note)
    return Call(_noted, MLDevError(heading), note)


def _without_init(kind: type[Exception], args: Any, fields: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error


def _noted(error: Exception, note: str | None) -> Exception:
    if note is not None:
        error.add_note(note)
    return error
