"""A software inference accelerator for asyncio.

The names in `__init__.pyi` are imported at first use, so that the pytest plugin and `--help` load
no NumPy.
"""

import importlib

import lazy_loader

_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("metrics")  # It needs an extra, and `import *` must work without.


def __getattr__(name):
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("mldev-sim")
    value = globals()[name] = _import(name)
    return value
