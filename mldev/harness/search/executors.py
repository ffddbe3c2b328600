"""Where a sweep's points run: local processes, or a Dask cluster."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from multiprocessing.connection import Connection
from typing import Any

from mldev.errors import MLDevError, ValidationError

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def local_processes(workers: int | None = None) -> Iterator[Executor]:
    """A pool with a process for each core by default. An exception or Ctrl-C ends its work."""
    # Forking a process that has threads, as BLAS and devices do, can deadlock the child.
    context = multiprocessing.get_context("spawn")
    lifeline, held_end = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(workers, context, _live_until_closed, (lifeline,))
    with lifeline, held_end:
        try:
            yield pool
        except BaseException as error:
            held_end.close()
            if isinstance(error, BrokenExecutor):
                raise MLDevError(
                    "a worker process died. In a script, start a sweep under "
                    'if __name__ == "__main__":'
                ) from error
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def _live_until_closed(lifeline: Connection) -> None:
    """End this worker when its parent gives up or dies. Ctrl-C is the parent's to handle."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            lifeline.poll(None)
        # Python 3.11's pool trips over cancelled futures if a worker dies before its shutdown.
        time.sleep(0.1)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextlib.contextmanager
def dask_cluster(address: str) -> Iterator[Executor]:
    """The workers of the Dask scheduler at `address`. They need mldev, and none of your files."""
    try:
        import distributed
    except ImportError as error:
        raise MLDevError(
            'a Dask cluster needs pip install ".[dask]" in a clone of mldev'
        ) from error
    connect: Any = distributed.Client
    # Given no address, a client would start a cluster of its own.
    if not address.strip():
        raise ValidationError("scheduler: expected an address such as tcp://127.0.0.1:8786")
    try:
        client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ValidationError(f"scheduler: cannot connect to {address}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, _CONNECT_SECONDS)
        except TimeoutError as error:
            raise MLDevError(f"scheduler: the cluster at {address} has no workers") from error
        try:
            # Dask would otherwise take equal real-clock points for one, and reuse its result.
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise MLDevError(f"a point killed its Dask workers: {error}") from error
