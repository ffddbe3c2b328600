"""Which runs go to a thread, by the times that they are said to have taken."""

from contextvars import Context
from types import SimpleNamespace

import pytest

from mldev.core.job import Result
from mldev.engines.local import ThreadEngine


def places(milliseconds, *, execution="native", engines=1, sizes=None):
    """For each run, T if it went to a thread, or else a dot."""
    times, hops, delivered = iter(milliseconds), [], []
    program = SimpleNamespace(
        graph=SimpleNamespace(execution=execution, concurrent=True, state=None, backend=""),
        compute=lambda job, now: Result([], None, [0, int(next(times) * 1e6)]),
    )

    def call(function, deliver, quick):
        hops.append(len(delivered))
        deliver(function())

    engine = ThreadEngine(program, SimpleNamespace(now=None), SimpleNamespace(call=call))
    engine.resize(engines)
    order = SimpleNamespace(context=Context, deliver=delivered.append)
    for size in sizes or [1] * len(milliseconds):
        engine.start(SimpleNamespace(nb_batches=size), order)
    return "".join("T" if index in hops else "." for index in range(len(delivered)))


@pytest.mark.parametrize(
    ("milliseconds", "engines", "expected"),
    [(0.1, 1, "T.."), (0.1, 2, "T.."), (0.6, 1, "T.."), (0.6, 2, "TTT"), (2, 1, "TTT")],
)
def test_a_short_native_run_stays_on_the_loop(milliseconds, engines, expected):
    assert places([milliseconds] * 3, engines=engines) == expected


def test_a_lone_run_shows_which_fuller_ones_are_short():
    assert places([0.3, 0.9, 1.5], sizes=[1, 3, 5]) == "T.T"


def test_one_stall_sends_no_run_to_a_thread_but_a_slow_spell_does():
    assert places([0.1, 5, 0.1, 5, 5, 5, 0.1, 0.1]) == "T....TT."


def test_a_users_function_always_gets_the_thread():
    assert places([0.01] * 3, execution="thread") == "TTT"
