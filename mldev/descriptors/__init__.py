"""Queue descriptors: each kind of workload's rules, output shapes, cost and kernel.

The names in `__init__.pyi` are imported at first use, since a device that runs only functions needs
few of them.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
