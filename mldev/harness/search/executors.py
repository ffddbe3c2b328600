"""Where a sweep's points run: local processes, or a Dask cluster."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from typing import Any

from mldev.engines.orphans import exit_when_cut, lifeline
from mldev.errors import MLDevError, ValidationError

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def local_processes(workers: int | None = None) -> Iterator[Executor]:
    """A pool with a process for each core by default. An exception or Ctrl-C ends its work."""
    # loky's workers are not forked, which can deadlock beside threads, and import no script again.
    from loky.process_executor import ProcessPoolExecutor, TerminatedWorkerError

    _quieten_loky()
    # The line is cut before the pool is waited for, so that an error ends the work in progress.
    with contextlib.ExitStack() as afterwards, lifeline() as line:
        pool = ProcessPoolExecutor(workers, initializer=exit_when_cut, initargs=(line,))
        afterwards.callback(pool.shutdown)
        try:
            yield pool
        except TerminatedWorkerError as error:
            raise MLDevError(_cause_of_death(str(error))) from error
        pool.shutdown()


def _quieten_loky() -> None:
    """When work is cut short, loky cleans up well, and then warns that it had to."""
    from loky.backend import resource_tracker

    # With neither psutil nor pgrep it cannot look for a worker's children. There are none.
    warnings.filterwarnings("ignore", "Failed to kill subprocesses", module="loky")
    # The tracker is a process of its own, which is given this one's -W options.
    sys.warnoptions.append("ignore:resource_tracker")
    try:
        resource_tracker.ensure_running()
    finally:
        sys.warnoptions.pop()


def _cause_of_death(message: str) -> str:
    if not (signal := re.search(r"SIG[A-Z]+", message)):
        return "a worker process died"
    hint = "; if memory ran out, use fewer workers" if signal[0] == "SIGKILL" else ""
    return f"a worker process was killed by {signal[0]}{hint}"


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
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", distributed.versions.VersionMismatchWarning)
            client = connect(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except Exception as error:  # What answers at a wrong address can make Dask raise anything.
        raise ValidationError(f"scheduler: cannot connect to {address}: {error}") from error
    with client:
        try:
            _check_cluster(client, address)
            # Dask would otherwise take equal real-clock points for one, and reuse its result.
            yield client.get_executor(pure=False)
        except distributed.KilledWorker as error:
            raise MLDevError(f"a point killed its Dask workers: {error}") from error
        except Exception as error:
            if client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise MLDevError(f"scheduler: lost the connection to {address}") from error


def _check_cluster(client: Any, address: str) -> None:
    """Points travel as pickles, which only the same Python, Dask and mldev are sure to read."""
    try:
        client.wait_for_workers(1, _CONNECT_SECONDS)
    except TimeoutError as error:
        raise MLDevError(f"scheduler: the cluster at {address} has no workers") from error

    def installed() -> str:
        """Nested, so that it travels by value to a machine that lacks mldev."""
        from importlib import metadata

        return ", ".join(
            f"{name} {next((d.version for d in metadata.distributions(name=name)), 'missing')}"
            for name in ("mldev-sim", "distributed")
        )

    # Asked first, since one Python cannot run a function that another has compiled.
    versions = client.get_versions()
    machines = {"its scheduler": versions["scheduler"], **versions["workers"]}

    def require_same(here: str, found: dict[str, str]) -> None:
        for name, there in found.items():
            if there != here:
                raise MLDevError(
                    f"scheduler: the cluster at {address} does not match this machine: "
                    f"{name} has {there}, and here is {here}"
                )

    def python(machine: Any) -> str:
        return "Python " + ".".join(machine["host"]["python"].split(".")[:2])

    require_same(python(versions["client"]), {name: python(m) for name, m in machines.items()})
    on_scheduler = {"its scheduler": client.run_on_scheduler(installed)}
    require_same(installed(), on_scheduler | client.run(installed))
