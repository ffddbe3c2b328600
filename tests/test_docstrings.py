"""`help()` says something about every public name."""

import importlib
import inspect

import pytest

import mldev

MODULES = ["mldev", "mldev.timing", "mldev.faults", "mldev.harness", "mldev.metrics", "mldev.demo"]
MODULES += ["mldev.descriptors", "mldev.kernels", "mldev.conversions", "mldev.loaders"]
MODULES += ["mldev.conformance", "mldev.debugging"]


def exports(module):
    own = [n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__]
    names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
    return {name: value for name in names if callable(value := getattr(module, name))}


def methods(cls):
    # The methods of a built-in descriptor are for the graph to call, not for users.
    if mldev.QueueDescriptor in cls.__mro__[1:]:
        return {}
    found = inspect.getmembers(cls, lambda v: inspect.isroutine(v) or isinstance(v, property))
    return {name: value for name, value in found if not name.startswith("_")}


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_has_a_docstring(module):
    exported = exports(importlib.import_module(module))
    assert exported
    missing = [name for name, value in exported.items() if not value.__doc__]
    for cls in filter(inspect.isclass, exported.values()):
        missing += [f"{cls.__name__}.{n}" for n, v in methods(cls).items() if not inspect.getdoc(v)]
    assert missing == []
