import importlib.metadata
import subprocess
import sys

import pytest

pytest_plugins = ["pytester"]

PRELUDE = """
import asyncio, pytest, pytest_asyncio, mldev
from mldev.clock.virtual import VirtualLoop

def is_virtual():
    return isinstance(asyncio.get_running_loop(), VirtualLoop)
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Run tests in a new process, with just the plugins named."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")

    def run(source, *options, mode="strict"):
        pytester.makepyfile(test_it=PRELUDE + source)
        if mode:
            options += ("-ppytest_asyncio.plugin", f"--asyncio-mode={mode}")
            options += ("-oasyncio_default_fixture_loop_scope=function",)
        return pytester.runpytest_subprocess(
            "-pmldev.pytest_plugin", "-Werror", "--strict-markers", *options
        )

    return run


def test_the_plugin_is_installed_and_imports_nothing_heavy():
    plugins = importlib.metadata.entry_points(group="pytest11")
    assert "mldev.pytest_plugin" in [plugin.value for plugin in plugins]
    program = "import sys, mldev.pytest_plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "anyio", "mldev.device", "pytest_asyncio"} & set(loaded)


@pytest.mark.parametrize("mode", ["strict", "auto"])
def test_marked_tests_and_their_fixtures_are_virtual_and_others_are_untouched(run, mode):
    source = """
setups = []

@pytest_asyncio.fixture
async def slow():
    await asyncio.sleep(3600)
    yield
    await asyncio.sleep(3600)

@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared():
    setups.append(asyncio.get_running_loop())

@pytest.mark.asyncio(loop_scope="module")
async def test_before(shared):
    assert not is_virtual()

@pytest.mark.mldev_virtual
@pytest.mark.mldev_device(queue_pairs=3)
@pytest.mark.parametrize("case", "ab")
async def test_marked(slow, mldev_device, case):
    assert asyncio.get_running_loop().time() == 3600
    assert len(mldev_device.queue_pairs) == 3
    await mldev_device.poll()

@pytest.mark.asyncio
async def test_real(mldev_device):
    assert not is_virtual()
    await mldev_device.poll()

@pytest.mark.asyncio(loop_scope="module")
async def test_after(shared):
    assert setups == [asyncio.get_running_loop()]

@pytest.mark.mldev_virtual
@pytest.mark.asyncio(loop_scope="class")
class TestSharedLoop:
    async def test_it(self, mldev_device):
        assert is_virtual()
"""
    result = run(source, "-v", mode=mode)
    result.assert_outcomes(passed=6)
    result.stdout.fnmatch_lines(["*::test_marked[[]a] PASSED*", "*::test_real PASSED*"])


def test_a_sweep_finds_a_seed_and_the_printed_command_replays_it(run):
    source = """
@pytest.mark.mldev_virtual(seeds=3)
async def test_seeded(mldev_seed):
    assert mldev_seed != 7

def test_plain():
    pass
"""
    run(source).assert_outcomes(passed=4)
    sweep = run(source, "--mldev-seeds=10")
    sweep.assert_outcomes(passed=10, failed=1)
    (command,) = [line.split("with: pytest ")[1] for line in sweep.outlines if "seed 7;" in line]
    run(source, *command.split()).assert_outcomes(failed=1)


def test_a_users_own_loop_factories_keep_working(run, pytester):
    pytester.makeconftest("""
        import asyncio
        def pytest_asyncio_loop_factories():
            return {"one": asyncio.new_event_loop, "two": asyncio.new_event_loop}
    """)
    source = """
@pytest.mark.mldev_virtual
async def test_marked():
    assert is_virtual()

async def test_theirs():
    assert not is_virtual()
"""
    result = run(source, "-v", mode="auto")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(["*::test_marked PASSED*", "*::test_theirs[[]two] PASSED*"])


def test_without_pytest_asyncio_only_its_users_fail(run):
    source = """
def test_plain(mldev_seed):
    assert mldev.simulate(asyncio.sleep, 3600, mldev_seed) == 0

def test_device(mldev_device):
    pass

@pytest.mark.mldev_virtual
async def test_marked():
    pass
"""
    result = run(source, mode=None)
    result.assert_outcomes(passed=1, errors=1, failed=1)
    result.stdout.fnmatch_lines(["*mldev_virtual needs an async test that pytest-asyncio runs*"])


def test_a_test_for_anyio_fails_with_one_line(run):
    source = """
@pytest.mark.anyio
@pytest.mark.mldev_virtual
async def test_marked():
    pass

@pytest.mark.anyio
async def test_theirs():
    pass

@pytest.fixture
def anyio_backend():
    return "asyncio"
"""
    result = run(source, "-panyio.pytest_plugin")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["mldev_virtual runs on pytest-asyncio's loop, not on anyio's*"])


def test_the_plugin_needs_nothing_that_an_old_pytest_lacks():
    program = """
import pytest
del pytest.FixtureDef, pytest.StashKey, pytest.Parser, pytest.Config, pytest.TestReport
pytest.hookimpl = lambda hookwrapper=False, tryfirst=False, trylast=False: lambda hook: hook
import mldev.pytest_plugin
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_stuck_or_misplaced_test_fails_alone_with_the_cause(run):
    source = """
pytestmark = pytest.mark.asyncio

@pytest.mark.mldev_virtual
async def test_deadlock(mldev_device):
    await asyncio.Event().wait()

@pytest.mark.mldev_virtual
@pytest.mark.asyncio(loop_scope="module")
async def test_on_a_real_shared_loop():
    pass

@pytest.mark.mldev_virtual
async def test_next(mldev_device):
    pass
"""
    result = run(source)
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(["*DeadlockError*", "*Event.wait*", "*shares its loop*"])
