"""A software inference accelerator for asyncio.

- `batch` makes concurrent calls of a function share runs.
- `Device` runs model files and functions behind queue pairs. `deploy` one, and then call `infer`
  or enqueue `Op`s.
- `simulate` runs async code on a virtual clock, with `mldev.timing` and `mldev.faults`.
- `mldev.harness` plans capacity, and `mldev.debugging` finds a wrong layer.
"""

import importlib

import lazy_loader

# Names are imported at first use, so that the pytest plugin and `--help` load no NumPy.
_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__.remove("metrics")  # It needs an extra, and `import *` must work without.


def __getattr__(name):
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("mldev-sim")
    value = globals()[name] = _import(name)
    return value
