"""Keeps a fork out of a load's imports and out of LLVM."""

# Hooks run in reverse. So a fork waits here before it takes logging's lock, which imports need.
import logging  # noqa: F401
import os
import threading

no_fork = threading.RLock()
"""A fork waits for it. A child would inherit the locks of a module or of LLVM still held."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
