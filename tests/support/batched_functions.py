"""Decorated functions in a module that a child process can import."""

import os
import threading

import mldev

LOCK = threading.Lock()  # It cannot be pickled, and so must stay in its module.


@mldev.batch(executor="process")
def obey(orders):
    if "exit" in orders:
        os._exit(1)
    if "hang" in orders:
        threading.Event().wait()
    if "raise" in orders:
        raise KeyError("as ordered")
    with LOCK:
        return [] if "skip" in orders else [os.getpid()] * len(orders)


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    @mldev.batch(executor="process")
    async def scale(self, items):
        with LOCK:
            return [(self.factor * item, os.getpid()) for item in items]
