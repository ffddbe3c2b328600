"""Ops, queues, the scheduler and lifecycles, with no I/O and no clock.

Only this package writes an op, a queue or a lifecycle state, and it alone orders events. Cython
compiles each module that has a `.pxd`, which declares its types.
"""

from importlib.util import find_spec


def is_compiled() -> bool:
    """Whether this install runs the compiled core. Either all of its modules are, or none."""
    spec = find_spec("mldev.core.scheduler")
    return spec is not None and not str(spec.origin).endswith(".py")
