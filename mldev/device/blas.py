"""One BLAS thread for each engine.

With more, engines fight over the cores and gain nothing. Even a lone engine runs ten times slower
when a thread of the pool has to wait for a core.
"""

import functools
import threading
from typing import Any

_lock = threading.Lock()
_holders: set[object] = set()
_limiter: Any = None


@functools.cache
def find_libraries() -> Any:
    """The search takes milliseconds, so loading does it, off the event loop."""
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


def limit_threads(holder: object) -> None:
    """The limit is process-wide, so it stands until its last holder releases it."""
    global _limiter
    with _lock:
        if not _holders:
            _limiter = find_libraries().limit(limits=1, user_api="blas")
        _holders.add(holder)


def release_threads(holder: object) -> None:
    with _lock:
        if holder in _holders:
            _holders.remove(holder)
            if not _holders:
                _limiter.restore_original_limits()
