"""A lock that a graph can keep across a fork or a pickle."""

import os
import threading
import weakref
from typing import Any


class ProcessLock:
    """Keeps the threads of one process apart, in `with lock.current:`.

    A forked child, or a pickled copy, finds it free. A plain lock would stay held for ever in a
    child that was forked during a call.
    """

    def __init__(self) -> None:
        self.current = threading.Lock()
        _LOCKS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessLock, ()

    @staticmethod
    def _free_all() -> None:
        for lock in _LOCKS:
            lock.current = threading.Lock()


_LOCKS = weakref.WeakSet[ProcessLock]()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=ProcessLock._free_all)
