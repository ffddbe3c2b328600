"""Keeps a thread that loads a model from starving the event loop."""

import time

_TURN_SECONDS = 0.004
_WAKING_SECONDS = 10e-6  # Linux adds 50 µs to any sleep.

_last_offer = 0.0


def offer_gil() -> None:
    """Every few milliseconds, sleep for as long as another thread needs to wake.

    Python hands the GIL to a thread that has waited 5 ms for it. But each short release, of which
    NumPy and ctypes make many, starts that wait anew, and is over before the thread has woken.
    """
    global _last_offer
    if time.perf_counter() - _last_offer > _TURN_SECONDS:
        time.sleep(_WAKING_SECONDS)
        _last_offer = time.perf_counter()
