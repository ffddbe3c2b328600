"""Queue descriptors: each kind of workload's rules, output shapes, cost and kernel.

The classes are imported at first use, since a device that runs only functions needs few of them.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mldev.descriptors.exports import *  # noqa: F403
else:

    def __getattr__(name):
        # A lower-case name is a submodule that is about to be imported.
        if name[:1].isupper() or name == "__all__":
            exports = importlib.import_module("mldev.descriptors.exports")
            if hasattr(exports, name):
                return getattr(exports, name)
        raise AttributeError(f"module 'mldev.descriptors' has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
