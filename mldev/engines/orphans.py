"""Keeping worker processes from outliving their parent, even one that was killed."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


@contextlib.contextmanager
def lifeline() -> Iterator[Connection]:
    """A pipe for `exit_when_cut`. It is cut when the block ends, or when this process dies."""
    workers_end, held_end = multiprocessing.Pipe(duplex=False)
    with workers_end, held_end:
        yield workers_end


def exit_when_cut(line: Connection) -> None:
    """The initializer of a worker that is spawned, not forked. Ctrl-C is its parent's to handle."""

    def watch() -> None:
        with contextlib.suppress(OSError):
            line.poll(None)
        os._exit(1)

    signal.signal(signal.SIGINT, lambda *_: None)  # Programs that it starts would inherit SIG_IGN.
    threading.Thread(target=watch, name="mldev-lifeline", daemon=True).start()


def exit_with_starting_thread() -> None:
    """A lifeline needs the GIL, which a hung call may hold. Linux can do the killing itself."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def lead_a_group() -> None:
    """The processes that this one starts join its group, which `kill_group` ends.

    It leaves the terminal, which would stop the whole group if one of them read from it.
    """
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if sys.platform != "win32":
        os.setsid()
    if sys.platform == "linux":
        _kill_group_at_exit()


def kill_group(leader: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(leader, signal.SIGKILL)


if sys.platform == "linux":
    import fcntl

    def _kill_group_at_exit() -> None:
        """For when no parent is left to do it. A pipe signals as soon as one of its ends closes."""
        ends = list(os.pipe())
        for end in ends:
            fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

        def let_go() -> None:
            while ends:
                os.close(ends.pop())

        os.register_at_fork(after_in_child=let_go)
