"""Only the core writes an op, a queue or a lifecycle state, and no import leads back to itself."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2] / "mldev"
OUTSIDE = [path for path in SOURCE.rglob("*.py") if SOURCE / "core" not in path.parents]


def declared(module, name):
    """The fields that a `.pxd` gives a class of the core."""
    text = (SOURCE / "core" / f"{module}.pxd").read_text()
    body = re.search(rf"cdef class {name}\b.*:\n((?:    .*\n)+)", text)[1]
    lines = re.findall(r"cdef (?!public)([^(\n]+)\n", body)
    return {part.split()[-1] for line in lines for part in line.split(",")}


OP_FIELDS = declared("op", "Op")
CORE_FIELDS = {"state"}.union(
    OP_FIELDS, declared("op", "Outlet"), declared("queues", "Queue"), declared("stats", "Counters")
) - {"name"}  # Other things have names too.


def forbidden_writes(code):
    tree, found = ast.parse(code), []
    subclasses = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and "Op" in map(ast.unparse, node.bases)
    ]
    within_ops = {node for subclass in subclasses for node in ast.walk(subclass)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            if ast.unparse(node.value) == "self":
                is_forbidden = node in within_ops and node.attr in OP_FIELDS
            else:
                is_forbidden = node.attr in CORE_FIELDS
            if is_forbidden:
                found.append(f"line {node.lineno}: {ast.unparse(node)}")
    return found


@pytest.mark.parametrize(
    "code",
    [
        "anything._outlet = None",
        "each.status, x = 1, 2",
        "self._q.in_flight += 1",
        "self._outlet.ready = 0",
        "queue.counters.refused += 1",
        "self.scheduled.state = 1",
        "class Call(Op):\n def f(self): self._data = 1",
    ],
)
def test_the_check_sees_each_kind_of_write(code):
    assert forbidden_writes(code)


def test_nothing_outside_the_core_writes_its_state():
    found = {str(path): forbidden_writes(path.read_text()) for path in OUTSIDE}
    assert len(found) > 100
    assert {path: writes for path, writes in found.items() if writes} == {}


def test_only_its_own_module_writes_an_ops_private_fields():
    private = {field for field in OP_FIELDS if field.startswith("_")}
    assert "_outlet" in private
    assert not [
        f"{path.name}:{node.lineno}"
        for path in (SOURCE / "core").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if path.name != "op.py" and isinstance(node, ast.Attribute)
        if isinstance(node.ctx, ast.Store) and node.attr in private
        if ast.unparse(node.value) != "self"
    ]


def test_no_import_cycle_is_left():
    """Imports inside functions and under `TYPE_CHECKING` count too."""
    paths = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}

    def imports(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    inner = f"{node.module}.{alias.name}"
                    yield inner if inner in paths else node.module

    graph = {name: set(imports(path)) & paths.keys() for name, path in paths.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == paths.keys()
