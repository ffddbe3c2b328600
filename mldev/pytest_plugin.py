"""The pytest plugin: the `mldev_virtual` marker, seeds, and a device fixture.

Pytest imports this module in every run, so it imports nothing heavy, and uses nothing that an old
pytest or pluggy lacks: no `wrapper=True`, no stash, and no annotation that is evaluated.

Pytest-asyncio's hook for choosing a loop is all or nothing: once any plugin has it, every async
test must get its loop from it, and a change of loop closes wider-scoped fixtures. So a marked test
gets its loop through the fixture that holds pytest-asyncio's runner. Other tests are left alone.
"""

from __future__ import annotations

import asyncio
import inspect
import itertools
import os
import re
import shlex
from collections.abc import Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import pytest

import mldev

if TYPE_CHECKING:
    from mldev import Device

_VIRTUAL = "mldev_virtual"
_RUNNER_FIXTURE = re.compile(r"_[a-z]+_scoped_runner")
_SEED = "_mldev_seed"  # An attribute of a test's item.
_LOOP_FACTORY = "_asyncio_loop_factory"
_NEEDS = "needs an async test that pytest-asyncio runs, in version 1.4 or later"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mldev")
    group.addoption(
        "--mldev-seed",
        type=int,
        metavar="SEED",
        help="replay this seed, or start --mldev-seeds from it (default: 0)",
    )
    group.addoption(
        "--mldev-seeds",
        type=int,
        metavar="COUNT",
        help="repeat each test that uses mldev_device or mldev_seed with COUNT seeds",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_VIRTUAL}(seeds=1): run an async test and its fixtures on mldev's virtual clock, "
        "once for each seed",
    )
    config.addinivalue_line(
        "markers", "mldev_device(**options): the arguments of the mldev_device fixture's Device"
    )
    count = config.getoption("mldev_seeds")
    if count is not None and count < 1:
        raise pytest.UsageError(f"--mldev-seeds: expected 1 or more, got {count}")


@pytest.fixture
def mldev_seed(request: pytest.FixtureRequest) -> int:
    """This run's seed, which --mldev-seed replays and --mldev-seeds sweeps."""
    seed: int = getattr(request, "param", request.config.getoption("mldev_seed") or 0)
    setattr(request.node, _SEED, seed)
    return seed


@pytest.fixture
def mldev_device(request: pytest.FixtureRequest, mldev_seed: int) -> Iterator[Device]:
    """A started Device, seeded by mldev_seed, with the arguments of the mldev_device markers."""
    options: dict[str, Any] = {}
    for marker in reversed(list(request.node.iter_markers("mldev_device"))):
        if marker.args or "seed" in marker.kwargs:
            pytest.fail("mldev_device takes Device's keywords, except seed", pytrace=False)
        options.update(marker.kwargs)
    runner: asyncio.Runner = request.getfixturevalue(_runner_name(request.node, "mldev_device"))
    device = mldev.Device(seed=mldev_seed, **options)
    runner.run(device.__aenter__())
    yield device
    runner.run(device.__aexit__(None, None, None))


def _runner_name(item: pytest.Function, user: str) -> str:
    for name in filter(_RUNNER_FIXTURE.fullmatch, item.fixturenames):
        return str(name)
    pytest.fail(f"{user} {_NEEDS}", pytrace=False)


@pytest.hookimpl(hookwrapper=True, trylast=True)
def pytest_pycollect_makeitem(collector: pytest.Collector) -> Generator[None, Any, None]:
    """Hand marked tests to pytest-asyncio in its strict mode too."""
    outcome = yield
    nodes = None if outcome.excinfo else outcome.get_result()
    if isinstance(nodes, list) and hasattr(collector.config.option, "asyncio_mode"):
        for node in nodes:
            if _needs_virtual_clock(node) and not node.get_closest_marker("asyncio"):
                node.add_marker("asyncio")


def _needs_virtual_clock(node: Any) -> bool:
    # A module's marker reaches its sync tests too, which have no loop.
    function = getattr(node, "obj", None) if node.get_closest_marker(_VIRTUAL) else None
    inner = getattr(getattr(function, "hypothesis", None), "inner_test", function)
    return inspect.iscoroutinefunction(inner)


class _OneLoopFactory:
    """Keeps a marked test from running once for each loop that the user's own hook offers."""

    @pytest.hookimpl(hookwrapper=True)
    def pytest_asyncio_loop_factories(self) -> Generator[None, Any, None]:
        outcome = yield
        if not outcome.excinfo and isinstance(factories := outcome.get_result(), Mapping):
            outcome.force_result(dict(itertools.islice(factories.items(), 1)))


@pytest.hookimpl(hookwrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None, Any, None]:
    marker = metafunc.definition.get_closest_marker(_VIRTUAL)
    seeds = _seeds(metafunc, marker)
    hook = getattr(metafunc.definition.ihook, "pytest_asyncio_loop_factories", None)
    if marker and hook and hook.get_hookimpls():
        plugins, limiter = metafunc.config.pluginmanager, _OneLoopFactory()
        plugins.register(limiter)
        yield
        plugins.unregister(limiter)
    else:
        yield
    if len(seeds) > 1 and "mldev_seed" in metafunc.fixturenames:
        metafunc.parametrize("mldev_seed", seeds, indirect=True, ids="seed{}".format)


def _seeds(metafunc: pytest.Metafunc, marker: pytest.Mark | None) -> range:
    count = marker.kwargs.get("seeds", 1) if marker else 1
    if marker and (
        marker.args or marker.kwargs.keys() - {"seeds"} or not isinstance(count, int) or count < 1
    ):
        pytest.fail(f"{_VIRTUAL} takes only seeds=, a whole number of 1 or more", pytrace=False)
    first = metafunc.config.getoption("mldev_seed")
    count = metafunc.config.getoption("mldev_seeds") or (count if first is None else 1)
    return range(first or 0, (first or 0) + count)


@pytest.hookimpl(hookwrapper=True)
def pytest_fixture_setup(
    fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
) -> Generator[None, Any, None]:
    if not (
        _RUNNER_FIXTURE.fullmatch(fixturedef.argname) and request.node.get_closest_marker(_VIRTUAL)
    ):
        yield
        return
    make_runner: Any = fixturedef.func

    def make_virtual_runner(**arguments: Any) -> Iterator[asyncio.Runner]:
        if _LOOP_FACTORY in arguments:  # Otherwise the test fails when it is called.
            arguments[_LOOP_FACTORY] = mldev.new_virtual_loop
        yield from make_runner(**arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fixturedef, "func", make_virtual_runner)
        yield


def pytest_runtest_call(item: pytest.Item) -> None:
    """A marked test must never pass on the real clock."""
    if isinstance(item, pytest.Function) and _needs_virtual_clock(item):
        from mldev.clock.virtual import VirtualLoop

        if "anyio_backend" in item.fixturenames:
            pytest.fail(
                f"{_VIRTUAL} runs on pytest-asyncio's loop, not on anyio's: "
                "remove the anyio marker, or call mldev.simulate in a plain test",
                pytrace=False,
            )
        if not hasattr(item.ihook, "pytest_asyncio_loop_factories"):
            pytest.fail(f"{_VIRTUAL} {_NEEDS}", pytrace=False)
        runner: Any = item.funcargs[_runner_name(item, _VIRTUAL)]
        if not isinstance(runner.get_loop(), VirtualLoop):
            pytest.fail(
                f"this test shares its loop with others: put {_VIRTUAL} on the class or module "
                'that owns the loop, or mark the test asyncio(loop_scope="function")',
                pytrace=False,
            )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    outcome = yield
    seed = getattr(item, _SEED, None)
    if seed is not None and not outcome.excinfo and (report := outcome.get_result()).failed:
        # Without its parameters, since a sweep adds the seed to them.
        names = str(item.nodeid).partition("::")[2].partition("[")[0]
        path = os.path.relpath(item.path, item.config.invocation_params.dir)
        replay = f"pytest {shlex.quote(f'{path}::{names}')} --mldev-seed={seed}"
        report.sections.append(("mldev", f"seed {seed}; replay it with: {replay}"))
